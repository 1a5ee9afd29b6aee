"""Conversations as other tools write them: OpenAI's, Responses, ShareGPT, or with tags in text."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from rollbook.formats.values import as_object, object_at, objects_at, only, parse_json, without
from rollbook.records.alignment import reply_fields
from rollbook.records.episode import Episode, Turn
from rollbook.records.message import (
    ASSISTANT,
    TOOL,
    USER,
    Message,
    ToolCall,
    read_tool_call,
    role_of,
    text_of,
    tool_calls_of,
)
from rollbook.records.prompts import FLAT

# A reply with no other keys is held completely by its turn.
_PLAIN_KEYS = {"role", "content", "reasoning_content", "id", "source", "model"}
_CALL_KEYS = ("usage", "finish_reason", "stop_reason", "cost")
_PARAMS = "responses_create_params"
_SPEAKERS = {"human": USER, "gpt": ASSISTANT, "function_call": ASSISTANT, "observation": TOOL}
_SPEAKERS |= {"function_response": TOOL, "model": ASSISTANT}
_CALL, _RESULT = (
    re.compile(rf"<{tag}>((?:(?!<{tag}>).)*?)</{tag}>", re.DOTALL)
    for tag in ("tool_call", "tool_response")
)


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


def chat_episode(line: dict[str, Any], fields: dict[str, Any], scripted: int = 0) -> Episode:
    """The episode of a line's `messages`, of which the model did not write the first `scripted`."""
    messages = (
        parse_json(line["messages"]) if isinstance(line["messages"], str) else line["messages"]
    )
    if scripted:
        return Episode(**fields, **turns_after(scripted, messages))
    if messages == []:
        raise ValueError("'messages' is empty")
    # Before any system message is added, so that an error gives the position that the line has.
    episode = Episode.model_validate(fields | {"messages": messages})
    if line.get("system"):  # where Anthropic has it
        system = {"role": "system", "content": line["system"]}
        episode = Episode.model_validate(fields | {"messages": [system, *messages]})
    # A line's totals cannot be split among several turns.
    if len(episode.turns) == 1 and (totals := only(line, _CALL_KEYS)):
        stated = {k: v for k, v in reply_fields(totals).items() if v not in (None, "", [])}
        checked = Turn(**stated)
        for name in stated:
            setattr(episode.turns[0], name, getattr(checked, name))
    return episode


def exchange(prompt: Any, completion: Any) -> dict[str, Any]:
    """An episode's fields from a prompt and all that followed it, each as text or messages."""
    if isinstance(prompt, str) and isinstance(completion, str | None):
        return {"turns": [Turn(prompt=prompt, completion=completion)]}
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
    sent = {id(message) for call in calls for message in call.messages}
    turns = [
        Turn.model_validate(
            {"messages": asked, "prompt": FLAT if asked else None} | reply_fields(reply) | fields
        )
        for asked, reply, fields in calls
    ]
    held = sent | {id(call.reply) for call in calls if _is_plain(call.reply)}
    last = {id(message): message for message in messages if id(message) not in held}
    return {"turns": turns, "last_messages": list(last.values())}


def _is_plain(reply: Message) -> bool:
    is_text = isinstance(reply.get("content"), str | None)
    return is_text and not any(without(reply, _PLAIN_KEYS).values())


def is_other_shape(line: dict[str, Any]) -> bool:
    return _is_sharegpt(line) or _is_responses(line)


def with_messages(line: dict[str, Any]) -> tuple[dict[str, Any], int]:
    """The line with its conversation under `messages`, whatever shape it had, and how many of those
    messages are known to be the prompt."""
    if line.get("messages") is not None or not is_other_shape(line):
        return line, 0
    if _is_sharegpt(line):
        messages = [one for item in objects_at(line, "conversations") for one in _sharegpt(item)]
        return without(line, ["conversations"]) | {"messages": messages}, 0
    request = object_at(line, _PARAMS) or line
    response = line["response"] if isinstance(line.get("response"), dict) else line
    asked, output = request.get("input") or [], response.get("output") or []
    given = from_responses([{"role": USER, "content": asked}] if isinstance(asked, str) else asked)
    if request.get("instructions"):
        given.insert(0, {"role": "system", "content": request["instructions"]})
    # NeMo Gym's Aviary agent gives the whole output so far after each step.
    written = from_responses(output[-1] if output and isinstance(output[-1], list) else output)
    rest = without(line, (_PARAMS, "response", "input", "output", "instructions", "usage"))
    if request is not line and (settings := without(request, ("input", "instructions"))):
        rest[_PARAMS] = {name: value for name, value in settings.items() if value is not None}
    if replies := [message for message in written if message["role"] == ASSISTANT]:
        # Where `output` has several turns, NeMo Gym's usage is that of the last one alone.
        replies[-1]["usage"] = response.get("usage")
        if response.get("status") == "incomplete":
            replies[-1]["finish_reason"] = "length"
    # An `input` with no response may be a whole conversation, as in a dataset.
    has_history = "output" in response and any(message["role"] == ASSISTANT for message in given)
    return rest | {"messages": [*given, *written]}, len(given) if has_history else 0


def from_responses(items: Iterable[Any]) -> list[Message]:
    """Neighbouring reasoning, message and call items are one reply."""
    messages: list[Message] = []
    for item in (as_object(item, "each item") for item in items):
        kind = str(item.get("type") or "message")
        if kind.endswith("_call_output"):
            result = {"tool_call_id": item.get("call_id"), "content": item.get("output")}
            messages.append({"role": TOOL} | result)
        elif kind == "message" and item.get("role", ASSISTANT) != ASSISTANT:
            messages.append({"role": item["role"], "content": item.get("content")})
        else:
            if not messages or messages[-1]["role"] != ASSISTANT:
                messages.append({"role": ASSISTANT, "content": None})
            _add_to_reply(messages[-1], kind, item)
    return messages


def tagged_reply(text: str) -> Message:
    """A reply with its `<tool_call>` tags as calls. One whose JSON does not parse stays text."""
    calls = []

    def take(match: re.Match[str]) -> str:
        if not (isinstance(call := parse_json(match[1]), dict) and call.get("name")):
            return match[0]
        calls.append(read_tool_call(call).as_dict())
        return ""

    rest = _CALL.sub(take, text) if "<tool_call>" in text else text
    if not calls:
        return {"role": ASSISTANT, "content": text}
    return {"role": ASSISTANT, "content": rest.strip(), "tool_calls": calls}


def tagged_results(role: str, text: str) -> list[Message]:
    """A message for each `<tool_response>`, or the text as one message if it has anything else."""
    results = _RESULT.findall(text) if "<tool_response>" in text else []
    if not results or _RESULT.sub("", text).strip():
        return [{"role": role, "content": text}]
    return [{"role": TOOL, "content": result.strip()} for result in results]


def _add_to_reply(reply: Message, kind: str, item: dict[str, Any]) -> None:
    def append(key: str, text: str) -> None:
        reply[key] = "\n".join(filter(None, [reply.get(key), text])) or None

    if kind == "reasoning":
        parts = objects_at(item, "content") or objects_at(item, "summary")
        append("reasoning_content", "\n".join(str(part.get("text") or "") for part in parts))
    elif kind.endswith("_call"):
        call = read_tool_call(item)
        if not call.name:  # one of the server's own tools, such as web_search_call
            call = ToolCall(call.id, kind.removesuffix("_call"), item.get("action") or {})
        reply.setdefault("tool_calls", []).append(call.as_dict())
    else:
        append("content", text_of(item.get("content")) if kind == "message" else json.dumps(item))


def _sharegpt(item: dict[str, Any]) -> Iterator[Message]:
    speaker = str(item.get("from") or item["role"]).lower()
    text, role = text_of(item.get("value", item.get("content"))), _SPEAKERS.get(speaker, speaker)
    if speaker == "function_call" and isinstance(calls := parse_json(text), dict | list):
        listed = calls if isinstance(calls, list) else [calls]
        found = [read_tool_call(as_object(call, "a call")).as_dict() for call in listed]
        yield {"role": role, "content": None, "tool_calls": found}
    elif role == ASSISTANT:
        yield tagged_reply(text)
    else:
        yield from (
            [{"role": role, "content": text}] if role == "system" else tagged_results(role, text)
        )


def _is_sharegpt(line: dict[str, Any]) -> bool:
    match line.get("conversations"):
        case [{"from": _} | {"role": _}, *_]:
            return True
    return False


def _is_responses(line: dict[str, Any]) -> bool:
    match line:
        case {"responses_create_params": dict()} | {
            "input": str() | list(),
            "output": [{"type": _}, *_],
        }:
            return True
        case {"input": str() | list(), "response": {"output": list()}}:
            return True
    return False
