"""Each distinct design solved once, on all cores."""

import atexit
import functools
import os
import queue
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

from fusion_lab.models import Design, Evaluation
from fusion_lab.solver.cache import DesignCache, cache_root
from fusion_lab.solver.process import SolverCrashError, SolverProcess
from fusion_lab.solver.settings import solver_version
from rollbook import require_extra


class Solver(Protocol):
    version: str

    def evaluate(self, design: Design) -> Evaluation: ...

    def prefetch(self, design: Design) -> object:
        """Start on a design that will be asked for soon."""


class SolverPool:
    """Processes are started only as cache misses need them, up to one a core."""

    def __init__(self, cache_folder: Path, processes: int | None = None) -> None:
        require_extra("vmecpp", "fusion", "the stellarator")
        self.version = solver_version()
        self._cache = DesignCache(cache_folder / "stellarator" / self.version)
        self._lock = threading.Lock()
        self._answers: dict[Design, Future[Evaluation]] = {}
        self._waiting: queue.SimpleQueue[Design | None] = queue.SimpleQueue()
        self._processes: list[SolverProcess | None] = [None] * (processes or _usable_cores())
        self._threads = 0
        self._unsolved = 0
        self._closed = False

    def evaluate(self, design: Design) -> Evaluation:
        return self.prefetch(design).result()

    def prefetch(self, design: Design) -> Future[Evaluation]:
        design = design.rounded()
        with self._lock:
            if design not in self._answers:
                self._answers[design] = Future()
                if cached := self._cache.read(design):
                    self._answers[design].set_result(cached)
                else:
                    self._enqueue(design)
            return self._answers[design]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for slot in range(self._threads):
            self._waiting.put(None)
            self._stop(slot)

    def _enqueue(self, design: Design) -> None:
        self._waiting.put(design)
        self._unsolved += 1
        if self._threads < min(self._unsolved, len(self._processes)):
            # Not a ThreadPoolExecutor, which would finish its whole queue after Ctrl-C.
            threading.Thread(target=self._serve, args=[self._threads], daemon=True).start()
            self._threads += 1

    def _serve(self, slot: int) -> None:
        while design := self._waiting.get():
            answer = self._answers[design]
            try:
                evaluation = self._cache.read_or_solve(design, functools.partial(self._solve, slot))
            except Exception as error:
                with self._lock:
                    del self._answers[design]  # so that the next episode tries again
                    self._unsolved -= 1
                answer.set_exception(error)
            else:
                with self._lock:
                    self._unsolved -= 1
                answer.set_result(evaluation)

    def _solve(self, slot: int, design: Design, retries: int = 1) -> Evaluation:
        with self._lock:
            if self._closed:
                raise SolverCrashError("the solver has been shut down")
            process = self._processes[slot] = self._processes[slot] or SolverProcess()
        try:
            return process.solve(design)
        except SolverCrashError:
            self._stop(slot)
            if not retries:
                raise
        return self._solve(slot, design, retries - 1)

    def _stop(self, slot: int) -> None:
        with self._lock:
            process, self._processes[slot] = self._processes[slot], None
        if process:
            process.close()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_shared: dict[tuple[int, Path], SolverPool] = {}
_shared_lock = threading.Lock()


def shared_solver() -> SolverPool:
    """The pool that all of this process's environments use. A forked child gets its own."""
    key = (os.getpid(), cache_root().resolve())
    with _shared_lock:
        if key not in _shared:
            _shared[key] = SolverPool(key[1])
            atexit.register(_shared[key].close)
        return _shared[key]
