"""JSON that every parser accepts."""

import json
import math
from typing import Any

from tracking.values import plain, replace_leaves


def strict_json(value: Any, *, indent: int | None = None, sort_keys: bool = False) -> str:
    """ASCII only, with null in place of NaN and the infinities."""
    options: dict[str, Any] = {"indent": indent, "sort_keys": sort_keys, "default": _simplified}
    try:
        return json.dumps(value, allow_nan=False, **options)
    except ValueError:
        return json.dumps(replace_leaves(plain(value, str), _finite_or_none), **options)


def _simplified(value: Any) -> Any:
    return plain(value, str)


def _finite_or_none(leaf: Any) -> Any:
    return None if isinstance(leaf, float) and not math.isfinite(leaf) else leaf
