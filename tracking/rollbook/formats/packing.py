"""An episode as a record that has each message once, however often its turns repeat them.

`messages` is the conversation. The turns are under one more key, as spans (a start and a stop):

    history        the messages that any turn was given, as spans of `messages`
    last_messages  as spans of `messages`
    prompts        one text, escaped as in the store
    turns          `messages` as spans of the history, `prompt` as spans of that text, and `reply`,
                   the position of the message that has the fields which the turn leaves out
"""

from collections.abc import Iterable, Sequence
from typing import Any

from rollbook.formats.values import as_object, objects_at, without
from rollbook.ranges import Span, merge_spans
from rollbook.records.chat import CheckedMessages
from rollbook.records.conversation import given_messages_at, places
from rollbook.records.episode import Episode, Message, Turn
from rollbook.records.history import History
from rollbook.records.prompts import LazyPrompt, PromptText
from rollbook.store.encoding import MARK, unescape
from rollbook.store.prompt_layout import lay_out_prompts

KEY = "rollbook"
MANY_TURNS = 32
"""With more turns than this, an episode's repeated history may not fit in memory."""

_IN_REPLY = {"completion": "content", "reasoning": "reasoning_content", "tool_calls": "tool_calls"}
_EMPTY_TURN = without(vars(Turn()), ("messages", "prompt"))


def is_packed(record: dict[str, Any]) -> bool:
    return isinstance(record.get(KEY), dict) and "messages" in record


def pack(episode: Episode) -> dict[str, Any]:
    history = History(episode.turns)
    messages: list[Message] = []
    replies: dict[int | None, int] = {}
    for place in places(episode, history):
        number, _, is_reply = place
        if is_reply:
            replies[number] = len(messages)
        messages += given_messages_at(episode, place)
    positions = {id(message): at for at, message in enumerate(messages)}

    def spans_of(some: Iterable[Message]) -> list[Span]:
        return merge_spans((positions[id(one)], positions[id(one)] + 1) for one in some)

    text, prompts = lay_out_prompts(episode.turns)
    turns = []
    for index, turn in enumerate(episode.turns):
        reply = replies.get(index)
        known = _EMPTY_TURN | ({} if reply is None else _from_reply(messages[reply]))
        own = {n: v for n, value in known.items() if not _is_same(v := vars(turn)[n], value)}
        turns.append({"messages": history.spans[index], "prompt": prompts[index], "reply": reply})
        turns[-1] |= own
    return episode.model_dump(exclude={"turns", "last_messages"}) | {
        "messages": messages,
        KEY: {
            "message_count": len(messages),
            "history": spans_of(history.messages),
            "last_messages": spans_of(episode.last_messages),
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
        fields["messages"] = CheckedMessages(_select(history, turn["messages"]))
        fields["prompt"] = None if prompt is None else LazyPrompt(source, _spans(prompt, len(text)))
        turns.append(fields)
    last = _select(messages, packed["last_messages"])
    return without(record, (KEY, "messages")) | {"turns": turns, "last_messages": last}


def _is_same(first: Any, second: Any) -> bool:
    """Other values than texts are compared as text, so that 1 is not true and NaN equals itself."""
    if first is second or isinstance(first, str):
        return first is second or first == second
    return repr(first) == repr(second)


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
