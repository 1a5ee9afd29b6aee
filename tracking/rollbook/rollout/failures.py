"""What an episode keeps of an exception."""

import sysconfig
import traceback
from pathlib import Path

from pydantic import ValidationError

from rollbook.errors import RollbookError
from rollbook.records.episode import describe_invalid
from rollbook.redaction import redact

_LIBRARIES = (f"{Path(__file__).parents[1]}/", *map(sysconfig.get_path, ("stdlib", "purelib")), "<")


def describe_failure(error: BaseException) -> str:
    """One message for the episode, with the last line of the user's own code and no secrets."""
    if isinstance(error, RollbookError):
        return redact(str(error))
    if isinstance(error, ValidationError):
        return redact(describe_invalid(error))
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    place = "".join(
        f" ({Path(at.filename).name}, line {at.lineno}, in {at.name})" for at in own[-1:]
    )
    return redact(f"{type(error).__name__}: {error}{place}")
