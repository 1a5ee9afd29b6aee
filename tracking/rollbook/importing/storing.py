"""The import engine: storing those parts of a source that the store does not have yet.

Content is known by its hash. A file is a source of one part, and its runs keep that hash. In a
folder that a job is still filling, each episode also notes its own part's name and hash. A part is
stored in one transaction, so the store alone says what is missing, whenever an import was stopped.
"""

import logging
import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from tqdm import tqdm

from rollbook.analysis.progress import step_metrics
from rollbook.analysis.summary import Summary
from rollbook.errors import InputError, RollbookError
from rollbook.formats import Format
from rollbook.formats.source import SOURCE_PART, RunHeader, Source
from rollbook.formats.values import short_id
from rollbook.importing.results import ImportedRun, check_known_run, check_run
from rollbook.importing.staging import Part, StagedRun, complete_run, stage
from rollbook.records.run import INFERRED_SUCCESS, TRAINING, Metric, Run, now
from rollbook.records.success import NO_SUCCESS, SuccessRule
from rollbook.runs.results import summarize_run
from rollbook.runs.success import apply_rule, summarize_again
from rollbook.runs.writer import RunWriter
from rollbook.settings import Home
from rollbook.store import runs
from rollbook.store.annotations import add_annotations
from rollbook.store.database import NoStoreError, Store
from rollbook.store.deletion import roll_back_run
from rollbook.store.episodes import supersede_episodes
from rollbook.store.reader import read_columns
from rollbook.store.selection import Selection
from rollbook.store.tags import tag_runs
from rollbook.store.training import abandon_evaluation, read_source_parts
from rollbook.text import one_line

# Keys of an imported run's provenance. The last one is there until the run's last write, so that
# the next import can tell a killed one.
_FORMAT, _HASH, _KEY, _FOLDERS = "format", "source_sha256", "source_key", "source_folders"
_WATCHED, _UNFINISHED = "watched", "unfinished_import"
_HASH_LENGTH, _SPOOL_BUFFER = 64, 2**18
_METRICS_AT_ONCE, _MOST_CURVE_POINTS = 2000, 1000

log = logging.getLogger("rollbook")


@dataclass(frozen=True)
class ImportOptions:
    home: Home
    label: str | None
    env: str | None
    skip_bad: bool
    dry_run: bool
    tags: Mapping[str, str]
    columns: Mapping[str, str]


class ImportIndex:
    """The ids of the imported runs, by their source's hash and by its folders. Oldest first."""

    def __init__(self, home: Home) -> None:
        self.ids: dict[str, list[str]] = defaultdict(list)
        with suppress(NoStoreError), Store(home) as store:
            for run in reversed(runs.list_runs(store)):
                self.add(run)

    def add(self, run: Run) -> None:
        if _FORMAT in run.provenance and not run.parent_run_id:
            for key in filter(None, [run.provenance.get(_HASH), *run.provenance.get(_FOLDERS, ())]):
                self.ids[str(key)].append(run.run_id)


@dataclass
class _Target:
    """A staged run, and the run of the store that it belongs to."""

    staged: StagedRun
    record: Run
    """The run as its source describes it, with the id that it has or will have."""
    stored: Run | None
    checkpoints: list["_Target"] = field(default_factory=list)
    is_extended: bool = False
    """Whether it is stored, and its source now has more."""

    @property
    def is_new(self) -> bool:
        return self.stored is None or self.is_extended


class _StoredPart(NamedTuple):
    run: Run
    episode_ids: list[int]


class SourceImport:
    """The import of one source. Call `update` once, or for each new part, and then `finish`.

    If the `with` block fails, the runs that it began are removed, unless they are being watched.
    """

    def __init__(
        self, options: ImportOptions, index: ImportIndex, source: Source, form: Format, watch: bool
    ) -> None:
        self.source, self.form = source, form
        self._options, self._index, self._is_watching = options, index, watch
        self._home, self._hash = options.home, ""
        self._runs: dict[str | None, Run] = {}
        self._parts: dict[Part, _StoredPart] = {}
        self._tasks: dict[str | None, Counter[str]] = {}
        self._metrics: dict[str, dict[tuple[str, int | None], str]] = {}
        self._killed: list[Run] = []
        self._targets: list[_Target] = []
        self._writers: dict[str, tuple[RunWriter, Run]] = {}
        self._begun: list[str] = []
        self._summaries: dict[str, Summary] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        source, form, columns = self.source, self.form, self._options.columns
        for name in columns.keys() - set(form.columns):
            fix = f"use {', '.join(form.columns)}" if form.columns else "leave it out"
            raise InputError(
                f"--column {name} does not apply to {source.path}, of {form.name}: {fix}"
            )
        source.columns = columns
        if not self._is_watching:
            self._hash = source.hash_files(source.files or [source.path]) + self._columns_text()
        with suppress(NoStoreError), Store(self._home) as store:
            self._find_stored(store)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            if kind and self._begun and not self._is_watching:
                # If this fails too, the next import removes them.
                with suppress(RollbookError), Store(self._home, write=True) as store:
                    for run_id in reversed(self._begun):
                        roll_back_run(store, run_id)

    @property
    def open_run_ids(self) -> list[str]:
        return list(self._writers)

    def has_part(self, name: str, file: Path) -> bool:
        return (name, self.source.hash_part(file)) in self._parts

    def update(self, only_part: str | None = None) -> None:
        """Read the source, or one part of it, and store what is missing."""
        source = self.source
        source.only_part = only_part
        source.infers_success = all(map(_may_infer_success, self._runs.values()))
        try:
            with tempfile.TemporaryFile(buffering=_SPOOL_BUFFER) as spool:
                self._place(stage(source, self.form, spool, self._parts, self._tasks))
                self._write_targets()
        except OSError as error:
            raise RollbookError(
                f"cannot write the episodes to a temporary file ({error.strerror or error}): "
                "free some disk space, or set TMPDIR to another folder"
            ) from error

    def finish(self) -> list[ImportedRun]:
        """End the runs that were written, and report all runs of the source."""
        for run in self._runs.values():
            if self._is_watching and run.status != "finished":  # an earlier watch was killed
                self._open(run, run.model_copy(update={"status": "finished", "error": None}))
        for writer, record in self._writers.values():
            self._finish_run(writer, record)
        self._begun.clear()
        targets = {one.record.run_id: one for top in self._targets for one in _family(top)}
        if not (targets or self._runs):
            return []
        with Store(self._home) as store:
            found = list(filter(None, (_stored_run(store, run_id) for run_id in targets)))
            if self._is_watching:
                tops = filter(None, (_stored_run(store, run.run_id) for run in self._runs.values()))
                found = [run for top in tops for run in runs.with_checkpoints(store, top)]
            return [self._report(store, run, targets.get(run.run_id)) for run in found]

    def _report(self, store: Store, run: Run, target: _Target | None) -> ImportedRun:
        summary = self._summaries.get(run.run_id) or summarize_run(store, run)
        if target and self.source.only_part is None:
            check_run(run, summary, target.staged.header, self.source)
            if not target.is_new:
                check_known_run(store, run, target.record, target.staged, self.source)
        if self._is_watching or not target:
            is_new = (run.parent_run_id or run.run_id) in self._writers
        else:
            is_new = target.is_new
        return ImportedRun.of_stored(store, run, summary, self.source, self.form.name, is_new)

    # Finding what is stored

    def _columns_text(self) -> str:
        """Other columns make another run of the same files, so they follow the hash."""
        return f" {sorted(self._options.columns.items())}" if self._options.columns else ""

    def _find_stored(self, store: Store) -> None:
        """Find the runs of these very files, or else those of their folder before it grew."""
        self._runs = self._indexed_runs(store, [self._hash])
        if not self.form.parts:
            return
        is_same = bool(self._runs)
        self._runs = self._runs or self._indexed_runs(store, source_folders(self.source))
        for top in self._runs.values():
            for run in runs.with_checkpoints(store, top):
                is_whole = run is top or run.status == "finished"
                for part, ids in read_source_parts(store, run.run_id, SOURCE_PART).items():
                    self._parts[part if is_whole else (part[0], "")] = _StoredPart(run, ids)
        if not (is_same or self._is_continued()):
            self._runs, self._parts = {}, {}
        if self._options.dry_run:  # which summarises every part in a store of its own
            self._parts = {}
            return
        for key, run in self._runs.items():
            if run.kind != TRAINING:
                columns = read_columns(store, Selection.of_run(run.run_id), with_terms=False)
                self._tasks[key] = Counter(columns.tasks.tolist())

    def _indexed_runs(self, store: Store, keys: list[str]) -> dict[str | None, Run]:
        found = {}
        for run_id in (run_id for key in keys for run_id in self._index.ids.get(key, ())):
            run = self._finished_import(store, run_id)
            if run and self._options.label in (None, run.label):
                found[run.provenance.get(_KEY)] = run
        return found

    def _finished_import(self, store: Store, run_id: str) -> Run | None:
        """A stored run, unless its import was killed. Such a run is noted, to be removed."""
        run = _stored_run(store, run_id)
        if not (run and _UNFINISHED in run.provenance):
            return run
        if run.status == "running":
            raise InputError(f"another process is importing this as run {run_id}: let it finish")
        self._killed.append(run)
        return None

    def _is_continued(self) -> bool:
        """Whether the folder is or was watched, or has only gained parts since its import."""
        provenance = next((run.provenance for run in self._runs.values()), {})
        if provenance.get(_FORMAT) != self.form.name:
            return False
        if self._is_watching:
            return True
        if str(provenance.get(_HASH))[_HASH_LENGTH:] != self._columns_text():
            return False
        if provenance.get(_WATCHED):
            return True
        files = self.form.load(self.form.parts)(self.source).parts
        current = {(name, self.source.hash_part(file)) for name, file in files.items()}
        return bool(self._parts) and all(part in current or not part[1] for part in self._parts)

    def _place(self, staged: list[StagedRun]) -> None:
        """Match each staged run with its stored run, or else give it an id."""
        targets: dict[RunHeader | None, _Target] = {}
        with ExitStack() as stack:
            store = None
            with suppress(NoStoreError):
                store = stack.enter_context(Store(self._home))
            for one in staged:
                parent = targets.get(one.header.parent)
                target = targets[one.header] = self._target(store, one, parent)
                if parent:
                    parent.checkpoints.append(target)
            self._targets = [one for one in targets.values() if not one.staged.header.parent]
            for top in self._targets:
                if store and top.stored and self.form.parts and not self._is_whole(top.stored):
                    top.is_extended = (
                        any(one.staged.entries for one in _family(top))
                        or top.stored.status != "finished"
                        or bool(self._new_metrics(store, top))
                    )

    def _is_whole(self, run: Run) -> bool:
        return bool(self._hash) and run.provenance.get(_HASH) == self._hash

    def _target(self, store: Store | None, staged: StagedRun, parent: _Target | None) -> _Target:
        header, options = staged.header, self._options
        record = complete_run(
            header, self.source, self._provenance(header), options.label, options.env
        )
        record.tags = record.tags | dict(options.tags)
        record.parent_run_id = parent.record.run_id if parent else None
        if parent and not header.is_export:
            record.label = (parent.stored or parent.record).label
            record.run_id = short_id(record.parent_run_id, record.checkpoint_step)
        elif not header.is_export:
            record.run_id = short_id(self._hash or record.run_id, header.key)
        stored = self._match(store, staged, record, parent) if store else None
        while store and not stored and self._finished_import(store, record.run_id):
            record.run_id = short_id(record.run_id, record.label)
        if stored:
            record.run_id = stored.run_id
        return _Target(staged, record, stored)

    def _match(
        self, store: Store, staged: StagedRun, record: Run, parent: _Target | None
    ) -> Run | None:
        header = staged.header
        if parent and not header.is_export:
            if not parent.stored or (staged.entries and not self._is_whole(parent.stored)):
                return None
            siblings = runs.list_checkpoints(store, parent.stored)
            same = (run for run in siblings if run.checkpoint_step == record.checkpoint_step)
            return next((run for run in same if self._finished_import(store, run.run_id)), None)
        if not header.is_export and header.key in self._runs:
            return _stored_run(store, self._runs[header.key].run_id)
        # A file that Rollbook wrote names its run. A copy's id also depends on the copy's label.
        for run_id in (header.origin_id, record.run_id, short_id(record.run_id, record.label)):
            if run := run_id and self._finished_import(store, run_id):
                if parent and run.parent_run_id == record.parent_run_id:
                    return run
                if not parent and self._options.label in (None, run.label):
                    return run
        return None

    def _provenance(self, header: RunHeader) -> dict[str, Any]:
        provenance: dict[str, Any] = {
            "imported_from": str(self.source.path.absolute()),
            _FORMAT: self.form.name,
            _HASH: self._hash,
        }
        if header.key:
            provenance[_KEY] = header.key
        if self.form.parts:
            provenance[_FOLDERS] = source_folders(self.source)
        if self._is_watching:
            provenance[_WATCHED] = True
        return provenance

    # Writing

    def _write_targets(self) -> None:
        targets = [one for top in self._targets for one in _family(top)]
        known = [one.stored for one in targets if one.stored]
        if self._options.dry_run:
            if any(one.is_new for one in targets):  # summaries are computed from a store
                self._home = Home(Path(self._stack.enter_context(tempfile.TemporaryDirectory())))
                for top in self._targets:
                    self._write(top, is_copy=True)
            return
        if self._killed or (known and self._options.tags):
            with Store(self._home, write=True) as store:
                while self._killed:
                    roll_back_run(store, self._killed.pop().run_id)
                tag_runs(store, known, self._options.tags)
        for top in self._targets:
            self._write(top)

    def _write(self, target: _Target, is_copy: bool = False) -> None:
        """A parent stays open until `finish`, so one that is finished has all its checkpoints."""
        header, writer = target.staged.header, None
        if is_copy or target.is_new:
            writer = self._open(None if is_copy else target.stored, target.record)
            for start in range(
                0, len(new := self._new_metrics(writer.store, target)), _METRICS_AT_ONCE
            ):
                writer.log_metrics(new[start : start + _METRICS_AT_ONCE])
            self._metrics[writer.run.run_id] |= {(m.name, m.step): repr(m.value) for m in new}
            self._add_episodes(writer, target.staged)
            if writer.run.kind == TRAINING and not header.is_export:
                _log_curves(writer, target.staged)
        for checkpoint in target.checkpoints:
            self._write(checkpoint, is_copy)
        if writer and header.parent:
            with self._writers.pop(writer.run.run_id)[0].store:
                # An exported parent already has its checkpoints' metrics.
                has_them = header.is_export and target.record.parent_run_id in self._writers
                self._finish_run(writer, target.record, update_parent=not has_them)
        elif writer and self.form.parts:
            _follow_success_rule(writer, target.record, self._summaries)
            self._runs[header.key] = writer.run

    def _open(self, stored: Run | None, record: Run) -> RunWriter:
        """Begin a run, or reopen a stored one. Until it is finished, it has no source's hash."""
        if record.run_id in self._writers:
            writer = self._writers[record.run_id][0]
        else:
            marks = {} if self._is_watching else {_UNFINISHED: True}
            opening = {"status": "running", "error": None, "finished_at": None}
            run = stored or record.model_copy(
                update=opening | {"provenance": record.provenance | marks}
            )
            writer = RunWriter(run, self._home, reopen=bool(stored), imported=True)
            self._stack.enter_context(writer)
            if not stored:
                self._begun.append(run.run_id)
        if stored:
            folders = sorted({*stored.provenance[_FOLDERS], *record.provenance[_FOLDERS]})
            provenance = writer.run.provenance | {_HASH: "", _FOLDERS: folders}
            if self._is_watching:
                provenance[_WATCHED] = True
            writer.run = runs.update_run(writer.store, writer.run, provenance=provenance)
        self._writers[record.run_id] = writer, record
        return writer

    def _new_metrics(self, store: Store, target: _Target) -> list[Metric]:
        if (run_id := target.record.run_id) not in self._metrics:
            stored = runs.read_metrics(store, run_id)
            self._metrics[run_id] = {(m.name, m.step): repr(m.value) for m in stored}
        known = self._metrics[run_id]  # as text, so that NaN equals itself
        return [
            m for m in target.staged.header.metrics if known.get((m.name, m.step)) != repr(m.value)
        ]

    def _add_episodes(self, writer: RunWriter, staged: StagedRun) -> None:
        names = {part[0] for _, _, part in staged.entries if part}
        for old in [part for part in self._parts if part[0] in names]:
            run, ids = self._parts.pop(old)
            log.warning("%s was written again, and replaces what run %s had", old[0], run.run_id)
            if run.parent_run_id:
                abandon_evaluation(writer.store, run, "replaced by a newer dump")
            else:
                supersede_episodes(writer.store, ids)
        title, done = one_line(f"Storing {self.source.name}", 40), 0
        with tqdm(None, title, len(staged.entries), False, unit="episode", disable=None) as bar:
            for batch in staged.batches():
                # Parts arrive in any order, so only a whole file's episodes have positions.
                numbered = list(enumerate(batch, done))
                ids = writer.add([(None if part else at, one) for at, (part, one) in numbered])
                notes = []
                for episode_id, (at, (part, _)) in zip(ids, numbered, strict=True):
                    notes += [(episode_id, one) for one in staged.header.annotations.get(at, ())]
                    if part:
                        self._parts.setdefault(part, _StoredPart(writer.run, []))[1].append(
                            episode_id
                        )
                add_annotations(writer.store, notes)
                done += len(batch)
                bar.update(len(batch))
        if names and writer.run.kind != TRAINING and not staged.header.parent:
            self._tasks.setdefault(staged.header.key, Counter()).update(staged.tasks())

    def _finish_run(self, writer: RunWriter, record: Run, update_parent: bool = True) -> None:
        provenance = {k: v for k, v in writer.run.provenance.items() if k != _UNFINISHED}
        ending = record.model_dump(include={"status", "error", "finished_at"})
        if self._is_watching:
            ending["finished_at"] = now()
        elif self.form.parts:
            provenance[_HASH] = self._hash
        if writer.run.kind == TRAINING and provenance.get(_FORMAT) == self.form.name:
            _check_held_out(writer.store, writer.run)
        run = writer.run.model_copy(update=ending | {"provenance": provenance})
        writer.finish(run, update_parent=update_parent)
        self._summaries[run.run_id] = writer.result.summary
        if not self._options.dry_run:
            self._index.add(run)


def source_folders(source: Source) -> list[str]:
    """The folders by which a growing source is known again, even when it has gained another."""
    within = {file.resolve().parent for file in source.files if file.name[0].isdigit()}
    return sorted(map(str, within or [source.path.resolve()]))


def _family(target: _Target) -> Iterator[_Target]:
    yield target
    for checkpoint in target.checkpoints:
        yield from _family(checkpoint)


def _stored_run(store: Store, run_id: str) -> Run | None:
    with suppress(InputError):
        run, _ = runs.resolve_run(store, run_id)
        return run if run.run_id == run_id else None
    return None


def _log_curves(writer: RunWriter, staged: StagedRun) -> None:
    """Log the metrics of each step's rollouts, as a tracked training does. In a very long training
    a point covers several steps."""
    if not (steps := sorted(staged.train_steps)):
        return
    selection = replace(Selection.for_metrics(writer.run.run_id), train_steps=(steps[0], steps[-1]))
    columns = read_columns(writer.store, selection)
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


def _follow_success_rule(writer: RunWriter, record: Run, summaries: dict[str, Summary]) -> None:
    """Keep one success rule for a whole training: the user's, or none once `acc` is no flag."""
    rule = SuccessRule.parse(writer.run.params.get("success"))
    is_withdrawn = record.params.get("success") == NO_SUCCESS
    if is_withdrawn or (rule and INFERRED_SUCCESS not in writer.run.provenance):
        rule = SuccessRule(None) if is_withdrawn or not rule else rule
        for run in runs.list_checkpoints(writer.store, writer.run):
            changed = apply_rule(writer.store, run, rule, is_inferred=is_withdrawn)
            summaries[run.run_id] = summarize_again(writer.store, changed)
        writer.run = apply_rule(writer.store, writer.run, rule, is_inferred=is_withdrawn)


def _check_held_out(store: Store, training: Run) -> None:
    """Mark the checkpoints that were evaluated on tasks which the training has rollouts of."""

    def tasks(run: Run) -> set[str]:
        return set(read_columns(store, Selection.for_metrics(run.run_id), with_terms=False).tasks)

    checkpoints = runs.list_checkpoints(store, training)
    trained = tasks(training) if checkpoints else set()
    for run in checkpoints:
        if not trained.isdisjoint(tasks(run)):
            runs.update_run(store, run, params=run.params | {"held_out": False})
