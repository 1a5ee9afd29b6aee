"""Finding the sources to import, and reading each to its end before anything is stored.

The episodes wait in a temporary file, ready for the store, so that an error anywhere in the source
leaves the store untouched.
"""

import logging
import math
import os
import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import entry_points
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from tqdm import tqdm

from rollbook.errors import InputError
from rollbook.files import archives, parquet
from rollbook.files.json_files import read_records
from rollbook.files.tables import find_table
from rollbook.files.text import DamagedError, check_compression, open_text, uncompressed_name
from rollbook.formats import (
    CHAT,
    CONSOLE,
    CSV_LOG,
    EVIDENCE,
    FORMATS,
    TRL,
    Format,
    console,
    evidence_folder,
    trl,
)
from rollbook.formats.source import SOURCE_PART, Preview, RunHeader, Source, reading
from rollbook.records.annotation import Annotation
from rollbook.records.episode import Episode, mask_secrets, secrets_of_run
from rollbook.records.run import CHECKPOINT, IMPORTED, LATEST, TRAINING, Run
from rollbook.records.values import plain
from rollbook.redaction import redact, redact_settings, secrets_in_environment
from rollbook.rollout.loading import ENTRY_POINT_GROUP
from rollbook.settings import Home
from rollbook.store.episodes import EncodedEpisode
from rollbook.text import one_line

# Within a folder only these are opened, and not weights, images or code.
_EXTENSIONS = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".eval", ".parquet", ".traj"}
_CONSOLE_EXTENSIONS = {".log", ".out"}
_JSON_START = re.compile(r'(\[\s*)?\{\s*"')
_OPENING_CHARACTERS = 4096
_RECORDS_TRIED = 50
_SEE_HELP = "'rollbook import --help' lists the formats"

log = logging.getLogger("rollbook")
Part = tuple[str, str]
"""The name and the hash of one file of a growing folder: a verl dump, or a Harbor trial."""

_HELD_OUT_SPLITS = ("eval", "evaluation", "val", "valid", "validation", "dev", "test")
# A batch is one transaction, which other writers to the store must wait for.
_BATCH_EPISODES, _BATCH_BYTES = 250, 4 * 2**20


class _UnknownFormatError(Exception):
    """The file is not damaged, but is in no supported format. The message says why."""


@dataclass
class Search:
    skip_bad: bool
    home: Path
    """This folder is not searched, since its files belong to runs that are already stored."""
    with_console_logs: bool = True
    failures: list[str] = field(default_factory=list)
    passed_over: list[Path] = field(default_factory=list)
    """Files in a folder that have a data file's extension but no supported format."""
    _found: dict[Path, tuple[Source, Format]] = field(default_factory=dict)
    _ungrouped: dict[Format, dict[Path, Path]] = field(default_factory=lambda: defaultdict(dict))
    _met: list[Path] = field(default_factory=list)
    """The files that had a format, in the order in which they were met."""

    def add(self, path: Path) -> None:
        before = len(self._met) + len(self.failures)
        if os.path.isdir(path):  # noqa: PTH112, which unlike Path's never raises
            self._add_folder(path)
            if len(self._met) + len(self.failures) == before:
                self.failures.append(f"{path} contains nothing to import: {_SEE_HELP}")
        elif os.path.isfile(path):  # noqa: PTH113
            self._add_file(path, is_named=True)
        else:
            problem = "is a pipe or a device" if os.path.exists(path) else "does not exist"  # noqa: PTH110
            self.failures.append(f"{path} {problem}: give a file or a folder")

    def sources(self) -> list[tuple[Source, Format]]:
        found = list(self._found.values())
        for form, files in self._ungrouped.items():
            for path, own in form.load(form.group)(list(files.values())):
                found.append((Source(path, self.skip_bad, own), form))
        order = {path: index for index, path in reversed(list(enumerate(self._met)))}
        found.sort(
            key=lambda one: min(order.get(p, len(self._met)) for p in one[0].files or [one[0].path])
        )
        folders = defaultdict(set)
        for source, _ in found:
            folders[source.name].add(source.path.resolve().parent)
        for source, _ in found:
            source.is_name_shared = len(folders[source.name]) > 1
        return found

    def _add_folder(self, top: Path) -> None:
        def report(error: OSError) -> None:
            self.failures.append(f"cannot read {error.filename} ({error.strerror}): check the path")

        for name, folders, names in os.walk(top, onerror=report):
            folder = Path(name)
            if self._is_claimed(folder):
                folders.clear()
                continue
            folders[:] = [p.name for p in _visible(folder, folders) if p.resolve() != self.home]
            files = _with_extension(_visible(folder, names), _EXTENSIONS)
            if members := evidence_folder.members(files):
                self._add_to_run(folder, members, EVIDENCE)
            for path in files:
                if path not in members:
                    self._add_file(path, is_named=False)
            for path in _with_extension(_visible(folder, names), _CONSOLE_EXTENSIONS):
                with suppress(InputError):  # most logs are of something else
                    if self.with_console_logs and console.is_training_log(path):
                        self._add_source(Source(path, self.skip_bad), CONSOLE)

    def _is_claimed(self, folder: Path) -> bool:
        for form in (form for form in FORMATS if form.claim):
            if files := form.load(form.claim)(folder):
                self._add_to_run(folder, files, form)
                return True
        return False

    def _add_file(self, path: Path, *, is_named: bool) -> None:
        source = Source(path, self.skip_bad)
        try:
            form = _detect(source)
        except _UnknownFormatError as reason:
            if is_named:
                self.failures.append(f"{path} cannot be imported ({reason}): {_SEE_HELP}")
            elif path.name != "metadata.json":  # that file is read with the results beside it
                self.passed_over.append(path)
        except DamagedError as error:
            if trl.run_of(path) != path:  # skipping it would leave its training incomplete
                self._add_to_run(trl.run_of(path), [path], TRL)
            elif self.skip_bad and not is_named:
                log.warning("%s: the file was skipped", error)
            else:
                self.failures.append(f"{error}: fix it, or copy the file again")
        except InputError as error:
            self.failures.append(str(error))
        else:
            if form is TRL:
                self._add_to_run(trl.run_of(path), [path], TRL)
            elif form.group:
                self._met.append(path)
                self._ungrouped[form].setdefault(path.resolve(), path)
            else:
                self._add_source(source, form)

    def _add_source(self, source: Source, form: Format) -> None:
        self._met.append(source.path)
        self._found.setdefault(source.path.resolve(), (source, form))

    def _add_to_run(self, folder: Path, files: list[Path], form: Format) -> None:
        """Add files to a source that is made of several."""
        self._met += files
        key = folder.resolve() / form.name  # one folder can hold a source of each format
        source, _ = self._found.setdefault(key, (Source(folder, self.skip_bad), form))
        known = {path.resolve() for path in source.files}
        source.files += [path for path in files if path.resolve() not in known]


def find_sources(
    paths: Iterable[Path], home: Home, skip_bad: bool, with_console_logs: bool = True
) -> Search:
    search = Search(skip_bad, home.path, with_console_logs)
    for path in paths:
        search.add(path)
    return search


def _visible(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    return (folder / name for name in sorted(names) if not name.startswith("."))


def _with_extension(paths: Iterable[Path], extensions: set[str]) -> list[Path]:
    named = (path for path in paths if Path(uncompressed_name(path)).suffix.lower() in extensions)
    return [path for path in named if path.is_file()]


def _detect(source: Source) -> Format:
    """A file's format, from its content alone."""
    path = source.path
    if archives.is_archive(path):
        with archives.open_archive(path) as archive:
            form = _match(Preview(archive_names=archive.names))
        reason = "it is a zip archive but not an Inspect log; unzip it, or save it as CSV"
    elif parquet.is_parquet(path):
        form = _match_table(parquet.columns(path))
        reason = "a Parquet table needs TRL's columns step, prompt and completion"
    else:
        check_compression(path)
        with open_text(path, "the path") as file:
            opening = file.read(_OPENING_CHARACTERS).lstrip("\ufeff \t\n")
        is_json = opening.startswith(("{", "[")) or "\n{" in opening  # line 1 may be damaged
        if "\0" in opening and not is_json:
            raise _UnknownFormatError("it is not text")
        table = None if opening.startswith("{") else find_table(path)
        if table and (form := _match_table(set(table.columns))):
            return form
        if not _JSON_START.match(opening) and console.is_training_log(path):
            return CONSOLE
        if table:
            return CSV_LOG
        form = _match_json(source) if is_json else None
        reason = "it is not JSON, a trainer's console output or a table with a step column"
        reason = reason if opening else "it is empty"
    if form is None:
        raise _UnknownFormatError(reason)
    return form


def _match(preview: Preview) -> Format | None:
    return next((form for form in FORMATS if form.detect and form.load(form.detect)(preview)), None)


def _match_table(columns: set[str]) -> Format | None:
    if {"task", "total_reward"} <= columns:  # Rollbook's own table, which would be misread
        raise _UnknownFormatError("it is a table of episodes; export the run with --format jsonl")
    return _match(Preview(columns=columns))


def _match_json(source: Source) -> Format:
    if form := _match(Preview(document=source.document.members, name=source.path.name)):
        return form
    damage = form = None
    try:
        for _, record in islice(read_records(source.path), _RECORDS_TRIED):
            form = (isinstance(record, dict) and _match(Preview(record=record))) or form
            if form and form is not CHAT:  # other formats can have `messages` too
                return form
            damage = damage or (record if isinstance(record, DamagedError) else None)
    except DamagedError as error:
        damage = damage or error
    if {"target_spec", "prompt"} <= source.document.members.keys():
        raise _UnknownFormatError("it is a prompt, and contains no episodes")
    if form:
        return form
    if damage:
        raise damage
    raise _UnknownFormatError(
        "an episode needs messages, or else a task or a seed and a reward or steps"
    )


class StagedEpisode(NamedTuple):
    part: Part | None
    episode: EncodedEpisode
    annotations: list[Annotation]


class StagedRun:
    """A run that has been read but not stored."""

    def __init__(
        self, header: RunHeader, spool: IO[bytes], stored_tasks: Mapping[str, int]
    ) -> None:
        """`stored_tasks` counts each task's stored episodes, so that sample numbers continue from
        it."""
        self.header, self._spool, self._stored_tasks = header, spool, stored_tasks
        self.episode_count, self.error_count, self.reward_sum = 0, 0, 0.0
        self.train_steps: set[int] = set()
        self.entries: list[tuple[int, int, Part | None]] = []
        """For each episode that is to be stored: its offset and size in the spool, and its part."""
        self._samples: Counter[tuple[str | None, int | None, int | None]] = Counter()
        self._secrets = {*secrets_of_run(header.run), *secrets_in_environment()}

    def count(self, episode: Episode) -> None:
        self.episode_count += 1
        if episode.status == "error":
            self.error_count += 1
        elif episode.total_reward and math.isfinite(episode.total_reward):
            self.reward_sum += episode.total_reward

    def add(self, episode: Episode, part: Part | None) -> None:
        if "sample" not in episode.model_fields_set:
            problem = episode.task, episode.seed, episode.train_step
            episode.sample = self._samples[problem] + self._stored_tasks.get(episode.task or "", 0)
            self._samples[problem] += 1
        if episode.error and not self.header.is_export:
            episode.error = redact(episode.error)
        if episode.train_step is not None:
            self.train_steps.add(episode.train_step)
        encoded = EncodedEpisode.of(mask_secrets(episode, self._secrets))
        pickled = pickle.dumps((encoded, self.header.annotations))
        self.entries.append((self._spool.tell(), self._spool.write(pickled), part))

    def tasks(self) -> Iterator[str]:
        """The task of each episode that was given a sample number."""
        return (task or "" for task, _, _ in self._samples.elements())

    def batches(self) -> Iterator[list[StagedEpisode]]:
        """A part is never split between two batches."""
        batch: list[StagedEpisode] = []
        size = 0
        for offset, length, part in self.entries:
            is_full = len(batch) >= _BATCH_EPISODES or size >= _BATCH_BYTES
            if is_full and (part is None or part != batch[-1].part):
                yield batch
                batch, size = [], 0
            self._spool.seek(offset)
            # safe, since this process wrote it
            batch.append(StagedEpisode(part, *pickle.loads(self._spool.read(length))))
            size += length
        if batch:
            yield batch


def stage(
    source: Source,
    form: Format,
    spool: IO[bytes],
    stored_parts: Container[Part] = (),
    stored_tasks: Mapping[str | None, Mapping[str, int]] | None = None,
) -> list[StagedRun]:
    """Read the runs of a source, each before its checkpoints, without the parts that are stored."""
    by_header: dict[RunHeader, StagedRun] = {}
    checkpoints: dict[StagedRun, dict[int, StagedRun]] = {}
    title = one_line(f"Reading {source.name}", 40)
    try:
        with reading(source.path):
            items = form.load(form.read)(source)
            for item in tqdm(items, title, unit="episode", disable=None, leave=False):
                if isinstance(item, RunHeader):
                    tasks = {} if item.parent else (stored_tasks or {}).get(item.key, {})
                    current = by_header.get(item) or StagedRun(item, spool, tasks)
                    by_header[item] = current
                    continue
                target = current
                if (step := _checkpoint_step(target.header, item)) is not None:
                    own = checkpoints.setdefault(target, {})
                    if step not in own:
                        own[step] = StagedRun(RunHeader(target.header.run), spool, {})
                    target = own[step]
                target.count(item)
                part = tuple(item.metadata[SOURCE_PART]) if form.parts else None
                if part not in stored_parts:
                    target.add(item, part)
    except DamagedError as error:
        raise InputError(f"{error}: fix the file and import it again") from error
    staged = [
        run for one in by_header.values() for run in _as_training(one, checkpoints.get(one, {}))
    ]
    if not any(one.episode_count or one.header.metrics or one.header.is_export for one in staged):
        raise InputError(f"{source.path} contains no episodes and no metrics: check the file")
    return staged


def _may_be_training(header: RunHeader) -> bool:
    return header.run.kind == IMPORTED and not (header.is_export or header.parent)


def _checkpoint_step(header: RunHeader, episode: Episode) -> int | None:
    """The step of the checkpoint that an episode evaluates, if its file mixes several."""
    step = episode.metadata.get("checkpoint_step")
    if step is None and episode.split and episode.split.lower() in _HELD_OUT_SPLITS:
        step = episode.train_step
    return step if type(step) is int and 0 <= step < 10**18 and _may_be_training(header) else None


def _as_training(staged: StagedRun, checkpoints: dict[int, StagedRun]) -> list[StagedRun]:
    """Episodes of several steps are a training, and its held-out episodes are its checkpoints."""
    run = staged.header.run
    if len({*staged.train_steps, *checkpoints}) > 1 and _may_be_training(staged.header):
        for step, checkpoint in checkpoints.items():
            own = run.model_copy(update={"kind": CHECKPOINT, "checkpoint_step": step, "params": {}})
            checkpoint.header = RunHeader(own, staged.header.date, parent=staged.header)
        run.kind = TRAINING
        return [staged, *(checkpoints[step] for step in sorted(checkpoints))]
    for other in checkpoints.values():
        staged.entries = sorted(staged.entries + other.entries)
        staged.episode_count += other.episode_count
        staged.error_count += other.error_count
        staged.reward_sum += other.reward_sum
    return [staged]


def complete_run(
    header: RunHeader,
    source: Source,
    provenance: dict[str, Any],
    label: str | None,
    env: str | None,
) -> Run:
    """The run as it is stored. `label` replaces the file's, and `env` is used if it names none."""
    run = header.run
    label, env = label or run.label, env if run.env is None else run.env
    date = header.date
    if date is None:
        modified = max(path.stat().st_mtime for path in source.files or [source.path])
        date = datetime.fromtimestamp(modified, UTC)
    changes: dict[str, Any] = {
        "label": label if label.strip() and label != LATEST else f"imported-{label.strip()}",
        "created_at": date,
        "params": redact_settings(plain(run.params)),
        "env": env and redact(env),
        "policy": run.policy and redact(run.policy),
        "error": run.error and redact(run.error),
    }
    if not header.is_export:
        changes["env_traits"] = run.env_traits.model_copy(update=_traits(env), deep=True)
        changes["provenance"] = run.provenance | provenance
    if run.status == "running":  # it was exported while it ran, or the reader kept the default
        changes["status"] = "interrupted" if header.is_export else "finished"
    if run.finished_at is None and (run.status == "running" or not header.is_export):
        changes["finished_at"] = date
    return run.model_copy(update=changes)


@cache
def _traits(env: str | None) -> dict[str, Any]:
    """What an installed environment declares. A file cannot cause any other code to be loaded."""
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=env) if env else ():
        try:
            environment = entry.load()
            outcomes = environment.outcomes.items()
            return {
                "outcomes": {name: "flag" if of is bool else "number" for name, of in outcomes},
                "lower_is_better": sorted(environment.lower_is_better),
            }
        except Exception:  # it is a factory function, or fails to load; traits are optional
            break
    return {}
