"""What a format's reader hands over: a `Draft`, then that run's episodes, then the next draft."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from rollbook.records.episode import Episode
from rollbook.records.run import Metric, Run

IMPORTED = "import"
"""The kind of a run whose file does not tell how it was made."""


@dataclass(eq=False)
class Draft:
    """A run as its file describes it. A reader may go on filling it until it has finished."""

    run: Run
    date: datetime | None = None
    """When it was made, if the file says."""
    metrics: list[Metric] = field(default_factory=list)
    """Those logged at a step."""
    claims: dict[str, Any] = field(default_factory=dict)
    """The file's own summary, under our names."""
    parent: "Draft | None" = None
    stamp: Any = None
    """What tells it from another run with the very same episodes."""
    origin_id: str | None = None
    """The run that the file was written from, if Rollbook wrote it."""
    is_export: bool = False
    """The record is complete, and is stored as it is."""


Parts = Iterator[Draft | Episode]
