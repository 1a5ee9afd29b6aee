"""Success, where another framework's environment reports it."""

from collections.abc import Mapping
from typing import Any

from rollbook.records.values import plain


def reported_success(fields: Mapping[str, Any], otherwise: bool | None) -> bool | None:
    """The flag under one of its two customary names. Robotics tasks give it as 0.0 or 1.0."""
    for name in ("is_success", "success"):
        if (flag := plain(fields.get(name))) in (True, False):
            return bool(flag)
    return otherwise
