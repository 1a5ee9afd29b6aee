"""Turns from the messages in another tool's file. `records.message` reads each message."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from rollbook.formats.shared.values import as_object, only, parse_json, without
from rollbook.ranges import merge_spans
from rollbook.records.chat import conversation_fields, reply_fields
from rollbook.records.episode import Message, turn_sharing
from rollbook.records.message import ASSISTANT, USER, read_tool_call, role_of, tool_calls_of
from rollbook.records.prompts import (
    FEW_CHARACTERS,
    REPLY_HEADING,
    LazyPrompt,
    PromptText,
    flat_message,
)

# A reply with no other keys is held completely by its turn.
_PLAIN_KEYS = {"role", "content", "reasoning_content", "id", "source", "model"}
_CALL_KEYS = ("usage", "finish_reason", "stop_reason", "cost")


class ModelCall(NamedTuple):
    messages: list[Message]
    reply: Message
    fields: dict[str, Any]
    """What the file says of the turn outside its reply."""


def as_messages(value: Any, role: str) -> list[Message]:
    """A list of messages, from a list, a single message or plain text."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [as_message(item) for item in items]


def as_message(value: Any) -> Message:
    """A message as the file has it, but with its tool calls in OpenAI's shape."""
    message = as_object(value, "each message")
    if message.get("tool_calls") and isinstance(message["tool_calls"], list):
        return message | {"tool_calls": list(map(_in_openai_shape, tool_calls_of(message)))}
    return message


def _in_openai_shape(call: dict[str, Any]) -> dict[str, Any]:
    """Inspect names the tool in `function` and verifiers in `name`. Anything else is kept as is."""
    if not isinstance(call.get("function", call.get("name")), str):
        return call
    _, name, arguments = read_tool_call(call)
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return without(call, ("name", "arguments")) | {
        "type": call.get("type") or "function",
        "function": {"name": name, "arguments": text},
    }


def chat_line_fields(line: dict[str, Any]) -> dict[str, Any]:
    """An episode's fields from a line's `messages`, with a turn for each assistant message."""
    messages = parse_json(line["messages"])
    if messages == []:
        raise ValueError("'messages' is empty")
    fields = conversation_fields(messages)  # an error gives the position that the line has
    if line.get("system"):  # where Anthropic has it
        fields = conversation_fields([{"role": "system", "content": line["system"]}, *messages])
    if len(turns := fields["turns"]) == 1:  # a line's totals cannot be split among several turns
        totals = reply_fields(only(line, _CALL_KEYS))
        turns[0] |= {name: value for name, value in totals.items() if value not in (None, "", [])}
    return fields


def exchange(prompt: Any, completion: Any) -> dict[str, Any]:
    """An episode's fields from a prompt and all that followed it, each as text or messages."""
    if isinstance(prompt, str) and isinstance(completion, str | None):
        return {"turns": [turn_sharing([], prompt, completion=completion)]}
    given = as_messages(prompt, USER)
    messages = given + as_messages(completion, ASSISTANT)
    return turns_after(len(given), messages)


def turns_after(given: int, messages: list[Message]) -> dict[str, Any]:
    """An episode's fields, where the model did not write the first `given` messages."""
    replies = [at for at in range(given, len(messages)) if role_of(messages[at]) == ASSISTANT]
    return episode_fields([ModelCall(messages[:at], messages[at], {}) for at in replies], messages)


def episode_fields(calls: Sequence[ModelCall], messages: Iterable[Message]) -> dict[str, Any]:
    """The `turns` of the calls, and as `last_messages` those of `messages` that are in no turn.

    They are matched by identity, since a conversation can say the same thing twice.
    """
    sent = {id(message): message for call in calls for message in call.messages}
    turns = [
        turn_sharing(call.messages, prompt, **reply_fields(call.reply) | call.fields)
        for call, prompt in zip(calls, _flat_prompts(calls, sent), strict=True)
    ]
    held = sent.keys() | {id(call.reply) for call in calls if _is_plain(call.reply)}
    last = {id(message): message for message in messages if id(message) not in held}
    return {"turns": turns, "last_messages": list(last.values())}


def _flat_prompts(
    calls: Sequence[ModelCall], sent: dict[int, Message]
) -> Sequence[str | LazyPrompt | None]:
    text = PromptText()
    spans = {key: text.append(flat_message(message)) for key, message in sent.items()}
    prompts = [
        LazyPrompt(text, merge_spans(spans[id(one)] for one in call.messages), REPLY_HEADING)
        if call.messages
        else None
        for call in calls
    ]
    is_long = sum(len(prompt) for prompt in prompts if prompt) > FEW_CHARACTERS
    return prompts if is_long else [str(prompt) if prompt else None for prompt in prompts]


def _is_plain(reply: Message) -> bool:
    is_text = isinstance(reply.get("content"), str | None)
    return is_text and not any(without(reply, _PLAIN_KEYS).values())
