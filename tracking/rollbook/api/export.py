"""`export` and `evidence`: writing a stored run to files. They only read the store."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from rollbook.api.episodes import check_annotation, select_episodes
from rollbook.errors import InputError, RollbookError
from rollbook.files.text import uncompressed_name
from rollbook.formats import DEFAULT_EXPORT, EXPORT_FORMATS, PAIRS
from rollbook.formats.export import Export, best_episodes, open_output
from rollbook.records.run import CHECKPOINTS, TRAINING, Run
from rollbook.records.values import Result
from rollbook.reports.evidence import words
from rollbook.reports.evidence.folder import REPORT, Written, claim_folder, write_folder
from rollbook.reports.evidence.metrics import before_after_metrics
from rollbook.results.training import Training
from rollbook.runs.results import RunResult, locate_runs, named_run, resolve_runs
from rollbook.settings import Home, StrPath
from rollbook.store.database import Store
from rollbook.store.runs import find_run, with_checkpoints
from rollbook.store.selection import Selection
from rollbook.text import one_line, plural


class Exported(NamedTuple):
    runs: list[Run]
    """The requested run, followed by its checkpoints."""
    episode_count: int
    format: str


def export_run(
    run: str,
    output: StrPath | IO[bytes],
    *,
    format: str | None = None,
    best_of: bool = False,
    home: StrPath | None = None,
    **filters: Any,
) -> Exported:
    """Write a run and its checkpoints to a file or a binary stream.

    `format` is one of those of `rollbook export`. It defaults to the file's extension, or else to
    `jsonl`. A file whose name ends in `.gz` is compressed. `filters` are those of `episodes`,
    and `best_of` keeps the best of each task's episodes that pass them.
    With any, a training's evaluations are left out, and the file no longer stands for the run.
    """
    target = cast(IO[bytes], output) if hasattr(output, "write") else Path(output)
    name = uncompressed_name(target).lower() if isinstance(target, Path) else ""
    extension = Path(name).suffix[1:]
    format = format or (extension if extension in EXPORT_FORMATS else DEFAULT_EXPORT)
    if not (form := EXPORT_FORMATS.get(format)):
        raise InputError(f"there is no format {format!r}: use {', '.join(EXPORT_FORMATS)}")
    if best_of and form is PAIRS:
        raise InputError("a pair needs the worst episode too: leave out --best-of")
    with Store(Home.locate(home)) as store:
        runs, wanted = with_checkpoints(store, named_run(store, run)), select_episodes(**filters)
        if (wanted != Selection() or best_of or form is PAIRS) and runs[0].kind == TRAINING:
            # Held-out episodes must not slip into training data.
            runs, wanted = runs[:1], replace(wanted, without_trainer_eval=True)
        check_annotation(store, chosen := replace(wanted, run_ids=[one.run_id for one in runs]))
        if best_of and not (wanted := Selection.of_ids(best_episodes(store, chosen))).episode_ids:
            raise InputError("--best-of found no episode with a reward: give fewer filters")
        export = Export(store, runs, wanted)
        with open_output(target) as file:
            form.load(form.write)(export, file)
            store.check_runs()  # before the file appears
    return Exported(export.runs, export.episode_count, format)


class Evidence(Result):
    """An evidence folder that has been written."""

    run: Run
    folder: Path
    files: tuple[Path, ...]
    left_out: dict[str, str]
    """Each file that the run has no data for, with the reason."""
    held_out: bool | None
    """Whether the checkpoints' tasks were kept out of training; None if unknown."""
    headline: str | None
    """The verdict on the last checkpoint against the first, if there are two."""
    before_after: dict[str, Any] | None
    """What before_after_metrics.json holds."""
    warnings: tuple[str, ...]

    def as_dict(self) -> dict[str, Any]:
        return {
            "run_id": self.run.run_id,
            "label": self.run.label,
            "folder": str(self.folder),
            "files": [file.name for file in self.files],
            "left_out": self.left_out,
            "held_out": self.held_out,
            "headline": self.headline,
            "before_after": self.before_after,
            "warnings": list(self.warnings),
        }

    def __repr__(self) -> str:
        by_reason = defaultdict(list)
        for name, reason in self.left_out.items():
            by_reason[reason].append(name)
        lines = [
            *filter(None, [self.headline]),
            f"Wrote {plural(len(self.files), 'file')}; begin with {self.folder / REPORT}",
            *(f"Left out {', '.join(names)}: {reason}." for reason, names in by_reason.items()),
        ]
        return "\n".join(map(one_line, lines))


def evidence(
    run: str | RunResult, *, output_dir: StrPath | None = None, home: StrPath | None = None
) -> Evidence:
    """Write the tables, charts and report of a training or a checkpoint series.

    `run` is a RUN as on the command line, and a checkpoint stands for its parent. The
    folder is `output_dir`, or else `evidence/LABEL` in the working directory.
    """
    place, [reference] = locate_runs([run], home)
    with Store(place) as store:
        [found], warnings = resolve_runs(store, [reference])
        training = _training(store, find_run(store, found.parent_run_id or found.run_id))
        folder = _default_folder(training.run) if output_dir is None else Path(output_dir)
        written, ends = _write(training, folder), training.before_after
        return Evidence(
            run=training.run,
            folder=folder,
            files=tuple(written.files),
            left_out=written.left_out,
            held_out=training.held_out,
            headline=words.verdict(training),
            before_after=before_after_metrics(training, ends) if ends else None,
            warnings=(*warnings, *words.warnings(training)),
        )


def _training(store: Store, run: Run) -> Training:
    if run.kind not in (TRAINING, CHECKPOINTS):
        raise InputError(
            f"{run.name!r} is not a training (its kind is {run.kind}), so it has no evidence: name "
            "a training, or a label evaluated with --checkpoint-step. For this run's own report, "
            f"use 'rollbook audit {run.run_id} --output report.html'"
        )
    return Training(store, run)


def _write(training: Training, folder: Path) -> Written:
    claim_folder(folder, training.run)
    written = write_folder(training, folder, "all")
    if written.failed:
        failures = ", ".join(f"{name} ({reason})" for name, reason in written.failed.items())
        raise RollbookError(f"could not make {failures}; the other files are in {folder}")
    return written


def _default_folder(run: Run) -> Path:
    """`evidence/LABEL`, with the label sanitised so that the path cannot leave that folder."""
    name = re.sub(r"[^\w.@+=-]+", "-", run.label).strip(".-")[:60]
    return Path("evidence", name or run.run_id)
