"""How every command ends: one line on stderr and an exit code, never a traceback for bad input."""

import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import click

from tracking.errors import RollbookError
from tracking.reports.text import one_line

from .garbage import sparing_imports

INTERRUPTED = 130


class RollbookGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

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
        with _short_errors(), sparing_imports():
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


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + one_line(record.getMessage()), err=True)


def _fail(message: str, code: int) -> NoReturn:
    click.echo(one_line(message), err=True)
    sys.exit(code)
