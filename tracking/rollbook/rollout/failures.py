"""What an episode keeps of an exception, and what it must not keep of a secret."""

import sysconfig
import traceback
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rollbook.errors import RollbookError
from rollbook.records.episode import Episode, describe_invalid
from rollbook.records.values import replace_leaves
from rollbook.redaction import Secret, hide, redact

_REPLY_FIELDS = ("completion", "reasoning", "finish_reason", "tool_calls")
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


def mask_secrets(episode: Episode, secrets: Sequence[Secret]) -> Episode:
    """Mask any secret that the policy or a tool repeated: last, so that no result changes."""
    if not secrets:
        return episode
    hide_text = cache(lambda text: hide(text, secrets))  # each turn repeats the earlier messages

    def mask(record: object, *fields: str) -> None:
        for field in fields:
            setattr(record, field, replace_leaves(getattr(record, field), mask_leaf))

    def mask_leaf(value: Any) -> Any:
        return hide_text(value) if isinstance(value, str) else value

    written = [getattr(turn, field) for turn in episode.turns for field in _REPLY_FIELDS]
    if any(turn.tool_calls for turn in episode.turns):
        written += [episode.turns[-1].messages, episode.last_messages]  # with the tools' results
    if replace_leaves(written, mask_leaf) == written:
        return episode
    mask(episode, "error", "metadata", "last_messages")
    for turn in episode.turns:
        mask(turn, "messages", "prompt", *_REPLY_FIELDS)
    for step in episode.steps:
        mask(step, "action", "action_label", "observation", "info")
    return episode
