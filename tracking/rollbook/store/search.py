"""A text search that can pause and go on, and the start of episodes' prompts."""

import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Text, exists, func, or_, select, type_coerce

from rollbook.records.episode import Episode
from rollbook.records.first_prompt import FirstPrompt
from rollbook.records.message import USER, role_of, text_of
from rollbook.records.values import unescape
from rollbook.store.database import Store
from rollbook.store.episodes import load_episodes
from rollbook.store.reader import read_ids
from rollbook.store.selection import Selection
from rollbook.store.tables import details, episodes, steps, texts, tool_calls, turns
from rollbook.store.transcript import TEXT_COLUMNS

_AT_ONCE, _LOADED_AT_ONCE, _WORDS = 500, 25, 3
_START = 200
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|.)")


class TextSearch:
    """Searches a few episodes at a time, so that a page can show the first matches early.

    `is_match` decides. The database only passes over the episodes that lack a word of `text`.
    """

    def __init__(
        self, store: Store, selection: Selection, text: str, is_match: Callable[[Episode], object]
    ) -> None:
        self._ids, self._is_match = sorted(read_ids(store, selection)), is_match
        # Stored JSON may spell any other character as an escape.
        words = re.findall("[A-Za-z0-9]+", _ESCAPE.sub(" ", text))
        self._words = sorted(words, key=len)[-_WORDS:]
        self._lock = threading.Lock()
        self._matches: list[int] = []
        self._candidates: list[int] = []
        self._passed = 0
        self.total = len(self._ids)

    @property
    def searched(self) -> int:
        return min(self._passed, self.total) - len(self._candidates)

    def advance(self, store: Store, seconds: float) -> list[int]:
        """Search on for about this long, and return all matches so far."""
        with self._lock:
            deadline = time.monotonic() + seconds
            while self.searched < self.total and time.monotonic() < deadline:
                if not self._candidates:
                    chunk = self._ids[self._passed : self._passed + _AT_ONCE]
                    self._candidates = self._with_words(store, chunk)
                    self._passed += _AT_ONCE
                loaded = load_episodes(store, self._candidates[:_LOADED_AT_ONCE])
                self._matches += [at for at, episode in loaded if self._is_match(episode)]
                del self._candidates[:_LOADED_AT_ONCE]
            return list(self._matches)

    def _with_words(self, store: Store, ids: Sequence[int]) -> list[int]:
        with store.reading() as connection:
            is_sqlite = connection.dialect.name == "sqlite"
            found = (or_(*_has_word(ids, word, is_sqlite)) for word in reversed(self._words))
            query = select(details.c.episode_id).join_from(details, episodes)
            return sorted(connection.scalars(query.where(details.c.episode_id.in_(ids), *found)))


def _has_word(ids: Sequence[int], word: str, is_sqlite: bool) -> Iterator[ColumnElement[bool]]:
    def has(column: ColumnElement[Any]) -> ColumnElement[bool]:
        text = type_coerce(column, Text)
        # SQLite's LIKE ignores case already, and `ilike` would copy each text to lower it.
        return text.like(f"%{word}%") if is_sqlite else text.ilike(f"%{word}%")

    yield from map(has, [*details.c["transcript", "truth", "metadata"], episodes.c.error])
    for name in TEXT_COLUMNS:
        used = select(details.c[name]).where(details.c.episode_id.in_(ids)).correlate(None)
        shared = select(texts.c.hash).where(texts.c.hash.in_(used), has(texts.c.text))
        yield details.c[name].in_(shared)
    for columns in ([tool_calls.c.name], steps.c["action", "action_label", "observation", "info"]):
        is_its_own = columns[0].table.c.episode_id == details.c.episode_id
        yield exists().where(is_its_own, or_(*map(has, columns)))


def read_first_prompts(store: Store, ids: Sequence[int]) -> dict[int, FirstPrompt]:
    """By episode id, for those that have a turn or a checksum."""
    prompts = ((at, FirstPrompt.of(episode)) for at, episode in load_episodes(store, ids))
    return {at: prompt for at, prompt in prompts if prompt}


def read_prompt_starts(store: Store, ids: Sequence[int]) -> dict[int, str]:
    """The first words that the user wrote, after any examples, by episode id."""
    starts = {}
    for episode_id, episode in load_episodes(store, ids):
        if episode.turns:
            first = episode.turns[0]
            asked = [text_of(one.get("content")) for one in first.messages if role_of(one) == USER]
            if words := (asked[-1] if asked else first.prompt or "")[: 2 * _START].split():
                starts[episode_id] = " ".join(words)[:_START]
    return starts


def read_last_replies(store: Store, ids: Sequence[int]) -> dict[int, str]:
    """Each episode's last completion that has any text."""
    others = turns.alias()
    is_own = others.c.episode_id == details.c.episode_id
    last = select(func.max(others.c.turn)).where(is_own, others.c.completion_length > 0)
    reply = func.substr(
        details.c.transcript, turns.c.completion_start + 1, turns.c.completion_length
    )
    is_last = (turns.c.episode_id == details.c.episode_id) & (
        turns.c.turn == last.correlate(details).scalar_subquery()
    )
    query = select(details.c.episode_id, reply).select_from(details).join(turns, is_last)
    with store.reading() as connection:
        found = connection.execute(query.where(details.c.episode_id.in_(ids)))
        return {episode_id: unescape(text) for episode_id, text in found}
