"""The two shapes of a JSON file: a series of records, and one object with a long list in it."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from rollbook.files.json_scanner import (
    MAX_RECORD,
    Scanner,
    is_cut_short,
    parse,
    too_large,
    unreadable,
)
from rollbook.files.text import MARK, DamagedError, open_text

Placed = tuple[str, Any]
"""A value, after the file and line that it came from."""
_OPTION = "the path"
_GLANCE = 4096


class TornError(DamagedError):
    """The last line stops halfway, as a crash leaves it."""


def read_records(path: Path) -> Iterator[Placed]:
    """The values of JSON Lines, of one JSON list, or of indented objects one after another.

    A line that cannot be read gives a `DamagedError` as its value. Damage that leaves no way to
    go on is raised.
    """
    with open_text(path, _OPTION) as file:
        opening = file.read(_GLANCE).lstrip(f"{MARK} \t\n")
    with open_text(path, _OPTION) as file:
        if not opening.startswith(("[", "{\n ", "{\n\t", '{\n"')):
            yield from _parsed_lines(path, file)
            return
        scanner = Scanner(path, file)
        while first := scanner.peek():
            yield from scanner.items() if first == "[" else [(scanner.place(), scanner.value())]


def bounded_lines(path: Path, file: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), start=1):
        if len(line) > MAX_RECORD:
            raise too_large(f"{path}, line {number}")
        yield line.lstrip(MARK)


def _parsed_lines(path: Path, file: IO[str]) -> Iterator[Placed]:
    cut: tuple[str, str] | None = None  # torn if nothing follows it, and otherwise damaged
    for number, line in enumerate(bounded_lines(path, file), start=1):
        if not (text := line.strip()):
            continue
        if cut:
            yield cut[0], DamagedError(cut[1])
        place, cut = f"{path}, line {number}", None
        try:
            value, end = parse(text)
            if text[end:] not in ("", ","):
                raise json.JSONDecodeError("more follows the first value", text, end)
        except json.JSONDecodeError as error:
            stops_within_word = text[error.pos :].lstrip("-.").isalpha() and text.startswith("{")
            if is_cut_short(error) or stops_within_word or _is_unfinished(line):
                cut = place, unreadable(place, error)
                continue
            value = DamagedError(unreadable(place, error))
        yield place, value
    if cut:
        yield cut[0], TornError(cut[1])


def _is_unfinished(line: str) -> bool:
    return not line.endswith(("\n", "}"))


@dataclass
class Document:
    """A file that begins with a JSON object."""

    path: Path
    members: dict[str, Any] = field(default_factory=dict)
    """Of each long list, only the first item."""
    damage: DamagedError | None = None
    """What ended the reading early. `members` are then those that came before it."""

    def items(self, key: str) -> Iterator[Placed]:
        """Read one of the long lists again, as far as it is sound."""
        if not self.members.get(key):
            return
        if not isinstance(self.members[key], list):
            raise DamagedError(f"{self.path} has no list under {key!r}")
        with open_text(self.path, _OPTION) as file:
            scanner = Scanner(self.path, file)
            try:
                for name in scanner.keys():  # noqa: SIM118
                    if name == key:
                        yield from scanner.items()
                        return
                    _skim(scanner)
            except DamagedError:
                if not self.damage:  # or else the caller has heard of it
                    raise


def read_document(path: Path, long_lists: Collection[str]) -> Document:
    """The first object of a file, which has no members if the file begins with anything else."""
    document = Document(path)
    try:
        with open_text(path, _OPTION) as file:
            scanner = Scanner(path, file)
            if scanner.peek() != "{":
                return document
            for key in scanner.keys():  # noqa: SIM118
                if key in long_lists and scanner.peek() == "[":
                    first = document.members[key] = []
                    for _, item in scanner.items():
                        first[:] = first or [item]
                else:
                    document.members[key] = scanner.value()
            if scanner.peek():
                raise scanner.unexpected("nothing after the first object")
    except DamagedError as error:
        document.damage = error
    return document


def _skim(scanner: Scanner) -> None:
    if scanner.peek() == "[":
        for _ in scanner.items():
            pass
    else:
        scanner.value()
