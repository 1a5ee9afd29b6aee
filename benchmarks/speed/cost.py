"""What a call costs, or a command with every process that it starts."""

import gc
import os
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.common import ROOT, neutral_environment
from benchmarks.speed.table import require

_SAMPLE_EVERY_S = 0.05


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float = 0
    """The peak of the resident memory of all its processes together."""
    output: str = ""


def median(costs: Iterable[Cost]) -> Cost:
    *figures, outputs = zip(*costs, strict=True)
    seconds, cpu_seconds, megabytes = map(statistics.median, figures)
    return Cost(seconds, cpu_seconds, megabytes, outputs[-1])


def of_call(work: Callable[[], object]) -> Cost:
    # The collector must not be charged for searching the benchmark's own heaps of episodes.
    gc.collect()
    gc.freeze()
    began, cpu_began = time.perf_counter(), time.process_time()
    work()
    cost = Cost(time.perf_counter() - began, time.process_time() - cpu_began)
    gc.unfreeze()
    return cost


def of_command(command: Sequence[object], folder: Path) -> Cost:
    """Run it in `folder`, which also holds its cache."""
    own = {"PYTHONPATH": str(ROOT), "ROLLBOOK_CACHE_DIR": str(folder / "cache")}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=neutral_environment() | own,
            stdout=output,
            stderr=errors,
        )
        watcher = _Watcher(process.pid)
        watcher.start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        watcher.is_over.set()
        watcher.join()
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        require(process.returncode == 0, f"{process.args} failed\n{errors.read()}")
        # The kernel's count is exact, but lacks any process that its parent did not wait for.
        cpu_seconds = max(usage.ru_utime + usage.ru_stime, sum(watcher.cpu_seconds.values()))
        return Cost(seconds, cpu_seconds, watcher.peak_bytes / 1e6, output.read())


class _Watcher(threading.Thread):
    def __init__(self, pid: int) -> None:
        super().__init__(daemon=True)
        self._root = psutil.Process(pid)
        self.is_over = threading.Event()
        self.peak_bytes = 0
        self.cpu_seconds: dict[int, float] = {}

    def run(self) -> None:
        while not self.is_over.wait(_SAMPLE_EVERY_S):
            resident = 0
            with suppress(psutil.Error):
                for process in (self._root, *self._root.children(recursive=True)):
                    with suppress(psutil.Error):
                        resident += process.memory_info().rss
                        self.cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
            self.peak_bytes = max(self.peak_bytes, resident)
