"""Bringing MLflow up to date with the store."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary

from rollbook.analysis.summary import Summary
from rollbook.publish.messages import Published
from rollbook.publish.publisher import Publisher, PublishError
from rollbook.publish.runs import build_publication, revision
from rollbook.records.run import Run
from rollbook.reports.evidence.folder import Written
from rollbook.store.database import RunDeletedError, Store
from rollbook.store.runs import find_run, reload_run, update_run

log = logging.getLogger("rollbook")


@dataclass
class _Cache:
    """What one publisher knows to be in MLflow: the runs that it published, and one listing."""

    runs: dict[str, Published] = field(default_factory=dict)
    has_listing: bool = False


_caches: WeakKeyDictionary[Publisher, _Cache] = WeakKeyDictionary()


def sync(
    store: Store,
    run: Run,
    publisher: Publisher,
    summary: Summary | None = None,
    *,
    evidence: Written | None = None,
    is_live: bool = False,
) -> Run:
    """Publish a run unless it is up to date in MLflow, and return it with its `mlflow_run_id`.

    An outdated parent is published first. A training in progress gets only its settings and
    curves. `summary` and a training's newly written `evidence` save computing them again.
    """
    if run.mlflow_run_id and not evidence:  # a new run does not wait for a listing
        _list_once(publisher)
    while True:
        run = reload_run(store, run)
        run = _with_id(store, run, _begin(store, run, publisher, summary, evidence, is_live)())
        if not _is_reorganized(store, run):
            return run


def sync_all(store: Store, runs: Iterable[Run], publisher: Publisher) -> Iterator[Run]:
    """`sync` of each in turn, leaving out any that is deleted meanwhile. While MLflow takes one
    run, the next one's artifacts are made."""
    _list_once(publisher)
    sender = ThreadPoolExecutor(1)
    pending: list[tuple[Run, Future[str]]] = []  # at most one

    def wait() -> Iterator[Run]:
        while pending:
            run, answer = pending.pop()
            with _unless_deleted(store, run):
                run = _with_id(store, run, answer.result())
                yield sync(store, run, publisher) if _is_reorganized(store, run) else run

    try:
        for listed in runs:
            if any(sent.run_id == listed.parent_run_id for sent, _ in pending):
                yield from wait()
            with _unless_deleted(store, listed):
                run = reload_run(store, listed)
                send = _begin(store, run, publisher)
                yield from wait()
                pending.append((run, sender.submit(send)))
        yield from wait()
    finally:
        sender.shutdown(wait=False)  # on Ctrl-C, closing the publisher ends the request


def sync_or_warn(store: Store, run: Run, summary: Summary | None, publisher: Publisher) -> Run:
    try:
        return sync(store, run, publisher, summary)
    except RunDeletedError as error:
        log.warning("%s", error)
        return run
    except Exception as error:  # whatever went wrong, the caller must still get the run
        reason = error if isinstance(error, PublishError) else f"publishing failed ({error!r})"
        log.warning("%s. The run is stored: 'rollbook sync' publishes it later", reason)
        return run


def is_up_to_date(store: Store, run: Run, publisher: Publisher) -> bool:
    _list_once(publisher)
    return _current_id(store, run, publisher) is not None


def _begin(
    store: Store,
    run: Run,
    publisher: Publisher,
    summary: Summary | None = None,
    evidence: Written | None = None,
    is_live: bool = False,
) -> Callable[[], str]:
    """Make the run's publication. Returns what sends it, and gives its MLflow id."""
    if known := None if evidence else _current_id(store, run, publisher):
        return lambda: known
    parent = find_run(store, run.parent_run_id) if run.parent_run_id else None
    parent = parent and _with_id(store, parent, _begin(store, parent, publisher)())
    state = revision(store, run)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollbook-")))
        publication = build_publication(store, run, folder, summary, evidence, is_live)
        reload_run(store, run)  # one that was deleted meanwhile must not be published as empty
        artifacts = stack.pop_all()
    if parent:
        publication["tags"]["mlflow.parentRunId"] = str(parent.mlflow_run_id)

    def send() -> str:
        with artifacts:
            mlflow_run_id = publisher.publish(publication)
        # Even if a file was missing, or each of a parent's checkpoints would try again and warn.
        published = Published(mlflow_run_id=mlflow_run_id, revision=state, is_deleted=False)
        _cache(publisher).runs[run.run_id] = published
        return mlflow_run_id

    return send


def _is_reorganized(store: Store, published: Run) -> bool:
    """Whether it was renamed or tagged while we published it, so that we may have undone that."""
    now = reload_run(store, published)
    return (now.label, now.tags) != (published.label, published.tags)


@contextmanager
def _unless_deleted(store: Store, run: Run) -> Iterator[None]:
    try:
        yield
    except Exception:
        try:
            reload_run(store, run)
        except RunDeletedError:
            store.used_run_ids.discard(run.run_id)
            return
        raise


def _with_id(store: Store, run: Run, mlflow_run_id: str) -> Run:
    if mlflow_run_id == run.mlflow_run_id:
        return run
    return update_run(store, run, mlflow_run_id=mlflow_run_id)


def _current_id(store: Store, run: Run, publisher: Publisher) -> str | None:
    """The run's MLflow id, if it is known to be up to date. One deleted there stays deleted."""
    known = _cache(publisher).runs.get(run.run_id)
    if known and (known["is_deleted"] or known["revision"] == revision(store, run)):
        return known["mlflow_run_id"]
    return None


def _list_once(publisher: Publisher) -> None:
    if not (cache := _cache(publisher)).has_listing:
        cache.runs, cache.has_listing = publisher.published() | cache.runs, True


def _cache(publisher: Publisher) -> _Cache:
    return _caches.setdefault(publisher, _Cache())
