"""`RunStore`, which holds a run's lease and retries its writes, and the queries for resuming."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from sqlalchemy import Connection, select, update

from rollbook.errors import InputError, RollbookError
from rollbook.records.episode import Episode
from rollbook.records.run import FORMER_TAGS, Run, now
from rollbook.settings import Home
from rollbook.store import leases, tables
from rollbook.store.database import Store, StoreError, StoreUnavailableError
from rollbook.store.episodes import EncodedEpisode, add_episodes, of_run
from rollbook.store.reader import read_frame
from rollbook.store.runs import insert_run
from rollbook.store.selection import Selection
from rollbook.store.tables import episodes, plans

T = TypeVar("T")
RENEW_EVERY_S = 10.0
PATIENCE_S = 30.0
_RETRY_EVERY_S = 0.5
_RUNNING = {"status": "running", "error": None, "finished_at": None}

log = logging.getLogger("rollbook")


class RunStore(Store):
    """Holds a run's lease. A write happens once, and only while no other process has the run."""

    def __init__(self, home: Home) -> None:
        self._token = secrets.token_hex(8)
        self._run_id: str | None = None
        self._turn = threading.RLock()
        self._released = threading.Event()
        self._give_up_at: float | None = None
        self._retries = True
        self._takes_episodes = True
        super().__init__(home, write=True)

    def begin(self, run: Run, plan: dict[str, Any] | None = None) -> Run:
        """Store a new run, with the plan that it could be resumed from."""
        with self.writing() as connection:
            run = insert_run(connection, run)
            if plan is not None:
                connection.execute(tables.plans.insert(), {"run_id": run.run_id, "plan": plan})
            leases.grant(connection, run.run_id, self._token)
        self._hold(run)
        return run

    def reopen(self, run: Run) -> Run:
        """Take over a stored run, unless its writer is alive, and supersede its summary."""
        runs, metrics = tables.runs, tables.metrics
        with self.writing() as connection:
            # Update first: of two processes that try at once, one waits here and then sees the
            # other.
            reopening = update(runs).where(runs.c.run_id == run.run_id).values(_RUNNING)
            if not connection.execute(reopening).rowcount:
                raise InputError(f"there is no run {run.run_id} any more: it was deleted")
            refuse_if_alive(connection, run)
            leases.grant(connection, run.run_id, self._token)
            summary = (metrics.c.run_id == run.run_id, metrics.c.step.is_(None))
            connection.execute(update(metrics).where(*summary).values(superseded=True))
        self._hold(run)
        return run.model_copy(update=_RUNNING)

    def add_episodes(
        self, run_id: str, episodes: Sequence[tuple[int | None, Episode | EncodedEpisode]]
    ) -> list[int]:
        def add() -> list[int]:
            with self._turn:
                if not self._takes_episodes:
                    raise InputError(f"run {run_id} is finished: call start_run for another")
                return add_episodes(self, run_id, episodes)

        return self.with_retry(add)

    def stop_taking_episodes(self) -> None:
        """Refuse further episodes, also from threads and forked children, so the summary is
        complete."""
        closing = update(tables.runs).where(tables.runs.c.run_id == self._run_id)
        with self.writing() as connection:
            self._takes_episodes = False
            connection.execute(closing.values(finished_at=now()))

    def for_forked_child(self) -> "RunStore":
        return _ForkedRunStore(self)

    def end(self, changes: dict[str, Any]) -> None:
        """Set the run's final status and release its lease, with no renewal in between."""
        runs, is_it = tables.runs, tables.runs.c.run_id == self._run_id
        with self._turn:
            with self.writing() as connection:
                locking = select(runs.c.provenance).where(is_it).with_for_update(key_share=True)
                stored = connection.scalar(locking) or {}
                if FORMER_TAGS in stored:  # it may have been tagged while it ran
                    kept = {FORMER_TAGS: stored[FORMER_TAGS]}
                    changes = changes | {"provenance": changes.get("provenance", stored) | kept}
                connection.execute(update(runs).where(is_it).values(changes))
            self.release()

    def release(self) -> None:
        """Release the lease. If the store is out of reach, that happens when it is back."""
        with self._turn:
            if self._run_id:
                self._run_id = None
                self._try_to_release()

    def close(self) -> None:
        self.release()
        super().close()

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        receipt, is_sent = secrets.token_hex(8), False
        with self._turn:
            try:
                with super().writing() as connection:
                    if self._run_id and not leases.renew(connection, self._token, receipt=receipt):
                        raise RollbookError(
                            f"run {self._run_id} was deleted, or resumed by another process "
                            "while this one was not responding: see 'rollbook runs'"
                        )
                    yield connection
                    is_sent = self._run_id is not None
            except StoreUnavailableError:
                # The commit may have succeeded although its reply was lost. A retry would then
                # write twice.
                if not (is_sent and self.with_retry(self._last_receipt) == receipt):
                    raise
            if self._run_id:
                self._give_up_at = None

    def with_retry(self, work: Callable[[], T]) -> T:
        """Keep trying through a restart of the server, or a disk that is full for a moment."""
        while True:
            try:
                return work()
            except StoreUnavailableError as error:
                if self._retries and self._give_up_at is None:
                    self._give_up_at = time.monotonic() + PATIENCE_S
                    log.warning("%s. Trying again for %g s", error, PATIENCE_S)
                if not self._retries or time.monotonic() >= (self._give_up_at or 0):
                    raise StoreError(str(error)) from error
                time.sleep(_RETRY_EVERY_S)

    def stop_waiting(self) -> None:
        self._retries = False

    def _last_receipt(self) -> str | None:
        with super().writing() as connection:
            return leases.last_receipt(connection, self._token)

    def _hold(self, run: Run) -> None:
        self._run_id = run.run_id
        threading.Thread(target=self._keep_lease, daemon=True).start()

    def _keep_lease(self) -> None:
        runs = tables.runs
        while not self._released.wait(RENEW_EVERY_S):
            with self._turn, suppress(RollbookError):
                if self._run_id is None:
                    self._try_to_release()
                    continue
                with super().writing() as connection:
                    if leases.renew(connection, self._token):
                        # 'sync' on another machine may have mistaken a pause for a crash.
                        given_up = (runs.c.run_id == self._run_id, runs.c.status == "interrupted")
                        connection.execute(update(runs).where(*given_up).values(_RUNNING))

    def _try_to_release(self) -> None:
        with suppress(StoreError):
            with super().writing() as connection:
                leases.release(connection, self._token)
            self._released.set()


class _ForkedRunStore(RunStore):
    """Writes to a run under the lease of the parent process, which alone can end the run."""

    def __init__(self, parent: RunStore) -> None:
        super().__init__(parent.home)
        self._token, self._parents_run_id = parent._token, parent._run_id

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        runs, is_sent = tables.runs, False
        ended = select(runs.c.finished_at).where(runs.c.run_id == self._parents_run_id)
        try:
            with Store.writing(self) as connection:
                if not leases.renew(connection, self._token) or connection.scalar(ended):
                    raise InputError(
                        "the process that started this run has finished it: join the child "
                        "processes before the run ends, or call start_run in each"
                    )
                yield connection
                is_sent = True
        except StoreUnavailableError as error:
            if is_sent:  # only the parent's writes have a receipt to check
                raise StoreError(f"{error}. The last write may or may not be stored") from error
            raise


def refuse_if_alive(connection: Connection, run: Run) -> None:
    for lease in leases.read_leases(connection, tables.leases.c.run_id == run.run_id):
        if lease.is_alive():
            raise InputError(
                f"run {run.run_id} is still running, as {lease.holder}: stop that, or let it "
                f"finish. One that died on another machine is free after {leases.EXPIRY.seconds} s"
            )


def read_plan(store: Store, run_id: str) -> dict[str, Any] | None:
    """The plan for resuming. It is None for a logged or imported run, and empty for an old run."""
    query = select(plans.c.plan).where(plans.c.run_id == run_id)
    with store.reading() as connection:
        plan: dict[str, Any] | None = connection.scalar(query)
    return plan


def filled_positions(store: Store, run_id: str, size: int) -> bytearray:
    """For each position in the plan, 1 if its episode is stored and otherwise 0."""
    query = select(episodes.c.position).where(of_run(run_id), episodes.c.position < size)
    filled = bytearray(size)
    with store.reading() as connection:
        for position in connection.scalars(query.execution_options(yield_per=10_000)):
            filled[position] = 1
    return filled


def unscored_ids(store: Store, run_id: str) -> list[int]:
    columns = read_frame(store, Selection.of_run(run_id))
    return list(columns.ids[columns.unscored].tolist())
