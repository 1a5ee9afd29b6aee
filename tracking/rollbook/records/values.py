"""Plain JSON values, whole numbers as ranges, and the base of a result that converts to JSON."""

import dataclasses
import datetime
import enum
import json
import math
import numbers
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel, ConfigDict, model_serializer

MAX_DEPTH = 64
_SCALARS = frozenset({str, int, float, bool, type(None)})
_SEQUENCES = (list, tuple)
_MAPPINGS = (dict, Mapping)  # isinstance is much faster for dict than for Mapping
# PostgreSQL refuses NUL, and UTF-8 has no form for half a surrogate pair. Each is stored as this
# mark, which Unicode reserves for such private use, and four hex digits.
MARK = "\ufdd0"
UNSTORABLE = re.compile(f"[\0\ud800-\udfff{MARK}]")
_ESCAPED = re.compile(f"{MARK}([0-9a-f]{{4}})")
Span = tuple[int, int]
"""A start and a stop, as of a slice."""


def plain(value: Any, unknown: Callable[[Any], Any] = repr) -> Any:
    """A deep copy made of JSON's types only, with NaN and infinities kept.

    What has no such form, or contains itself, is replaced by `unknown(value)`: an odd object in
    an observation must not cost the episode.
    """
    if type(value) in _SCALARS:
        return value
    try:
        return _copy(value, 0)
    except TypeError:
        return _convert(value, unknown, ())


def as_text(value: Any) -> str:
    """Text as it is, and any other JSON value as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def plain_text(value: Any) -> str:
    """Text as it is, and any other object as the JSON of its plain value."""
    return value if isinstance(value, str) else json.dumps(plain(value), ensure_ascii=False)


def _copy(value: Any, depth: int) -> Any:
    """Copy a value that is already plain, as most are. Raises `TypeError` for any other."""
    if type(value) is dict and depth <= MAX_DEPTH:
        copied = value.copy()
        for key, item in value.items():
            if type(key) is not str:
                raise TypeError
            if type(item) not in _SCALARS:
                copied[key] = _copy(item, depth + 1)
        return copied
    if type(value) is list and depth <= MAX_DEPTH:
        return [item if type(item) in _SCALARS else _copy(item, depth + 1) for item in value]
    raise TypeError


def _convert(value: Any, unknown: Callable[[Any], Any], parents: tuple[int, ...]) -> Any:
    if type(value) in _SCALARS:
        return value
    if len(parents) > MAX_DEPTH:
        return unknown(value)
    if id(value) in parents:
        return unknown(value)
    parents = (*parents, id(value))
    if isinstance(value, _SEQUENCES):
        return [
            item if type(item) in _SCALARS else _convert(item, unknown, parents) for item in value
        ]
    if isinstance(value, _MAPPINGS):
        converted: dict[str, Any] = {}
        for key, item in value.items():
            name = key if type(key) is str else _free_name(key, value, converted)
            converted[name] = item if type(item) in _SCALARS else _convert(item, unknown, parents)
        return converted
    simpler = _simplify(value)
    return unknown(value) if simpler is value else _convert(simpler, unknown, parents)


def _free_name(key: Any, *taken: Mapping[Any, Any]) -> str:
    """A key as a string, with underscores added on a clash, so that 1 and "1" stay two keys."""
    name = str(plain(key))
    while name != key and any(name in names for names in taken):
        name += "_"
    return name


def _simplify(value: Any) -> Any:
    if isinstance(value, type):
        return value
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, BaseModel):
        return value.model_dump()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if hasattr(value, "tolist"):  # NumPy and PyTorch, without importing either
        return value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, str | PurePath):
        return "".join(str(value))
    return value


def total(values: Iterable[float | None]) -> float | None:
    """The sum of the values that are known, or None if none is."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    rough = sum(known)
    return math.fsum(known) if math.isfinite(rough) else rough


def replace_leaves(value: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of a plain value with `replace` applied to every key and scalar."""
    if isinstance(value, dict):
        return {replace(key): replace_leaves(item, replace) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_leaves(item, replace) for item in value]
    return replace(value)


def escape(text: str) -> str:
    if text.isascii() and "\0" not in text:
        return text
    if "\0" not in text and MARK not in text:
        with suppress(UnicodeEncodeError):  # encoding finds a surrogate faster than a search
            text.encode()
            return text
    return UNSTORABLE.sub(lambda match: f"{MARK}{ord(match[0]):04x}", text)


def unescape(text: str) -> str:
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), text) if MARK in text else text


def consecutive_ranges(numbers: Iterable[int]) -> Iterator[range]:
    """Split the numbers, in the order given, into ranges of consecutive ones."""
    for _, pairs in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        row = [number for _, number in pairs]
        yield range(row[0], row[-1] + 1)


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Merge adjacent spans and drop empty ones, keeping their order."""
    merged: list[Span] = []
    for start, stop in spans:
        if merged and merged[-1][1] == start:
            merged[-1] = merged[-1][0], stop
        elif start < stop:
            merged.append((start, stop))
    return merged


def slice_spans(spans: Iterable[Span], first: int, last: int) -> Iterator[Span]:
    """The slice `[first:last]` of the numbers that the spans stand for."""
    for start, stop in spans:
        length = stop - start
        if first < length and last > 0:
            yield start + max(first, 0), start + min(last, length)
        first, last = first - length, last - length


class Result(BaseModel):
    """`as_dict` and `model_dump` give what the command's `--json` prints."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, defer_build=True)

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        shown = (name for name, field in type(self).model_fields.items() if not field.exclude)
        return {name: _as_json(getattr(self, name)) for name in shown}

    @model_serializer
    def _serialize(self) -> dict[str, Any]:
        return self.as_dict()

    def __str__(self) -> str:
        return repr(self)


def _as_json(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump()
    return list(map(_as_json, value)) if isinstance(value, tuple) else value
