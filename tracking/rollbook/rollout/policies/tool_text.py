"""Tools for a model that has only text, in the `<tool_call>` form of Hermes and Qwen."""

import json
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from rollbook.records.message import TOOL, USER, Message, ToolCall, read_tool_call, text_of
from rollbook.records.reasoning import strip_reasoning
from rollbook.rollout.policies.base import ToolSchema

CALL_TAGS = OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"

_INSTRUCTIONS = (
    "You may call these tools:\n<tools>\n{tools}\n</tools>\n\nWrite each call in this form:\n"
    '<tool_call>\n{{"name": NAME, "arguments": JSON_OBJECT}}\n</tool_call>'
)
_CALL = re.compile(rf"{OPEN_CALL}(.*?)(?:{CLOSE_CALL}|(?={OPEN_CALL})|\Z)", re.DOTALL)
_TAG = re.compile(r"<(?=/?(?:think|tool_call))")  # within a call, it is escaped as JSON allows
_NAME = re.compile(r'"name"\s*:\s*"([^"\\]+)"')


def as_text_messages(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> list[Message]:
    """The conversation with the tools in its system message, and results from the user."""
    written: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == TOOL):
        if is_result:
            results = (f"<tool_response>\n{_text(each)}\n</tool_response>" for each in run)
            written.append({"role": USER, "content": "\n".join(results)})
        else:
            written += [{"role": each["role"], "content": _text(each)} for each in run]
    system = [written.pop(0)["content"]] if written[0]["role"] == "system" else []
    system.append(_INSTRUCTIONS.format(tools="\n".join(map(_json, tools))))
    return [{"role": "system", "content": "\n\n".join(system)}, *written]


def split_calls(completion: str) -> tuple[str, list[dict[str, Any]]]:
    """The text without its calls, and the calls. One in the reasoning was only considered."""
    answer = strip_reasoning(completion)
    calls = [_read_call(body.strip()).as_dict() for body in _CALL.findall(answer)]
    if not calls:
        return completion, []
    if completion.endswith(answer):
        return completion.removesuffix(answer) + _CALL.sub("", answer).strip(), calls
    return _CALL.sub("", completion).strip(), calls


def _read_call(body: str) -> ToolCall:
    """A call that does not parse is still a call, so that the model is told what was wrong."""
    if not (fields := ToolCall(None, None, body).parsed_arguments):
        name = _NAME.search(body)
        return ToolCall(None, name[1] if name else None, body)
    return read_tool_call({"arguments": fields.get("parameters")} | fields)._replace(id=None)


def _text(message: Message) -> str:
    bodies = (
        f'{{"name": {_json(call.name)}, "arguments": {call.arguments_text}}}'
        for call in map(read_tool_call, message.get("tool_calls") or ())
    )
    calls = ["\n".join([OPEN_CALL, _TAG.sub(r"\\u003c", body), CLOSE_CALL]) for body in bodies]
    return "\n".join(filter(None, [text_of(message.get("content")), *calls]))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
