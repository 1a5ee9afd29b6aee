"""Conversations in the Responses and ShareGPT shapes, or as one text, as OpenAI's messages."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from rollbook.formats.shared.values import as_object, object_at, objects_at, parse_json, without
from rollbook.records.episode import TOTAL_USAGE
from rollbook.records.message import (
    ASSISTANT,
    TOOL,
    USER,
    Message,
    ToolCall,
    read_tool_call,
    text_of,
)

_PARAMS = "responses_create_params"
_SPEAKERS = {"human": USER, "gpt": ASSISTANT, "function_call": ASSISTANT, "observation": TOOL}
_SPEAKERS |= {"function_response": TOOL, "model": ASSISTANT}
_CALL, _RESULT = (
    re.compile(rf"<{tag}>((?:(?!<{tag}>).)*?)</{tag}>", re.DOTALL)
    for tag in ("tool_call", "tool_response")
)


def is_other_shape(line: dict[str, Any]) -> bool:
    return _is_sharegpt(line) or _is_responses(line)


def with_messages(line: dict[str, Any]) -> dict[str, Any]:
    """The line, with its conversation under `messages` whatever shape it had."""
    if line.get("messages") is not None or not is_other_shape(line):
        return line
    if _is_sharegpt(line):
        messages = [one for item in objects_at(line, "conversations") for one in _sharegpt(item)]
        return without(line, ["conversations"]) | {"messages": messages}
    request = object_at(line, _PARAMS) or line
    response = line["response"] if isinstance(line.get("response"), dict) else line
    asked = request.get("input") or []
    system = [{"role": "system", "content": text} for text in [request.get("instructions")] if text]
    given = from_responses([{"role": USER, "content": asked}] if isinstance(asked, str) else asked)
    written = from_responses(objects_at(response, "output"))
    rest = without(line, (_PARAMS, "response", "input", "output", "instructions", "usage"))
    if replies := [message for message in written if message["role"] == ASSISTANT]:
        # Where `output` has several turns, NeMo Gym's usage is that of the last one alone.
        replies[-1]["usage"] = response.get("usage")
        if response.get("status") == "incomplete":
            replies[-1]["finish_reason"] = "length"
        if len(replies) == 1 and any(message["role"] == ASSISTANT for message in given):
            usage = object_at(response, "usage")
            rest[TOTAL_USAGE] = {key: usage.get(key) for key in ("input_tokens", "output_tokens")}
    return rest | {"messages": [*system, *given, *written]}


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
    """A reply whose calls are JSON between `<tool_call>` tags. One that does not parse stays
    text."""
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
