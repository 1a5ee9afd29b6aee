"""What passes between Rollbook and the process that talks to MLflow."""

from typing import TypedDict

RUN_TAG = "rollbook.run_id"
REVISION_TAG = "rollbook.revision"


class Destination(TypedDict):
    home: str
    tracking_uri: str | None
    """None for the home's own database."""
    experiment: str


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
    artifacts: str
    """A folder."""


class Published(TypedDict):
    mlflow_run_id: str
    revision: str | None
    is_deleted: bool
