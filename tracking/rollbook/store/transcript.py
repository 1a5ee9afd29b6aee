"""An episode's text, stored once.

An episode keeps one string, its transcript, and its prompts, messages, completions, tool calls and
observations are spans of that. The views put them together with `substr`, which every SQL client
has. The transcript begins with the prompts: the messages in their flat form, or else the text that
a chat template gave. What those lack follows.

A long system message and a long first prompt are cut off its beginning, and stored once for all the
episodes that have them, as images are. Spans count from the very beginning, except those of
completions and reasoning, which count from the episode's own part so that reading them takes no
join. All of it is escaped: see encoding.py.
"""

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import Connection, delete, exists, select
from sqlalchemy.dialects import postgresql, sqlite

from rollbook.records.conversation import has_only_flat_prompts, lay_out_prompts
from rollbook.records.message import Message, role_of, text_of
from rollbook.records.prompts import FLAT, REPLY_HEADING
from rollbook.records.turn import Conversation, Turn, held_prompt
from rollbook.records.values import MARK, Span, escape, merge_spans, unescape
from rollbook.store.encoding import dump_json, dump_private_json, load_json
from rollbook.store.tables import details, media, texts

Path = tuple[str | int, ...]
Place = tuple[int, int]
"""A start and a length, as `substr` takes them."""

LONG = 100
"""A string within JSON is stored as a span if it has at least this many characters."""
_ARGUMENT_KEYS = ("arguments", "input")
_OBSERVED = f"{MARK}text"
"""Stands for a span in an observation. No escaped text has it."""
# How that span becomes JSON. The view `steps` knows these numbers.
_AS_IT_IS, _IN_QUOTES, _WITHOUT_SPACES = range(3)
MIN_LENGTH = 512
"""The shortest text that is shared between episodes, in a row of its own."""

TEXT_COLUMNS = ("system_text", "prompt_text")

_AT_ONCE = 500


class TranscriptWriter:
    def __init__(self, conversation: Conversation, turns: Sequence[Turn]) -> None:
        self._places: dict[str, Place] = {}
        self.media: dict[str, str] = {}
        """Images and sounds by their hash. No view shows them, so they are stored apart."""
        self.prompts: list[list[Span] | None]
        self.is_flat = has_only_flat_prompts(turns)
        if self.is_flat:
            self._lay_out_messages(conversation, turns)
        else:
            self._start, self.prompts = lay_out_prompts(turns, escape)
            self._pieces, self.length = [self._start], len(self._start)

    def _lay_out_messages(self, conversation: Conversation, turns: Sequence[Turn]) -> None:
        """Lay out the messages as `flat_message` writes them, so that a flat prompt is a few
        spans."""
        pieces, offsets, length, places = list[str](), [0], 0, self._places
        for message in conversation.messages:
            if message is not None:
                text = message.get("content")
                text = text if type(text) is str else text_of(text)
                heading, body = _heading(role_of(message)), escape(text)
                pieces += (heading, body, "\n\n")
                places[text] = (length := length + len(heading)), len(body)
                length += len(body) + 2
            offsets.append(length)
        self._start = text = "".join(pieces)
        self.offsets = offsets
        """Where each message begins, if the transcript `is_flat`."""
        self._pieces, self.length = [text], length
        self.prompts = []
        for turn, context in zip(turns, conversation.contexts, strict=True):
            if held_prompt(turn) is not FLAT:
                self.prompts.append(None)
                continue
            spans = [(offsets[start], offsets[stop]) for start, stop in context]
            if spans and text.startswith(REPLY_HEADING, spans[-1][1]):
                spans[-1] = spans[-1][0], spans[-1][1] + len(REPLY_HEADING)
            else:
                start, size = self.place(REPLY_HEADING)
                spans.append((start, start + size))
            self.prompts.append(spans if len(spans) == 1 else merge_spans(spans))

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def place(self, text: str, turn: int = -1, within: str | None = None, floor: int = 0) -> Place:
        """The start and length of `text` in the transcript, at or after `floor`. It is appended
        unless it is already placed, or is found in `within` or in what this turn's prompt added."""
        place = self._places.get(text)
        if place is None or place[0] < floor:
            piece = escape(text)
            if (start := self._search(piece, turn, within)) < floor:
                start = self._append(piece)
            place = self._places[text] = start, len(piece)
        return place

    def place_json(self, value: Any, turn: int = -1) -> Place:
        text = dump_json(value)
        # The JSON is already escaped, and must not be escaped again.
        return (self._append(text), len(text)) if MARK in text else self.place(text, turn)

    def pack_message(self, message: Message, turn: int) -> Sequence[Any]:
        """Pack a message for `TranscriptReader.message`: as its role (or all its other fields) and
        the start and length of its content, or else as `pack` does."""
        role, content = message.get("role"), message.get("content")
        if type(content) is str:
            if len(message) == 2 and type(role) is str and next(iter(message)) == "role":
                return role, *self.place(content, turn)
            rest = {**message, "content": 0}
            if len(dump_private_json(rest)) < 3 * LONG:
                return rest, *self.place(content, turn)
        return self.pack(message, turn, text_of(content))

    def pack(self, value: Any, turn: int, within: str | None = None) -> Sequence[Any]:
        """Take the long strings out of a value. Returns the rest, and each string's path and
        place."""
        holes: list[list[Any]] = []

        def without_texts(item: Any, path: Path) -> Any:
            if isinstance(item, str) and len(item) >= LONG:
                if _is_media(item, path):
                    self.media[key := text_hash(item)] = item
                    holes.append([path, key])
                else:
                    holes.append([path, *self.place(item, turn, within)])
            elif isinstance(item, list):
                return [without_texts(one, (*path, at)) for at, one in enumerate(item)]
            elif not isinstance(item, dict):
                return item
            elif path and path[-1] in _ARGUMENT_KEYS and len(dump_json(item)) >= LONG:
                # Keep the arguments as one JSON text, which the `tool_calls` view then shares.
                holes.append([path, *self.place_json(item, turn), "json"])
            else:
                return {key: without_texts(one, (*path, key)) for key, one in item.items()}
            return 0

        return without_texts(value, ()), holes

    def observation(self, value: Any, turn: int | None, shown: str | None) -> tuple[Any, ...]:
        """An observation's JSON without the part that the turn's prompt or last message (`shown`)
        already holds, followed by that part's start, length and form.

        The part is all of the JSON, or else its longest string.
        """
        if type(value) is str and (place := self._places.get(value)):
            return _OBSERVED, *place, _IN_QUOTES
        whole = dump_json(value)
        if len(whole) < LONG or turn is None:
            return whole, None, None, None
        if (
            shown
            and MARK not in whole
            and shown.startswith(("{", "["))
            and _without_spaces(shown) == whole
        ):
            return _OBSERVED, *self.place(shown, turn), _WITHOUT_SPACES
        longest = max(_strings(value), key=len, default="")
        if len(longest) < LONG:
            return whole, None, None, None
        quoted = dump_json(longest)
        if place := self._places.get(longest):
            return whole.replace(quoted, _OBSERVED), *place, _IN_QUOTES
        for form, piece in ((_IN_QUOTES, escape(longest)), (_AS_IT_IS, quoted)):
            if (start := self._search(piece, turn, shown)) >= 0:
                return whole.replace(quoted, _OBSERVED), start, len(piece), form
        return whole, None, None, None

    def _append(self, piece: str) -> int:
        self._pieces.append(piece)
        self.length += len(piece)
        return self.length - len(piece)

    def _search(self, piece: str, turn: int, within: str | None) -> int:
        place = self._places.get(within or "")
        if within and place and (offset := escape(within).rfind(piece)) >= 0:
            return place[0] + offset
        prompts = self.prompts
        if self.is_flat or not (0 <= turn < len(prompts) and (spans := prompts[turn])):
            return -1
        # Search only what the turn's prompt added, since searching all of it would be quadratic.
        before = ((turn and prompts[turn - 1]) or ())[-2:]
        for low, high in spans[-2:]:
            for _, stop in before:
                if low < stop <= high:
                    low = stop
            if (start := self._start.find(piece, max(low - len(piece), 0), high)) >= 0:
                return start
        return -1


class TranscriptReader:
    def __init__(self, details: Sequence[Any], shared_texts: Mapping[str, str]) -> None:
        """`details` begins with the episode's own text, and the hashes of what comes before it."""
        own, system, prompt = details[:3]
        shared = (shared_texts[system] if system else "") + (shared_texts[prompt] if prompt else "")
        self.text, self._shared, self._media = shared + own, len(shared), shared_texts
        self.has_escapes = MARK in self.text

    def read(self, start: int, length: int) -> str:
        piece = self.text[start : start + length]
        return unescape(piece) if self.has_escapes else piece

    def reply(self, start: int | None, length: int) -> str | None:
        return None if start is None else self.read(self._shared + start, length)

    def message(self, entry: Sequence[Any] | None) -> Any:
        if entry is None or len(entry) == 2:
            return entry and self.unpack(*entry)
        fields, start, length = entry
        if type(fields) is str:
            return {"role": fields, "content": self.read(start, length)}
        fields["content"] = self.read(start, length)
        return fields

    def unpack(self, value: Any, holes: Sequence[Sequence[Any]]) -> Any:
        for [*parents, key], *place in holes:
            holder = value
            for parent in parents:
                holder = holder[parent]
            match place:
                case [digest]:
                    holder[key] = self._media[digest]
                case [start, length]:
                    holder[key] = self.read(start, length)
                case [start, length, _]:
                    holder[key] = load_json(self.text[start : start + length])
        return value

    def observation(self, text: str, start: int | None, length: int, form: int) -> Any:
        if start is None:
            return load_json(text)
        piece = self.text[start : start + length]
        if form == _WITHOUT_SPACES:
            return load_json(_without_spaces(piece))
        if form == _AS_IT_IS:
            return load_json(text.replace(_OBSERVED, piece))
        if text == _OBSERVED:
            return unescape(piece)
        return load_json(text.replace(_OBSERVED, dump_json(unescape(piece))))


@lru_cache(maxsize=16)
def _heading(role: str) -> str:
    return f"{escape(role.capitalize())}:\n"


def _is_media(text: str, path: Path) -> bool:
    """A data URL, or the `data` of Anthropic's images and OpenAI's sounds."""
    is_encoded = text.startswith("data:") or path[-1] == "data"
    return is_encoded and len(text) >= MIN_LENGTH and path != ("content",) and escape(text) == text


def _without_spaces(text: str) -> str:
    return text.replace(", ", ",").replace(": ", ":")


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


@lru_cache(maxsize=8)  # neighbouring episodes mostly share their prompts
def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def add_texts(connection: Connection, by_hash: Mapping[str, str]) -> None:
    """Store the new shared texts, and lock them all against deletion until the transaction ends."""
    insert = sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert
    hashes = sorted(by_hash)  # a fixed order prevents deadlocks between writers
    for first in range(0, len(hashes), _AT_ONCE):
        missing = hashes[first : first + _AT_ONCE]
        while missing := _lock_stored(connection, missing):
            rows = [{"hash": key, "text": by_hash[key]} for key in missing]
            connection.execute(insert(texts).on_conflict_do_nothing(), rows)


def read_texts(connection: Connection, hashes: Collection[str]) -> dict[str, str]:
    found, listed = dict[str, str](), list(hashes)
    for first in range(0, len(listed), _AT_ONCE):
        query = select(texts).where(texts.c.hash.in_(listed[first : first + _AT_ONCE]))
        found |= {row.hash: row.text for row in connection.execute(query)}
    return found


def remove_unused_texts(connection: Connection) -> None:
    """Delete the shared texts that no episode uses. Call it in the transaction that deletes
    some."""
    unused = [~exists().where(details.c[name] == texts.c.hash) for name in TEXT_COLUMNS]
    unused.append(~exists().where(media.c.hash == texts.c.hash))
    # A writer may have begun to use one. So lock them, and then look again.
    query = select(texts.c.hash).where(*unused).with_for_update(skip_locked=True)
    hashes = connection.scalars(query).all()
    for first in range(0, len(hashes), _AT_ONCE):
        chosen = texts.c.hash.in_(hashes[first : first + _AT_ONCE])
        connection.execute(delete(texts).where(chosen, *unused))


def _lock_stored(connection: Connection, hashes: list[str]) -> list[str]:
    """Lock the texts that are stored, and return the hashes of those that are not."""
    query = select(texts.c.hash).where(texts.c.hash.in_(hashes))
    stored = set(connection.scalars(query.with_for_update(read=True, key_share=True)))
    return [key for key in hashes if key not in stored]
