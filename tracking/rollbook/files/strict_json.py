"""JSON that every parser accepts."""

import json
import math
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from rollbook.records.values import plain, replace_leaves


def strict_json(value: Any, *, indent: int | None = None) -> str:
    """ASCII only, with null in place of NaN and the infinities."""
    try:
        return to_json(value, indent=indent, ensure_ascii=True, inf_nan_mode="null").decode()
    except (PydanticSerializationError, UnicodeError):
        # Python's encoder is many times slower when it indents, but accepts a lone surrogate.
        return json.dumps(replace_leaves(plain(value, str), _finite_or_none), indent=indent)


def _finite_or_none(leaf: Any) -> Any:
    return None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf
