"""What passes between Rollbook and the process that talks to MLflow."""

from typing import Any, TypedDict

RUN_TAG = "rollbook.run_id"
REVISION_TAG = "rollbook.revision"
UNANSWERED = ("connect", "reopen")
"""Requests that nobody waits for."""


class Destination(TypedDict):
    home: str
    tracking_uri: str | None
    """None for the home's own database."""
    experiment: str


class SpanRecord(TypedDict):
    name: str
    kind: str
    inputs: Any
    outputs: Any
    seconds: float
    tokens: tuple[int, int] | None
    """In and out."""


class TraceRecord(TypedDict):
    episode_id: int
    chosen_as: str
    request: str
    """With `response`, the trace's line in the UI's list."""
    response: str
    error: str | None
    spans: list[SpanRecord]
    """The root first."""
    assessments: dict[str, float | bool]


class Publication(TypedDict):
    """A run as MLflow should have it."""

    run_id: str
    revision: str
    """Changes when the run does. It is set last, so it also says that publishing got through."""
    name: str
    status: str
    start_ms: int
    end_ms: int | None
    params: dict[str, str]
    tags: dict[str, str]
    metrics: list[tuple[str, float, int]]
    """Key, value and step."""
    withdrawn: list[tuple[str, int]]
    """The key and step of each point that the run once had, and has no more."""
    traces: list[TraceRecord]
    artifacts: str
    """A folder."""
    generated: list[str]
    """Patterns of the files that Rollbook makes. Those that the folder lacks are out of date."""


class Published(TypedDict):
    mlflow_run_id: str
    revision: str | None
    is_deleted: bool
