"""Running episodes in worker threads, and storing each as soon as it is finished."""

import logging
import queue
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from threading import Event
from typing import Any, NamedTuple, Self, cast

import numpy as np

from rollbook.records.episode import Episode
from rollbook.rollout.concurrency import Supervisor
from rollbook.rollout.environment import Environment
from rollbook.rollout.loading import EnvSource
from rollbook.rollout.loop import EpisodeSpec, run_episode
from rollbook.rollout.policies.base import Policy

_GATHER_S = 0.005
"""How long a finished episode waits for the other workers', so that they share one commit."""

Job = tuple[int, EpisodeSpec]
"""A position in the run's plan, and the episode to run there."""
Finished = tuple[int, Episode]
"""A position in the run's plan, and its episode."""

_generators_lock = threading.RLock()

log = logging.getLogger("rollbook")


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
        source: "EnvSource | IsolatedEnvs",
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


class _State(NamedTuple):
    python: Any
    numpy: Any

    @classmethod
    def current(cls) -> Self:
        return cls(random.getstate(), np.random.get_state(legacy=False))

    def install(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)

    @property
    def keys(self) -> tuple[Any, ...]:
        """The Mersenne Twisters' words. Seeding changes them at once, but drawing only every
        624 numbers."""
        return self.python[1][:-1], np.asarray(self.numpy["state"].get("key", 0)).tobytes()


class IsolatedEnvs:
    """Opens instances that may run in parallel, even if they seed `random` or NumPy globally.

    Such instances would draw from one another's sequence. So each keeps its own state of those
    generators, which is installed for each of its calls, one call at a time. The first `reset`
    shows whether that is needed, and other threads wait for it.
    """

    def __init__(self, source: EnvSource) -> None:
        self._source = source
        self._first_reset = threading.RLock()
        self.seeds_globally: bool | None = None

    @contextmanager
    def open(self) -> Iterator[Environment]:
        with ExitStack() as stack:
            others_wait = stack.enter_context(ExitStack())
            others_wait.enter_context(self._first_reset)
            if self.seeds_globally is not None:
                others_wait.close()
            if self.seeds_globally is False:
                yield stack.enter_context(self._source.open())
            else:
                instance = _Isolated(self, others_wait.close)
                instance.env = instance.call(stack.enter_context, self._source.open())
                yield cast(Environment, instance)

    def set_seeds_globally(self, seeds_globally: bool) -> None:
        self.seeds_globally = seeds_globally
        if seeds_globally:
            log.info(
                "%s seeds the global random generator, so its instances take turns, each with a "
                "generator state of its own. Model calls still overlap.",
                self._source.name,
            )


class _Isolated:
    """A proxy that calls an environment under its own generator state."""

    env: Environment

    def __init__(self, envs: IsolatedEnvs, admit_others: Callable[[], None]) -> None:
        self._envs, self._admit_others = envs, admit_others
        self._state: _State | None = None

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.env, name)
        is_method = callable(getattr(Environment, name, None))
        if self._envs.seeds_globally is False or not is_method:
            return found
        if name == "reset" and self._envs.seeds_globally is None:
            return self._first_reset
        return lambda *arguments: self.call(found, *arguments)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if not self._envs.seeds_globally:
            return method(*arguments)
        with _generators_lock:
            if self._state is None:  # the constructor, whose draws must differ between instances
                made, self._state = method(*arguments), _State.current()
                return made
            outside = _State.current()
            self._state.install()
            try:
                return method(*arguments)
            finally:
                self._state = _State.current()
                outside.install()

    def _first_reset(self, *arguments: Any) -> Any:
        with _generators_lock:
            outside = _State.current()
            # A state that no seed gives, and whose words last for the next 600 draws.
            random.seed(random.getrandbits(64))
            np.random.seed(random.getrandbits(32))
            np.random.random()
            before = _State.current()
            try:
                start = self.env.reset(*arguments)
                self._state = _State.current()
            finally:
                outside.install()
        self._envs.set_seeds_globally(self._state.keys != before.keys)
        self._admit_others()
        return start
