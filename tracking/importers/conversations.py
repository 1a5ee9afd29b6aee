"""A list of chat messages as turns."""

from collections.abc import Iterator, Sequence
from typing import Any

from tracking.episode import Message, Turn
from tracking.importers.values import as_object, only
from tracking.rollout.policies.base import flat_prompt

# Each turn's prompt repeats the history, so in a long conversation they grow with its square.
_MAX_FLAT_PROMPT = 100_000
_PLAIN_KEYS = {"role", "content", "reasoning_content", "id", "source", "model"}


def as_messages(value: Any, role: str) -> list[Message]:
    """A list of messages, from one or from a bare text."""
    if isinstance(value, str):
        return [{"role": role, "content": value}]
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [as_object(item, "each message") for item in items]


def turn(history: Sequence[Message], answer: Message, **fields: Any) -> Turn:
    texts = [{"role": str(m.get("role")), "content": _text(m.get("content"))} for m in history]
    is_short = sum(len(message["content"]) for message in texts) <= _MAX_FLAT_PROMPT
    thoughts = "\n".join(_parts(answer.get("content"), "reasoning"))
    made = Turn(
        prompt=flat_prompt(texts) if history and is_short else None,
        completion=_text(answer.get("content")),
        reasoning=answer.get("reasoning_content") or thoughts or None,
        **fields,
    )
    made.messages = list(history)  # shared between turns; validating would copy them
    return made


def exchange(prompt: Any, completion: Any) -> tuple[list[Turn], dict[str, Any]]:
    """The turns of a prompt and all that followed it, and metadata for what they leave out."""
    if isinstance(prompt, str) and isinstance(completion, str | None):
        return [Turn(prompt=prompt, completion=completion)], {}
    given = as_messages(prompt, "user")
    messages = given + as_messages(completion, "assistant")
    answers = [i for i in range(len(given), len(messages)) if is_answer(messages[i])]
    return [turn(messages[:i], messages[i]) for i in answers], leftovers(messages, answers)


def is_answer(message: Message) -> bool:
    return str(message.get("role")).strip().lower() == "assistant"


def leftovers(messages: Sequence[Message], answers: Sequence[int]) -> dict[str, Any]:
    """The messages that no turn holds in full: a last tool call, and whatever came after."""
    start = 0
    if answers:
        last = messages[answers[-1]]
        is_plain = not any(only(last, last.keys() - _PLAIN_KEYS).values())
        start = answers[-1] + is_plain
    return {"last_messages": messages[start:]} if messages[start:] else {}


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "\n".join(_parts(content, "text"))
    return "" if content is None else str(content)


def _parts(content: Any, kind: str) -> Iterator[str]:
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and isinstance(part.get(kind), str):
            yield part[kind]
