"""The files of the evidence folder: how each is made, or why it cannot be."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from rollbook.analysis.before_after import BeforeAfter
from rollbook.analysis.training import Training
from rollbook.errors import InputError, RollbookError, first_line, writing_to
from rollbook.files.strict_json import strict_json
from rollbook.files.text import replacing
from rollbook.formats.collector import collector_record
from rollbook.reports.evidence import tables
from rollbook.reports.evidence.metrics import before_after_metrics
from rollbook.store.reader import read_episodes
from rollbook.store.selection import Selection

Parts = Literal["all", "tables", "curves"]
Maker = Callable[[Training], Iterable[bytes]]

REPORT = "report.html"
_OPTION = "--output-dir"
_PRINT_DPI = 200
_NO_LOG = "the run has no logged update"
_NO_ROLLOUTS = "the run has no training rollouts to measure"
_NO_EVALUATION = "no checkpoint has been evaluated"
_NO_REWARDS = "the checkpoints have no rewards to compare"


class Written(NamedTuple):
    files: list[Path]
    left_out: dict[str, str]
    """Why each file that the run's data cannot give is missing."""
    failed: dict[str, str]
    """What went wrong with each of the others."""


class _NoDataError(Exception):
    """The message says what a file would need."""


def write_folder(training: Training, folder: Path, parts: Parts) -> Written:
    """A file that is not made is removed, since an older one would pass for this run's."""
    written = Written([], {}, {})
    everything = _TABLES | _CURVES | _ENDS | {REPORT: partial(_report, written)}
    choices = {"all": everything, "tables": _TABLES, "curves": _CURVES}
    if parts not in choices:
        raise InputError(f"parts is {parts!r}: use {', '.join(choices)}")
    for name, make in choices[parts].items():
        path = folder / name
        try:
            with replacing(path, _OPTION) as file:
                file.writelines(make(training))
        except _NoDataError as error:
            written.left_out[name] = str(error)
        except RollbookError:  # of the store or the disk, which the rest need too
            raise
        except Exception as error:
            written.failed[name] = first_line(error)
        else:
            written.files.append(path)
            continue
        with writing_to(path, _OPTION):
            path.unlink(missing_ok=True)
    return written


def _table(make: Callable[[Training], bytes | None], lack: str, training: Training) -> list[bytes]:
    if (content := make(training)) is None:
        raise _NoDataError(lack)
    return [content]


def _picture(name: str, lack: str, training: Training) -> list[bytes]:
    # Loaded here, so that the tables neither wait for Matplotlib nor fail with it.
    from rollbook.reports.evidence import pictures

    plan: pictures.Plan = getattr(pictures, name)
    if (draw := plan(training)) is None:
        raise _NoDataError(lack)
    picture = io.BytesIO()
    draw().savefig(picture, format="png", dpi=_PRINT_DPI, metadata={"Software": None})
    return [picture.getvalue()]


def _ends(training: Training) -> BeforeAfter:
    if training.before_after is None:
        raise _NoDataError("it takes the episodes of two checkpoints")
    return training.before_after


def _ends_picture(name: str, training: Training) -> list[bytes]:
    _ends(training)
    return _picture(name, _NO_REWARDS, training)


def _episodes(when: Literal["before", "after"], training: Training) -> Iterator[bytes]:
    """A lone checkpoint is from before training only if it is of step 0."""
    runs = [played.run for played in training.checkpoints]
    if not runs or (len(runs) == 1 and bool(runs[0].checkpoint_step) != (when == "after")):
        raise _NoDataError(f"no checkpoint {when} training has episodes")
    for _, episode in read_episodes(
        training.store, Selection.of_run(runs[0 if when == "before" else -1].run_id)
    ):
        yield json.dumps(collector_record(episode)).encode() + b"\n"


def _metrics(training: Training) -> list[bytes]:
    return [strict_json(before_after_metrics(training, _ends(training)), indent=2).encode(), b"\n"]


def _samples(training: Training) -> list[bytes]:
    from rollbook.reports.evidence.samples import sample_trajectories

    if not _ends(training).candidate.tasks:
        raise _NoDataError("no task has a reward both before and after")
    return [sample_trajectories(training, _ends(training))]


def _report(written: Written, training: Training) -> list[bytes]:
    from rollbook.reports.html.evidence_report import evidence_report

    return [evidence_report(training, written.left_out | written.failed).encode()]


_TABLES: dict[str, Maker] = {
    "training_log.csv": partial(_table, tables.training_log, _NO_LOG),
    "reward_components.csv": partial(_table, tables.reward_components, _NO_ROLLOUTS),
    "checkpoint_evals.csv": partial(_table, tables.checkpoint_evals, _NO_EVALUATION),
}
_CURVES: dict[str, Maker] = {
    "training_curve.png": partial(_picture, "training_curve", "no reward or loss is logged"),
    "reward_components.png": partial(_picture, "reward_components", _NO_ROLLOUTS),
    "checkpoint_progression.png": partial(_picture, "checkpoint_progression", _NO_EVALUATION),
}
_ENDS: dict[str, Maker] = {
    "pre_eval.jsonl": partial(_episodes, "before"),
    "post_eval.jsonl": partial(_episodes, "after"),
    "before_after_metrics.json": _metrics,
    "before_after_summary.png": partial(_ends_picture, "before_after_summary"),
    "reward_distribution.png": partial(_ends_picture, "reward_distribution"),
    "sample_trajectories.md": _samples,
}
FILE_NAMES = (*_TABLES, *_CURVES, *_ENDS, REPORT)
