"""Running reward functions in subprocesses, where they may set alarms, hang or crash."""

import io
import os
import queue
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path

from rollbook.errors import InputError, first_line
from rollbook.rollout.rewards.function import RewardError, RewardFunction, RewardLike, Score
from rollbook.rollout.rewards.inputs import RewardInput
from rollbook.subprocesses import Subprocess

_MAX_PROCESSES = max(os.cpu_count() or 1, 16)
_PATIENCE_S = 1
"""Another process is started only after a call has waited this long, as each may import PyTorch."""


class RewardProcesses:
    """A pool that starts with no process, and grows while calls have to wait."""

    def __init__(self, rewards: Mapping[str, RewardLike]) -> None:
        self._setup = dict(rewards), Path.cwd()
        self._idle: queue.SimpleQueue[Subprocess] = queue.SimpleQueue()
        self._all: list[Subprocess] = []
        self._starting = threading.Lock()
        self.close = weakref.finalize(self, _close, self._all)

    def call(self, function: RewardFunction, given: RewardInput, timeout: float | None) -> Score:
        process = self._take()
        try:
            printed, result = process.call("score", function.name, given, timeout=timeout)
        except TimeoutError:
            raise function.timed_out(timeout or 0) from None
        except ChildProcessError as error:
            raise RewardError(f"the reward {function.name} ended its process ({error})") from None
        finally:
            self._idle.put(process)
        sys.stdout.write(printed)
        if isinstance(result, RewardError):
            raise result
        assert isinstance(result, Score)
        return result

    def _take(self) -> Subprocess:
        while True:
            may_grow = not self._starting.locked()  # a wait for a start says nothing of the load
            try:
                return self._idle.get(timeout=_PATIENCE_S if self._all or not may_grow else 0)
            except queue.Empty:
                if may_grow and len(self._all) < _MAX_PROCESSES and self._starting.acquire(False):
                    try:
                        return self._start()
                    finally:
                        self._starting.release()

    def _start(self) -> Subprocess:
        try:
            process = Subprocess(_Worker, *self._setup, import_path=sys.path)
            self._all.append(process)
            process.call("is_ready")
        except Exception as error:
            raise InputError(
                f"the rewards cannot be loaded in a subprocess ({first_line(error)}): "
                "name each as module:function"
            ) from error
        return process


class _Worker:
    def __init__(self, rewards: Mapping[str, RewardLike], directory: Path) -> None:
        os.chdir(directory)
        self._functions = {name: RewardFunction(name, given) for name, given in rewards.items()}

    def is_ready(self) -> bool:
        return True

    def score(self, name: str, given: RewardInput) -> tuple[str, Score | RewardError]:
        """With what it printed, since that is how people debug a reward."""
        result: Score | RewardError
        with redirect_stdout(io.StringIO()) as printed:
            try:
                result = self._functions[name].call(given)
            except RewardError as error:
                result = error
        return printed.getvalue(), result


def _close(processes: list[Subprocess]) -> None:
    for process in processes:
        process.close()
