"""A time limit on a call that cannot be interrupted."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from rollbook.rollout.policies.base import PolicyTimeoutError

T = TypeVar("T")
_Inbox = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]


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
