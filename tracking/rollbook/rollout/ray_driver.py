"""The process that joins a Ray cluster and hands out episodes. Only this module imports Ray.

It sends `(kind, value)` pairs to `ray_workers`, which answers those that ask for the assignment,
for jobs, or whether the episodes are stored. It leaves when its standard input ends.
"""

import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import ray

from rollbook.errors import InputError, RollbookError, first_line
from rollbook.records.episode import Episode
from rollbook.redaction import redact
from rollbook.rollout.ray_player import Assignment, Player
from rollbook.rollout.workers import Job

MAX_ATTEMPTS = 3
"""An episode whose worker is lost this often is taken to be the cause, and becomes an error."""
_JOIN_S = 20
_JOIN_AS_CLIENT_S = 90  # the client server first starts a process for us
_PATIENCE_S = 30
_CLOSE_S = 5
_POLL_S = 0.2


class _Dealer:
    """Keeps the workers busy. Ray retries nothing itself, so each job has one answer at most."""

    def __init__(self, line: Connection, stopped: threading.Event) -> None:
        self._line, self._stopped = line, stopped
        assignment: Assignment = self._ask("assignment")
        self._assignment = ray.put(assignment)
        self._size = assignment.settings.workers or int(ray.cluster_resources().get("CPU", 0)) or 1
        self._actor = ray.remote(num_cpus=1, max_concurrency=2)(Player)
        self._fresh = self._fetch_jobs()
        self._waiting: deque[Job] = deque()
        self._idle: list[Any] = []
        self._calls: dict[Any, tuple[Any, Job | None]] = {}
        """For each call under way its worker and job, or no job while the worker starts."""
        self._losses: Counter[int] = Counter()
        self._failed_starts = 0

    def run(self) -> bool:
        """Say whether every job was played."""
        last_busy, has_warned = time.monotonic(), False
        while not self._stopped.is_set():
            if self._deal():
                last_busy, has_warned = time.monotonic(), False
            elif not self._waiting:
                return True
            elif not has_warned and time.monotonic() - last_busy > _PATIENCE_S:
                has_warned = True
                self._line.send(("warning", "waiting for a Ray worker: see 'ray status'"))
            calls = list(self._calls)
            if ray.wait(calls, timeout=_POLL_S)[0]:
                for call in ray.wait(calls, num_returns=len(calls), timeout=0)[0]:
                    self._collect(call)
                self._ask("stored")  # so that a kill costs at most one episode a worker
        return False

    def dismiss(self) -> None:
        """Let the workers end their commands and close their environments."""
        busy = [worker for worker, job in self._calls.values() if job]
        if calls := [worker.close.remote() for worker in self._idle + busy]:
            ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_S)

    def _deal(self) -> int:
        """Give each idle worker a job, start the workers that are missing, and count the busy."""
        while len(self._waiting) < self._size and (job := next(self._fresh, None)):
            self._waiting.append(job)
        while self._idle and self._waiting:
            worker, job = self._idle.pop(), self._waiting.popleft()
            self._calls[worker.play.remote(job[1])] = worker, job
        busy = sum(job is not None for _, job in self._calls.values())
        for _ in range(min(self._size, busy + len(self._waiting)) - len(self._calls)):
            worker = self._actor.remote()
            self._calls[worker.prepare.remote(self._assignment)] = worker, None
        return busy

    def _collect(self, call: Any) -> None:
        worker, job = self._calls.pop(call)
        try:
            answer = ray.get(call)
        except ray.exceptions.RayError as error:
            ray.kill(worker)  # it may only be out of reach
            self._retry(job) if job else self._note_failed_start(error)
            return
        self._idle.append(worker)
        if isinstance(answer, RollbookError):
            raise answer
        self._failed_starts = 0
        if job:
            self._line.send(("finished", (job[0], answer)))

    def _retry(self, job: Job) -> None:
        position, spec = job
        self._losses[position] += 1
        if self._losses[position] < MAX_ATTEMPTS:
            self._waiting.appendleft(job)
            self._line.send(("warning", f"a Ray worker was lost: seed {spec.seed} runs again"))
            return
        fields = {
            name: getattr(spec, name) for name in ("seed", "sample", "scenario", "difficulty")
        }
        reason = f"its Ray worker died each of {MAX_ATTEMPTS} times: see Ray's logs"
        self._line.send(("finished", (position, Episode(**fields, error=reason))))

    def _note_failed_start(self, error: Exception) -> None:
        self._failed_starts += 1
        is_hopeless = getattr(error, "actor_init_failed", False)
        if is_hopeless or self._failed_starts >= MAX_ATTEMPTS * self._size:
            reason = redact(str(error).strip().rpartition("\n")[2])
            raise RollbookError(
                f"Ray's workers cannot start ({reason}): every node needs Rollbook, and room "
                "for the environment and the policy"
            )

    def _fetch_jobs(self) -> Iterator[Job]:
        while jobs := self._ask("jobs"):
            yield from jobs

    def _ask(self, what: str) -> Any:
        self._line.send((what, None))
        return self._line.recv()


def _join(address: str, line: Connection, stopped: threading.Event) -> None:
    def refusal(reason: str) -> InputError:
        cure = "" if "://" in address else ". From outside the cluster, use ray://HOST:PORT"
        return InputError(f"cannot join the Ray cluster at {address} ({reason}): check --ray{cure}")

    def give_up_in_time() -> None:  # Ray would go on trying for many minutes
        limit = _JOIN_AS_CLIENT_S if "://" in address else _JOIN_S
        stopped.wait(limit)
        if not has_tried.is_set():
            with suppress(OSError):
                if not stopped.is_set():
                    line.send(("failed", refusal(f"no answer in {limit} s")))
            os._exit(1)

    has_tried = threading.Event()
    threading.Thread(target=give_up_in_time, daemon=True).start()
    try:
        ray.init(address, log_to_driver=False)
    except Exception as error:
        raise refusal(redact(" ".join(str(error).split()))) from None
    finally:
        has_tried.set()


def _play(address: str, line: Connection) -> bool:
    def await_end_of_input() -> None:
        os.read(0, 1)
        stopped.set()

    stopped = threading.Event()
    threading.Thread(target=await_end_of_input, daemon=True).start()
    _join(address, line, stopped)
    dealer = _Dealer(line, stopped)
    try:
        return dealer.run()
    finally:
        dealer.dismiss()


def main(address: str, descriptor: str) -> None:
    line = Connection(int(descriptor))
    os.set_inheritable(line.fileno(), False)
    try:
        line.send(("done" if _play(address, line) else "stopped", None))
    except RollbookError as error:
        line.send(("failed", error))
    except Exception as error:
        reason = redact(first_line(error))
        line.send(("failed", RollbookError(f"the Ray cluster at {address} failed ({reason})")))


if __name__ == "__main__":
    main(*sys.argv[1:])
