"""JSON files: reading them as a stream, and writing JSON that every parser accepts.

Streaming parsers such as ijson refuse NaN, Infinity and big integers, and replace lone surrogates,
all of which Python writes.
"""

import json
import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from rollbook.files.text import (
    BOM,
    MAX_RECORD,
    UNDECODED,
    DamagedError,
    is_undecoded,
    open_text,
    read_lines,
    too_large,
)
from rollbook.files.text import MAX_LINE as MAX_LINE
from rollbook.files.text import Placed as Placed
from rollbook.files.text import TornError as TornError
from rollbook.records.values import plain, replace_leaves

MAX_NESTING = 100
_CHUNK = 2**18
# Longer than any number or constant, so that one which the end of the buffer cuts is noticed.
_MARGIN = 64
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]++|\\.)*+"?|\b(?:True|False|None)\b')
_decode = json.JSONDecoder().raw_decode


def read_records(path: Path) -> Iterator[Placed]:
    """The values of JSON Lines, of one JSON list, or of indented objects one after another.

    A line that cannot be parsed has a `DamagedError` as its value. Damage that hides the rest of
    the file is raised.
    """
    is_lines = has_lines(path)
    with open_text(path) as file:
        if is_lines:
            yield from _parse_lines(path, file)
            return
        stream = _Stream(path, file)
        while first := stream.peek():
            yield from stream.items() if first == "[" else [(stream.place(), stream.value())]


def has_lines(path: Path) -> bool:
    """Whether each record has a line of its own."""
    with open_text(path) as file:
        return not file.read(4096).lstrip(f"{BOM} \t\n").startswith(("[", "{\n ", "{\n\t", '{\n"'))


def _parse_lines(path: Path, file: IO[str]) -> Iterator[Placed]:
    incomplete: tuple[str, str] | None = None  # torn if it is the last line, otherwise damaged
    for number, line in enumerate(read_lines(path, file, MAX_LINE), start=1):
        if not (text := line.strip()):
            continue
        if incomplete:
            yield incomplete[0], DamagedError(incomplete[1])
        place, incomplete = f"{path}, line {number}", None
        try:
            value = _parse_line(text)
        except json.JSONDecodeError as error:
            ends_in_word = text[error.pos :].lstrip("-.").isalpha() and text.startswith("{")
            if _is_incomplete(error) or ends_in_word or not line.endswith(("\n", "}")):
                incomplete = place, invalid_json(place, error.msg)
                continue
            value = DamagedError(invalid_json(place, error.msg))
        yield place, value
    if incomplete:
        yield incomplete[0], TornError(incomplete[1])


def _parse_line(text: str) -> Any:
    try:
        value = from_json(text)  # twice as fast as `json`, which is the fallback
        _check_nesting(value, text.count("{") + text.count("["))
    except (ValueError, TypeError, RecursionError):
        value, end = parse(text)
        if text[end:] not in ("", ","):
            raise json.JSONDecodeError("more follows the first value", text, end) from None
    return value


@dataclass
class Document:
    """A file that begins with a JSON object."""

    path: Path
    members: dict[str, Any] = field(default_factory=dict)
    """Each long list has only its first item here: `items` reads them all."""
    damage: DamagedError | None = None
    """What ended the reading early. `members` are then those that came before it."""

    def items(self, key: str) -> Iterator[Placed]:
        """The items of one long list, up to any damage."""
        if not self.members.get(key):
            return
        if not isinstance(self.members[key], list):
            raise DamagedError(f"{self.path} has no list under {key!r}")
        try:
            with open_text(self.path) as file:
                stream = _Stream(self.path, file)
                for name in stream.names():
                    if name == key:
                        yield from stream.items()
                        return
                    stream.skip()
        except DamagedError:
            if not self.damage:  # otherwise the caller has reported it already
                raise


def read_document(path: Path, long_lists: Collection[str]) -> Document:
    """The first object of a file. It has no members if the file begins with anything else."""
    document = Document(path)
    try:
        with open_text(path) as file:
            stream = _Stream(path, file)
            if stream.peek() != "{":
                return document
            for name in stream.names():
                if name in long_lists and stream.peek() == "[":
                    first = document.members[name] = []
                    for _, item in stream.items():
                        first[:] = first or [item]
                else:
                    document.members[name] = stream.value()
            if stream.peek():
                raise stream.unexpected("nothing after the first object")
    except DamagedError as error:
        document.damage = error
    return document


def parse(text: str, start: int = 0) -> tuple[Any, int]:
    """The value at `start`, and where it ends. Every failure is a JSONDecodeError."""
    try:
        try:
            value, end = _decode(text, start)
        except json.JSONDecodeError as error:
            if not text.startswith(tuple(_PYTHON_CONSTANTS), error.pos):
                raise
            # Each replacement has the same length, so positions stay valid.
            rest = _STRING_OR_CONSTANT.sub(
                lambda m: _PYTHON_CONSTANTS.get(m[0], m[0]), text[start:]
            )
            value, end = _decode(text[:start] + rest, start)
        _check_nesting(value, text.count("{", start, end) + text.count("[", start, end))
        if is_undecoded(text[start:end]):
            raise json.JSONDecodeError(f"it {UNDECODED}", text, start)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        problem = f"it nests deeper than the limit of {MAX_NESTING} levels"
        raise json.JSONDecodeError(problem, text, start) from None
    except ValueError:
        raise json.JSONDecodeError("a number has thousands of digits", text, start) from None
    return value, end


def invalid_json(place: str, reason: str) -> str:
    return f"{place} cannot be read as JSON ({re.sub('( starting)? at$', '', reason)})"


def _is_incomplete(error: json.JSONDecodeError, margin: int = 0) -> bool:
    """Whether more text could have made the value valid."""
    is_near_end = error.pos >= len(error.doc) - margin and "\n" not in error.doc[error.pos :]
    return is_near_end or error.msg.startswith("Unterminated")


def _check_nesting(value: Any, brackets: int) -> None:
    if brackets <= MAX_NESTING:
        return
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (level := [item for item in level if isinstance(item, list | dict)]):
            return
        level = [x for item in level for x in (item.values() if type(item) is dict else item)]
    raise RecursionError


class _Stream:
    """Steps through a file's outer list or object, with one of its values in memory at a time."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._text, self._at, self._line = "", 0, 1

    def place(self) -> str:
        self.peek()
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def value(self) -> Any:
        may_be_number = self.peek() not in '"[{'
        while True:
            try:
                value, end = parse(self._text, self._at)
            except json.JSONDecodeError as error:
                if not (_is_incomplete(error, _MARGIN) and self._read_more()):
                    self._move(error.pos)
                    raise DamagedError(invalid_json(self.place(), error.msg)) from None
            else:
                if not (may_be_number and end > len(self._text) - _MARGIN and self._read_more()):
                    self._move(end)
                    return value

    def skip(self) -> None:
        for _ in self.items() if self.peek() == "[" else [self.value()]:
            pass

    def items(self) -> Iterator[Placed]:
        """The items of the list that comes next."""
        for number, _ in enumerate(self._parts("[", "]"), start=1):
            yield f"{self.place()} (item {number})", self.value()

    def names(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller reads the value after each."""
        for _ in self._parts("{", "}"):
            if self.peek() != '"':
                raise self.unexpected("a name in double quotes")
            name = self.value()
            self._take(":")
            yield name

    def unexpected(self, wanted: str) -> DamagedError:
        reason = f"Expecting {wanted}" if self.peek() else "the file ends too soon"
        return DamagedError(invalid_json(self.place(), reason))

    def _parts(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._take(",")
        self._take(closing)

    def _take(self, wanted: str) -> None:
        if self.peek() != wanted:
            raise self.unexpected(repr(wanted))
        self._at += 1

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        rest, place = self._text[self._at :], f"{self._path}, line {self._line}"
        if len(rest) <= MAX_RECORD:  # doubling keeps the repeated parsing of a long value linear
            more = self._file.read(min(max(_CHUNK, len(rest)), MAX_RECORD + 1 - len(rest)))
        elif "\n" in rest:
            raise too_large(place, MAX_RECORD)
        else:  # a long line is measured before it is parsed, which takes far more time and memory
            more = self._file.readline(MAX_LINE + 1 - len(rest))
            if len(rest) + len(more) > MAX_LINE:
                raise too_large(place, MAX_LINE)
        if more:
            self._text, self._at = rest + more, 0
        return bool(more)


def strict_json(value: Any, *, indent: int | None = None) -> str:
    """Encode a value as ASCII-only JSON, with null in place of NaN and the infinities."""
    try:
        return to_json(value, indent=indent, ensure_ascii=True, inf_nan_mode="null").decode()
    except (PydanticSerializationError, UnicodeError):
        # Python's encoder is many times slower when it indents, but accepts a lone surrogate.
        return json.dumps(replace_leaves(plain(value, str), _finite_or_none), indent=indent)


def _finite_or_none(leaf: Any) -> Any:
    return None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf
