"""Writing the evidence folder: its files, how each is made, and what data each needs."""

import io
import json
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from rollbook.errors import InputError, RollbookError, first_line, writing_to
from rollbook.files.text import replacing
from rollbook.formats.collector import collector_record
from rollbook.records.run import Run
from rollbook.reports.evidence import metrics
from rollbook.results.training import Training
from rollbook.store.reader import read_episodes
from rollbook.store.selection import Selection

Parts = Literal["all", "tables", "curves"]
Content = str | Iterable[bytes] | None
"""A file's text or bytes, or None if the run has no data for it."""

REPORT = "report.html"
_MARKER = ".rollbook-evidence"
_OPTION = "--output-dir"
_PRINT_DPI = 200
_NO_ROLLOUTS = "the run has no training rollouts"
_NO_EVALUATION = "no checkpoint has been evaluated"
_NO_PAIR = "needs two checkpoints whose episodes have rewards"


class Written(NamedTuple):
    files: list[Path]
    left_out: dict[str, str]
    """For each file that the run has no data for, the reason."""
    failed: dict[str, str]
    """For each file that could not be made, the error."""


def claim_folder(folder: Path, run: Run) -> None:
    """Mark the folder as this run's, and remove another run's files from it.

    Files of the same names in an unmarked folder are refused, since they could not be made again.
    """
    marker = folder / _MARKER
    with writing_to(folder, _OPTION):
        there = [folder / name for name in FILE_NAMES if (folder / name).is_file()]
        if there and not marker.exists():
            raise InputError(
                f"{folder} holds evidence that Rollbook did not write, such as {there[0].name}: "
                f"move it, or choose another {_OPTION}"
            )
        folder.mkdir(parents=True, exist_ok=True)
        if not marker.exists() or marker.read_bytes() != run.run_id.encode():
            for path in there:
                path.unlink(missing_ok=True)
            marker.write_bytes(run.run_id.encode())


def write_folder(training: Training, folder: Path, parts: Parts) -> Written:
    """A file that is not made is removed, since an older one could be taken for the current one."""
    written = Written([], {}, {})

    def chart(name: str) -> Content:
        # Imported here, so that the tables neither wait for Matplotlib nor fail with it.
        from rollbook.reports.evidence import pictures

        if (figure := getattr(pictures, name)(training)) is None:
            return None
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=_PRINT_DPI, metadata={"Software": None})
        return [image.getvalue()]

    def report(training: Training) -> Content:
        from rollbook.reports.pages.saved import training_report

        return training_report(training, written.left_out | written.failed)

    everything = _TABLES | _CURVES | _BEFORE_AFTER | {REPORT: (report, "")}
    files = {"all": everything, "tables": _TABLES, "curves": _CURVES}[parts]
    for name, (make, reason) in files.items():
        path = folder / name
        try:
            if (content := make(training) if make else chart(path.stem)) is not None:
                if isinstance(content, str):
                    content = [content.encode(errors="backslashreplace")]
                with replacing(path, _OPTION) as file:
                    file.writelines(content)
                written.files.append(path)
                continue
            written.left_out[name] = reason
        except RollbookError:  # the store or the disk failed, and the other files need them too
            raise
        except Exception as error:
            written.failed[name] = first_line(error)
        with writing_to(path, _OPTION):
            path.unlink(missing_ok=True)
    return written


def _episodes(when: Literal["before", "after"], training: Training) -> Content:
    """A single checkpoint counts as before training only if it is at step 0."""
    runs = [checkpoint.run for checkpoint in training.checkpoints]
    if not runs or (len(runs) == 1 and bool(runs[0].checkpoint_step) != (when == "after")):
        return None
    run = runs[0 if when == "before" else -1]
    episodes = read_episodes(training.store, Selection.of_run(run.run_id))
    return (json.dumps(collector_record(episode)).encode() + b"\n" for _, episode in episodes)


def _samples(training: Training) -> Content:
    from rollbook.reports.evidence.words import sample_trajectories

    return sample_trajectories(training)


_Files = dict[str, tuple[Callable[[Training], Content] | None, str]]
"""By file name: what makes the file, and the reason to give if the run has no data for it.

A chart has None, and is drawn by the function of its name in `pictures`.
"""

_TABLES: _Files = {
    "training_log.csv": (metrics.training_log, "the trainer logged no updates"),
    "reward_components.csv": (metrics.reward_components, _NO_ROLLOUTS),
    "checkpoint_evals.csv": (metrics.checkpoint_evals, _NO_EVALUATION),
}
_CURVES: _Files = {
    "training_curve.png": (None, "no reward or loss was logged"),
    "reward_components.png": (None, _NO_ROLLOUTS),
    "checkpoint_progression.png": (None, _NO_EVALUATION),
}
_BEFORE_AFTER: _Files = {
    "pre_eval.jsonl": (partial(_episodes, "before"), "needs an evaluation before training"),
    "post_eval.jsonl": (partial(_episodes, "after"), "needs an evaluation after training"),
    "before_after_metrics.json": (metrics.before_after_json, _NO_PAIR),
    "before_after_summary.png": (None, _NO_PAIR),
    "reward_distribution.png": (None, _NO_PAIR),
    "sample_trajectories.md": (_samples, "needs a task with a reward at two checkpoints"),
}
FILE_NAMES = (*_TABLES, *_CURVES, *_BEFORE_AFTER, REPORT)
