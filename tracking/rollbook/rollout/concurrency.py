"""Threads and event loops: running workers, waiting for `async` code, and limiting calls."""

import asyncio
import inspect
import os
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from rollbook.rollout.policies.base import PolicyTimeoutError

_starting = threading.Lock()

_of_worker = threading.local()
_Inbox = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]

T = TypeVar("T")


def resolve(value: Any, timeout: float | None = None) -> Any:
    """Wait for an awaitable, from any thread. Any other value is returned as it is.

    The user's `async` code shares one loop, since a client is bound to the loop that made it.
    After `timeout` seconds it is cancelled, and `TimeoutError` is raised.
    """
    if not inspect.isawaitable(value):
        return value
    with _starting:
        loop = _loop_of(os.getpid())
    future = asyncio.run_coroutine_threadsafe(_wait(value), loop)
    try:
        return future.result(timeout)
    finally:
        future.cancel()


@cache
def _loop_of(_process: int) -> asyncio.AbstractEventLoop:
    """By process, since a fork has none of its parent's threads."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rollbook-async", daemon=True).start()
    return loop


async def _wait(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:  # which would stop the loop for every caller
        raise RuntimeError(f"sys.exit({error.code!r}) was called") from error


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


class TimeLimit:
    """Makes each call in another thread, and stops waiting for it after `seconds`.

    Threads are reused, as a policy may keep a client or a model in each. They are daemons,
    unlike an executor's, so that a call that hangs cannot keep the process from exiting.
    """

    def __init__(self, who: str, seconds: float) -> None:
        self._who, self.seconds = who, seconds
        self._idle: list[_Inbox] = []

    def call(self, work: Callable[[], T]) -> T:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=_serve, args=[inbox], name="rollbook-call", daemon=True).start()
        future: Future[T] = Future()
        inbox.put((work, future))
        if not wait([future], self.seconds).done:
            inbox.put(None)
            raise PolicyTimeoutError(self._who, self.seconds)
        self._idle.append(inbox)
        return future.result()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().put(None)


def _serve(inbox: _Inbox) -> None:
    for work, future in iter(inbox.get, None):
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
