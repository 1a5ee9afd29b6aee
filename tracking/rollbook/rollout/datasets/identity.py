"""Hashing rows by their content."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from rollbook.records.values import plain


def row_hash(row: Mapping[str, Any]) -> str:
    content = without_nulls(plain(row, content_hash))
    return content_hash(json.dumps(content, sort_keys=True).encode())


def content_hash(value: Any) -> str:
    """An image is hashed by its pixels, since its `repr` holds only an address."""
    if hasattr(value, "convert"):  # by colour, since a palette's indices mean nothing alone
        value = repr(value.size).encode() + value.convert("RGBA").tobytes()
    content = value if isinstance(value, bytes) else ascii(value).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def without_nulls(value: Any) -> Any:
    """A dataset fills in None for each key that only its other rows have."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item not in (None, [])}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
