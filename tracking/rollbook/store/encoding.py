"""Values that SQL databases refuse, stored so that they come back exactly."""

import json
import math
from datetime import UTC, datetime
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json
from sqlalchemy import DateTime, Dialect, Text, TypeDecorator

from rollbook.records.values import MARK, UNSTORABLE, escape, replace_leaves, unescape

_NON_FINITE = {f"{MARK}{name}": float(name) for name in ("nan", "inf", "-inf")}
_strict_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def dump_json(value: Any) -> str:
    """JSON that both databases' own functions accept: no NaN, no NUL."""
    try:
        text = _strict_json(value)
        if "\\u0000" not in text and (text.isascii() or not UNSTORABLE.search(text)):
            return text
    except ValueError:
        pass
    return _strict_json(replace_leaves(value, _escape_leaf))


def dump_private_json(value: Any) -> str:
    """Faster JSON that may contain NaN, for a column that only `load_json` reads."""
    try:
        text = to_json(value).decode()
    except PydanticSerializationError:  # for example, a lone surrogate
        return dump_json(value)
    return text if text.isascii() or not (MARK in text or "\ufffd" in text) else dump_json(value)


def load_json(text: str) -> Any:
    value = from_json(text)
    return replace_leaves(value, _unescape_leaf) if MARK in text else value


def _escape_leaf(leaf: Any) -> Any:
    if isinstance(leaf, float) and not math.isfinite(leaf):
        return f"{MARK}{leaf}"
    return escape(leaf) if isinstance(leaf, str) else leaf


def _unescape_leaf(leaf: Any) -> Any:
    return _NON_FINITE.get(leaf, unescape(leaf)) if isinstance(leaf, str) else leaf


def split_number(value: float | None) -> tuple[float | None, str | None]:
    """A number as two columns: its value where finite, and its kind where it is not ordinary."""
    if value is None:
        return None, None
    if value is True or value is False:
        return float(value), "flag"
    if math.isfinite(value):
        return value, None
    return None, str(value)


def number_columns(name: str, value: float | None) -> dict[str, Any]:
    return dict(zip((name, f"{name}_kind"), split_number(value), strict=True))


def read_number(value: float | None, kind: str | None) -> float | None:
    if kind is None:
        return value
    return bool(value) if kind == "flag" else float(kind)


class AnyText(TypeDecorator[str]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return None if value is None else escape(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return None if value is None else unescape(value)


class JsonText(TypeDecorator[Any]):
    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else dump_json(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else load_json(value)


class UtcTime(TypeDecorator[datetime]):
    """A time that is stored in UTC, since SQLite drops the time zone."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return None if value is None else value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is None:
            return None
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)
