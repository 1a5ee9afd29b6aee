"""The import engine: storing those parts of a source that the store does not have yet.

A part of a growing folder is stored in one transaction, so the store alone says what is missing,
whenever an import was stopped.
"""

import logging
import math
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Self

import numpy as np
from tqdm import tqdm

from rollbook.analysis.summary import Summary, step_metrics
from rollbook.errors import InputError, RollbookError
from rollbook.formats import Format
from rollbook.formats.source import Source
from rollbook.formats.values import only, without
from rollbook.importing.finding import StagedRun, stage
from rollbook.importing.matching import (
    FOLDERS,
    HASH,
    UNFINISHED,
    WATCHED,
    ImportIndex,
    ImportOptions,
    StoredSource,
    Target,
    stored_run,
)
from rollbook.importing.results import ImportedRun, check_known_run, check_run
from rollbook.records.run import (
    INFERRED_SUCCESS,
    NO_SUCCESS,
    TRAINING,
    Metric,
    Run,
    SuccessRule,
    now,
)
from rollbook.runs.results import summarize_run
from rollbook.runs.success import apply_rule, summarize_again
from rollbook.runs.writer import RunWriter
from rollbook.settings import Home
from rollbook.store import runs
from rollbook.store.annotations import add_annotations
from rollbook.store.database import NoStoreError, Store
from rollbook.store.deletion import roll_back_run
from rollbook.store.episodes import supersede_episodes
from rollbook.store.reader import read_frame
from rollbook.store.runs import tag_runs
from rollbook.store.selection import Selection
from rollbook.store.training import abandon_evaluation
from rollbook.text import one_line

_SPOOL_BUFFER, _METRICS_AT_ONCE, _MOST_CURVE_POINTS = 2**18, 2000, 1000

log = logging.getLogger("rollbook")


class SourceImport:
    """The import of one source. Call `update` once, or for each new part, and then `finish`.

    If the `with` block fails, the runs that it began are removed, unless they are being watched.
    """

    def __init__(
        self, source: Source, form: Format, options: ImportOptions, index: ImportIndex
    ) -> None:
        for name in options.columns.keys() - set(form.columns):
            fix = f"use {', '.join(form.columns)}" if form.columns else "leave it out"
            raise InputError(
                f"--column {name} does not apply to {source.path}, of {form.name}: {fix}"
            )
        source.columns = options.columns
        self.known = StoredSource(source, form, options)
        with suppress(NoStoreError), Store(options.home) as store:
            self.known.load(store, index)
        self.writers: dict[str, RunWriter] = {}
        """The writer of each run that is open, by the run's id."""
        self._options, self._index, self._home = options, index, options.home
        self._targets: list[Target] = []
        self._begun: list[str] = []
        self._logged: dict[str, dict[tuple[str, int | None], str]] = {}
        self._summaries: dict[str, Summary] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            if error and self._begun and not self._options.watch:
                # If this fails too, the next import removes them.
                with suppress(RollbookError), Store(self._home, write=True) as store:
                    for run_id in reversed(self._begun):
                        roll_back_run(store, run_id)

    def update(self, only_part: str | None = None) -> bool:
        """Read the source, or one part of it, and store what is missing.

        Returns False if a watched part is invalid. That is no error: it may be written again.
        """
        known, source = self.known, self.known.source
        source.only_part = only_part
        source.infers_success = all(map(_may_infer_success, known.runs.values()))
        with _spool() as spool:
            try:
                staged = stage(source, known.form, spool, known.parts, known.tasks)
            except InputError as error:
                if not self._options.watch:
                    raise
                log.warning("%s is left out until it changes: %s", only_part or source.path, error)
                return False
            self._match(staged)
            self._write_targets()
        return True

    def finish(self) -> list[ImportedRun]:
        """End the runs that are being watched, and report all runs of the source."""
        known, is_watching = self.known, self._options.watch
        targets = {one.record.run_id: one for top in self._targets for one in top.family()}
        for run in known.runs.values() if is_watching else ():
            if run.status != "finished":
                ended = run.model_copy(
                    update={"status": "finished", "error": None, "finished_at": now()}
                )
                self._close(self._open(run, run), ended)
        self._begun.clear()
        if not (targets or known.runs):
            return []
        with Store(self._home) as store:
            ids = [run.run_id for run in known.runs.values()] if is_watching else list(targets)
            found = list(filter(None, (stored_run(store, run_id) for run_id in ids)))
            if is_watching:
                found = [run for top in found for run in runs.with_checkpoints(store, top)]
            return [self._report(store, run, targets.get(run.run_id)) for run in found]

    def _report(self, store: Store, run: Run, target: Target | None) -> ImportedRun:
        source = self.known.source
        summary = self._summaries.get(run.run_id) or summarize_run(store, run)
        if target and source.only_part is None:
            check_run(run, summary, target.staged.header, source)
            if not (target.is_new or WATCHED in run.provenance):
                check_known_run(store, run, target.record, target.staged, source)
        if target and not self._options.watch:
            is_new = target.is_new
        else:
            is_new = (run.parent_run_id or run.run_id) in self._summaries
        return ImportedRun.of_stored(store, run, summary, source, self.known.form.name, is_new)

    def _match(self, staged: list[StagedRun]) -> None:
        try:
            store = Store(self._home)
        except NoStoreError:
            self._targets = self.known.match(None, staged)
            return
        with store:
            self._targets = self.known.match(store, staged)
            for top in self._targets:
                if top.stored and self.known.form.parts and not self.known.is_unchanged(top.stored):
                    top.is_new = (
                        any(one.staged.entries for one in top.family())
                        or top.stored.status != "finished"
                        or bool(self._new_metrics(store, top))
                    )

    def _write_targets(self) -> None:
        targets = [one for top in self._targets for one in top.family()]
        stored, killed = [one.stored for one in targets if one.stored], self.known.killed
        if self._options.dry_run:
            if not any(one.is_new for one in targets):
                return
            # Summaries are computed from a store, so every run goes into a temporary one.
            self._home = Home(Path(self._stack.enter_context(tempfile.TemporaryDirectory())))
            self._logged.clear()
            for one in targets:
                one.stored = None
        elif killed or (stored and self._options.tags):
            with Store(self._home, write=True) as store:
                while killed:
                    roll_back_run(store, killed.pop().run_id)
                tag_runs(store, stored, self._options.tags)
        for top in self._targets:
            self._write(top)

    def _write(self, target: Target) -> None:
        """Write a run. A parent is finished after its checkpoints, so a finished one has them
        all."""
        staged, header, record = target.staged, target.staged.header, target.record
        if target.stored and not target.is_new:
            for checkpoint in target.checkpoints:
                self._write(checkpoint)
            return
        writer = self._open(target.stored, record)
        is_growing = bool(self.known.form.parts) and not header.parent
        if is_growing:
            self.known.runs[header.key] = writer.run
        metrics = self._new_metrics(writer.store, target)
        for start in range(0, len(metrics), _METRICS_AT_ONCE):
            writer.log_metrics(metrics[start : start + _METRICS_AT_ONCE])
        self._logged[record.run_id] |= {(m.name, m.step): repr(m.value) for m in metrics}
        self._add_episodes(writer, staged)
        if record.kind == TRAINING and not header.is_export:
            _log_curves(writer, staged)
        for checkpoint in target.checkpoints:
            self._write(checkpoint)
        if is_growing and record.params.get("success") == NO_SUCCESS:
            self._apply_rule(writer, SuccessRule(None), is_inferred=True)
            self.known.runs[header.key] = writer.run
        if header.parent or not self._options.watch:
            self._close(writer, record, header.is_export)

    def _open(self, stored: Run | None, record: Run) -> RunWriter:
        """Begin a run, or reopen a stored one and clear its source hash until it is finished."""
        if record.run_id not in self.writers:
            marks = {} if self._options.watch else {UNFINISHED: True}
            opening = {"status": "running", "error": None, "finished_at": None}
            new = record.model_copy(update=opening | {"provenance": record.provenance | marks})
            writer = RunWriter(stored or new, self._home, reopen=bool(stored), imported=True)
            self.writers[record.run_id] = self._stack.enter_context(writer)
            if not stored:
                self._begun.append(record.run_id)
        writer = self.writers[record.run_id]
        if stored:
            folders = sorted({*stored.provenance[FOLDERS], *record.provenance[FOLDERS]})
            provenance = writer.run.provenance | only(record.provenance, [WATCHED])
            provenance |= {HASH: "", FOLDERS: folders}
            writer.run = runs.update_run(writer.store, writer.run, provenance=provenance)
        return writer

    def _close(self, writer: RunWriter, record: Run, is_export: bool = False) -> None:
        """End a run with the status that `record` has."""
        with self.writers.pop(record.run_id).store as store:
            rule = SuccessRule.parse(writer.run.params.get("success"))
            if rule and self.known.form.parts and INFERRED_SUCCESS not in writer.run.provenance:
                # apply the user's rule to the new parts
                self._apply_rule(writer, rule, is_inferred=False)
            if record.kind == TRAINING and not is_export:
                _check_held_out(store, writer.run)
            provenance = without(writer.run.provenance, [UNFINISHED])
            if not is_export:
                provenance[HASH] = self.known.hash
            ending = record.model_dump(include={"status", "error", "finished_at"})
            # An exported parent already has its checkpoints' metrics.
            writer.finish(
                writer.run.model_copy(update=ending | {"provenance": provenance}),
                update_parent=not (is_export and record.parent_run_id in self.writers),
            )
        self._summaries[record.run_id] = writer.result.summary
        if not self._options.dry_run:
            self._index.add(writer.run)

    def _apply_rule(self, writer: RunWriter, rule: SuccessRule, is_inferred: bool) -> None:
        for run in runs.list_checkpoints(writer.store, writer.run):
            changed = apply_rule(writer.store, run, rule, is_inferred)
            self._summaries[run.run_id] = summarize_again(writer.store, changed)
        writer.run = apply_rule(writer.store, writer.run, rule, is_inferred)

    def _new_metrics(self, store: Store, target: Target) -> list[Metric]:
        """The staged metrics that the store lacks. They are compared as text, because of NaN."""
        if (run_id := target.record.run_id) not in self._logged:
            stored = runs.read_metrics(store, run_id)
            self._logged[run_id] = {(m.name, m.step): repr(m.value) for m in stored}
        logged, metrics = self._logged[run_id], target.staged.header.metrics
        return [m for m in metrics if logged.get((m.name, m.step)) != repr(m.value)]

    def _add_episodes(self, writer: RunWriter, staged: StagedRun) -> None:
        parts, header = self.known.parts, staged.header
        names = {part[0] for _, _, part in staged.entries if part}
        for old in [part for part in parts if part[0] in names]:
            run, ids = parts.pop(old)
            log.warning("%s was written again, and replaces what run %s had", old[0], run.run_id)
            if run.parent_run_id:
                abandon_evaluation(writer.store, run, "replaced by a newer dump")
            else:
                supersede_episodes(writer.store, ids)
        title, done = one_line(f"Storing {self.known.source.name}", 40), 0
        with tqdm(desc=title, total=len(staged.entries), disable=None, leave=False) as bar:
            for batch in staged.batches():
                # Parts arrive in any order, so only a whole file's episodes have positions.
                numbered = enumerate(batch, done)
                ids = writer.add([(None if one.part else at, one.episode) for at, one in numbered])
                notes = []
                for episode_id, (part, _, annotations) in zip(ids, batch, strict=True):
                    notes += [(episode_id, one) for one in annotations]
                    if part:
                        parts.setdefault(part, (writer.run, []))[1].append(episode_id)
                add_annotations(writer.store, notes)
                done += len(batch)
                bar.update(len(batch))
        if names and writer.run.kind != TRAINING and not header.parent:
            self.known.tasks.setdefault(header.key, Counter()).update(staged.tasks())


@contextmanager
def _spool() -> Iterator[IO[bytes]]:
    try:
        with tempfile.TemporaryFile(buffering=_SPOOL_BUFFER) as spool:
            yield spool
    except FileNotFoundError:  # a watched file was replaced meanwhile
        raise
    except OSError as error:
        raise RollbookError(
            f"cannot write the episodes to a temporary file ({error.strerror or error}): "
            "free some disk space, or set TMPDIR to another folder"
        ) from error


def _log_curves(writer: RunWriter, staged: StagedRun) -> None:
    """Log the metrics of each step's rollouts, as a tracked training does.

    In a very long training, a point covers several steps.
    """
    if not (steps := sorted(staged.train_steps)):
        return
    selection = replace(Selection.for_metrics(writer.run.run_id), train_steps=(steps[0], steps[-1]))
    columns = read_frame(writer.store, selection)
    points = steps[:: -math.ceil(len(steps) / _MOST_CURVE_POINTS)][::-1]
    order = np.argsort(columns.train_step, kind="stable")
    groups = np.split(order, np.searchsorted(columns.train_step[order], points, side="right"))
    logged = {(metric.name, metric.step) for metric in staged.header.metrics}
    writer.log_metrics(
        [
            Metric(name, value, step)
            for step, group in zip(points, groups, strict=False)
            for name, value in step_metrics(columns.take(group), writer.run.env_traits).items()
            if (name, step) not in logged
        ]
    )


def _may_infer_success(run: Run) -> bool:
    rule = run.params.get("success")
    return rule is None or (INFERRED_SUCCESS in run.provenance and rule != NO_SUCCESS)


def _check_held_out(store: Store, training: Run) -> None:
    """Mark the checkpoints that were evaluated on tasks which the training has rollouts of."""

    def tasks(run: Run) -> set[str]:
        return set(read_frame(store, Selection.for_metrics(run.run_id)).tasks)

    checkpoints = runs.list_checkpoints(store, training)
    trained = tasks(training) if checkpoints else set()
    for run in checkpoints:
        if not trained.isdisjoint(tasks(run)):
            runs.update_run(store, run, params=run.params | {"held_out": False})
