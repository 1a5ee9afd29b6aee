"""Failures that we expect, each of which reaches the user as one message and an exit code."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path


class RollbookError(Exception):
    """The work could not be done. The message says why, and what to do about it."""

    exit_code = 1


class InputError(RollbookError, ValueError):
    """What was asked for is wrong. Raised during a run, it stops the whole run."""

    exit_code = 2


class TrainingStopped(RollbookError):  # noqa: N818
    """A problem of a kind in `stop_on` was found, and the training went on regardless."""


def require_extra(module: str, extra: str, purpose: str) -> None:
    """Say what to install if `module` is missing, without importing it."""
    if find_spec(module) is None:
        raise InputError(
            f"{purpose} needs Rollbook's '{extra}' extra: "
            f'in Rollbook\'s checkout, run pip install ".[{extra}]"'
        )


@contextmanager
def writing_to(path: Path, option: str) -> Iterator[None]:
    """Turn a failure to write at `path` into a message that names the option that chose it."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write to {path} ({error.strerror or error}): choose another {option}"
        ) from error


def first_line(error: BaseException) -> str:
    """The gist of a library's error, whose later lines repeat the query or the stack."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def refuse_options(purpose: str, **options: object) -> None:
    """For options that have no use here. One that is None was not given."""
    for name, value in options.items():
        if value is not None:
            raise InputError(f"--{name.replace('_', '-')} is for {purpose}: leave it out")
