"""Adapters for environments that were written for other frameworks."""

from collections.abc import Mapping
from typing import Any

from rollbook.records.values import plain


def reported_success(fields: Mapping[str, Any], otherwise: bool | None) -> bool | None:
    """The success flag, under either usual name. Robotics tasks report it as 0.0 or 1.0."""
    for name in ("is_success", "success"):
        if (flag := plain(fields.get(name))) in (True, False):
            return bool(flag)
    return otherwise
