"""Running episodes in worker threads, grading groups, and storing each when it is finished."""

import logging
import queue
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from threading import Event
from typing import Any, NamedTuple, Self, cast

import numpy as np

from rollbook.records.episode import Episode
from rollbook.rollout.concurrency import Workers, default_workers
from rollbook.rollout.datasets.environment import Grader
from rollbook.rollout.environment import Environment
from rollbook.rollout.loading import EnvSource
from rollbook.rollout.loop import EpisodeSpec, run_episode
from rollbook.rollout.policies.base import Policy

_GATHER_S = 0.005
"""How long a finished episode waits for the other workers', so that they share one commit."""
_LARGEST_BATCH = 256

Job = tuple[int, EpisodeSpec]
"""A position in the run's plan, and the episode to run there."""
Finished = tuple[int, Episode]
"""A position in the run's plan, and its episode."""

_generators_lock = threading.RLock()

log = logging.getLogger("rollbook")


class Groups:
    """Holds a task's samples back until all have ended, for rewards that take them together."""

    def __init__(
        self, grader: Grader, missing: Mapping[int, int], stored: Mapping[int, list[Finished]]
    ) -> None:
        """Both are by seed: how many samples are to run, and those that a run has already."""
        self._grader, self._missing, self._stored = grader, dict(missing), stored
        self._waiting: defaultdict[int, list[Finished]] = defaultdict(list)
        self._lock = threading.Lock()

    def add(self, seed: int, finished: Finished) -> list[Finished]:
        """What can now be stored. That includes any stored sample whose reward has changed."""
        failed = [finished] if finished[1].status == "error" else []
        with self._lock:
            if not failed:
                self._waiting[seed].append(finished)
            self._missing[seed] -= 1
            new = [] if self._missing[seed] else self._waiting.pop(seed, [])
        if not new:
            return failed
        stored = dict(self._stored.get(seed, ()))
        group = dict(new) | {
            position: episode.model_copy(update={"steps": episode.steps[:-1], "success": None})
            for position, episode in stored.items()
        }
        positions = sorted(group)
        graded = self._grader.grade(seed, [group[position] for position in positions])
        return failed + [
            (position, episode)
            for position, episode in zip(positions, graded, strict=True)
            if position not in stored or _has_other_reward(episode, stored[position])
        ]


def _has_other_reward(episode: Episode, before: Episode) -> bool:
    return episode.status != "error" and episode.steps[-1].terms != before.steps[-1].terms


def run_episodes(
    source: EnvSource,
    policy: Policy,
    jobs: Iterable[Job],
    workers: int | None,
    keep: Callable[[list[Finished]], object],
    groups: Groups | None = None,
) -> None:
    """Run every job. One thread calls `keep` to store each batch of finished episodes.

    Without a number of `workers`, it follows the policy's limit. A worker starts its next episode
    only when its last is stored, so a kill loses at most one episode per worker, and the samples
    that wait in `groups`. On Ctrl-C or a fatal error, finished episodes are still stored and those
    in progress are dropped.
    """
    if limit := policy.limit:
        limit.cap(source.most_instances())
        turns = threading.Semaphore(default_workers())
        source = replace(source, tools=[tool.taking_turns(turns) for tool in source.tools])
    threads = Workers(jobs, lambda: limit.value if limit else workers or 1)
    envs = source if workers == 1 or source.dataset else IsolatedEnvs(source)
    _Pool(envs, policy, threads, keep, groups).run(workers)


class _Pool:
    def __init__(
        self,
        envs: "EnvSource | IsolatedEnvs",
        policy: Policy,
        workers: Workers[Job],
        keep: Callable[[list[Finished]], object],
        groups: Groups | None,
    ) -> None:
        self._envs, self._policy, self._workers = envs, policy, workers
        self._keep, self._groups = keep, groups
        self._lock = threading.Lock()
        self._finished: queue.SimpleQueue[tuple[list[Finished], Event] | None] = queue.SimpleQueue()
        self._stopped = False
        self._write_error: BaseException | None = None

    def run(self, count: int | None) -> None:
        # Ctrl-C lands in this thread, so another one writes: a write is never torn.
        writer = threading.Thread(target=self._write_finished, args=[count or _LARGEST_BATCH])
        writer.start()
        try:
            self._workers.run(self._work)
        finally:
            with self._lock:
                self._stopped = True
                self._finished.put(None)
            writer.join()
        if self._write_error:
            raise self._write_error

    def _work(self) -> None:
        job = self._workers.take()
        while job:
            with self._envs.open() as env:
                is_sound = True
                while job and is_sound:
                    position, spec = job
                    episode = run_episode(env, self._policy, spec)
                    self._submit(spec.seed, (position, episode))
                    # A failed episode may have left the instance broken, so it is then replaced.
                    is_sound, job = episode.status != "error", self._workers.take()

    def _submit(self, seed: int, finished: Finished) -> None:
        if self._stopped:
            return
        ready = self._groups.add(seed, finished) if self._groups else [finished]
        is_stored = Event()
        with self._lock:
            if self._stopped or not ready:
                return
            self._finished.put((ready, is_stored))
        is_stored.wait()

    def _write_finished(self, workers: int) -> None:
        while True:
            waiting = [self._finished.get()]
            deadline = time.monotonic() + _GATHER_S
            with suppress(queue.Empty):
                while len(waiting) < min(workers, _LARGEST_BATCH):
                    waiting.append(self._finished.get(timeout=max(deadline - time.monotonic(), 0)))
            batch = [item for item in waiting if item is not None]
            if batch and not self._write_error:
                try:
                    self._keep([finished for ready, _ in batch for finished in ready])
                except BaseException as error:
                    self._write_error = error
                    self._workers.fail(error)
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
