"""The turns of an Inspect sample.

They come from its model events, which hold what the model was actually sent. The sample's own
messages are only the solver's final conversation, and are used when there are no events.
"""

import json
from collections.abc import Iterator
from typing import Any

from rollbook.formats.shared import conversations
from rollbook.formats.shared.values import integer, object_at, objects_at, only
from rollbook.records.episode import Message
from rollbook.records.message import ASSISTANT, role_of
from rollbook.records.values import replace_leaves

_ATTACHMENT = "attachment://"
_SCORING = ("scorer", "scorers")
_FINISH_REASONS = {"max_tokens": "length", "unknown": None}
_IDENTITY = ("id", "role", "content", "tool_calls", "tool_call_id", "error")


def with_attachments(value: Any, sample: dict[str, Any]) -> Any:
    """A part of a sample, with the long texts that Inspect stores separately put back."""
    attachments = object_at(sample, "attachments")

    def attached(leaf: Any) -> Any:
        is_reference = isinstance(leaf, str) and leaf.startswith(_ATTACHMENT)
        return attachments.get(leaf.removeprefix(_ATTACHMENT), leaf) if is_reference else leaf

    return replace_leaves(value, attached) if attachments else value


def read_turns(sample: dict[str, Any], model: Any) -> dict[str, Any]:
    """The episode's `turns`, which are the calls of `model`, and its `last_messages`."""
    seen: dict[str, Message] = {}

    def shared(items: list[dict[str, Any]]) -> list[Message]:
        """A message that the log repeats becomes one object."""
        messages = conversations.as_messages(with_attachments(items, sample), "user")
        return [seen.setdefault(_identity(message), message) for message in messages]

    def reply(output: dict[str, Any]) -> Message:
        return shared([output["choices"][0]["message"]])[0]

    messages = shared(objects_at(sample, "messages"))
    pool = shared(objects_at(object_at(sample, "events_data"), "messages"))
    calls: list[tuple[list[Message], Message, dict[str, Any]]] = []
    for event in _policy_events(objects_at(sample, "events"), model):
        pooled = [one for start, end in event.get("input_refs") or () for one in pool[start:end]]
        output = event["output"]
        calls.append((pooled or shared(objects_at(event, "input")), reply(output), output))

    if not calls:
        output = object_at(sample, "output")
        last = reply(output) if objects_at(output, "choices") else None
        for index, message in enumerate(messages):
            if role_of(message) == ASSISTANT and message.get("source") != "input":
                calls.append((messages[:index], message, output if message is last else {}))
        if last and not calls:
            calls.append((messages, last, output))

    return conversations.episode_fields(
        [conversations.ModelCall(sent, said, _turn_fields(output)) for sent, said, output in calls],
        [*messages, *(said for _, said, _ in calls)],
    )


def _identity(message: Message) -> str:
    return json.dumps(only(message, _IDENTITY), sort_keys=True)


def _policy_events(events: list[dict[str, Any]], model: Any) -> list[dict[str, Any]]:
    """The evaluated model's answers, or any model's if the solver never called that one."""
    answered = [
        event
        for event in _outside_scoring(events)
        if event.get("event") == "model"
        and event.get("origin") in (None, "agent")
        and not (event.get("pending") or event.get("error"))
        and objects_at(object_at(event, "output"), "choices")
    ]
    return [e for e in answered if e.get("model") == model and not e.get("role")] or answered


def _outside_scoring(events: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Older logs do not say that a call was a grader's, but put it in a scorer's span or step."""
    spans: set[str] = set()
    is_in_step = False
    for event in events:
        kind, is_scorer = event.get("event"), event.get("type") in _SCORING
        if kind == "span_begin" and (is_scorer or event.get("parent_id") in spans):
            spans.add(event["id"])
        elif kind == "step" and is_scorer:
            is_in_step = event.get("action") == "begin"
        elif not is_in_step and event.get("span_id") not in spans:
            yield event


def _turn_fields(output: dict[str, Any]) -> dict[str, Any]:
    reason = output["choices"][0].get("stop_reason") if output else None
    usage = object_at(output, "usage")
    return {
        "finish_reason": _FINISH_REASONS.get(str(reason), reason),
        "latency_s": output.get("time"),
        "input_tokens": _input_tokens(usage),
        "output_tokens": usage.get("output_tokens"),
        "cost": usage.get("total_cost"),
    }


def _input_tokens(usage: dict[str, Any]) -> int | None:
    """All the tokens of the prompt. Inspect counts cached tokens separately."""
    if (fresh := integer(usage.get("input_tokens"), "input_tokens")) is None:
        return None
    read, written, output = (
        integer(usage.get(key), key) or 0
        for key in ("input_tokens_cache_read", "input_tokens_cache_write", "output_tokens")
    )
    # Older versions included them for OpenAI's models, which shows in the total.
    is_whole = usage.get("total_tokens") == fresh + output and read + written <= fresh
    return fresh if is_whole else fresh + read + written
