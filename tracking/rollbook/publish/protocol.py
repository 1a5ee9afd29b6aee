"""What passes between the publisher and its subprocess, and coping with an MLflow that hangs.

The `Watchdog` ends the publisher's process when MLflow hangs, but not while it makes progress.
A time-out for each request is not enough: a server that sends a byte at a time never triggers it,
and fifty slow responses add up. So the process has a time budget of a few seconds. Waiting uses it
up, and progress refills it: a request started, bytes sent, or CPU time.
"""

import hashlib
import os
import posixpath
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, TypedDict, TypeVar

from filelock import FileLock

from rollbook.text import printable

MAX_KEY = 250
MAX_PARAM = 6000
MAX_TAG = 8000
DESCRIPTION_TAG = "mlflow.note.content"
PARENT_TAG = "mlflow.parentRunId"
LABEL_TAG = "rollbook.label"
"""The label is also a tag, which follows a rename at once. The parameter needs a new MLflow run."""
OWN_TAGS = "rollbook.tags"
"""Lists the tags that came from the store, to tell them from those that users add in MLflow."""
PART_LIST = "parts.json"
"""The artifact that lists a large run's `Part`s."""
T = TypeVar("T")
_TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_DEFAULT_LIMIT_S = 8.0
_TICK_S = 0.1
_REQUESTS_PER_LIMIT = 16
_MIN_UPLOAD_BYTES_PER_S = 50_000
_MIN_STORAGE_BYTES_PER_S = 10_000_000
"""A server may copy an upload to its artifact store before it responds."""
_HTTP_METHODS = (b"GET ", b"POST ", b"PUT ", b"PATCH ", b"DELETE ", b"HEAD ")
_PAUSES_S = (1, 2, 4, 8, 16, 32)  # a rate limit usually lasts a minute
_RATE_LIMITED = re.compile(
    r"too many 429|(code|status):? 429|REQUEST_LIMIT_EXCEEDED", re.IGNORECASE
)
_FORBIDDEN = re.compile(r"(code|status):? 403|PERMISSION_DENIED|Permission denied$")
_MISSING = re.compile(
    r"(code|status):? (404|405|501)|ENDPOINT_NOT_FOUND|NOT_IMPLEMENTED|not supported"
)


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
    """`request` and `response` are the previews in the UI's list of traces."""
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
    """The digests of its last publication, with the `revision` if that was complete."""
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


def take_over_timeout() -> float:
    """Disable MLflow's timeout, which a large upload would hit, and return the watchdog's limit."""
    limit = _DEFAULT_LIMIT_S
    with suppress(KeyError, ValueError):
        limit = max(float(os.environ[_TIMEOUT_VARIABLE]), 1)
    os.environ[_TIMEOUT_VARIABLE] = "86400"
    return limit


class Watchdog:
    def __init__(self, limit_s: float, is_server: bool) -> None:
        self._limit = self._budget = limit_s
        # A database's responses cannot be counted from here, but each takes a little CPU.
        self._cpu_weight = 2 if is_server else 100
        self._request_bytes = 0
        self._is_armed = False
        self._heartbeat: Path | None = None
        self._has_lock = False
        sys.addaudithook(self._on_audit_event)
        threading.Thread(target=self._watch, daemon=True).start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._is_armed = True
        try:
            yield
        finally:
            self._is_armed = False

    def with_retry(self, call: Callable[..., T], *args: Any, **options: Any) -> T:
        """Call, and retry on a rate limit only. MLflow's retries would also wait for a dead
        server."""
        for pause in _PAUSES_S:
            try:
                return call(*args, **options)
            except Exception as error:
                if not _RATE_LIMITED.search(_code_and_message(error)):
                    raise
            was_armed, self._is_armed = self._is_armed, False
            time.sleep(pause)
            self._is_armed = was_armed
        return call(*args, **options)

    @contextmanager
    def holding(self, lock: Path) -> Iterator[None]:
        """Hold the publishers' lock. Waiting uses none of the budget while its holder makes
        progress."""
        self._heartbeat = lock.with_suffix(".busy")
        try:
            with FileLock(lock).acquire(poll_interval=0.25):
                self._has_lock = True
                yield
        finally:
            self._heartbeat, self._has_lock = None, False

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "http.client.send" and isinstance(data := arguments[1], bytes):
            if data.startswith(_HTTP_METHODS):
                self._request_bytes = 0
                self._add_time(self._limit / _REQUESTS_PER_LIMIT)
            self._request_bytes += len(data)
            self._add_time(len(data) / _MIN_UPLOAD_BYTES_PER_S)

    def _add_time(self, seconds: float) -> None:
        most = self._limit + self._request_bytes / _MIN_STORAGE_BYTES_PER_S
        self._budget = min(self._budget + seconds, most)

    def _watch(self) -> None:
        cpu_s, last_beat = 0.0, 0
        while self._budget > 0:
            time.sleep(_TICK_S)
            before, cpu_s = cpu_s, time.process_time() - time.thread_time()
            # Count ticks, not clock time, so that a suspended or overloaded machine is no hang.
            change = (cpu_s - before) * self._cpu_weight - _TICK_S
            self._add_time(change if self._is_armed else _TICK_S)
            with suppress(OSError):
                if (heartbeat := self._heartbeat) is None:
                    continue
                if self._has_lock:
                    if self._budget > 0.8 * self._limit:
                        heartbeat.touch()
                elif (beat := heartbeat.stat().st_mtime_ns) != last_beat:
                    last_beat, self._budget = beat, self._limit
        reason = f"no progress for {self._limit:g} s; if it is only slow, raise {_TIMEOUT_VARIABLE}"
        os.write(2, f"\n{reason}\n".encode())
        os._exit(1)


class RetryingClient:
    """An `MlflowClient` whose every call waits out a rate limit."""

    def __init__(self, client: Any, watchdog: Watchdog) -> None:
        self._client, self._watchdog = client, watchdog

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._client, name)
        return partial(self._watchdog.with_retry, found) if callable(found) else found


@contextmanager
def if_supported() -> Iterator[None]:
    """Skip the rest of the block if the server lacks a feature, such as traces or models."""
    try:
        yield
    except NotImplementedError:
        pass
    except Exception as error:
        if not _MISSING.search(_code_and_message(error)):
            raise


def is_forbidden(error: Exception) -> bool:
    return not isinstance(error, OSError) and bool(_FORBIDDEN.search(_code_and_message(error)))


def _code_and_message(error: Exception) -> str:
    return f"{getattr(error, 'error_code', '')} {error}"
