"""Messages and tool calls in the shapes that model servers and chat templates accept."""

import json
from typing import Any

from rollbook.records.message import Message, ToolCall, read_tool_call, text_of, tool_calls_of
from rollbook.records.values import plain

_OTHER_SHAPES = ("name", "arguments", "input", "index")


def standard_call(call: dict[str, Any]) -> dict[str, Any]:
    """In OpenAI's shape. Unknown fields stay: Gemini wants its signature of each call back."""
    others = {key: value for key, value in call.items() if key not in _OTHER_SHAPES}
    return others | read_tool_call(call).as_dict()


def for_server(message: Message) -> Message:
    """A copy that a strict server accepts."""
    sent: Message = plain(message)
    sent.pop("is_error", None)
    if sent.get("tool_calls"):
        sent["tool_calls"] = [
            standard_call(call) | _repaired(call).as_dict() for call in tool_calls_of(sent)
        ]
    return sent


def for_template(message: Message) -> Message:
    """With its content as text, and each call's arguments as an object."""
    shown = message | {"content": text_of(message.get("content"))}
    shown.pop("tool_calls", None)  # templates ask whether the key is there
    if calls := list(map(_repaired, tool_calls_of(message))):
        shown["tool_calls"] = [
            call.as_dict() | {"function": {"name": call.name, "arguments": call.parsed_arguments}}
            for call in calls
        ]
    return shown


def _repaired(given: dict[str, Any]) -> ToolCall:
    """Servers parse the arguments of earlier calls, and refuse the whole request if they cannot."""
    call = read_tool_call(given)
    arguments = call.arguments or "{}"
    if call.parsed_arguments is None:
        arguments = json.dumps({"invalid_json": call.arguments_text}, ensure_ascii=False)
    return ToolCall(call.id, call.name or "unnamed", arguments)
