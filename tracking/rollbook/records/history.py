"""Which messages of an episode's turns are the same message.

A conversation can say one thing twice, so equal content is not enough: each turn's messages are
lined up with those of the turn before, whose reply they usually repeat.
"""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from rollbook.ranges import Span, merge_spans, slice_spans
from rollbook.records.message import ASSISTANT, Message, normalize, read_tool_call, role_of
from rollbook.records.reasoning import strip_reasoning

if TYPE_CHECKING:
    from rollbook.records.episode import Turn


class History:
    def __init__(self, turns: Sequence["Turn"]) -> None:
        self.messages: list[Message] = []
        """Each message once, in the order in which they first appear."""
        self.spans: list[list[Span]] = []
        """For each turn, where its messages are among those."""
        self.counts: list[int] = []
        """For each turn, how many have appeared so far."""
        self.replies: dict[int, int] = {}
        """For a turn whose reply a later turn was given, which message that is."""
        self._latest: dict[Hashable, int] = {}
        self._indexed = 0

        known = self.messages
        previous: list[Message] = []
        spans: list[Span] = []
        asked = 0
        for index, turn in enumerate(turns):
            messages, shared, first = turn.messages, len(previous), len(known)
            if len(messages) > shared and messages[:shared] == previous:
                known += messages[shared:]
                if shared and _is_assistant(known[first]):
                    self.replies[asked] = first
                is_one_span = len(known) == len(messages)
                added = (0 if is_one_span else first, len(known))
                spans = [added] if is_one_span else merge_spans([*spans, added])
            elif messages:
                spans = self._line_up(messages, spans, turns[asked], asked)
            if messages:
                previous, asked = messages, index
            self.spans.append(spans if messages else [])
            self.counts.append(len(known))

    def _line_up(
        self, messages: list[Message], spans: list[Span], before: "Turn", index: int
    ) -> list[Span]:
        """For a history that slid, shrank or was edited. Its last message is always new."""
        previous = before.messages
        reply = _place_of_reply(messages, before)
        old = len(messages) - 1 if reply is None else reply
        kept = 0
        while kept < min(old, len(previous)) and messages[kept] == previous[kept]:
            kept += 1
        found = list(slice_spans(spans, 0, kept))
        window = len(previous) - (old - kept)
        if window >= kept and messages[kept:old] == previous[window:]:
            found += slice_spans(spans, window, len(previous))
        else:
            for message in messages[kept:old]:
                number = self._find_or_add(message, found[-1][1] if found else 0)
                found.append((number, number + 1))
        first = len(self.messages)
        if reply is not None:
            self.replies[index] = first
        self.messages += messages[old:]
        return merge_spans([*found, (first, len(self.messages))])

    def _find_or_add(self, message: Message, likely: int) -> int:
        known = self.messages
        if likely < len(known) and known[likely] == message:
            return likely
        for number in range(self._indexed, len(known)):
            self._latest[_key(known[number])] = number
        self._indexed = len(known)
        if (latest := self._latest.get(_key(message))) is not None:
            return latest
        known.append(message)
        return len(known) - 1


def _place_of_reply(messages: list[Message], before: "Turn") -> int | None:
    """The last assistant message, if it is the reply of the turn before."""
    places = (at for at in reversed(range(len(messages))) if _is_assistant(messages[at]))
    if (place := next(places, None)) is None:
        return None
    [said] = normalize(messages[place])
    is_same_text = said.text == strip_reasoning(before.completion or "")
    if before.tool_calls:
        is_reply = said.tool_calls == tuple(map(read_tool_call, before.tool_calls))
    else:
        is_reply = is_same_text and bool(said.text)
    if not is_reply and messages[place] not in before.messages:
        is_reply = is_same_text or (place > 0 and messages[place - 1] == before.messages[-1])
    return place if is_reply else None


def _is_assistant(message: Message) -> bool:
    return message.get("role") == ASSISTANT or role_of(message) == ASSISTANT


def _key(message: Message) -> Hashable:
    # Strings remember their hashes, so a long text is not read again.
    return tuple((key, v if isinstance(v, str) else (repr(v),)) for key, v in message.items())
