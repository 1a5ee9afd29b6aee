"""What to tell the user when their environment or policy raises."""

import sysconfig
import traceback
from pathlib import Path

from pydantic import ValidationError

from rollbook.errors import RollbookError
from rollbook.records.episode import describe_invalid
from rollbook.redaction import redact

_NOT_USERS = (f"{Path(__file__).parents[1]}/", *map(sysconfig.get_path, ("stdlib", "purelib")), "<")


def describe_failure(error: BaseException) -> str:
    """With secrets masked, since it goes into the record."""
    return redact(_reason(error))


def _reason(error: BaseException) -> str:
    if isinstance(error, RollbookError):
        return str(error)
    if isinstance(error, ValidationError):
        return describe_invalid(error)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if _is_users(frame)]
    places = [f" ({Path(at.filename).name}, line {at.lineno}, in {at.name})" for at in frames[-1:]]
    return f"{type(error).__name__}: {error}{''.join(places)}"


def _is_users(frame: traceback.FrameSummary) -> bool:
    """Neither ours nor a library's: that is the line to mend."""
    return not frame.filename.startswith(_NOT_USERS)
