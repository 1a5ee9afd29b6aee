"""A whole conversation as the fields of an episode, and turns that share their history."""

from typing import Any, NamedTuple

from pydantic import BaseModel

from rollbook.records.message import (
    ASSISTANT,
    Message,
    role_of,
    separate_reasoning,
    tool_calls_of,
    written_text,
)
from rollbook.records.prompts import REPLY_HEADING, LazyPrompt, PromptText, flat_message
from rollbook.records.values import plain

_FINISH_REASONS = {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
_ANTHROPIC_CACHE = ("cache_read_input_tokens", "cache_creation_input_tokens")


class CheckedMessages(NamedTuple):
    """A list of plain messages, which a `Turn` takes as it is."""

    messages: list[Message]


class HistoryCopier:
    """Makes plain copies of each turn's messages in order, and copies each message once."""

    def __init__(self) -> None:
        self._given: list[Any] = []
        self._copied: list[Any] = []
        self._by_id: dict[int, tuple[Any, Any]] = {}
        self.are_all_dictionaries = True

    def copy(self, messages: list[Any]) -> list[Any]:
        try:
            is_continued = messages[: len(self._given)] == self._given
        except (ValueError, RuntimeError):  # arrays cannot be compared
            is_continued = False
        kept = self._copied if is_continued else []
        self._given, self._copied = messages, kept + list(map(self._copy, messages[len(kept) :]))
        return self._copied

    def _copy(self, message: Any) -> Any:
        if (known := self._by_id.get(id(message))) is None:
            known = self._by_id[id(message)] = message, plain(message)
            self.are_all_dictionaries &= isinstance(known[1], dict)
        return known[1]


def conversation_fields(conversation: Any) -> dict[str, Any]:
    """`turns` and `last_messages`, with a turn for each assistant message."""
    if not isinstance(conversation, list | tuple):
        kind = type(conversation).__name__
        raise ValueError(f"messages is of type {kind}: give a list of messages, each with a role")
    messages: list[Message] = []
    turns: list[dict[str, Any]] = []
    flat, last_reply = PromptText(), 0
    for index, item in enumerate(conversation):
        message, facts = _unwrapped(item)
        if not isinstance(message, dict) or not role_of(message):
            raise ValueError(f"messages[{index}] is {item!r:.60}: give a message with a role")
        start, _ = flat.append(flat_message(message))
        if role_of(message) == ASSISTANT:
            prompt = LazyPrompt(flat, [(0, start + len(REPLY_HEADING))]) if index else None
            asked = {"messages": CheckedMessages(messages.copy()), "prompt": prompt}
            turns.append(asked | reply_fields(message | facts))
            last_reply = index
        messages.append(message)
    return {"turns": turns, "last_messages": messages[last_reply:]}


def reply_fields(reply: Message) -> dict[str, Any]:
    """The fields of a `Turn` that an assistant message gives, with its `usage` if it has one."""
    usage = reply["usage"] if isinstance(reply.get("usage"), dict) else {}
    reason = reply.get("finish_reason") or reply.get("stop_reason")
    input_tokens = usage.get("prompt_tokens")
    if input_tokens is None and isinstance(input_tokens := usage.get("input_tokens"), int):
        cached = (usage.get(key) for key in _ANTHROPIC_CACHE)  # which it counts apart
        input_tokens += sum(count for count in cached if isinstance(count, int))
    return {
        "completion": written_text(reply),
        "reasoning": separate_reasoning(reply),
        "tool_calls": tool_calls_of(reply),
        "finish_reason": _FINISH_REASONS.get(str(reason), reason),
        "input_tokens": input_tokens,
        "output_tokens": usage.get("completion_tokens", usage.get("output_tokens")),
        "cost": reply.get("cost", usage.get("cost")),
    }


def _unwrapped(item: Any) -> tuple[Any, dict[str, Any]]:
    """A message, and what the client's response or choice around it says of the call."""
    item = plain(item.model_dump(exclude_unset=True) if isinstance(item, BaseModel) else item)
    match item:
        case {"role": _}:
            return item, {}
        case {"choices": [{"message": message} as choice, *_]}:
            facts = {"usage": item.get("usage"), "finish_reason": choice.get("finish_reason")}
            return message, facts
        case {"message": message, "finish_reason": reason}:
            return message, {"finish_reason": reason}
    return item, {}
