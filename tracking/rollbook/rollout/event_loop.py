"""One event loop for users' `async` functions, since a client is bound to the loop that made it."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable
from functools import cache
from typing import Any

_starting = threading.Lock()


def resolve(value: Any, timeout: float | None = None) -> Any:
    """Wait for an awaitable, from any thread. Any other value is returned as it is.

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
