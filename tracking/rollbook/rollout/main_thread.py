"""Running a worker's call on the main thread, the only one where `signal.alarm` works."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_of_worker = threading.local()


class Supervisor:
    """The thread that starts workers and waits for them. Meanwhile it runs their calls."""

    def __init__(self) -> None:
        self._is_main = threading.current_thread() is threading.main_thread()
        self._inbox: queue.SimpleQueue[
            tuple[Callable[[], Any], Future[Any]] | BaseException | None
        ] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._is_waiting = True

    def run(self, work: Callable[[], None], workers: int) -> None:
        """Run `work` in each of so many threads, until all have ended or one has failed.

        They are daemons, because a call into a user's model cannot be cancelled.
        """
        try:
            for _ in range(workers):
                threading.Thread(target=self._work, args=[work], daemon=True).start()
            while workers:
                message = self._inbox.get()
                if isinstance(message, BaseException):
                    raise message
                if message:
                    _answer(*message)
                else:
                    workers -= 1
        finally:
            self._cancel_calls()

    def fail(self, error: BaseException) -> None:
        """Make `run` raise this."""
        self._inbox.put(error)

    def call(self, function: Callable[[], T]) -> T:
        future: Future[T] = Future()
        with self._lock:
            self._inbox.put((function, future)) if self._is_waiting else future.cancel()
        return future.result()

    def _work(self, work: Callable[[], None]) -> None:
        _of_worker.supervisor = self if self._is_main else None
        try:
            work()
        except BaseException as error:
            self.fail(error)
        else:
            self._inbox.put(None)

    def _cancel_calls(self) -> None:
        with self._lock, suppress(queue.Empty):
            self._is_waiting = False
            while True:
                if isinstance(message := self._inbox.get_nowait(), tuple):
                    message[1].cancel()


def can_use_main_thread() -> bool:
    is_main = threading.current_thread() is threading.main_thread()
    return is_main or getattr(_of_worker, "supervisor", None) is not None


def call_on_main_thread(function: Callable[[], T]) -> T:
    supervisor: Supervisor | None = getattr(_of_worker, "supervisor", None)
    return supervisor.call(function) if supervisor else function()


def _answer(function: Callable[[], Any], future: Future[Any]) -> None:
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)
    finally:
        future.cancel()  # after Ctrl-C
