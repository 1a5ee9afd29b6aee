"""JSON text of any length, read one value at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from rollbook.errors import InputError
from rollbook.files.text import DamagedError

MAX_RECORD = 64 * 2**20
"""Characters in one record: a line, a row, or an item of a list."""
MAX_NESTING = 100
_CHUNK = 2**18
# Longer than any number or constant, so that one which the buffer cut short is seen as such.
_MARGIN = 64
_SPACE = re.compile(r"[\s\ufeff]*")
_PYTHONS = {"True": "true", "False": "false", "None": "null"}
_TEXT_OR_PYTHONS = re.compile(r'"(?:[^"\\]++|\\.)*+"?|\b(?:True|False|None)\b')
_decode = json.JSONDecoder().raw_decode


def too_large(place: str) -> InputError:
    return InputError(
        f"{place} is over {MAX_RECORD // 2**20} MB, the limit for one record: shorten or remove it"
    )


def parse(text: str, start: int = 0) -> tuple[Any, int]:
    """The value at `start`, and where it ends. Whatever is wrong is a JSONDecodeError."""
    try:
        try:
            value, end = _decode(text, start)
        except json.JSONDecodeError as error:
            if not text.startswith(tuple(_PYTHONS), error.pos):
                raise
            # Each keeps its length, so positions still hold.
            mended = _TEXT_OR_PYTHONS.sub(lambda m: _PYTHONS.get(m[0], m[0]), text[start:])
            value, end = _decode(text[:start] + mended, start)
        may_be_deep = text.count("{", start, end) + text.count("[", start, end) > MAX_NESTING
        if may_be_deep and _is_too_deep(value):
            raise RecursionError
    except json.JSONDecodeError:
        raise
    except RecursionError:
        problem = f"it nests deeper than the limit of {MAX_NESTING} levels"
        raise json.JSONDecodeError(problem, text, start) from None
    except ValueError:
        raise json.JSONDecodeError("a number has thousands of digits", text, start) from None
    return value, end


def is_cut_short(error: json.JSONDecodeError, margin: int = 0) -> bool:
    """Whether more text could have made it whole."""
    return error.msg.startswith("Unterminated") or error.pos >= len(error.doc) - margin


def unreadable(place: str, error: json.JSONDecodeError) -> str:
    reason = error.msg.removesuffix(" at").removesuffix(" starting")
    return f"{place} cannot be read as JSON ({reason})"


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, list | dict)]
        if not level:
            return False
        level = [x for item in level for x in (item.values() if type(item) is dict else item)]
    return True


class Scanner:
    """Walks through a file's lists and objects, with only one of their values in memory."""

    def __init__(self, path: Path, file: IO[str]) -> None:
        self._path, self._file = path, file
        self._text, self._at, self._line = "", 0, 1
        self._is_all_read = False

    def place(self) -> str:
        self.peek()
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self._move(space.end() if space else self._at)
            if self._at < len(self._text) or self._is_all_read:
                return self._text[self._at : self._at + 1]
            self._read_more()

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = parse(self._text, self._at)
                if self._is_all_read or end < len(self._text) - _MARGIN:
                    self._move(end)
                    return value
            except json.JSONDecodeError as error:
                if self._is_all_read or not is_cut_short(error, _MARGIN):
                    self._move(error.pos)
                    raise DamagedError(unreadable(self.place(), error)) from None
            self._read_more()

    def items(self) -> Iterator[tuple[str, Any]]:
        """The items of the list that comes next, each after its place."""
        for number, _ in enumerate(self._parts("[", "]"), start=1):
            yield f"{self.place()} (item {number})", self.value()

    def keys(self) -> Iterator[str]:
        """The keys of the object that comes next. The caller reads each one's value."""
        for _ in self._parts("{", "}"):
            if self.peek() != '"':
                raise self.unexpected("a name in double quotes")
            key = self.value()
            self._take(":")
            yield key

    def unexpected(self, wanted: str) -> DamagedError:
        reason = f"Expecting {wanted}" if self.peek() else "the file ends too soon"
        return DamagedError(f"{self.place()} cannot be read as JSON ({reason})")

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

    def _read_more(self) -> None:
        rest = self._text[self._at :]
        if len(rest) > MAX_RECORD + _MARGIN:
            raise too_large(f"{self._path}, line {self._line}")
        # Doubling keeps the repeated parsing of a long value linear.
        wanted = min(max(_CHUNK, len(rest)), MAX_RECORD + 2 * _MARGIN - len(rest))
        more = self._file.read(wanted)
        self._text, self._at, self._is_all_read = rest + more, 0, not more
