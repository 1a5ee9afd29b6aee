"""An episode's text, stored once.

In a closed loop each prompt repeats the one before, and holds every message and completion so
far. So an episode keeps one string, its transcript, and everything else is a span of that.
The views put things together with `substr`, which every SQL client has.

The transcript's beginning may be cut off and shared with other episodes: see shared_texts.py.
Spans count from the very beginning, except those of completions and reasoning, which count from
the episode's own part so that reading them takes no join. All of it is escaped: see encoding.py.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from rollbook.ranges import Span
from rollbook.records.episode import Message, Turn
from rollbook.records.prompts import FEW_CHARACTERS, LazyPrompt, PromptText
from rollbook.store.encoding import MARK, dump_json, escape, load_json, unescape

Path = tuple[str | int, ...]

LONG = 100
"""A string within JSON is worth a span from this length."""
_ARGUMENT_KEYS = ("arguments", "input")
_OBSERVED = f"{MARK}text"
"""Stands for a span in an observation. No escaped text has it."""
# How that span becomes JSON. The view `steps` knows these numbers.
_AS_IT_IS, _IN_QUOTES, _WITHOUT_SPACES = range(3)


class TranscriptWriter:
    """Finds each piece of text where the prompts already have it, or else adds it."""

    def __init__(self, text: str, prompts: Sequence[Sequence[Span] | None]) -> None:
        self._prompt_text, self._prompts = text, prompts
        self._pieces, self.length = [text], len(text)
        self._starts: dict[str, int] = {}

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def place(self, text: str, turn: int, within: str | None = None, floor: int = 0) -> Span:
        """The start and length of a text that this turn's prompt may be the first to have, or
        that may be a part of `within`, which has been placed. It starts at `floor` or later."""
        # A text that is its own escape, as nearly all are, may be known without escaping it.
        if (start := self._starts.get(text, -1)) >= floor and MARK not in text:
            return start, len(text)
        return self.place_escaped(escape(text), turn, within, floor)

    def place_escaped(
        self, piece: str, turn: int, within: str | None = None, floor: int = 0
    ) -> Span:
        start = self._starts.get(piece, -1)
        if start < floor:
            start = self._search(piece, turn, within)
            if start < floor:
                start = self.length
                self._pieces.append(piece)
                self.length += len(piece)
            self._starts[piece] = start
        return start, len(piece)

    def remember(self, start: int, length: int) -> None:
        """Note a span of the text that it began with."""
        self._starts[self._prompt_text[start : start + length]] = start

    def pack(self, value: Any, turn: int) -> str:
        """JSON of a value without its long texts, and of where they belong and where they are."""
        holes: list[list[Any]] = []

        def without_texts(item: Any, path: Path) -> Any:
            if isinstance(item, str) and len(item) >= LONG:
                holes.append([path, *self.place(item, turn)])
            elif isinstance(item, list):
                return [without_texts(one, (*path, at)) for at, one in enumerate(item)]
            elif not isinstance(item, dict):
                return item
            elif path and path[-1] in _ARGUMENT_KEYS and len(text := dump_json(item)) >= LONG:
                # As one JSON text, which the view of tool calls then shares.
                holes.append([path, *self.place_escaped(text, turn), "json"])
            else:
                return {key: without_texts(one, (*path, key)) for key, one in item.items()}
            return 0

        return dump_json([without_texts(value, ()), holes])

    def observed_message(self, text: str) -> tuple[Any, ...] | None:
        """As `observation`, for one that is a message's whole text."""
        start = self._starts.get(piece := escape(text))
        return None if start is None else (_OBSERVED, start, len(piece), _IN_QUOTES)

    def observation(self, value: Any, whole: str, turn: int, shown: str | None) -> tuple[Any, ...]:
        """An observation's JSON, `whole`, less the part that the turn's prompt or its message
        `shown` has; then that part's start, length and form.

        The part is all of the JSON, or else its longest string.
        """
        if shown and shown.startswith(("{", "[")) and _without_spaces(shown) == whole:
            return _OBSERVED, *self.place_escaped(shown, turn), _WITHOUT_SPACES
        longest = max(_strings(value), key=len, default="")
        quoted = dump_json(longest)
        forms = {_IN_QUOTES: escape(longest), _AS_IT_IS: quoted} if len(longest) >= LONG else {}
        for form, piece in forms.items():
            if (start := self._starts.get(piece, -1)) < 0:
                start = self._search(piece, turn, shown)
            if start >= 0:
                return whole.replace(quoted, _OBSERVED), start, len(piece), form
        return whole, None, None, None

    def _search(self, piece: str, turn: int, within: str | None) -> int:
        """Only in what the turn's prompt added, or the time would grow with the square."""
        prompts = self._prompts
        if 0 <= turn < len(prompts) and (spans := prompts[turn]):
            before = ((turn and prompts[turn - 1]) or ())[-2:]
            for low, high in spans[-2:]:
                for _, stop in before:
                    if low < stop <= high:
                        low = stop
                low -= len(piece)
                if (start := self._prompt_text.find(piece, low if low > 0 else 0, high)) >= 0:
                    return start
        if within and (start := self._starts.get(whole := escape(within), -1)) >= 0:
            offset = whole.find(piece)
            return start + offset if offset >= 0 else -1
        return -1


class TranscriptReader:
    def __init__(
        self, shared: str, own: str, messages: Sequence[Sequence[Any]], turn_count: int
    ) -> None:
        self._own, self._text = own, shared + own
        self._has_escapes = MARK in self._text
        self._source = None
        if len(self._text) * turn_count > FEW_CHARACTERS:
            self._source = PromptText(self._text, unescape if self._has_escapes else None)
        self._messages: list[Message] = list(map(self._message, messages))

    def messages(self, spans: str) -> list[Message]:
        messages: list[Message] = []
        for first, stop in load_json(spans):
            messages += self._messages[first:stop]
        return messages

    def prompt(
        self, prefix: int, middle: str | None, start: int | None, length: int
    ) -> str | LazyPrompt | None:
        """A prompt is the transcript's first `prefix` characters, any spans in the middle, and
        one more span."""
        if start is None:
            return None
        if not (middle or self._source or self._has_escapes):
            return self._text[:prefix] + self._text[start : start + length]
        parts = [(0, prefix), *(load_json(middle) if middle else ()), (start, length)]
        spans = [(start, start + length) for start, length in parts]
        prompt = LazyPrompt(self._source or PromptText(self._text, unescape), spans)
        return prompt if self._source else str(prompt)

    def reply(self, start: int | None, length: int) -> str | None:
        return None if start is None else unescape(self._own[start : start + length])

    def unpack(self, value: Any, holes: Sequence[Sequence[Any]]) -> Any:
        for [*parents, key], start, length, *is_json in holes:
            holder = value
            for parent in parents:
                holder = holder[parent]
            holder[key] = (load_json if is_json else unescape)(self._text[start : start + length])
        return value

    def observation(self, text: str, start: int | None, length: int, form: int) -> Any:
        if start is None:
            return load_json(text)
        piece = self._text[start : start + length]
        if form == _WITHOUT_SPACES:
            return load_json(_without_spaces(piece))
        if form == _AS_IT_IS:
            return load_json(text.replace(_OBSERVED, piece))
        if text == _OBSERVED:
            return unescape(piece)
        return load_json(text.replace(_OBSERVED, dump_json(unescape(piece))))

    def _message(self, entry: Sequence[Any]) -> Any:
        """Its role or fields and its content's span, or what `pack` gave, or just its fields."""
        if len(entry) == 3:
            fields, start, length = entry
            fields = {"role": fields} if isinstance(fields, str) else fields
            fields["content"] = unescape(self._text[start : start + length])
            return fields
        return self.unpack(*entry) if len(entry) == 2 else entry[0]


def last_text(turn: Turn) -> str | None:
    """The content of the last message that a turn was given, if that is text."""
    content = turn.messages[-1].get("content") if turn.messages else None
    return content if isinstance(content, str) else None


def _without_spaces(text: str) -> str:
    return text.replace(", ", ",").replace(": ", ":")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
