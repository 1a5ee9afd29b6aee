"""One typed message, whichever API's shape it was given in.

Records and exports keep messages as dictionaries. Only this module looks inside them, and it
accepts any dictionary, since a stored episode must always be readable.
"""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic_core import from_json

from rollbook.records.reasoning import split_reasoning

Message = dict[str, Any]
"""A message exactly as it was given."""

ASSISTANT, TOOL, USER = "assistant", "tool", "user"
SYSTEM_ROLES = ("system", "developer")

_USUAL_ROLES = (USER, ASSISTANT, TOOL, *SYSTEM_ROLES)
_CALL_PARTS = ("tool_use", "server_tool_use", "mcp_tool_use")
_RESULT_PARTS = ("tool_result", "mcp_tool_result")
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning")
_MEDIA = re.compile("image|audio|video|file|document")
_FAILURE = re.compile(
    r'"(?:exit_?code|return_?code)":\s*-?[1-9]|"status":\s*"(?:failed|error)"|<returncode>-?[1-9]'
    r"|\A(?:error\b|traceback \(most recent)",
    re.IGNORECASE,
)
_EMBEDDED_IMAGE = re.compile("data:image/(png|jpe?g|gif|webp);base64,")


class ToolCall(NamedTuple):
    id: str | None
    name: str | None
    arguments: Any
    """As given: JSON text, which may not parse, or an object."""

    @property
    def arguments_text(self) -> str:
        if isinstance(self.arguments, str):
            return self.arguments
        return json.dumps(self.arguments, ensure_ascii=False, separators=(",", ":"))

    @property
    def parsed_arguments(self) -> dict[str, Any] | None:
        """The arguments as a dictionary, or None if they are not a JSON object. Empty text gives
        {}."""
        arguments = _parsed(self.arguments or {})
        return arguments if isinstance(arguments, dict) else None

    def as_dict(self) -> dict[str, Any]:
        """The call in OpenAI's shape."""
        function = {"name": self.name, "arguments": self.arguments_text}
        return {"id": self.id, "type": "function", "function": function}


class ChatMessage(NamedTuple):
    role: str
    """The role in lower case, which is `tool` for a tool's result."""
    text: str
    """The text without reasoning. An image or a sound becomes a placeholder, such as `[image]`."""
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None
    """The call that a tool's result answers."""
    is_error: bool | None = None
    """Whether a tool failed; None if the message does not say."""
    images: tuple[str, ...] = ()
    """The data URLs of the images that it embeds. An image at an address is not among them."""

    @property
    def reports_failure(self) -> bool:
        """Whether a tool's result is flagged as an error or, with no flag, says so itself."""
        if self.role != TOOL or self.is_error is not None:
            return bool(self.is_error)
        return bool(_FAILURE.search(self.text))


def normalize(message: Message) -> list[ChatMessage]:
    """Convert a message to typed ones. There can be several, since Anthropic puts tool results
    inside the user's message."""
    role, content = role_of(message), message.get("content")
    if role == ASSISTANT:
        text, reasoning = split_reasoning(written_text(message))
        calls = tuple(map(read_tool_call, tool_calls_of(message)))
        return [ChatMessage(role, text, separate_reasoning(message) or reasoning, calls)]
    if role in (TOOL, "function"):
        call_id = _name(message.get("tool_call_id", message.get("id")))
        text, images = text_of(content), _images(content)
        return [ChatMessage(TOOL, text, None, (), call_id, _is_error(message), images)]
    if type(content) is str:
        return [ChatMessage(role, content)]
    parts = _parts(content, _RESULT_PARTS)
    if not parts:
        return [ChatMessage(role, text_of(content), images=_images(content))]
    results = [
        ChatMessage(
            TOOL,
            text_of(part.get("content")),
            call_id=_name(part.get("tool_use_id")),
            is_error=bool(part.get("is_error")),
            images=_images(part.get("content")),
        )
        for part in parts
    ]
    rest = text_of([part for part in content or () if _type(part) not in _RESULT_PARTS])
    return [*results, ChatMessage(role, rest, images=_images(content))] if rest else results


def role_of(message: Message) -> str:
    role: Any = message.get("role")
    return str(role) if role in _USUAL_ROLES else str(role or "").strip().lower()


def written_text(message: Message) -> str:
    """A message's text as its author wrote it, with any `<think>` block."""
    text = text_of(message.get("content")) or text_of(message.get("refusal"))
    return text or ("[audio]" if message.get("audio") else "")


def text_of(content: Any) -> str:
    """Content as text, without the parts that are calls or reasoning."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and any(map(_is_part, content)):
        return "\n".join(filter(None, map(_part_text, content)))
    if _is_part(content):
        return _part_text(content)
    return "" if content == [] else json.dumps(content, ensure_ascii=False)  # a tool's own data


def content_parts(message: Message) -> list[dict[str, Any]]:
    """The parts of a message's content, such as texts and images. Plain text has none."""
    content = message.get("content")
    return [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []


def separate_reasoning(message: Message) -> str | None:
    """Reasoning that came in a field or a part of its own."""
    for key in ("reasoning_content", "reasoning"):
        if (text := message.get(key)) and isinstance(text, str):
            return text
    blocks = message.get("thinking_blocks")
    parts = [one for one in blocks if isinstance(one, dict)] if isinstance(blocks, list) else []
    thoughts = map(_thought, parts or _parts(message.get("content"), _REASONING_PARTS))
    return "\n".join(text for text in thoughts if text and isinstance(text, str)) or None


def tool_calls_of(message: Message) -> list[dict[str, Any]]:
    """A message's calls, each as it was given."""
    calls = message.get("tool_calls") or message.get("function_call")
    if not calls:
        return _parts(message.get("content"), _CALL_PARTS)
    # verifiers writes each call as JSON text.
    found = map(_parsed, calls if isinstance(calls, list) else [calls])
    return [call if isinstance(call, dict) else {"arguments": call} for call in found]


def read_tool_call(call: dict[str, Any]) -> ToolCall:
    inner = call.get("function", call.get("custom"))
    fields = inner if isinstance(inner, dict) else call
    name = inner if isinstance(inner, str) else fields.get("name")  # Inspect's shape
    arguments = fields.get("arguments", fields.get("input"))
    call_id = _name(call.get("call_id", call.get("id")))
    return ToolCall(call_id, _name(name), {} if arguments is None else arguments)


def _part_text(part: Any) -> str:
    if not (kind := _type(part)):
        return text_of(part.get("text", part) if isinstance(part, dict) else part)
    if kind in _CALL_PARTS or kind in _REASONING_PARTS:
        return ""
    if kind in _RESULT_PARTS:
        return text_of(part.get("content"))
    if media := _MEDIA.search(kind):
        return f"[{media[0]}]"
    text = part.get("text", part.get("refusal"))
    return text if isinstance(text, str) else f"[{kind:.40}]"


def _images(content: Any) -> tuple[str, ...]:
    """The data URLs of the images embedded in content parts of OpenAI, Anthropic or Inspect."""
    found = []
    for part in content if type(content) is list else ():
        if "image" in _type(part):
            source = part.get("image_url") or part.get("image") or part.get("source")
            if isinstance(source, dict):
                embedded = f"data:{source.get('media_type')};base64,{source.get('data')}"
                source = source.get("url") or embedded
            if isinstance(source, str) and _EMBEDDED_IMAGE.match(source):
                found.append(source)
    return tuple(found)


def _is_error(message: Message) -> bool | None:
    if message.get("is_error") is not None:
        return bool(message["is_error"])
    return bool(message["error"]) if "error" in message else None


def _thought(part: dict[str, Any]) -> Any:
    if part.get("redacted"):  # its `reasoning` is ciphertext
        return part.get("summary")
    return part.get("reasoning") or part.get("thinking") or part.get("text") or part.get("summary")


def _type(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    return kind if isinstance(kind, str) else ""


def _is_part(value: Any) -> bool:
    """Whether it is a content part. A tool's own data may have a `type` too."""
    kind = _type(value)
    if kind in (*_CALL_PARTS, *_RESULT_PARTS, *_REASONING_PARTS, "refusal"):
        return True
    if media := _MEDIA.search(kind):
        return media[0] != "file" or any(key in value for key in ("file", "file_data", "file_id"))
    return kind.endswith("text") and "text" in value


def _parts(content: Any, kinds: tuple[str, ...]) -> list[dict[str, Any]]:
    return [part for part in content if _type(part) in kinds] if isinstance(content, list) else []


def _name(value: Any) -> str | None:
    return None if value in (None, "") else str(value)


def texts_in(arguments: str) -> Iterator[str]:
    """The strings within a tool's JSON arguments, without JSON's escapes. They may be cut off."""
    try:
        waiting = [from_json(arguments.encode(), allow_partial="trailing-strings")]
    except ValueError:  # as for half of a surrogate pair, which `json` accepts
        waiting = [_parsed(arguments)]
    while waiting:
        if isinstance(value := waiting.pop(), dict | list):
            waiting += reversed(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, str):
            yield value


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
