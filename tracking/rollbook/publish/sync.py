"""Bringing MLflow up to date with the store, by sending only what it lacks."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from rollbook.analysis.summary import Summary
from rollbook.publish.artifacts import write_new_parts
from rollbook.publish.protocol import PARENT_TAG, Published
from rollbook.publish.publication import build_publication, find_changes, revision
from rollbook.publish.publisher import Publisher, publishing_failure
from rollbook.records.run import Run
from rollbook.reports.evidence.folder import Written
from rollbook.store.database import RunDeletedError, Store
from rollbook.store.runs import find_run, reload_run, update_run

log = logging.getLogger("rollbook")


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

    An outdated parent is published first. A running training, and any run that `is_live`, gets only
    its settings and curves. `summary` and a training's `evidence` save computing them again.
    """
    if run.mlflow_run_id and not evidence:  # a new run does not wait for a listing
        publisher.list_once()
    while True:
        run = _publish(store, reload_run(store, run), publisher, summary, evidence, is_live)
        if not _is_reorganized(store, run):
            return run


def sync_all(store: Store, runs: Iterable[Run], publisher: Publisher) -> Iterator[Run]:
    """`sync` each run that still exists. While MLflow takes one, the next one is prepared."""
    publisher.list_once()
    sender = ThreadPoolExecutor(1)
    pending: list[tuple[Run, Future[str | None]]] = []  # at most one

    def wait() -> Iterator[Run]:
        while pending:
            run, answer = pending.pop()
            with _unless_deleted(store, run):
                if mlflow_run_id := answer.result():
                    run = _with_id(store, run, mlflow_run_id)
                is_done = mlflow_run_id and not _is_reorganized(store, run)
                yield run if is_done else sync(store, run, publisher)

    try:
        for listed in runs:
            if any(sent.run_id == listed.parent_run_id for sent, _ in pending):
                yield from wait()
            with _unless_deleted(store, listed):
                run = reload_run(store, listed)
                send = _prepare(store, run, publisher)
                yield from wait()
                pending.append((run, sender.submit(send)))
        yield from wait()
    finally:
        sender.shutdown(wait=False)  # on Ctrl-C, closing the publisher ends the request


def sync_or_warn(store: Store, run: Run, summary: Summary | None, publisher: Publisher) -> Run:
    """As `sync`, but any failure is only a warning, since the run is safe in the store."""
    try:
        return sync(store, run, publisher, summary)
    except RunDeletedError as error:
        log.warning("%s", error)
    except Exception as error:
        reason = publishing_failure(error)
        log.warning("%s. The run is stored: 'rollbook sync' publishes it later", reason)
    return run


def sync_parts(store: Store, run: Run, publisher: Publisher) -> bool:
    """Send a running run's new episodes, so that little is left for its end, and withdraw those
    that a resume has superseded. Returns whether there was enough to send."""
    if run.status != "running" or not run.mlflow_run_id:
        return False
    with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
        artifacts = write_new_parts(store, run, Path(folder), publisher.parts(run.run_id))
        return artifacts is not None and publisher.add_parts(run.run_id, artifacts)


def current_mlflow_id(store: Store, run: Run, publisher: Publisher) -> str | None:
    """The run's MLflow id, if it is known to be up to date. One deleted there stays deleted."""
    known = publisher.known.get(run.run_id)
    if known and (known["is_deleted"] or revision(store, run) in known["digests"]):
        return known["mlflow_run_id"]
    return None


def _publish(
    store: Store,
    run: Run,
    publisher: Publisher,
    summary: Summary | None = None,
    evidence: Written | None = None,
    is_live: bool = False,
) -> Run:
    """Send what has changed. If MLflow turns out to lack the rest, send the whole run."""
    prepare = partial(_prepare, store, run, publisher, summary, evidence, is_live)
    return _with_id(store, run, str(prepare()() or prepare(is_whole=True)()))


def _prepare(
    store: Store,
    run: Run,
    publisher: Publisher,
    summary: Summary | None = None,
    evidence: Written | None = None,
    is_live: bool = False,
    is_whole: bool = False,
) -> Callable[[], str | None]:
    """Build the run's publication, and return a function that sends it from any thread."""
    if not evidence and (current := current_mlflow_id(store, run, publisher)):
        return lambda: current
    parent = find_run(store, run.parent_run_id) if run.parent_run_id else None
    parent = parent and _publish(store, parent, publisher)
    known = None if is_whole or evidence else publisher.known.get(run.run_id)
    changes = find_changes(store, run, known["digests"] if known else [])
    if run.mlflow_run_id and not is_whole and "episodes" not in changes.unchanged:
        changes = changes._replace(parts=publisher.parts(run.run_id))
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollbook-")))
        publication = build_publication(store, run, folder, changes, summary, evidence, is_live)
        reload_run(store, run)  # one that was deleted meanwhile must not be published as empty
        cleanup = stack.pop_all()
    if parent:
        publication["tags"][PARENT_TAG] = str(parent.mlflow_run_id)

    def send() -> str | None:
        with cleanup:
            mlflow_run_id = publisher.publish(publication)
        if mlflow_run_id:
            # Record the revision even if a file failed, so that each checkpoint does not retry its
            # parent and warn again.
            digests = [changes.revision, *publication["digests"]]
            publisher.known[run.run_id] = Published(
                mlflow_run_id=mlflow_run_id, digests=digests, is_deleted=False
            )
        return mlflow_run_id

    return send


def _is_reorganized(store: Store, published: Run) -> bool:
    """Whether the run was renamed or tagged while it was published, so that MLflow may be stale."""
    now = reload_run(store, published)
    return (now.label, now.tags) != (published.label, published.tags)


@contextmanager
def _unless_deleted(store: Store, run: Run) -> Iterator[None]:
    """Ignore an error in the block if the run has been deleted meanwhile."""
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
