"""Keeping database connections from crossing `os.fork`.

A child that inherits a SQLite connection believes that it holds the parent's file locks, and does
not. The parent then deletes the write-ahead log under it, and the child's commits are lost:
https://www.sqlite.org/howtocorrupt.html. So a fork waits for the transactions under way, and
closes every connection first. Both processes connect again when they next need to.
"""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from weakref import WeakSet

from sqlalchemy import Engine

from rollbook.errors import RollbookError

_engines: WeakSet[Engine] = WeakSet()
_state = threading.Condition()
_open_blocks: Counter[int] = Counter()
"""For each thread, how many `delaying_forks` blocks it is in."""
_forking_threads: set[int] = set()
_inherited_files: dict[int, os.stat_result] = {}


def close_before_forks(engine: Engine) -> None:
    with _state:
        _engines.add(engine)


@contextmanager
def delaying_forks() -> Iterator[None]:
    """A block that uses a connection. Other threads' forks wait until it ends."""
    thread = threading.get_ident()
    with _state:
        # New blocks wait for a fork, or busy threads could keep it waiting for ever.
        while _forking_threads and thread not in _forking_threads | _open_blocks.keys():
            _state.wait()
        _open_blocks[thread] += 1
    try:
        yield
    finally:
        with _state:
            _open_blocks[thread] -= 1
            if _open_blocks[thread] <= 0:
                del _open_blocks[thread]
                _state.notify_all()


def refuse_if_inherited(path: Path) -> None:
    """A connection that the user's own code left open across a fork is as dangerous as ours."""
    for descriptor, file in _inherited_files.copy().items():
        if not os.path.samestat(file, path.stat()):
            continue
        with suppress(OSError):
            if os.path.samestat(file, os.fstat(descriptor)):
                raise RollbookError(
                    f"this process was forked while another connection to {path} was open, so "
                    "SQLite could lose its writes: close your own connections to the store "
                    "before forking, or use multiprocessing's 'spawn' start method"
                )
        _inherited_files.pop(descriptor, None)


def _before_fork() -> None:
    _state.acquire()  # held until the fork is over
    _forking_threads.add(threading.get_ident())
    _state.wait_for(lambda: _open_blocks.keys() <= _forking_threads)
    for engine in list(_engines):
        engine.dispose()


def _in_parent() -> None:
    _forking_threads.discard(threading.get_ident())
    _state.notify_all()
    _state.release()


def _in_child() -> None:
    global _state
    _state = threading.Condition()
    _forking_threads.clear()
    _inherited_files.clear()
    with suppress(OSError):
        for descriptor in (int(entry.name) for entry in Path("/dev/fd").iterdir()):
            with suppress(OSError):  # the listing's own descriptor is closed by now
                _inherited_files[descriptor] = os.fstat(descriptor)


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
