"""Finding the files to import under the given paths, and detecting the format of each."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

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
from rollbook.formats.source import Preview, Source
from rollbook.settings import Home

# Within a folder only these are opened, and not weights, images or code.
_EXTENSIONS = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".eval", ".parquet", ".traj"}
_CONSOLE_EXTENSIONS = {".log", ".out"}
_JSON_START = re.compile(r'(\[\s*)?\{\s*"')
_OPENING_CHARACTERS = 4096
_RECORDS_TRIED = 50
_SEE_HELP = "'rollbook import --help' lists the formats"

log = logging.getLogger("rollbook")


class _UnknownFormatError(Exception):
    """The file is not damaged, but is in no supported format. The message says why."""


@dataclass
class Search:
    skip_bad: bool
    home: Path
    """Not searched, since its files belong to runs that are already stored."""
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
            elif path.name != "metadata.json":  # which is read with the results beside it
                self.passed_over.append(path)
        except DamagedError as error:
            if trl.run_of(path) != path:  # or else its training would silently be incomplete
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
