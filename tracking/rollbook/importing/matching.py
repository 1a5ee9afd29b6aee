"""Finding what the store already has of a source.

Content is known by its hash. A file is a source of one part, and its runs keep that hash. In a
folder that a job is still filling, each episode also notes its own part's name and hash.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from rollbook.errors import InputError
from rollbook.formats import Format
from rollbook.formats.source import SOURCE_PART, RunHeader, Source
from rollbook.formats.values import short_id
from rollbook.importing.finding import Part, StagedRun, complete_run
from rollbook.records.run import TRAINING, Run
from rollbook.settings import Home
from rollbook.store import runs
from rollbook.store.database import NoStoreError, Store
from rollbook.store.reader import read_frame
from rollbook.store.selection import Selection
from rollbook.store.training import read_source_parts

# The keys of an imported run's provenance. `UNFINISHED` stays until the run's last write, so that
# the next import can recognise one that was killed.
FORMAT, HASH, KEY, FOLDERS = "format", "source_sha256", "source_key", "source_folders"
WATCHED, UNFINISHED = "watched", "unfinished_import"
_HASH_LENGTH = 64


@dataclass(frozen=True)
class ImportOptions:
    home: Home
    label: str | None
    env: str | None
    tags: Mapping[str, str]
    columns: Mapping[str, str]
    watch: bool
    skip_bad: bool
    dry_run: bool


class ImportIndex:
    """The ids of the imported runs, by their source's hash and by its folders. Oldest first."""

    def __init__(self, home: Home) -> None:
        self.ids: dict[str, list[str]] = defaultdict(list)
        with suppress(NoStoreError), Store(home) as store:
            for run in reversed(runs.list_runs(store)):
                self.add(run)

    def add(self, run: Run) -> None:
        if FORMAT in run.provenance and not run.parent_run_id:
            for key in filter(None, [run.provenance.get(HASH), *run.provenance.get(FOLDERS, ())]):
                self.ids[str(key)].append(run.run_id)


@dataclass
class Target:
    """A staged run, and the run of the store that it belongs to."""

    staged: StagedRun
    record: Run
    """The run as its source describes it, with the id that it has or will have."""
    stored: Run | None
    is_new: bool
    """Whether it is missing from the store, or its source now has more."""
    checkpoints: list["Target"] = field(default_factory=list)

    def family(self) -> Iterator["Target"]:
        yield self
        for checkpoint in self.checkpoints:
            yield from checkpoint.family()


class StoredSource:
    """What the store has of one source. The import keeps it current as it writes."""

    def __init__(self, source: Source, form: Format, options: ImportOptions) -> None:
        self.source, self.form, self._options = source, form, options
        # The column mapping is appended to the hash, since another mapping makes another run.
        self._columns = f" {sorted(options.columns.items())}" if options.columns else ""
        files = source.files or [source.path]
        self.hash = "" if options.watch else source.hash_files(files) + self._columns
        self.runs: dict[str | None, Run] = {}
        """The source's stored runs by their keys, without their checkpoints."""
        self.parts: dict[Part, tuple[Run, list[int]]] = {}
        """The run and the episode ids of each part."""
        self.tasks: dict[str | None, Counter[str]] = {}
        """For each run of a growing evaluation, how many episodes each task has."""
        self.killed: list[Run] = []
        """Runs whose import was killed, which must be removed before anything is written."""

    def load(self, store: Store, index: ImportIndex) -> None:
        """Find the runs of these very files, or else those of their folder before it grew."""
        self.runs = self._find_runs(store, index, [self.hash])
        if not self.form.parts:
            return
        is_same = bool(self.runs)
        self.runs = self.runs or self._find_runs(store, index, source_folders(self.source))
        for top in self.runs.values():
            for run in runs.with_checkpoints(store, top):
                is_whole = run is top or run.status == "finished"
                for part, ids in read_source_parts(store, run.run_id, SOURCE_PART).items():
                    self.parts[part if is_whole else (part[0], "")] = run, ids
        if not (is_same or self._is_continued()):
            self.runs, self.parts = {}, {}
        if self._options.dry_run:  # a dry run reads every part into a temporary store
            self.parts = {}
        for key, run in self.runs.items():
            if self.parts and run.kind != TRAINING:
                columns = read_frame(store, Selection.of_run(run.run_id))
                self.tasks[key] = Counter(columns.tasks.tolist())

    def match(self, store: Store | None, staged: list[StagedRun]) -> list[Target]:
        """Match each staged run with its stored run, or else give it an id."""
        targets: dict[RunHeader | None, Target] = {}
        for one in staged:
            parent = targets.get(one.header.parent)
            if parent and parent.stored and parent.stored.kind != parent.record.kind:
                continue  # an earlier release stored these episodes in the parent
            record = self._record(one.header, parent)
            stored = self._stored_as(store, one, record, parent) if store else None
            while store and not stored and self._complete_run(store, record.run_id):
                record.run_id = short_id(record.run_id, record.label)
            record.run_id = stored.run_id if stored else record.run_id
            targets[one.header] = Target(one, record, stored, is_new=stored is None)
            if parent:
                parent.checkpoints.append(targets[one.header])
        return [target for target in targets.values() if not target.staged.header.parent]

    def is_unchanged(self, run: Run) -> bool:
        return bool(self.hash) and run.provenance.get(HASH) == self.hash

    def _find_runs(
        self, store: Store, index: ImportIndex, keys: list[str]
    ) -> dict[str | None, Run]:
        found = {}
        for run_id in (run_id for key in keys for run_id in index.ids.get(key, ())):
            run = self._complete_run(store, run_id)
            if run and self._options.label in (None, run.label):
                found[run.provenance.get(KEY)] = run
        return found

    def _complete_run(self, store: Store, run_id: str) -> Run | None:
        """The run with this id, unless its import was killed."""
        run = stored_run(store, run_id)
        if not (run and UNFINISHED in run.provenance):
            return run
        if run.status == "running":
            raise InputError(f"another process is importing this as run {run_id}: let it finish")
        self.killed.append(run)
        return None

    def _is_continued(self) -> bool:
        """Whether this import extends an earlier one of the same folder.

        It does if either has `--watch`, or if the folder has only gained files.
        """
        provenance = next((run.provenance for run in self.runs.values()), {})
        if provenance.get(FORMAT) != self.form.name:
            return False
        if self._options.watch:
            return True
        if str(provenance.get(HASH))[_HASH_LENGTH:] != self._columns:
            return False
        if provenance.get(WATCHED):
            return True
        files = self.form.load(self.form.parts)(self.source).parts
        current = {(name, self.source.hash_part(file)) for name, file in files.items()}
        return bool(self.parts) and all(part in current or not part[1] for part in self.parts)

    def _record(self, header: RunHeader, parent: Target | None) -> Run:
        source, options = self.source, self._options
        provenance: dict[str, Any] = {"imported_from": str(source.path.absolute())}
        provenance |= {FORMAT: self.form.name, HASH: self.hash}
        if header.key:
            provenance[KEY] = header.key
        if self.form.parts:
            provenance[FOLDERS] = source_folders(source)
        if options.watch:
            provenance[WATCHED] = True
        record = complete_run(header, source, provenance, options.label, options.env)
        record.tags = record.tags | dict(options.tags)
        record.parent_run_id = parent.record.run_id if parent else None
        if parent and not header.is_export:
            record.label = (parent.stored or parent.record).label
            record.run_id = short_id(record.parent_run_id, record.checkpoint_step)
        elif self.hash and not header.is_export:
            record.run_id = short_id(self.hash, header.key)
        return record

    def _stored_as(
        self, store: Store, staged: StagedRun, record: Run, parent: Target | None
    ) -> Run | None:
        header = staged.header
        if parent and not header.is_export:
            if not parent.stored or (staged.entries and not self.is_unchanged(parent.stored)):
                return None
            siblings = runs.list_checkpoints(store, parent.stored)
            same = (run for run in siblings if run.checkpoint_step == record.checkpoint_step)
            return next((run for run in same if self._complete_run(store, run.run_id)), None)
        if not header.is_export and header.key in self.runs:
            return stored_run(store, self.runs[header.key].run_id)
        # A file that Rollbook wrote names its run. A copy's id also depends on the copy's label.
        for run_id in (header.origin_id, record.run_id, short_id(record.run_id, record.label)):
            if run := run_id and self._complete_run(store, run_id):
                if parent and run.parent_run_id == record.parent_run_id:
                    return run
                if not parent and self._options.label in (None, run.label):
                    return run
        return None


def source_folders(source: Source) -> list[str]:
    """The folders that identify a growing source, even after it has gained another."""
    within = {file.resolve().parent for file in source.files if file.name[0].isdigit()}
    return sorted(map(str, within or [source.path.resolve()]))


def stored_run(store: Store, run_id: str) -> Run | None:
    with suppress(InputError):
        run, _ = runs.resolve_run(store, run_id)
        return run if run.run_id == run_id else None
    return None
