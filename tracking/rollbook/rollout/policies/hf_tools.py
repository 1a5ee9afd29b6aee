"""What a chat template can do with tools, and reading the calls that its model writes."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import jinja2

from rollbook.records.message import Message, ToolCall, tool_calls_of
from rollbook.records.reasoning import OPEN
from rollbook.rollout.policies.base import Reply, ToolSchema
from rollbook.rollout.policies.messages import for_template, standard_call
from rollbook.rollout.policies.tool_text import OPEN_CALL, split_calls

_NAME, _DESCRIPTION, _ARGUMENT, _RESULT = (f"rollbook_probe_{letter}" for letter in "abcd")
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"name": _NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}
_CALL = ToolCall("call_0_0", _NAME, {"key": _ARGUMENT})
_EXCHANGE: Sequence[Message] = (
    {"role": "user", "content": "Go."},
    {"role": "assistant", "content": "", "tool_calls": [_CALL.as_dict()]},
    {"role": "tool", "tool_call_id": _CALL.id, "name": _NAME, "content": _RESULT},
)


class ToolFormat:
    is_native: bool
    """The template shows tools, calls and results, and we can read calls of that form."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        example = _render_exchange(tokenizer)
        shows_all = all(part in example for part in (_DESCRIPTION, _ARGUMENT, _RESULT))
        self._response_template = _response_template(tokenizer) if shows_all else None
        is_tagged = _CALL._replace(id=None).as_dict() in split_calls(example)[1]
        self.is_native = shows_all and bool(self._response_template or is_tagged)
        self._reads_tags = OPEN_CALL in example or not self.is_native

    def read_calls(
        self,
        reply: Reply,
        context: Sequence[int],
        generated: Sequence[int],
        tools: Sequence[ToolSchema],
    ) -> Reply:
        """The reply with its calls apart from its text."""
        # The parser would take a call that was cut off for a whole one.
        if self._response_template and reply.finish_reason != "length":
            with suppress(ValueError, TypeError, KeyError, RecursionError):
                message = self._tokenizer.parse_response(
                    list(generated), self._response_template, prefix=list(context), tools=tools
                )
                if calls := tool_calls_of(message):
                    return replace(
                        reply,
                        completion=(message.get("content") or "").strip(),
                        reasoning=message.get("reasoning_content") or message.get("thinking"),
                        starts_in_reasoning=False,
                        tool_calls=list(map(standard_call, calls)),
                    )
        if not self._reads_tags:
            return reply
        opening = OPEN if reply.starts_in_reasoning else ""
        text, calls = split_calls(opening + reply.completion)
        return replace(reply, completion=text.removeprefix(opening), tool_calls=calls)


def _render_exchange(tokenizer: Any) -> str:
    tools = [{"type": "function", "function": _TOOL}]
    with suppress(jinja2.TemplateError, TypeError, ValueError):
        messages = list(map(for_template, _EXCHANGE))
        return str(tokenizer.apply_chat_template(messages, tools=tools, tokenize=False))
    return ""


def _response_template(tokenizer: Any) -> Any:
    """The tokenizer's own, or else TRL's for a chat template that it knows."""
    if own := getattr(tokenizer, "response_template", None):
        return own
    with suppress(ImportError, ValueError):
        from trl.chat_template_utils import add_response_schema

        return add_response_schema(copy.copy(tokenizer)).response_template
    return None
