"""What a reward function is given: one episode's text, as a trainer would pass it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from rollbook.records.conversation import given_messages_at, places
from rollbook.records.episode import Episode
from rollbook.records.message import ASSISTANT, Message, read_tool_call, text_of
from rollbook.records.reasoning import THINK_TAGS, USUAL_TAGS

Row = Mapping[str, Any]


@dataclass(frozen=True)
class RewardInput:
    prompt: list[Message]
    row: Row
    """The dataset's columns."""
    text_prompt: str | None = None
    """The prompt as text, unless it is conversational."""
    answer_column: str | None = None
    """The column that the user named as the right answer."""
    replies: tuple[Message, ...] = ()
    """The model's messages and the tools' results."""

    @property
    def completion(self) -> str:
        """The model's last message, with any `<think>` block."""
        written = (one for one in reversed(self.replies) if one.get("role") == ASSISTANT)
        return text_of(next(written, {}).get("content"))

    def with_completion(self, text: str) -> Self:
        return replace(self, replies=({"role": ASSISTANT, "content": text},))

    def with_replies_of(self, episode: Episode) -> Self:
        """The reply is empty if the context overflowed before the model gave one."""
        replies = tuple(_replies(episode))
        return replace(self, replies=replies) if replies else self.with_completion("")


def _replies(episode: Episode) -> Iterator[Message]:
    has_begun = False
    for place in places(episode):
        index, _, is_reply = place
        if is_reply and index is not None:
            has_begun = True
            yield _as_written(episode, index)
        elif has_begun:
            yield from given_messages_at(episode, place)


def _as_written(episode: Episode, index: int) -> Message:
    turn = episode.turns[index]
    text = turn.completion or ""
    if turn.reasoning is not None and "</think>" not in text:
        opening, closing = episode.metadata.get(THINK_TAGS, {}).get(str(index), USUAL_TAGS)
        text = opening + turn.reasoning + closing + text
    message: Message = {"role": ASSISTANT, "content": text}
    if calls := list(map(read_tool_call, turn.tool_calls)):
        message["tool_calls"] = [call.as_dict() for call in calls]
        for given, call in zip(message["tool_calls"], calls, strict=True):
            if call.parsed_arguments is not None:  # TRL gives them as an object
                given["function"]["arguments"] = call.parsed_arguments
    return message
