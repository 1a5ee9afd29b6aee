"""A pool of VMEC++ processes that solves each design once, and its cache on disk."""

import atexit
import json
import logging
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Protocol, cast

import platformdirs

from fusion_lab.models import Design, Evaluation
from fusion_lab.solver import solver_version
from rollbook import RollbookError, Subprocess, require_extra

# There is one process for each core, so no library may start threads of its own.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
log = logging.getLogger("rollbook")


class Solver(Protocol):
    version: str

    def evaluate(self, design: Design) -> Evaluation: ...

    def prefetch(self, design: Design) -> object:
        """Start solving a design that will be needed soon."""


class SolverPool:
    """Processes are started only as cache misses need them, up to one for each core."""

    def __init__(self, cache_folder: Path, processes: int | None = None) -> None:
        require_extra("vmecpp", "fusion", "the stellarator")
        self.version = solver_version()
        self._cache = DesignCache(cache_folder / "stellarator" / self.version)
        self._max_processes = processes or _usable_cores()
        self._lock = threading.Lock()
        self._results: dict[Design, Future[Evaluation]] = {}
        self._queue: queue.SimpleQueue[Design | None] = queue.SimpleQueue()
        self._processes: list[Subprocess] = []
        self._unsolved = 0

    def evaluate(self, design: Design) -> Evaluation:
        return self.prefetch(design).result()

    def prefetch(self, design: Design) -> Future[Evaluation]:
        design = design.rounded()
        with self._lock:
            if design not in self._results:
                result: Future[Evaluation] = Future()
                if cached := self._cache.read(design):
                    result.set_result(cached)
                else:
                    self._enqueue(design)
                self._results[design] = result
            return self._results[design]

    def close(self) -> None:
        for process in self._processes:
            self._queue.put(None)
            process.close()

    def _enqueue(self, design: Design) -> None:
        if len(self._processes) < min(self._unsolved + 1, self._max_processes):
            process = Subprocess("fusion_lab.solver.vmec", env=os.environ | _ONE_THREAD)
            self._processes.append(process)
            # Not a ThreadPoolExecutor, which would finish its whole queue after Ctrl-C.
            threading.Thread(target=self._work, args=[process], daemon=True).start()
        self._queue.put(design)
        self._unsolved += 1

    def _work(self, process: Subprocess) -> None:
        while design := self._queue.get():
            try:
                evaluation = self._cache.read_or_solve(design, partial(_solve, process))
            except Exception as error:
                with self._lock:
                    self._unsolved -= 1
                    self._results.pop(design).set_exception(error)  # the next episode tries again
            else:
                with self._lock:
                    self._unsolved -= 1
                    self._results[design].set_result(evaluation)


def _solve(process: Subprocess, design: Design) -> Evaluation:
    """A crash says nothing about the design, so it is retried once, and never cached."""
    for _ in range(2):
        try:
            return cast(Evaluation, process.call("solve", design))
        except Exception as error:
            reason = str(error) or type(error).__name__
    raise RollbookError(f"the solver crashed on {tuple(design)} ({reason})")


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


def cache_root() -> Path:
    chosen = os.environ.get("ROLLBOOK_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("rollbook")


class DesignCache:
    """One small file for each design. If it is damaged, the design is solved again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._has_warned = False

    def read(self, design: Design) -> Evaluation | None:
        try:
            fields = json.loads(self._path(design).read_bytes())
            evaluation = Evaluation(**fields)
        except (OSError, ValueError, TypeError):
            return None
        return evaluation if fields == asdict(evaluation) else None

    def read_or_solve(self, design: Design, solve: Callable[[Design], Evaluation]) -> Evaluation:
        """Under a lock, so that a second process waits for the answer and does not solve too."""
        from filelock import FileLock  # slow to import, and a warm cache never needs it

        path = self._path(design)
        with ExitStack() as stack:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path.with_suffix(".lock")))
            except OSError as error:
                self._warn(error)
                return solve(design)
            if evaluation := self.read(design):
                return evaluation
            evaluation = solve(design)
            try:
                temporary = path.with_suffix(".tmp")
                temporary.write_text(json.dumps(asdict(evaluation)))
                temporary.replace(path)
            except OSError as error:
                self._warn(error)
            return evaluation

    def _path(self, design: Design) -> Path:
        return self._folder / f"{'_'.join(map(str, design))}.json"

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "solved designs cannot be cached in %s (%s): set ROLLBOOK_CACHE_DIR to a folder "
                "that you can write to",
                self._folder,
                error.strerror,
            )
