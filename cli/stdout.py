"""A stdout whose write failures are reported as such, and not as an unexplained OSError."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rollbook.errors import RollbookError


class _Stdout(io.FileIO):
    has_failed = False

    def write(self, data: Any, /) -> int:
        if self.has_failed:  # or each later flush of the buffer would raise it again
            return len(data)
        try:
            return super().write(data)
        except OSError as error:
            self.has_failed = True
            if isinstance(error, BrokenPipeError):  # the reader has exited, as `head` does
                raise SystemExit(1) from error
            raise RollbookError(
                f"cannot write to stdout ({error.strerror}), so the output is incomplete: "
                "redirect it elsewhere"
            ) from error


@contextmanager
def checked_stdout() -> Iterator[None]:
    """Within this block, a failed write to the process's stdout is a `RollbookError`."""
    original = sys.__stdout__
    if sys.stdout is not original:  # the caller captures it
        yield
        return
    if original is None:  # closed, as by `>&-`. Writes to a read-only file fail in the same way
        stream = io.TextIOWrapper(io.BufferedWriter(_Stdout(os.open(os.devnull, os.O_RDONLY), "w")))
    else:
        stream = io.TextIOWrapper(
            io.BufferedWriter(_Stdout(original.fileno(), "w", closefd=False)),
            original.encoding,
            "backslashreplace" if original.errors == "strict" else original.errors,
            line_buffering=True,
        )
    with redirect_stdout(stream):
        try:
            yield
        finally:
            stream.flush()
