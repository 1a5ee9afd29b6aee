"""From the paths that a user named to the sources that are imported, each whole or not at all."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rollbook.errors import InputError
from rollbook.files.text import DamagedError
from rollbook.formats import evidence_folder, trl
from rollbook.formats.detection import EVIDENCE, TRL, Format, UnknownFormatError, detect
from rollbook.formats.shared.source import Source

# Within a folder, so that weights, pictures and code are not even opened.
_ENDINGS = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".eval", ".parquet"}

log = logging.getLogger("rollbook")


@dataclass
class Search:
    """Finds the sources under some paths."""

    skip_bad: bool
    home: Path
    """Its files are of runs that are stored already."""
    found: dict[Path, tuple[Source, Format]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    passed_over: list[Path] = field(default_factory=list)
    """Files in a folder that have a data file's ending, and are in no format of ours."""
    _hits: int = 0

    def add(self, path: Path) -> None:
        before = self._hits + len(self.failures)
        if os.path.isdir(path):  # noqa: PTH112, which unlike Path's never raises
            for folder, files in self._walk(path):
                self._add_folder(folder, files)
            if self._hits + len(self.failures) == before:
                self.failures.append(
                    f"{path} holds nothing to import: 'rollbook import --help' lists the formats"
                )
        elif os.path.isfile(path):  # noqa: PTH113
            self._add_file(path, is_named=True)
        else:
            problem = "is a pipe or a device" if os.path.exists(path) else "does not exist"  # noqa: PTH110
            self.failures.append(f"{path} {problem}: name a file or a folder")

    def sources(self) -> list[tuple[Source, Format]]:
        folders = defaultdict(set)
        for source, _ in self.found.values():
            folders[source.name].add(source.path.resolve().parent)
        for source, _ in self.found.values():
            source.has_namesake = len(folders[source.name]) > 1
        return list(self.found.values())

    def _walk(self, top: Path) -> Iterator[tuple[Path, list[Path]]]:
        def refuse(error: OSError) -> None:
            self.failures.append(f"cannot read {error.filename} ({error.strerror}): check the path")

        for name, folders, files in os.walk(top, onerror=refuse):
            folder = Path(name)
            visible = (one for one in sorted(folders) if not one.startswith("."))
            folders[:] = [one for one in visible if (folder / one).resolve() != self.home]
            paths = (folder / one for one in sorted(files) if not one.startswith("."))
            yield folder, [path for path in paths if _is_data(path)]

    def _add_folder(self, folder: Path, files: Sequence[Path]) -> None:
        members = evidence_folder.members(files)
        if members:
            self._note(folder, members, EVIDENCE)
        for path in files:
            if path not in members:
                self._add_file(path, is_named=False)

    def _add_file(self, path: Path, *, is_named: bool) -> None:
        source = Source(path, self.skip_bad)
        try:
            found = detect(source)
        except UnknownFormatError as error:
            if is_named:
                self.failures.append(str(error))
            elif path.name != "metadata.json":  # which is read with the results beside it
                self.passed_over.append(path)
        except DamagedError as error:
            if trl.run_of(path) != path:  # the training must not come in without it unnoticed
                self._note(trl.run_of(path), [path], TRL)
            elif self.skip_bad and not is_named:
                log.warning("%s: the file is skipped", error)
            else:
                self.failures.append(f"{error}: mend it, or copy the file again")
        except InputError as error:
            self.failures.append(str(error))
        else:
            if found is TRL:
                self._note(trl.run_of(path), [path], TRL)
            else:
                self._hits += 1
                self.found.setdefault(path.resolve(), (source, found))

    def _note(self, place: Path, files: list[Path], found: Format) -> None:
        self._hits += 1
        key = place.resolve() / found.name  # one folder can hold a source of each format
        source, _ = self.found.setdefault(key, (Source(place, self.skip_bad), found))
        known = {path.resolve() for path in source.files}
        source.files += [path for path in files if path.resolve() not in known]


def _is_data(path: Path) -> bool:
    return Path(path.name.lower().removesuffix(".gz")).suffix in _ENDINGS and path.is_file()
