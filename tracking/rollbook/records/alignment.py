"""Making an episode's conversation from what it was given: its messages, or its turns.

A conversation can say one thing twice, so equal content does not make two messages one. Each
turn's messages are lined up with those of the turn before, whose reply they usually repeat.
"""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import Any

from pydantic import BaseModel

from rollbook.records.message import (
    ASSISTANT,
    Message,
    normalize,
    read_tool_call,
    role_of,
    separate_reasoning,
    tool_calls_of,
    written_text,
)
from rollbook.records.prompts import FLAT, REPLY_HEADING, flat_message
from rollbook.records.reasoning import strip_reasoning
from rollbook.records.turn import Context, Conversation, Turn, held_prompt, peek_messages
from rollbook.records.values import Span, merge_spans, plain, slice_spans

_FINISH_REASONS = {"end_turn": "stop", "max_tokens": "length", "tool_use": "tool_calls"}
_ANTHROPIC_CACHE = ("cache_read_input_tokens", "cache_creation_input_tokens")
_SIMPLE_REPLY_KEYS = frozenset({"role", "content", "tool_calls"})
_NO_FIELDS = dict.fromkeys(Turn.model_fields)


def conversation_fields(given: Any, first_reply: int = 0) -> dict[str, Any]:
    """An episode's `turns` and `last_messages`, with a turn for each assistant message.

    The messages before the position `first_reply` are all prompt, as examples in it are.
    """
    if not isinstance(given, list | tuple):
        kind = type(given).__name__
        raise ValueError(f"messages is of type {kind}: give a list of messages, each with a role")
    conversation, turns, last_reply = Conversation(), list[Turn](), 0
    for position, item in enumerate(given):
        message, facts = unwrapped(item)
        if type(message) is not dict or not (role := role_of(message)):
            raise ValueError(f"messages[{position}] is {item!r:.60}: give a message with a role")
        conversation.messages.append(message)
        if role == ASSISTANT and position >= first_reply:
            fields = _turn_fields(message | facts if facts else message)
            fields["messages"] = Context(conversation, len(turns))
            fields["prompt"] = FLAT if position else None
            turns.append(Turn.restore(fields))
            conversation.contexts.append([(0, position)] if position else [])
            conversation.ends.append(position + 1)
            last_reply = position
    conversation.has_reply = [True] * len(turns)
    conversation.last = merge_spans([(last_reply, len(given))])
    return {"turns": turns, "last_messages": conversation.messages[last_reply:]}


def _turn_fields(reply: Message) -> dict[str, Any]:
    content = reply.get("content")
    if reply.keys() <= _SIMPLE_REPLY_KEYS and (content is None or type(content) is str):
        return _NO_FIELDS | {"completion": content or "", "tool_calls": tool_calls_of(reply)}
    return vars(Turn(**reply_fields(reply)))


def reply_fields(reply: Message) -> dict[str, Any]:
    """The fields of a `Turn` that an assistant message gives, with its `usage` if it has one."""
    usage = reply["usage"] if isinstance(reply.get("usage"), dict) else {}
    reason = reply.get("finish_reason") or reply.get("stop_reason")
    input_tokens = usage.get("prompt_tokens")
    if input_tokens is None and isinstance(input_tokens := usage.get("input_tokens"), int):
        cached = (usage.get(key) for key in _ANTHROPIC_CACHE)  # Anthropic counts these separately
        input_tokens += sum(count for count in cached if isinstance(count, int))
    return {
        "completion": written_text(reply),
        "reasoning": separate_reasoning(reply),
        "tool_calls": tool_calls_of(reply),
        "finish_reason": _FINISH_REASONS.get(str(reason), reason),
        "input_tokens": input_tokens,
        "output_tokens": output_tokens(usage),
        "cost": reply.get("cost", usage.get("cost")),
    }


def output_tokens(usage: dict[str, Any]) -> Any:
    """The output tokens, with reasoning tokens, which xAI and Gemini count only in the total."""
    match usage:
        case {"prompt_tokens": int(read), "completion_tokens": int(own), "total_tokens": int(both)}:
            return max(own, both - read)
    return usage.get("completion_tokens", usage.get("output_tokens"))


def unwrapped(item: Any) -> tuple[Any, dict[str, Any]]:
    """Unwrap a client's response or choice into its message, and the usage and finish reason."""
    if type(item) is dict and "role" in item:
        return plain(item), {}
    item = plain(item.model_dump(exclude_unset=True) if isinstance(item, BaseModel) else item)
    match item:
        case {"role": _}:
            return item, {}
        case {"choices": [{"message": message} as choice, *_]}:
            facts = {"usage": item.get("usage"), "finish_reason": choice.get("finish_reason")}
            return message, facts
        case {"message": message, "finish_reason": reason}:
            return message, {"finish_reason": reason}
    return item, {}


def held_conversation(turns: Sequence[Turn], last_messages: list[Message]) -> Conversation | None:
    """The conversation that these turns point into, unless they were edited since."""
    if not turns or type(first := turns[0].__dict__["messages"]) is not Context:
        return None
    conversation: Conversation = first.conversation
    for index, turn in enumerate(turns):
        held = turn.__dict__["messages"]
        if type(held) is not Context or held.conversation is not conversation:
            return None
        if held.turn != index or held.is_edited:
            return None
    is_whole = len(turns) == len(conversation.ends)
    return (
        conversation
        if is_whole and conversation.select(conversation.last) == last_messages
        else None
    )


def align_turns(turns: Sequence[Turn], last_messages: list[Message]) -> Conversation:
    """Build the conversation from copies of the turns' messages, and point the turns into it. The
    items of `last_messages` are replaced by their copies."""
    aligner = _Aligner(turns)
    for index in range(len(turns)):
        aligner.add_turn(index)
    conversation = aligner.conversation
    last_messages[:] = aligner.copied(last_messages, "last_messages")
    conversation.last = aligner.add_messages(last_messages)
    last_messages[:] = conversation.select(conversation.last)
    if len(turns) > 2 and None in conversation.messages:
        _join_across_gaps(conversation)
    for index, turn in enumerate(turns):
        turn.__dict__["messages"] = Context(conversation, index)
    return conversation


def _join_across_gaps(conversation: Conversation) -> None:
    """Join context spans that only placeholders (None) separate. Otherwise each reply that no
    message repeats would add a span to every later context."""
    before = list(accumulate([one is not None for one in conversation.messages], initial=0))
    for index, context in enumerate(conversation.contexts):
        joined = context[:1]
        for start, stop in context[1:]:
            if start >= (end := joined[-1][1]) and before[start] == before[end]:
                start = joined.pop()[0]
            joined.append((start, stop))
        conversation.contexts[index] = joined


class _Aligner:
    def __init__(self, turns: Sequence[Turn]) -> None:
        self.conversation = Conversation()
        self._turns, self._messages = turns, self.conversation.messages
        self._asked = 0
        """The last turn that had messages. `_given`, `_previous`, `_spans` and `_flat` describe
        it."""
        self._given: list[Any] = []
        self._previous: list[Message] = []
        self._spans: list[Span] = []
        self._flat = "", 0
        """The flat text of that turn's first messages, and how many messages it covers."""
        self._copies: dict[int, tuple[Any, Message]] = {}
        self._unrepeated: dict[str, list[int]] = {}
        """By their text, the positions of the replies that no message has repeated so far."""
        self._latest: dict[Hashable, int] = {}
        self._sorted = self._indexed = 0

    def add_turn(self, index: int) -> None:
        turn, conversation = self._turns[index], self.conversation
        given = peek_messages(turn)
        if given:
            self._place(given, index)
            if held_prompt(turn) not in (None, FLAT) and self._is_flat(str(held_prompt(turn))):
                turn.__dict__["prompt"] = FLAT
        elif held_prompt(turn):
            self._messages.append(None)
        if has_reply := turn.has_output:
            self._messages.append(None)
        conversation.contexts.append(self._spans if given else [])
        conversation.ends.append(len(self._messages))
        conversation.has_reply.append(has_reply)

    def copied(self, messages: Sequence[Any], field: str) -> list[Message]:
        """Each message is copied once, however many turns are given that same object."""
        copies = []
        for message in messages:
            if (known := self._copies.get(id(message))) is None:
                known = self._copies[id(message)] = message, plain(message)
                if type(known[1]) is not dict:
                    raise ValueError(f"{field} has {message!r:.60}: give messages, as dictionaries")
            copies.append(known[1])
        return copies

    def add_messages(self, messages: Sequence[Message]) -> list[Span]:
        return merge_spans((at := self._add(message), at + 1) for message in messages)

    def _place(self, given: list[Any], index: int) -> None:
        shared, field = len(self._given), f"turns.{index}.messages"
        try:
            is_continued = len(given) > shared and given[:shared] == self._given
        except (ValueError, RuntimeError):  # arrays cannot be compared
            is_continued = False
        if is_continued:
            added = self.copied(given[shared:], field)
            messages, spans = self._previous + added, self._spans
            if shared and role_of(added[0]) == ASSISTANT:
                spans = [*spans, self._add_reply(added.pop(0))]
        else:
            messages, self._flat = self.copied(given, field), ("", 0)
            spans, added = self._match(messages)
        self._spans = merge_spans([*spans, *self.add_messages(added)])
        self._asked, self._given, self._previous = index, given, messages

    def _match(self, messages: list[Message]) -> tuple[list[Span], list[Message]]:
        """Match a history that was truncated or edited against the previous turn's. Returns the
        spans of the messages already known, and the new messages, which follow them."""
        previous = self._previous
        reply = self._position_of_reply(messages)
        old = len(messages) - 1 if reply is None else reply
        kept = 0
        while kept < min(old, len(previous)) and messages[kept] == previous[kept]:
            kept += 1
        spans = list(slice_spans(self._spans, 0, kept))
        repeated = [] if reply is None else [self._add_reply(messages[reply])]
        window = len(previous) - (old - kept)
        if window >= kept and messages[kept:old] == previous[window:]:
            spans += slice_spans(self._spans, window, len(previous))
        else:
            for message in messages[kept:old]:
                position = self._find_or_add(message, spans[-1][1] if spans else 0)
                spans.append((position, position + 1))
        return spans + repeated, messages[old + len(repeated) :]

    def _position_of_reply(self, messages: list[Message]) -> int | None:
        """The position of the last assistant message, if it repeats the previous turn's reply."""
        before, previous = self._turns[self._asked], self._previous
        places = (at for at in reversed(range(len(messages))) if role_of(messages[at]) == ASSISTANT)
        if (place := next(places, None)) is None:
            return None
        [said] = normalize(messages[place])
        is_same_text = said.text == strip_reasoning(before.completion or "")
        if before.tool_calls:
            is_reply = said.tool_calls == tuple(map(read_tool_call, before.tool_calls))
        else:
            is_reply = is_same_text and bool(said.text)
        if not is_reply and messages[place] not in previous:
            is_reply = is_same_text or (place > 0 and messages[place - 1] == previous[-1])
        return place if is_reply else None

    def _add_reply(self, message: Message) -> Span:
        """Record this message as the reply of the last turn that had messages, and return its
        span."""
        conversation, asked = self.conversation, self._asked
        end = conversation.ends[asked]
        if conversation.has_reply[asked] and self._messages[end - 1] is None:
            self._messages[end - 1] = message
            return end - 1, end
        if asked == len(conversation.ends) - 1 and not conversation.has_reply[asked]:
            conversation.ends[asked], conversation.has_reply[asked] = end + 1, True
        self._messages.append(message)
        return len(self._messages) - 1, len(self._messages)

    def _add(self, message: Message) -> int:
        """Add a message and return its position. One that repeats an earlier reply takes that
        reply's position, even many turns later, as when two agents alternate."""
        if role_of(message) == ASSISTANT and (replies := self._replies_with(message)):
            self._messages[position := replies.pop()] = message
            return position
        self._messages.append(message)
        return len(self._messages) - 1

    def _replies_with(self, message: Message) -> list[int] | None:
        conversation = self.conversation
        for index in range(self._sorted, len(conversation.ends)):
            position = conversation.ends[index] - 1
            if conversation.has_reply[index] and self._messages[position] is None:
                text = strip_reasoning(self._turns[index].completion or "")
                self._unrepeated.setdefault(text, []).append(position)
        self._sorted = len(conversation.ends)
        replies = self._unrepeated and self._unrepeated.get(normalize(message)[0].text)
        while replies and self._messages[replies[-1]] is not None:
            replies.pop()
        return replies or None

    def _find_or_add(self, message: Message, likely: int) -> int:
        known = self._messages
        if likely < len(known) and known[likely] == message:
            return likely
        for position in range(self._indexed, len(known)):
            if known[position] is not None:
                self._latest[_key(known[position])] = position
        self._indexed = len(known)
        if (position := self._latest.get(key := _key(message), -1)) < 0:
            position = self._latest[key] = self._add(message)
        return position

    def _is_flat(self, prompt: str) -> bool:
        if not prompt.endswith(REPLY_HEADING):
            return False
        text, count = self._flat
        text += "".join(map(flat_message, self._previous[count:]))
        self._flat = text, len(self._previous)
        return len(prompt) == len(text) + len(REPLY_HEADING) and prompt.startswith(text)


def _key(message: Message) -> Hashable:
    # Strings remember their hashes, so a long text is not read again.
    return tuple((key, v if isinstance(v, str) else (repr(v),)) for key, v in message.items())
