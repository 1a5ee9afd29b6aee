"""Converting lists of chat messages to turns."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rollbook.formats.shared.values import as_object, without
from rollbook.records.episode import Message, Turn
from rollbook.rollout.policies.base import flat_prompt

# Each turn's prompt repeats the history, so their total size is quadratic in the turns.
_MAX_FLAT_PROMPT = 100_000
_PLAIN_KEYS = {"role", "content", "reasoning_content", "id", "source", "model"}


def as_messages(value: Any, role: str) -> list[Message]:
    """A list of messages, from a list, a single message or plain text."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [as_message(item) for item in items]


def as_message(value: Any) -> Message:
    """A message as the file has it, but with its tool calls in OpenAI's shape."""
    message = as_object(value, "each message")
    if isinstance(calls := message.get("tool_calls"), list):
        return message | {"tool_calls": [_tool_call(call) for call in calls]}
    return message


def _tool_call(call: Any) -> Any:
    """Inspect names the tool in `function` and verifiers in `name`. Anything else is kept as is."""
    fields = parse_json(call)  # verifiers' results hold each call as JSON text
    if not isinstance(fields, dict):
        return call
    name, arguments = fields.get("function", fields.get("name")), fields.get("arguments", {})
    if not isinstance(name, str):
        return fields
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    rest = without(fields, ("name", "arguments"))
    return rest | {
        "type": fields.get("type") or "function",
        "function": {"name": name, "arguments": text},
    }


def parse_json(value: Any) -> Any:
    """Parse a JSON string. Any other value is returned unchanged."""
    try:
        return json.loads(value)
    except (TypeError, ValueError, RecursionError):
        return value


def make_turn(history: Sequence[Message], answer: Message, **fields: Any) -> Turn:
    texts = [{"role": str(m.get("role")), "content": text_of(m.get("content"))} for m in history]
    is_short = sum(len(message["content"]) for message in texts) <= _MAX_FLAT_PROMPT
    turn = Turn(
        prompt=flat_prompt(texts) if history and is_short else None,
        completion=text_of(answer.get("content")) or text_of(answer.get("refusal")),
        reasoning=_reasoning(answer),
        **fields,
    )
    turn.messages = list(history)  # shared between turns; validating would copy them
    return turn


def exchange(prompt: Any, completion: Any) -> tuple[list[Turn], dict[str, Any]]:
    """The turns of a prompt and its completion, and metadata for any messages they omit."""
    if isinstance(prompt, str) and isinstance(completion, str | None):
        return [Turn(prompt=prompt, completion=completion)], {}
    given = as_messages(prompt, "user")
    messages = given + as_messages(completion, "assistant")
    answers = [i for i in range(len(given), len(messages)) if is_assistant(messages[i])]
    turns = [make_turn(messages[:i], messages[i]) for i in answers]
    return turns, remaining_messages(messages, turns, [messages[i] for i in answers])


def is_assistant(message: Message) -> bool:
    return str(message.get("role")).strip().lower() == "assistant"


def remaining_messages(
    messages: Iterable[Message], turns: Sequence[Turn], answers: Iterable[Message]
) -> dict[str, Any]:
    """Metadata for messages that are in no turn, such as a last tool call and its result.

    They are matched by identity, since a conversation can say the same thing twice.
    """
    held = {id(message) for one in turns for message in one.messages}
    held |= {id(answer) for answer in answers if _is_plain(answer)}
    rest = {id(message): message for message in messages if id(message) not in held}
    return {"last_messages": list(rest.values())} if rest else {}


def new_messages(turns: Iterable[Turn]) -> Iterator[list[Message]]:
    """Each turn's messages, without the history that it repeats from the previous turn."""
    previous: list[Message] = []
    for one in turns:
        is_continued = one.messages[: len(previous)] == previous
        yield one.messages[len(previous) if is_continued else 0 :]
        previous = one.messages


def _is_plain(answer: Message) -> bool:
    is_text = isinstance(answer.get("content"), str | None)
    return is_text and not any(without(answer, _PLAIN_KEYS).values())


def text_of(content: Any) -> str:
    if not isinstance(content, list):
        return "" if content is None else str(content)
    texts = (p.get("text", p.get("refusal")) if isinstance(p, dict) else p for p in content)
    return "\n".join(text for text in texts if isinstance(text, str))


def _reasoning(answer: Message) -> str | None:
    for key in ("reasoning_content", "reasoning"):
        if answer.get(key) and isinstance(answer[key], str):
            return str(answer[key])
    lists = (answer.get(key) for key in ("thinking_blocks", "content"))
    parts = (part for items in lists if isinstance(items, list) for part in items)
    thoughts = (_thought(part) for part in parts if isinstance(part, dict))
    return "\n".join(text for text in thoughts if text and isinstance(text, str)) or None


def _thought(part: dict[str, Any]) -> Any:
    if part.get("redacted"):  # its `reasoning` is ciphertext
        return part.get("summary")
    return part.get("reasoning") or part.get("thinking") or part.get("summary")
