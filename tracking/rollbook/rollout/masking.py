"""Masking a secret that a policy repeated. The episode is over by then, so no result changes."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from rollbook.records.episode import Episode
from rollbook.records.values import replace_leaves
from rollbook.redaction import Secret, hide

_REPLY_FIELDS = ("completion", "reasoning", "finish_reason")


def mask_episode(episode: Episode, secrets: Sequence[Secret]) -> Episode:
    """Edit the episode in place, wherever text from a reply can have reached."""
    if not secrets:
        return episode
    replies = (getattr(turn, field) for turn in episode.turns for field in _REPLY_FIELDS)
    if all(hide(text, secrets) == text for text in replies if text):
        return episode
    hide_text = cache(lambda text: hide(text, secrets))  # each turn repeats the earlier messages

    def mask(record: object, *fields: str) -> None:
        for field in fields:
            setattr(record, field, replace_leaves(getattr(record, field), mask_leaf))

    def mask_leaf(value: Any) -> Any:
        return hide_text(value) if isinstance(value, str) else value

    mask(episode, "error", "metadata")
    for turn in episode.turns:
        mask(turn, "messages", "prompt", *_REPLY_FIELDS)
    for step in episode.steps:
        mask(step, "action", "action_label", "observation", "info")
    return episode
