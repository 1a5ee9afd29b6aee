"""An episode as a record that has each message once, however often its turns repeat them.

`messages` is the conversation. The turns are under one more key, as spans (a start and a stop):

    history        the messages that were given, and not made up from a turn, as spans of `messages`
    last_messages  as spans of `messages`
    prompts        one text, escaped as in the store
    turns          `messages` as spans of the history, `prompt` as spans of that text or as
                   "flat", and `reply`, the position of the message that has the fields which the
                   turn leaves out
"""

from collections.abc import Sequence
from itertools import accumulate, compress
from operator import is_
from typing import Any

from rollbook.formats.values import as_object, objects_at, without
from rollbook.records.conversation import as_dictionaries, has_only_flat_prompts, lay_out_prompts
from rollbook.records.episode import Episode, Message, Turn
from rollbook.records.prompts import FLAT, LazyPrompt, PromptText
from rollbook.records.turn import held_prompt
from rollbook.records.values import MARK, Span, escape, merge_spans, unescape

KEY = "rollbook"
MANY_TURNS = 32
"""With more turns than this, an episode's repeated history may not fit in memory."""

_IN_REPLY = {"completion": "content", "reasoning": "reasoning_content", "tool_calls": "tool_calls"}
_TURN_FIELDS = [
    (name, _IN_REPLY.get(name), empty)
    for name, empty in without(vars(Turn()), ("messages", "prompt")).items()
]
"""Each field, the key of a reply that may hold it, and its default."""


def is_packed(record: dict[str, Any]) -> bool:
    return isinstance(record.get(KEY), dict) and "messages" in record


def pack(episode: Episode) -> dict[str, Any]:
    conversation = episode.conversation
    given = as_dictionaries(conversation, episode.turns)
    messages = [message for message in given if message is not None]
    moved = list(accumulate([message is not None for message in given], initial=0))
    is_given = [message is not None for message in conversation.messages]
    in_history = list(accumulate(is_given, initial=0))
    history = merge_spans((at, at + 1) for at in compress(moved, is_given))
    prompts: Sequence[Any] = [held_prompt(turn) and FLAT.value for turn in episode.turns]
    text = ""
    if not has_only_flat_prompts(episode.turns):
        text, prompts = lay_out_prompts(episode.turns, escape)
    turns = []
    for index, turn in enumerate(episode.turns):
        reply = moved[conversation.ends[index] - 1] if conversation.has_reply[index] else None
        spans = [(in_history[a], in_history[b]) for a, b in conversation.contexts[index]]
        packed = {"messages": spans, "prompt": prompts[index], "reply": reply}
        fields, said = vars(turn), {} if reply is None else messages[reply]
        for name, key, empty in _TURN_FIELDS:
            value, known = fields[name], said.get(key, empty) if key else empty
            if value is not known and not _is_same(value, known):
                packed[name] = value
        turns.append(packed)
    last = [(moved[start], moved[stop]) for start, stop in conversation.last]
    return episode.model_dump(exclude={"turns", "last_messages"}) | {
        "messages": messages,
        KEY: {
            "message_count": len(messages),
            "history": history,
            "last_messages": last,
            "prompts": text,
            "turns": turns,
        },
    }


def unpack(record: dict[str, Any]) -> dict[str, Any]:
    """The record with `turns` and `last_messages`. The turns share their messages and prompts."""
    packed, messages = as_object(record[KEY], repr(KEY)), objects_at(record, "messages")
    if packed["message_count"] != len(messages):
        raise ValueError(
            f"messages were added or removed since the export; without its {KEY!r} key the line "
            "is imported as a plain conversation"
        )
    history, text = _select(messages, packed["history"]), packed["prompts"]
    if not isinstance(text, str):
        raise ValueError(f"'prompts' must be text, not {text!r:.40}")
    source = PromptText(text, unescape if MARK in text else None)
    turns = []
    for turn in objects_at(packed, "turns"):
        reply, prompt = turn["reply"], turn["prompt"]
        replies = [] if reply is None else _select(messages, [(reply, reply + 1)])
        fields = (_from_reply(replies[0]) if replies else {}) | without(turn, ["reply"])
        fields["messages"] = _select(history, turn["messages"])
        if prompt is not None:
            is_flat = prompt == FLAT.value
            fields["prompt"] = FLAT if is_flat else LazyPrompt(source, _spans(prompt, len(text)))
        turns.append(fields)
    last = _select(messages, packed["last_messages"])
    return without(record, (KEY, "messages")) | {"turns": turns, "last_messages": last}


def _is_same(first: Any, second: Any) -> bool:
    """Other values than texts are compared as text, so that 1 is not true and NaN equals itself."""
    if type(first) is list and first == second and all(map(is_, first, second)):
        return True
    return first == second if isinstance(first, str) else repr(first) == repr(second)


def _from_reply(reply: Message) -> dict[str, Any]:
    return {field: reply[key] for field, key in _IN_REPLY.items() if key in reply}


def _select(messages: Sequence[Message], spans: Any) -> list[Message]:
    return [one for start, stop in _spans(spans, len(messages)) for one in messages[start:stop]]


def _spans(given: Any, length: int) -> list[Span]:
    if not isinstance(given, list):
        raise ValueError(f"{given!r:.40} must be a list of spans")
    for start, stop in given:
        if not (type(start) is type(stop) is int and 0 <= start <= stop <= length):
            raise ValueError(f"{[start, stop]!r:.40} must be a span between 0 and {length}")
    return [(start, stop) for start, stop in given]
