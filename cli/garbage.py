"""Sparing a command the garbage collector's searches of its libraries, which hold no garbage."""

import atexit
import gc
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_WHILE_LOADING = 50_000
"""New objects between two collections, where Python's own figure is 700 or 2,000."""
_FILES = frozenset({io.BufferedWriter, io.BufferedRandom})


@contextmanager
def sparing_imports() -> Iterator[None]:
    """Collect rarely while modules are being loaded, and as usual once no more are."""
    usual, loaded = gc.get_threshold(), len(sys.modules)

    def adjust(phase: str, _: object) -> None:
        nonlocal loaded
        if phase == "stop":
            before, loaded = loaded, len(sys.modules)
            gc.set_threshold(_WHILE_LOADING if loaded != before else usual[0])

    atexit.unregister(_skip_last_collection)
    atexit.register(_skip_last_collection)
    gc.callbacks.append(adjust)
    try:
        yield
    finally:
        gc.callbacks.remove(adjust)
        gc.set_threshold(*usual)


def _skip_last_collection() -> None:
    """Unless the user's code has left a file open, which only that collection may flush."""
    for file in [item for item in gc.get_objects() if type(item) in _FILES]:
        with suppress(OSError, ValueError):  # closed, or not a file at all
            if file.fileno() > 2:
                return
    gc.freeze()
