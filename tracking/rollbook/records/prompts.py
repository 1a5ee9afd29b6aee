"""Prompts that share their text.

Each turn's prompt repeats the history, so as strings they grow with the square of the turns. A
turn holds `FLAT` if its prompt follows from its messages, and may otherwise hold a `LazyPrompt`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum
from itertools import pairwise
from typing import Final, Literal, NamedTuple

from rollbook.records.message import Message, role_of, text_of
from rollbook.records.values import Span, merge_spans, slice_spans

REPLY_HEADING = "Assistant:"
_PROBE_LENGTHS = (512, 128, 32)


class _Flat(Enum):
    FLAT = "flat"


FLAT: Final = _Flat.FLAT
"""The prompt is `flat_text` of the turn's messages."""


def flat_text(messages: Iterable[Message]) -> str:
    """The prompt for some messages, where the model's chat template is not known."""
    return "".join([*map(flat_message, messages), REPLY_HEADING])


def flat_message(message: Message) -> str:
    return f"{role_of(message).capitalize()}:\n{text_of(message.get('content'))}\n\n"


class PromptText:
    """The text that an episode's prompts are spans of. It only grows."""

    def __init__(self, text: str = "", decode: Callable[[str], str] | None = None) -> None:
        self._pieces, self._length = [text], len(text)
        self.decode = decode

    def append(self, piece: str) -> Span:
        self._pieces.append(piece)
        self._length += len(piece)
        return self._length - len(piece), self._length

    def read(self) -> str:
        if len(self._pieces) > 1:
            self._pieces = ["".join(self._pieces)]
        return self._pieces[0]


class LazyPrompt:
    """A prompt held as spans of a shared text, followed by its own ending. `str` assembles it."""

    __slots__ = ("ending", "source", "spans")

    def __init__(self, source: PromptText, spans: Sequence[Span], ending: str = "") -> None:
        self.source, self.spans, self.ending = source, spans, ending

    def __str__(self) -> str:
        text, decode = self.source.read(), self.source.decode
        prompt = "".join([*(text[start:stop] for start, stop in self.spans), self.ending])
        return decode(prompt) if decode else prompt

    def __len__(self) -> int:
        return sum(stop - start for start, stop in self.spans) + len(self.ending)


HeldPrompt = str | LazyPrompt | Literal[_Flat.FLAT] | None


class PromptLog:
    """Takes one episode's prompts in order, and keeps only what each adds to the one before."""

    def __init__(self) -> None:
        self._text = PromptText()
        self._previous, self._last = "", LazyPrompt(self._text, [])

    def add(self, prompt: str, messages: Sequence[Message] = ()) -> LazyPrompt:
        """`messages` are those that the prompt renders, if they are known."""
        previous, last = self._previous, self._last
        if prompt.startswith(previous):
            repeats = [(0, len(previous))]
        else:
            # The newest message stays in one piece, so that the store can point to it.
            newest = prompt.rfind(text_of(messages[-1].get("content"))) if messages else -1
            repeats = list(_repeats(previous, prompt if newest < 0 else prompt[:newest]))
        # Only what is repeated joins the text. A chat template's ending, such as `<think>`, would
        # otherwise cut every later prompt into one more span.
        used = max(repeats[-1][1] - (len(previous) - len(last.ending)), 0)
        last.spans = merge_spans([*last.spans, self._text.append(last.ending[:used])])
        last.ending = last.ending[used:]
        spans = merge_spans(span for part in repeats for span in slice_spans(last.spans, *part))
        ending = prompt[sum(stop - start for start, stop in repeats) :]
        self._previous, self._last = prompt, LazyPrompt(self._text, spans, ending)
        return self._last


def _repeats(previous: str, prompt: str) -> Iterator[Span]:
    """The spans of the previous prompt that this one begins with, as when a window slides."""
    start = done = 0
    while start >= 0:
        length = _common_length(prompt[done:], previous, start)
        yield start, start + length
        after, done = start + length, done + length
        probes = (prompt[done : done + n] for n in _PROBE_LENGTHS if done + n <= len(prompt))
        start = next((at for probe in probes if (at := previous.find(probe, after)) >= 0), -1)


def _common_length(piece: str, text: str, start: int) -> int:
    """The length of the common prefix of `piece` and `text[start:]`. Bisection keeps it fast."""
    low, high = 0, len(piece) + 1
    while high - low > 1:
        middle = (low + high) // 2
        is_there = text.startswith(piece[low:middle], start + low)
        low, high = (middle, high) if is_there else (low, middle)
    return low


class PromptLayout(NamedTuple):
    """An episode's prompts as spans of one text."""

    text: str
    spans: list[list[Span] | None]

    @classmethod
    def of(
        cls, prompts: Sequence[LazyPrompt | None], encode: Callable[[str], str]
    ) -> "PromptLayout":
        """Lay out prompts that share one source. The text is encoded, and unused parts are
        dropped."""
        given = [prompt for prompt in prompts if prompt is not None]
        pieces = [given[-1].source.read()]
        length = len(pieces[0])
        endings: dict[str, Span] = {}
        # The last prompt's ending continues the text, so it goes first.
        for ending in dict.fromkeys([given[-1].ending, *(prompt.ending for prompt in given)]):
            pieces.append(ending)
            endings[ending] = length, (length := length + len(ending))
        spans = [None if p is None else merge_spans([*p.spans, endings[p.ending]]) for p in prompts]
        return cls("".join(pieces), spans)._only_used(encode)

    def _only_used(self, encode: Callable[[str], str]) -> "PromptLayout":
        opened: Counter[int] = Counter()
        for spans in self.spans:
            for start, stop in spans or ():
                opened[start] += 1
                opened[stop] -= 1
        pieces = []
        moved = dict.fromkeys(opened, 0)
        depth = 0
        for start, stop in pairwise(sorted(opened)):
            depth += opened[start]
            pieces.append(encode(self.text[start:stop]) if depth else "")
            moved[stop] = moved[start] + len(pieces[-1])
        moved_spans = [
            spans and merge_spans((moved[start], moved[stop]) for start, stop in spans)
            for spans in self.spans
        ]
        return PromptLayout("".join(pieces), moved_spans)
