"""Running episodes in worker threads, and storing each as soon as it is finished."""

import queue
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Event

from rollbook.records.episode import Episode
from rollbook.rollout.global_random import IsolatedEnvs
from rollbook.rollout.loading import EnvSource
from rollbook.rollout.loop import EpisodeSpec, run_episode
from rollbook.rollout.main_thread import Supervisor
from rollbook.rollout.policies.base import Policy

_GATHER_S = 0.005
"""How long a finished episode waits for the other workers', so that they share one commit."""

Job = tuple[int, EpisodeSpec]
"""A position in the run's plan, and the episode to run there."""
Finished = tuple[int, Episode]
"""A position in the run's plan, and its episode."""


def run_episodes(
    source: EnvSource,
    policy: Policy,
    jobs: Iterable[Job],
    workers: int,
    keep: Callable[[list[Finished]], None],
) -> None:
    """Run every job. One thread calls `keep` to store each batch of finished episodes.

    A worker starts its next episode only when its last is stored, so a kill loses at most one
    episode per worker. On Ctrl-C or a fatal error, finished episodes are still stored and those
    in progress are dropped.
    """
    _Pool(IsolatedEnvs(source) if workers > 1 else source, policy, jobs, keep).run(workers)


class _Pool:
    def __init__(
        self,
        source: EnvSource | IsolatedEnvs,
        policy: Policy,
        jobs: Iterable[Job],
        keep: Callable[[list[Finished]], None],
    ) -> None:
        self._source, self._policy, self._keep = source, policy, keep
        self._jobs = iter(jobs)
        self._lock = threading.Lock()
        self._finished: queue.SimpleQueue[tuple[Finished, Event] | None] = queue.SimpleQueue()
        self._supervisor = Supervisor()
        self._stopped = False
        self._write_error: BaseException | None = None

    def run(self, workers: int) -> None:
        # Ctrl-C lands in this thread, so another one writes: a write is never torn.
        writer = threading.Thread(target=self._write_finished, args=[workers])
        writer.start()
        try:
            self._supervisor.run(self._work, workers)
        finally:
            with self._lock:
                self._stopped = True
                self._finished.put(None)
            writer.join()
        if self._write_error:
            raise self._write_error

    def _work(self) -> None:
        while job := self._next_job():
            # A failed episode may have left the instance broken, so it is then replaced.
            with self._source.open() as env:
                while job:
                    episode = run_episode(env, self._policy, job[1])
                    self._submit((job[0], episode))
                    job = None if episode.status == "error" else self._next_job()

    def _submit(self, finished: Finished) -> None:
        is_stored = Event()
        with self._lock:
            if self._stopped:
                return
            self._finished.put((finished, is_stored))
        is_stored.wait()

    def _next_job(self) -> Job | None:
        with self._lock:
            return None if self._stopped else next(self._jobs, None)

    def _write_finished(self, workers: int) -> None:
        while True:
            waiting = [self._finished.get()]
            deadline = time.monotonic() + _GATHER_S
            with suppress(queue.Empty):
                while len(waiting) < workers:
                    waiting.append(self._finished.get(timeout=max(deadline - time.monotonic(), 0)))
            batch = [item for item in waiting if item is not None]
            if batch and not self._write_error:
                try:
                    self._keep([finished for finished, _ in batch])
                except BaseException as error:
                    self._write_error, self._stopped = error, True
                    self._supervisor.fail(error)
            for _, is_stored in batch:
                is_stored.set()
            if len(batch) < len(waiting):
                return
