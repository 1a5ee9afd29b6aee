"""Keeping stored runs equal to a folder that another program is still filling.

Each episode notes the part of the folder that it came from, and that part's hash. A part is stored
in one transaction, so the store alone says what is missing or outdated, whenever this was stopped.
"""

import logging
import tempfile
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import cast

from rollbook.errors import InputError
from rollbook.formats import Format
from rollbook.formats.hashing import part_hash
from rollbook.formats.source import SOURCE_PART, Progress, Source
from rollbook.importing.options import ImportOptions
from rollbook.importing.results import ImportedRun
from rollbook.importing.staging import (
    FOLDERS,
    FORMAT,
    KEY,
    SOURCE_HASH,
    Staged,
    runs_to_store,
    source_folders,
    stage,
)
from rollbook.records.run import TRAIN_SPLIT, TRAINING, Run, new_run, now
from rollbook.runs.writer import RunWriter
from rollbook.store import runs
from rollbook.store.database import NoStoreError, Store
from rollbook.store.episodes import supersede_episodes
from rollbook.store.reader import read_columns
from rollbook.store.selection import Selection
from rollbook.store.training import (
    abandon_evaluation,
    count_trained_tasks,
    read_source_parts,
)

_WATCHED = "watched"

log = logging.getLogger("rollbook")


class Follower:
    """The runs of one source."""

    def __init__(self, options: ImportOptions, form: Format, *, is_watching: bool = False) -> None:
        self._home, self._options, self._form = options.home, options, form
        self._is_watching = is_watching
        self._runs: dict[str | None, Run] = {}
        self._writers: dict[str | None, RunWriter] = {}
        self._hashes: dict[str, str] = {}
        self._stored: dict[str, list[tuple[Run, list[int]]]] = defaultdict(list)
        self._samples: dict[str, Counter[str | None]] = {}
        self._stack = ExitStack()

    @property
    def open_runs(self) -> list[Run]:
        return [writer.run for writer in self._writers.values()]

    def can_continue(self, source: Source) -> bool:
        """For a plain import: whether the folder was watched, or has only grown since its
        import."""
        self.find_stored(source)
        if not self._runs or source.columns:
            return False
        provenance = next(iter(self._runs.values())).provenance
        if provenance.get(_WATCHED):
            return True
        parts, _, logs = self._progress(source)
        hashes = {name: part_hash(file) for name, file in parts.items() if name not in logs}
        has_grown = len(hashes) > len(self._hashes) or not provenance.get(SOURCE_HASH)
        return self._hashes.items() <= hashes.items() and has_grown

    def find_stored(self, source: Source) -> None:
        folders = set(source_folders(source))
        with suppress(NoStoreError), Store(self._home) as store:
            for run in runs.list_runs(store):
                is_same = run.provenance.get(FORMAT) == self._form.name and not run.parent_run_id
                is_here = folders.intersection(run.provenance.get(FOLDERS, ()))
                if is_same and is_here and self._options.label in (None, run.label):
                    self._runs.setdefault(run.provenance.get(KEY), run)
            for run in (
                one for top in self._runs.values() for one in runs.with_checkpoints(store, top)
            ):
                for (name, digest), ids in read_source_parts(
                    store, run.run_id, SOURCE_PART
                ).items():
                    # A checkpoint that was being stored at a kill is stored again.
                    is_whole = not run.parent_run_id or run.status == "finished"
                    self._hashes[name] = digest if is_whole else ""
                    self._stored[name].append((run, ids))

    def catch_up(self, source: Source) -> None:
        for name, file in self._progress(source).parts.items():
            self.take(source, name, file)

    def take(self, source: Source, name: str, file: Path) -> bool:
        """Store a part, unless it is stored as it now is. Returns whether anything changed."""
        if self._hashes.get(name) == (digest := part_hash(file)):
            return False
        part = replace(source, parts=[name])
        with tempfile.TemporaryFile() as spool:
            try:
                staged = stage(part, self._form, spool, lambda: None)
            except InputError as error:
                if not self._is_watching:
                    raise
                log.warning("%s is left out until it changes: %s", name, error)
                return False
            records = runs_to_store(
                staged, part, self._form, self._options.label, self._options.env
            )
            writer = self._writer(records[0][1])
            self._withdraw(writer, name)
            for one, run in records:
                self._store(writer, name, one, run)
        self._hashes[name] = digest
        return True

    def finish(self, source: Source) -> list[ImportedRun]:
        found = []
        for key, run in list(self._runs.items()):
            is_new = key in self._writers or run.status != "finished"
            if is_new:
                writer = self._writer(run)
                self._check_held_out(writer)
                ending = {"status": "finished", "error": None, "finished_at": now()}
                writer.finish(writer.run.model_copy(update=ending))
            with Store(self._home) as store:
                own = runs.with_checkpoints(store, runs.find_run(store, run.run_id))
                found += [
                    ImportedRun.of_stored(store, one, source, self._form.name, is_new)
                    for one in own
                ]
        return found

    def close(self) -> None:
        self._stack.close()

    def _progress(self, source: Source) -> Progress:
        return cast(Progress, self._form.load(self._form.parts)(source))

    def _writer(self, run: Run) -> RunWriter:
        if (key := run.provenance.get(KEY)) not in self._writers:
            fresh = {"run_id": new_run("-", "-").run_id, "status": "running", "finished_at": None}
            known = self._runs.get(key)
            record = known or run.model_copy(update=fresh | {"tags": dict(self._options.tags)})
            writer = RunWriter(record, self._home, reopen=bool(known), imported=True)
            self._writers[key] = self._stack.enter_context(writer)
        writer = self._writers[key]
        folders = sorted({*writer.run.provenance[FOLDERS], *run.provenance[FOLDERS]})
        provenance = writer.run.provenance | {SOURCE_HASH: "", FOLDERS: folders}
        provenance |= {_WATCHED: True} if self._is_watching else {}
        if provenance != writer.run.provenance:
            writer.run = runs.update_run(writer.store, writer.run, provenance=provenance)
        self._runs[key] = writer.run
        return writer

    def _withdraw(self, writer: RunWriter, name: str) -> None:
        for run, ids in self._stored.pop(name, ()):
            log.warning("%s was written again, and replaces what run %s had", name, run.run_id)
            self._samples.pop(run.run_id, None)
            if run.parent_run_id:
                abandon_evaluation(writer.store, run, "replaced by a newer dump")
            else:
                supersede_episodes(writer.store, ids)

    def _store(self, writer: RunWriter, name: str, staged: Staged, run: Run) -> None:
        episodes, parent = list(staged.episodes()), writer.run
        if staged.draft.parent:
            own = {"run_id": new_run("-", "-").run_id, "parent_run_id": parent.run_id}
            run = run.model_copy(update=own | {"label": parent.label})
            unfinished = run.model_copy(update={"status": "running", "finished_at": None})
            with RunWriter(unfinished, self._home, imported=True) as child:
                self._stored[name].append((run, child.add([(None, one) for one in episodes])))
                child.finish(run)
            return
        is_log = staged.draft.metrics and not episodes
        known = set(runs.read_metrics(writer.store, parent.run_id)) if is_log else ()
        if metrics := [metric for metric in staged.draft.metrics if metric not in known]:
            writer.log_metrics(metrics)
        if parent.kind != TRAINING:  # a task's trials arrive one by one
            if parent.run_id not in self._samples:
                columns = read_columns(writer.store, Selection.of_run(parent.run_id))
                self._samples[parent.run_id] = Counter(columns.tasks.tolist())
            for episode in episodes:
                episode.sample = self._samples[parent.run_id][episode.task]
                self._samples[parent.run_id][episode.task] += 1
        if episodes:
            self._stored[name].append((parent, writer.add([(None, one) for one in episodes])))

    def _check_held_out(self, writer: RunWriter) -> None:
        store, training = writer.store, writer.run
        for child in runs.list_checkpoints(store, training):
            if count_trained_tasks(store, training.run_id, child.run_id, TRAIN_SPLIT):
                runs.update_run(store, child, params=child.params | {"held_out": False})
