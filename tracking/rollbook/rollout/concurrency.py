"""Worker threads, event loops, time limits, and the number of calls that a server can take."""

import asyncio
import inspect
import math
import os
import queue
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Generic, NamedTuple, TypeVar

from rollbook.errors import RollbookError

T = TypeVar("T")

MAX_WORKERS = 4096
_POLL_S = 0.02
_FIRST_LIMIT, _SHORTEST_ROUND, _ROUNDS_AT_BEST, _STEP_AFTER_OVERLOAD = 8, 24, 6, 1.25
_NO_LOSS, _WORTH_MORE, _NEARLY_LINEAR = 0.1, 0.2, 0.7
"""Elasticities: the change of throughput over that of the limit, both as logarithms."""
_Call = tuple[Callable[[], Any], Future[Any]]

_starting_loop = threading.Lock()
_of_thread = threading.local()


def default_workers() -> int:
    """More than a small machine's cores, since a policy mostly waits."""
    return min(max(os.cpu_count() or 1, 4), 32)


def event_loop(name: str) -> asyncio.AbstractEventLoop:
    """The loop of this name. It has a thread of its own, so a notebook's loop is not in the way."""
    with _starting_loop:
        return _start_loop(name, os.getpid())


@cache
def _start_loop(name: str, _process: int) -> asyncio.AbstractEventLoop:
    """Cached by process, since a fork has none of its parent's threads."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"rollbook-{name}", daemon=True).start()
    return loop


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def resolve(value: Any, timeout: float | None = None) -> Any:
    """Wait for an awaitable, from any thread. Any other value is returned as it is.

    The user's `async` code shares one loop, since a client is bound to the loop that made it.
    After `timeout` seconds the awaitable is cancelled, and `TimeoutError` is raised.
    """
    if not inspect.isawaitable(value):
        return value
    future = asyncio.run_coroutine_threadsafe(_await(value), event_loop("async"))
    try:
        return future.result(timeout)
    finally:
        future.cancel()


async def _await(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:  # which would stop the loop for every caller
        raise RuntimeError(f"sys.exit({error.code!r}) was called") from error


class Workers(Generic[T]):
    """Threads that take items from one iterator. `count` says how many there should be now.

    They are daemons, because a call into a user's model cannot be cancelled.
    """

    def __init__(self, items: Iterable[T], count: Callable[[], int]) -> None:
        self._items, self._count = iter(items), count
        self._is_main = threading.current_thread() is threading.main_thread()
        self._inbox: queue.SimpleQueue[_Call | BaseException | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._active, self._is_exhausted, self._is_stopped = 0, False, False

    def run(self, work: Callable[[], None]) -> None:
        """Run `work`, which calls `take` until it gets None, in each thread.

        Returns when all have ended, and raises as soon as one has failed. Meanwhile this thread
        runs the calls that need the main thread.
        """
        running, most = 0, MAX_WORKERS
        try:
            while running or not self._is_exhausted:
                while not self._is_exhausted and self._active < min(self._count(), most):
                    if self._start(work, must_start=not running):
                        running += 1
                    else:
                        most = max(self._active, 1)
                        break
                try:
                    message = self._inbox.get(timeout=_POLL_S)
                except queue.Empty:
                    continue
                if isinstance(message, BaseException):
                    raise message
                if message:
                    _answer(*message)
                else:
                    running -= 1
        finally:
            self._stop()

    def take(self) -> T | None:
        """The next item, or None if this thread is to end."""
        with self._lock:
            if not self._is_exhausted and self._active <= self._count():
                if (item := next(self._items, None)) is not None:
                    return item
                self._is_exhausted = True
            self._active -= 1
            return None

    def fail(self, error: BaseException) -> None:
        """Hand out no more items, and make `run` raise this."""
        self._is_exhausted = True
        self._inbox.put(error)

    def call_on_main_thread(self, function: Callable[[], Any]) -> Any:
        future: Future[Any] = Future()
        with self._lock:
            if self._is_stopped:
                future.cancel()
            else:
                self._inbox.put((function, future))
        return future.result()

    def _start(self, work: Callable[[], None], must_start: bool) -> bool:
        with self._lock:
            self._active += 1
        try:
            threading.Thread(target=self._work, args=[work], daemon=True).start()
        except RuntimeError:  # the system allows no more threads
            if must_start:
                raise
            with self._lock:
                self._active -= 1
            return False
        return True

    def _work(self, work: Callable[[], None]) -> None:
        _of_thread.workers = self if self._is_main else None
        try:
            work()
        except BaseException as error:
            self.fail(error)
        else:
            self._inbox.put(None)

    def _stop(self) -> None:
        with self._lock, suppress(queue.Empty):
            self._is_stopped = self._is_exhausted = True
            while True:
                if isinstance(message := self._inbox.get_nowait(), tuple):
                    message[1].cancel()


def _answer(function: Callable[[], Any], future: Future[Any]) -> None:
    try:
        future.set_result(function())
    except Exception as error:
        future.set_exception(error)
    finally:
        future.cancel()  # after Ctrl-C


class NeedsMainThread(BaseException):
    """Not an `Exception`, which many reward functions catch and turn into a reward of 0."""


def call_without_alarms(function: Callable[[], T]) -> T:
    """Call a user's function here. Raises `NeedsMainThread` if it sets an alarm in a worker."""
    if threading.current_thread() is threading.main_thread():
        return function()
    _guard_alarms()
    _of_thread.is_guarded = True
    try:
        return function()
    finally:
        _of_thread.is_guarded = False


@cache
def _guard_alarms() -> None:
    def guard(original: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*arguments: Any) -> Any:
            if getattr(_of_thread, "is_guarded", False):
                raise NeedsMainThread
            return original(*arguments)

        return guarded

    # `signal.signal` calls the one in `_signal`, also where it was imported by its own name.
    guarded = (sys.modules["_signal"], "signal"), (signal, "alarm"), (signal, "setitimer")
    for module, name in guarded:
        setattr(module, name, guard(getattr(module, name)))


def main_thread_caller() -> Callable[[Callable[[], Any]], Any] | None:
    """What runs a call on the main thread, if that thread is ours to use."""
    if threading.current_thread() is threading.main_thread():
        return lambda function: function()
    workers: Workers[Any] | None = getattr(_of_thread, "workers", None)
    return workers.call_on_main_thread if workers else None


class TimeLimitError(RollbookError):
    def __init__(self, who: str, seconds: float) -> None:
        super().__init__(f"{who} timed out after {seconds:g} s: raise --timeout if it is slow")


class TimeLimit:
    """Makes each call in another thread, and stops waiting for it after `seconds`.

    Threads are reused, as the callee may keep a client or a model in each. They are daemons,
    unlike an executor's, so that a call that hangs cannot keep the process from exiting.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._idle: list[queue.SimpleQueue[_Call | None]] = []

    def call(self, who: str, function: Callable[[], Any]) -> Any:
        """Raises `TimeLimitError`. An `async` function is then cancelled."""
        # Cancelled a little later, so that the caller is told by this limit.
        future = self._run(lambda: resolve(function(), self._seconds + 0.1), self._seconds)
        if future is None:
            raise TimeLimitError(who, self._seconds)
        return future.result()

    def call_without_limit(self, function: Callable[..., Any], *arguments: Any) -> Any:
        future = self._run(partial(function, *arguments), None)
        assert future
        return future.result()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().put(None)

    def _run(self, function: Callable[[], Any], seconds: float | None) -> Future[Any] | None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = queue.SimpleQueue()
            threading.Thread(target=_serve, args=[inbox], name="rollbook-call", daemon=True).start()
        future: Future[Any] = Future()
        inbox.put((function, future))
        if not wait([future], seconds).done:
            inbox.put(None)
            return None
        self._idle.append(inbox)
        return future


def _serve(inbox: queue.SimpleQueue[_Call | None]) -> None:
    for function, future in iter(inbox.get, None):
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


class Call(NamedTuple):
    began: float
    in_flight: int
    """When it began, with itself."""
    round: int


@dataclass
class _Round:
    """One trial of a limit. It ends when `size` calls that began in it have been answered."""

    number: int
    began: float
    size: int
    count: int = 0
    all_work: float = 0.0
    weighted_work: float = 0.0
    latency: float = 0.0

    def add(self, call: Call, now: float, work: float) -> None:
        self.all_work += work
        if call.round == self.number:
            self.count += 1
            self.weighted_work += call.in_flight * work
            self.latency += now - call.began

    def throughput(self, now: float) -> float:
        """By Little's law. That is too high while slow rewards hold the workers up, so it is
        capped by the plain count, with room for answers that arrive in bursts."""
        counted = self.all_work / max(now - self.began, 1e-9)
        return min(2 * counted, self.weighted_work / max(self.latency, 1e-9))


class AdaptiveLimit:
    """Finds how many calls to have in flight, by hill climbing on a server's throughput.

    Only neighbouring rounds are compared, so replies may get slower as a run goes on. Steps are
    large and rounds short until the server first shows a limit. One event loop makes all the
    calls; any thread may read `value`.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.value, self.in_flight, self._most = _FIRST_LIMIT, 0, MAX_WORKERS
        self._clock, self._step, self._is_starting = clock, 2.0, True
        self._tries_fewer = False
        """Whether the next trial is of a lower limit. The directions take turns."""
        self._previous: tuple[int, float] | None = None
        """The limit and the throughput of the round before."""
        self._answers: deque[tuple[float, float]] = deque(maxlen=2 * MAX_WORKERS)
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._round = _Round(0, clock(), _FIRST_LIMIT)

    def cap(self, most: int) -> None:
        self._most, self.value = most, min(self.value, most)

    async def wait_for_room(self) -> None:
        while self.in_flight >= self.value:
            self._waiting.append(turn := asyncio.get_running_loop().create_future())
            await turn

    def begin(self) -> Call:
        self.in_flight += 1
        return Call(self._clock(), self.in_flight, self._round.number)

    def end(self, call: Call, work: float | None = None, *, is_overloaded: bool = False) -> None:
        """`work` is the size of the answer, in any unit, or None if there was none."""
        now = self._clock()
        self.in_flight -= 1
        if is_overloaded:  # a burst of refusals thus leaves the number that the server took
            self._stay(self.value - 1, now, rounds=2)
            self._step = _STEP_AFTER_OVERLOAD
        elif work is not None:
            self._answers.append((call.began, now))
            self._round.add(call, now, work)
            if self._round.count >= self._round.size:
                self._end_round(now)
        room = self.value - self.in_flight
        while self._waiting and room > 0:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                room -= 1

    def last_answer(self, begun_by: float) -> float:
        """When the server last answered a call that had begun by then, or 0."""
        return next((ended for began, ended in reversed(self._answers) if began <= begun_by), 0.0)

    def _begin_round(self, limit: float, now: float, rounds: int = 1) -> None:
        self.value = min(max(math.ceil(limit), 1), self._most)
        size = self.value if self._is_starting else max(self.value, _SHORTEST_ROUND)
        self._round = _Round(self._round.number + 1, now, rounds * size)

    def _end_round(self, now: float) -> None:
        limit, throughput, previous = self.value, self._round.throughput(now), self._previous
        self._previous = limit, throughput
        if previous is None or previous[0] == limit:
            tries_fewer = limit == self._most or (self._tries_fewer and limit > 1)
            self._begin_round(limit // 2 if tries_fewer else limit * self._step, now)
            return
        before, has_risen = previous[0], limit > previous[0]
        elasticity = math.log(throughput / previous[1]) / math.log(limit / before)
        if has_risen and elasticity >= _WORTH_MORE:
            largest = 4 if self._is_starting and elasticity > _NEARLY_LINEAR else 2
            self._step = min(self._step**2, largest)
            self._begin_round(limit * self._step, now)
            if limit == self._most:
                self._stay(limit, now)
        elif has_risen:  # more calls only lengthen a queue, which may have begun before
            self._stay(before, now, rounds=1 if self._is_starting else _ROUNDS_AT_BEST)
            self._tries_fewer = True
        elif elasticity < _NO_LOSS and limit > 1:
            self._begin_round(limit // 2, now)
        else:
            self._stay(limit if elasticity < _NO_LOSS else before, now)

    def _stay(self, limit: int, now: float, rounds: int = _ROUNDS_AT_BEST) -> None:
        self._previous, self._step = None, 2.0
        self._is_starting = self._tries_fewer = False
        self._begin_round(limit, now, rounds)
