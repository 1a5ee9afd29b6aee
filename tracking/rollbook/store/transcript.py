"""An episode's text, stored once.

In a closed loop each prompt repeats the one before, and holds every message and completion so
far. So an episode keeps one string, its transcript, and everything else is a span of that.
The views put a prompt together with `substr`, which every SQL client has.
"""

from collections.abc import Sequence
from typing import Any

from rollbook.ranges import consecutive_ranges
from rollbook.records.episode import Message, Turn
from rollbook.store.encoding import escape, load_json, unescape

_NO_SPAN = (None, None)


class TranscriptWriter:
    """Give it the turns in order. Each costs about as much as it adds to the one before."""

    def __init__(self, turns: Sequence[Turn]) -> None:
        self._longest = max([turn.prompt or "" for turn in turns], key=len, default="")
        self.text = escape(self._longest)
        self.messages: list[list[Any]] = []
        """Each distinct message: its fields, and the span of its content if that is text."""
        self._needs_escapes = len(self.text) > len(self._longest)
        self._last_start = 0
        self._previous: list[Message] = []
        self._numbers: list[int] = []
        """Where the previous turn's messages are in `self.messages`."""
        self._is_one_history = True

    def turn_columns(self, turn: Turn) -> tuple[Any, ...]:
        """The ranges of its messages, how much its prompt shares, and the spans of the rest of
        its prompt, its completion and its reasoning."""
        return (
            self._message_ranges(turn.messages),
            *self._prompt_columns(turn.prompt),
            *(_NO_SPAN if turn.completion is None else self._span(turn.completion)),
            *(_NO_SPAN if turn.reasoning is None else self._span(turn.reasoning)),
        )

    def _prompt_columns(self, prompt: str | None) -> tuple[int | None, ...]:
        if prompt is None:
            return None, *_NO_SPAN
        shared = _common_length(prompt, self._longest)
        rest = (0, 0) if shared == len(prompt) else self._span(prompt[shared:])
        return len(escape(prompt[:shared])) if self._needs_escapes else shared, *rest

    def _span(self, piece: str) -> tuple[int, int]:
        # Pieces mostly come in the order of the text, so the search begins at the last one.
        piece = escape(piece)
        start = self.text.find(piece, self._last_start)
        if start < 0:
            start = self.text.find(piece, 0, self._last_start + len(piece))
        if start < 0:
            start = len(self.text)
            self.text += piece
        self._last_start = start
        return start, len(piece)

    def _message_ranges(self, messages: list[Message]) -> str:
        """Where the messages are, as JSON. Those that the last turn had too are not added again."""
        previous, self._previous = self._previous, messages
        if messages[: len(previous)] == previous:
            for message in messages[len(previous) :]:
                self._numbers.append(self._add(message))
        else:
            self._is_one_history = False
            self._numbers = [
                self._numbers[index]
                if index < len(previous) and previous[index] == message
                else self._add(message)
                for index, message in enumerate(messages)
            ]
        if self._is_one_history and messages:
            return f"[[0,{len(messages)}]]"
        ranges = ",".join(f"[{row.start},{row.stop}]" for row in consecutive_ranges(self._numbers))
        return f"[{ranges}]"

    def _add(self, message: Message) -> int:
        content = message.get("content")
        if isinstance(content, str):
            self.messages.append([message | {"content": 0}, *self._span(content)])
        else:
            self.messages.append([message])
        return len(self.messages) - 1


class TranscriptReader:
    def __init__(self, text: str, messages: Sequence[Sequence[Any]]) -> None:
        self._text = text
        self._messages: list[Message] = [
            fields | {"content": self._read(*span)} if span else fields
            for fields, *span in messages
        ]

    def turn_fields(
        self, columns: Sequence[Any]
    ) -> tuple[list[Message], str | None, str | None, str | None]:
        """The messages, prompt, completion and reasoning that `turn_columns` stood for."""
        ranges, shared, start, length = columns[:4]
        messages: list[Message] = []
        for first, stop in load_json(ranges):
            messages += self._messages[first:stop]
        prompt = None
        if start is not None:
            prompt = unescape(self._text[:shared] + self._text[start : start + length])
        return messages, prompt, self._read(*columns[4:6]), self._read(*columns[6:8])

    def _read(self, start: int | None, length: int) -> str | None:
        return None if start is None else unescape(self._text[start : start + length])


def _common_length(first: str, second: str) -> int:
    """The length of the common beginning, by bisection so that the comparing is done in C."""
    if second.startswith(first):
        return len(first)
    low, high = 0, len(first)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if second.startswith(first[low:middle], low) else (low, middle)
    return low
