"""How every command runs and ends: one line on stderr and an exit code, never a traceback."""

import atexit
import gc
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, NoReturn

import click

from rollbook.errors import RollbookError
from rollbook.text import one_line

INTERRUPTED = 130


class RollbookGroup(click.Group):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sections: dict[str, Sequence[click.Command]] = {}

    def add_section(self, title: str, *commands: click.Command) -> None:
        """Add commands, which the help lists under this title."""
        self._sections[title] = commands
        for command in commands:
            self.add_command(command)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for title, commands in self._sections.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{one.name:{width}}", one.get_short_help_str(200)) for one in commands]
                )

    def main(self, *args: Any, **kwargs: Any) -> Any:
        with _short_errors(), _checked_stdout():
            return super().main(*args, **kwargs)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _short_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        log = logging.getLogger("rollbook")
        log.handlers, log.propagate = [_Printer()], False
        log.setLevel(logging.INFO)
        for stop in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(stop) is signal.SIG_DFL:  # and not ignored, as under nohup
                signal.signal(stop, signal.default_int_handler)
        atexit.unregister(_skip_last_collection)
        atexit.register(_skip_last_collection)
        # By default the collector searches every batch of rows again and again, and finds nothing.
        gc.set_threshold(50_000)
        with _short_errors(), _repeating_lost_interrupts():
            return super().invoke(ctx)


@contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "rollbook"
        _fail(f"Error: {error.format_message()} See '{command} --help'.", error.exit_code)
    except RollbookError as error:
        _fail(f"Error: {error}", error.exit_code)
    except KeyboardInterrupt:
        _fail("Interrupted.", INTERRUPTED)


@contextmanager
def _repeating_lost_interrupts() -> Iterator[None]:
    """Python drops a Ctrl-C that arrives in a `__del__` or in the garbage collector's callback."""
    usual = sys.unraisablehook

    def hook(lost: "sys.UnraisableHookArgs") -> None:
        stops = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        heard = [stop for stop in stops if signal.getsignal(stop) is signal.default_int_handler]
        if lost.exc_type is KeyboardInterrupt and heard:
            again = threading.Timer(0.05, os.kill, (os.getpid(), heard[0]))
            again.daemon = True
            again.start()
        else:
            usual(lost)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = usual


def _skip_last_collection() -> None:
    """Collecting the libraries' objects at exit is a quarter of a short command's CPU time.

    It still happens if the user's code has left a file open, which only it may flush.
    """
    for item in gc.get_objects():
        if type(item) in (io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):  # closed, or not a file at all
                if item.fileno() > 2:
                    return
    gc.freeze()


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        _tell(prefix + record.getMessage())


def _fail(message: str, code: int) -> NoReturn:
    _tell(message)
    sys.exit(code)


def _tell(message: str) -> None:
    with suppress(OSError):  # a log file on a full disk is no reason to stop a run
        click.echo(one_line(message), err=True)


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
def _checked_stdout() -> Iterator[None]:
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
