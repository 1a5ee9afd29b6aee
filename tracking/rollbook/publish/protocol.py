"""What is sent to the publisher's subprocess, and MLflow's limits on it."""

import hashlib
import posixpath
import re
from typing import Any, NotRequired, TypedDict

from rollbook.text import printable

MAX_KEY = 250
MAX_PARAM = 6000
MAX_TAG = 8000
DESCRIPTION_TAG = "mlflow.note.content"
PARENT_TAG = "mlflow.parentRunId"
LABEL_TAG = "rollbook.label"
"""The label is a tag because MLflow cannot change a parameter, and a run can be renamed."""
OWN_TAGS = "rollbook.tags"
"""Lists the tags that came from the store, to tell them from those that users add in MLflow."""
PART_LIST = "parts.json"
"""The artifact that lists a large run's `Part`s."""


class Destination(TypedDict):
    home: str
    tracking_uri: str | None
    """None for the home's own database."""
    experiment: str
    experiment_id: str | None


class SpanRecord(TypedDict):
    name: str
    kind: str
    inputs: Any
    outputs: Any
    seconds: NotRequired[float]
    """Only calls of the model have a measured duration."""
    usage: NotRequired[dict[str, int]]
    cost: NotRequired[float]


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


class ModelRecord(TypedDict):
    name: str
    step: int
    tags: dict[str, str]


class DatasetRecord(TypedDict):
    name: str
    digest: str
    context: str


class Part(TypedDict):
    """One compressed file of consecutive episodes."""

    path: str
    episode_count: int
    digest: str
    """A hash of the episodes' ids. It stops matching the store when one is superseded."""


class Artifacts(TypedDict):
    """A change to a run's artifacts."""

    folder: str
    """The files to upload."""
    patterns: list[str]
    """Artifacts that match are deleted, unless they are in the folder or in `kept_files`."""
    kept_parts: list[Part]
    """The parts that MLflow is assumed to have already."""
    kept_files: list[str]


class Publication(TypedDict):
    """A run as MLflow should have it, without the pieces that MLflow is assumed to have."""

    run_id: str
    revision: str | None
    """A hash of the run's state, or None if a piece is missing and `sync` must try again."""
    digests: list[str]
    """A hash of the inputs of each piece, such as the report, that MLflow will then have."""
    assumed: list[str]
    """Those of the `digests` whose pieces are left out."""
    name: str
    status: str
    start_ms: int
    end_ms: int | None
    params: dict[str, str]
    tags: dict[str, str]
    metrics: list[tuple[str, float, int]]
    """Key, value and step."""
    withdrawn: list[tuple[str, int]]
    """The key and step of each metric point that has been removed from the run."""
    traces: list[TraceRecord]
    model: NotRequired[ModelRecord]
    """The checkpoint that was evaluated."""
    dataset: NotRequired[DatasetRecord]
    artifacts: Artifacts


class Published(TypedDict):
    """A run as MLflow has it."""

    mlflow_run_id: str
    digests: list[str]
    """Those of its last publication, with the `revision` if that was complete."""
    is_deleted: bool


def mlflow_key(name: str) -> str:
    """The name if MLflow accepts it, else a sanitised one, kept unique by a hash: `pass_1-1a2b`."""
    key = re.sub(r"[^\w/. -]", "_", name)
    if key == "." or key.startswith(("..", "/")) or posixpath.normpath(key) != key:
        head, slash, tail = key.partition("/")  # MLflow refuses what looks like a relative path
        key = (head.strip(".") or "_") + slash + re.sub(r"[/.]", "_", tail)
    elif key == name and len(name) <= MAX_KEY:
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{key[: MAX_KEY - 9]}-{digest}"


def truncate(text: str, limit: int) -> str:
    """Cut the value of a parameter or a tag to MLflow's limit."""
    # Rewording this would change published parameters, and so replace their runs.
    text, ending = printable(text), "… (cut; whole in run.json)"
    return text if len(text) <= limit else text[: limit - len(ending)] + ending
