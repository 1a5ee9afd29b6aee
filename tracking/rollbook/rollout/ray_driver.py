"""The code that runs under Ray: the driver, in a subprocess of `ray_workers`, and its workers."""

import atexit
import logging
import os
import pickle
import signal
import socket
import sys
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

import ray

from rollbook.errors import InputError, RollbookError, first_line
from rollbook.records.episode import Episode, mask_secrets
from rollbook.redaction import redact, secrets_in_environment
from rollbook.rollout.environment import Environment
from rollbook.rollout.loading import load_env, load_policy
from rollbook.rollout.loop import EpisodeSpec, run_episode
from rollbook.rollout.policies.base import Policy
from rollbook.rollout.policies.command import CommandPolicy
from rollbook.rollout.ray_workers import WorkerConfig, describe_versions
from rollbook.rollout.user_code import describe_failure
from rollbook.rollout.workers import Finished, Job

T = TypeVar("T")

MAX_ATTEMPTS = 3
"""An episode that loses this many workers is assumed to be the cause, and becomes an error."""
_WARN_AFTER_S = 30
_CLOSE_S = 5
_POLL_S = 0.2

log = logging.getLogger("rollbook")


class Driver:
    """Assigns jobs to workers. Ray retries nothing itself, so a job has at most one result."""

    def __init__(self, empty_folder: str) -> None:
        # Ray puts this folder first on the workers' module path, where a file could hide ours.
        os.chdir(empty_folder)
        self._address: str | None = None
        self._queue: deque[Job] = deque()
        self._idle: list[Any] = []
        self._calls: dict[Any, tuple[Any, Job | None]] = {}
        """For each call in progress, its worker and its job, or None while the worker starts."""
        self._finished: list[Finished] = []
        self._failure: RollbookError | None = None
        self._losses: Counter[int] = Counter()
        self._failed_starts = 0

    def join(self, address: str, config: WorkerConfig) -> int:
        """Connect, and return the number of workers to use."""
        try:
            ray.init(address, log_to_driver=False)
            self._config = ray.put(config)
            self._size = config.settings.workers or int(ray.cluster_resources().get("CPU", 0)) or 1
        except Exception as error:  # unpickling Ray's own would import it in the parent
            raise RollbookError(str(error)) from None
        self._address = address
        self._actor = ray.remote(num_cpus=1, max_concurrency=2)(Worker)
        self._warn_at = time.monotonic() + _WARN_AFTER_S
        # If the parent is killed, stay long enough to end the workers' commands.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        atexit.register(self.close)
        return self._size

    def poll(self, jobs: list[Job]) -> list[Finished]:
        """Queue these jobs, wait a moment, and return the episodes that have finished."""
        if self._address is None:
            raise ChildProcessError("the driver that had joined the cluster has died")
        if self._failure:
            raise self._failure
        self._queue.extend(jobs)
        try:
            self._dispatch()
            calls = list(self._calls)
            if ray.wait(calls, timeout=_POLL_S)[0]:
                for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
                    self._collect(call)
        except RollbookError as error:  # raised next time, once the finished episodes are stored
            self._failure = error
        except Exception as error:
            reason = redact(first_line(error))
            self._failure = RollbookError(f"the Ray cluster at {self._address} failed ({reason})")
        finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        """Let the workers end their commands and close their environments, then disconnect."""
        busy = [worker for worker, job in self._calls.values() if job]
        with suppress(Exception):  # the cluster may be gone
            if calls := [worker.close.remote() for worker in self._idle + busy]:
                ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_S)
            ray.shutdown()

    def _dispatch(self) -> None:
        """Give each idle worker a job, and start workers for the jobs that are left."""
        while self._idle and self._queue:
            worker, job = self._idle.pop(), self._queue.popleft()
            self._calls[worker.run.remote(job[1])] = worker, job
        busy = sum(job is not None for _, job in self._calls.values())
        for _ in range(busy + len(self._queue) - len(self._calls)):
            worker = self._actor.remote()
            self._calls[worker.prepare.remote(self._config)] = worker, None
        if busy:
            self._warn_at = time.monotonic() + _WARN_AFTER_S
        elif time.monotonic() > self._warn_at:
            self._warn_at = float("inf")
            log.warning("waiting for a Ray worker: see 'ray status'")

    def _collect(self, call: Any) -> None:
        worker, job = self._calls.pop(call)
        try:
            result = ray.get(call)
        except ray.exceptions.RayError as error:
            ray.kill(worker)  # it may only be unreachable
            self._retry(job) if job else self._count_failed_start(error)
            return
        self._idle.append(worker)
        if isinstance(result, RollbookError):
            raise result
        self._failed_starts = 0
        if job:
            self._finished.append((job[0], result))

    def _retry(self, job: Job) -> None:
        position, spec = job
        self._losses[position] += 1
        if self._losses[position] < MAX_ATTEMPTS:
            self._queue.appendleft(job)
            log.warning("a Ray worker was lost: retrying seed %s", spec.seed)
            return
        names = ("seed", "sample", "scenario", "difficulty")
        reason = f"its Ray worker died in all {MAX_ATTEMPTS} attempts: see Ray's logs"
        episode = Episode(**{name: getattr(spec, name) for name in names}, error=reason)
        self._finished.append((position, episode))

    def _count_failed_start(self, error: Exception) -> None:
        self._failed_starts += 1
        is_permanent = getattr(error, "actor_init_failed", False)
        if is_permanent or self._failed_starts >= MAX_ATTEMPTS * self._size:
            reason = redact(str(error).strip().rpartition("\n")[2])
            raise RollbookError(
                f"Ray's workers cannot start ({reason}): every node needs Rollbook installed, and "
                "enough memory for the environment and the policy"
            )


class Worker:
    """A Ray actor that runs one episode at a time, with the same loop as a local run.

    An error that must stop the run is returned, not raised, since Ray would wrap it in a traceback.
    """

    def __init__(self) -> None:
        # Ray calls from two threads, so that `close` can arrive during an episode. An environment
        # may only work in the thread that created it.
        self._thread = ThreadPoolExecutor(1)
        self._opened = ExitStack()
        self._env: Environment | None = None
        self._policy: Policy | None = None

    def prepare(self, config: WorkerConfig) -> RollbookError | None:
        return self._call(lambda: self._prepare(config))

    def run(self, spec: EpisodeSpec) -> Episode | RollbookError:
        return self._call(lambda: self._run(spec))

    def close(self) -> None:
        if self._policy:
            self._policy.close()
        self._call(self._close_env)

    def _call(self, work: Callable[[], T]) -> T | RollbookError:
        try:
            return self._thread.submit(work).result()
        except Exception as error:
            kind = InputError if isinstance(error, InputError) else RollbookError
            return kind(f"on the Ray node {socket.gethostname()}, {describe_failure(error)}")

    def _run(self, spec: EpisodeSpec) -> Episode:
        assert self._policy
        episode = run_episode(self._open_env(), self._policy, spec)
        if episode.status == "error":  # which may have left the environment broken
            self._close_env()
        # The node may have secrets that the command's machine does not know of.
        return mask_secrets(episode, [*self._policy.secrets, *secrets_in_environment()])

    def _prepare(self, config: WorkerConfig) -> None:
        with suppress(OSError):  # a node does not need the folder if the modules are installed
            os.chdir(config.folder)
        before, after = config.module_path
        sys.path[:] = dict.fromkeys([*before, *sys.path, *after])
        os.environ.update(config.variables)
        try:
            env, policy, command = pickle.loads(config.pickled)
        except Exception as error:
            raise InputError(
                f"the environment or policy could not be loaded ({describe_failure(error)}): "
                f"every node needs its module, installed or in {config.folder}"
            ) from error
        self._source, settings = load_env(env), config.settings
        if (found := describe_versions(self._open_env())) != config.versions:
            raise InputError(
                f"found {found}, but this machine has {config.versions}: install the same on both"
            )
        self._policy = (
            CommandPolicy(command, settings.all_sampling, settings.timeout)
            if policy is None
            else load_policy(policy, self._open_env(), settings)
        )

    def _open_env(self) -> Environment:
        if self._env is None:
            self._env = self._opened.enter_context(self._source.open())
        return self._env

    def _close_env(self) -> None:
        self._env = None
        self._opened.close()
