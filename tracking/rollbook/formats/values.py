"""Reading values as other tools write them. An invalid one raises a `ValueError`."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from rollbook.records.episode import Integer
from rollbook.records.turn import Plain

T = TypeVar("T")
_FLAG: TypeAdapter[bool | None] = TypeAdapter(Annotated[bool | None, Plain])
_NUMBER: TypeAdapter[float | None] = TypeAdapter(Annotated[float | None, Plain])
_INTEGER: TypeAdapter[int | None] = TypeAdapter(Integer)
_DATETIME = TypeAdapter(datetime)
_YEARS = range(1970, 3000)


def as_object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be a JSON object, not {value!r:.40}")
    return value


def object_at(record: Mapping[str, Any], key: str) -> dict[str, Any]:
    """The object under a key, or an empty one."""
    return {} if record.get(key) is None else as_object(record[key], repr(key))


def objects_at(record: Mapping[str, Any], key: str) -> list[dict[str, Any]]:
    """The list of objects under a key, or an empty one."""
    items = record.get(key)
    if not isinstance(items, list | None):
        raise ValueError(f"{key!r} must be a list, not {items!r:.40}")
    return [as_object(item, f"each of {key!r}") for item in items or ()]


def flag(value: Any, name: str) -> bool | None:
    return _checked(_FLAG, value, f"{name} must be true or false")


def number(value: Any, name: str) -> float | None:
    return _checked(_NUMBER, value, f"{name} must be a number")


def integer(value: Any, name: str) -> int | None:
    return _checked(_INTEGER, value, f"{name} must be a whole number")


def _checked(adapter: TypeAdapter[T], value: Any, rule: str) -> T:
    try:
        return adapter.validate_python(None if value == "" else value)
    except ValidationError:
        raise ValueError(f"{rule}, not {value!r:.40}") from None


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def number_or_none(value: Any) -> float | None:
    """The value as a number, if it is one or is the text of one."""
    try:
        return number(value, "it")
    except ValueError:
        return None


def parse_json(value: Any) -> Any:
    """Parse a JSON string. Any other value is returned unchanged."""
    try:
        return json.loads(value)
    except (TypeError, ValueError, RecursionError):
        return value


def identifier(value: Any) -> Any:
    """The value, with 7.0 as 7. A data frame turns ids into floats, which name the same tasks."""
    return int(value) if type(value) is float and value.is_integer() else value


def timestamp(value: Any) -> datetime | None:
    """An ISO date or a Unix time, in UTC unless it names a zone. Anything else gives None."""
    try:
        parsed = _DATETIME.validate_python(value)
    except ValidationError:
        return None
    if parsed.year not in _YEARS:
        return None
    return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)


def only(record: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key in keys}


def without(record: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if key not in keys}


def short_id(*parts: Any) -> str:
    """A short hash of some values. Task ids are made of it, so it must never change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:12]


def abridged(names: Sequence[str], most: int, separator: str = ", ") -> str:
    """The first few names, and how many more there are."""
    listed = separator.join(names[:most])
    return f"{listed} and {len(names) - most:,} more" if len(names) > most else listed


def is_whole_number(value: Any) -> bool:
    """Whether a value is an integer, also as 7.0 or "7"."""
    return type(identifier(value)) is int or (isinstance(value, str) and value.isdecimal())
