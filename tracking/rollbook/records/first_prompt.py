"""An episode's first prompt and its hashes, which show whether a task id names one problem."""

import hashlib
import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

from rollbook.records.episode import TASK_CHECKSUM, Episode
from rollbook.records.frame import NO_PROMPT
from rollbook.records.message import SYSTEM_ROLES, Message
from rollbook.records.turn import peek_messages

CHECKSUM_PREFIX = "task checksum "


class FirstPrompt(NamedTuple):
    """What the model was first given, without what varies by tool, such as message ids."""

    user: str
    """Every message but the system's, or the whole prompt if it is not a conversation."""
    system: str = ""
    rendered: str | None = None
    """The messages as one string, if the episode has both."""

    @classmethod
    def of(cls, episode: Episode, *, with_rendered: bool = True) -> Self | None:
        if isinstance(checksum := episode.metadata.get(TASK_CHECKSUM), str):
            return cls(CHECKSUM_PREFIX + checksum)
        if not episode.turns:
            return None
        turn = episode.turns[0]
        if not (messages := peek_messages(turn)):
            return cls(turn.prompt or "")
        return cls(*_by_role(messages), turn.prompt if with_rendered else None)


def prompt_hashes(episode: Episode) -> tuple[int, int]:
    """Of the user's and the system's part. They are stored, so this must never change."""
    first = FirstPrompt.of(episode, with_rendered=False)
    if first is None or not (first.user or first.system):
        return NO_PROMPT, NO_PROMPT
    return _hash(first.user), _hash(first.system)


def _by_role(messages: Sequence[Message]) -> tuple[str, str]:
    user: list[str] = []
    system: list[str] = []
    for message in messages:
        part = system if message.get("role") in SYSTEM_ROLES else user
        part.append(_text(message.get("content")))
    return "\n\n".join(user), "\n\n".join(system)


def _text(content: Any) -> str:
    if isinstance(content, str | None):
        return content or ""
    if isinstance(content, list):
        return "\n".join(map(_text, content))
    if isinstance(content, dict) and isinstance(text := content.get("text"), str):
        return text
    return json.dumps(content, sort_keys=True)  # an image, for one


@lru_cache(maxsize=8)  # neighbouring episodes mostly share their prompts
def _hash(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1 or 1  # positive, and within a BIGINT
