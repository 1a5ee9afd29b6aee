"""An episode's text, stored once.

In a closed loop each prompt repeats the one before, and holds every message and completion so
far. So an episode keeps one string, its transcript, and everything else is a span of that.
The views put a prompt together with `substr`, which every SQL client has.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tracking.episode import Message, Turn
from tracking.ranges import consecutive_ranges
from tracking.store.encoding import escape, unescape

Span = tuple[int, int]


class TranscriptWriter:
    def __init__(self, turns: Sequence[Turn]) -> None:
        self.text = escape(max((turn.prompt or "" for turn in turns), key=len, default=""))
        self.messages: list[list[Any]] = []
        """Each distinct message: its fields, and the span of its content if that is text."""
        self._previous: list[tuple[Message, int]] = []

    def turn_columns(self, turn: Turn) -> dict[str, Any]:
        numbers = consecutive_ranges(self._number(turn.messages))
        shared, rest = None, None
        if turn.prompt is not None:
            prompt = escape(turn.prompt)
            shared = _common_length(prompt, self.text)
            rest = prompt[shared:]
        return {
            "messages": [(row.start, row.stop) for row in numbers],
            "prompt_shared": shared,
            **self._span_columns("prompt", rest),
            **self._span_columns("completion", turn.completion and escape(turn.completion)),
            **self._span_columns("reasoning", turn.reasoning and escape(turn.reasoning)),
        }

    def _span_columns(self, name: str, piece: str | None) -> dict[str, int | None]:
        start, length = (None, None) if piece is None else self._span(piece)
        return {f"{name}_start": start, f"{name}_length": length}

    def _span(self, piece: str) -> Span:
        start = self.text.find(piece)
        if start < 0:
            start = len(self.text)
            self.text += piece
        return start, len(piece)

    def _number(self, messages: Sequence[Message]) -> list[int]:
        """Each message's place in `self.messages`, reusing those that the last turn had too."""
        numbered = []
        for index, message in enumerate(messages):
            if index < len(self._previous) and self._previous[index][0] == message:
                numbered.append(self._previous[index])
                continue
            content = message.get("content")
            if isinstance(content, str):
                self.messages.append([message | {"content": 0}, *self._span(escape(content))])
            else:
                self.messages.append([message])
            numbered.append((message, len(self.messages) - 1))
        self._previous = numbered
        return [number for _, number in numbered]


class TranscriptReader:
    def __init__(self, text: str, messages: Sequence[Sequence[Any]]) -> None:
        self._text = text
        self._messages = [
            fields | {"content": unescape(self._cut(*span))} if span else fields
            for fields, *span in messages
        ]

    def turn_fields(self, row: Mapping[Any, Any]) -> dict[str, Any]:
        def read(name: str, head: str = "") -> str | None:
            start, length = row[f"{name}_start"], row[f"{name}_length"]
            return None if start is None else unescape(head + self._cut(start, length))

        return {
            "messages": [
                message for start, stop in row["messages"] for message in self._messages[start:stop]
            ],
            "prompt": read("prompt", head=self._cut(0, row["prompt_shared"] or 0)),
            "completion": read("completion"),
            "reasoning": read("reasoning"),
        }

    def _cut(self, start: int, length: int) -> str:
        return self._text[start : start + length]


def _common_length(first: str, second: str) -> int:
    """The length of the common beginning, by bisection so that the comparing is done in C."""
    if second.startswith(first):
        return len(first)
    low, high = 0, len(first)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if second.startswith(first[:middle]) else (low, middle)
    return low
