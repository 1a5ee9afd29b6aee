"""Playing many episodes side by side, and handing each over as soon as it is finished."""

import queue
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Event

from rollbook.records.episode import Episode
from rollbook.rollout.global_random import IsolatedEnvs
from rollbook.rollout.loading import EnvSource
from rollbook.rollout.loop import EpisodeSpec, run_episode
from rollbook.rollout.policies.base import Policy

Job = tuple[int, EpisodeSpec]
"""An episode to play, after its position in the run's plan."""
Finished = tuple[int, Episode]
"""An episode, after its position."""


def run_episodes(
    source: EnvSource,
    policy: Policy,
    jobs: Iterable[Job],
    workers: int,
    keep: Callable[[list[Finished]], None],
) -> None:
    """Play every job, calling `keep` from one thread with whatever has finished meanwhile.

    A worker starts its next episode only when its last is kept, so a kill costs at most one
    episode a worker. On Ctrl-C or a fatal error, finished episodes are still kept and those
    under way are dropped.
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
        self._jobs_lock = threading.Lock()
        self._finished: queue.SimpleQueue[tuple[Finished, Event] | None] = queue.SimpleQueue()
        self._endings: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._stopped = False
        self._keep_failure: BaseException | None = None

    def run(self, workers: int) -> None:
        # Ctrl-C lands in this thread, so it only waits: a write is never torn. The players are
        # daemons because a call into a user's model cannot be cancelled.
        keeper = threading.Thread(target=self._keep_finished)
        keeper.start()
        try:
            for _ in range(workers):
                threading.Thread(target=self._work, daemon=True).start()
            for _ in range(workers):
                if failure := self._endings.get():
                    raise failure
        finally:
            with self._jobs_lock:
                self._stopped = True
                self._finished.put(None)
            keeper.join()
        if self._keep_failure:
            raise self._keep_failure

    def _work(self) -> None:
        try:
            while (job := self._next_job()) is not None:
                self._play_from(job)
        except BaseException as error:
            self._endings.put(error)
        else:
            self._endings.put(None)

    def _play_from(self, job: Job | None) -> None:
        """Play on one instance until an episode fails, which may have left it broken."""
        with self._source.open() as env:
            while job is not None:
                position, spec = job
                episode = run_episode(env, self._policy, spec)
                self._hand_over((position, episode))
                job = None if episode.status == "error" else self._next_job()

    def _hand_over(self, finished: Finished) -> None:
        is_kept = Event()
        with self._jobs_lock:
            if self._stopped:
                return
            self._finished.put((finished, is_kept))
        is_kept.wait()

    def _next_job(self) -> Job | None:
        with self._jobs_lock:
            return None if self._stopped else next(self._jobs, None)

    def _keep_finished(self) -> None:
        while True:
            waiting = [self._finished.get()]
            with suppress(queue.Empty):
                while True:
                    waiting.append(self._finished.get_nowait())
            batch = [item for item in waiting if item is not None]
            if batch and not self._keep_failure:
                try:
                    self._keep([finished for finished, _ in batch])
                except BaseException as error:
                    self._keep_failure, self._stopped = error, True
                    self._endings.put(error)
            for _, is_kept in batch:
                is_kept.set()
            if len(batch) < len(waiting):
                return
