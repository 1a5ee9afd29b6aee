"""What a list of episodes shows of their text, and a text search that can pause and go on."""

import time
from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import ColumnElement, Connection, func, literal, or_, select

from rollbook.records.first_prompt import FirstPrompt
from rollbook.records.message import USER, role_of, text_of
from rollbook.store.database import Store
from rollbook.store.encoding import AnyText, escape, unescape
from rollbook.store.episodes import load_episodes
from rollbook.store.reader import read_ids
from rollbook.store.selection import Selection
from rollbook.store.tables import details, texts, turns
from rollbook.store.transcript import TEXT_COLUMNS

_AT_ONCE = 500
_BEFORE, _AFTER = 60, 140
_START = 200


class TextSearch:
    """Finds a selection's `contains`, a few episodes at a time, so that matches can be shown early.

    The views put every message together before they search it. Here they are asked only about the
    episodes whose stored text has the words at all.
    """

    def __init__(self, store: Store, selection: Selection) -> None:
        self._text = selection.contains or ""
        self._ids = sorted(read_ids(store, replace(selection, contains=None)))
        self.searched, self.total = 0, len(self._ids)
        self.matches: list[int] = []

    @property
    def is_done(self) -> bool:
        return self.searched >= self.total

    def advance(self, store: Store, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self.is_done and time.monotonic() < deadline:
            chunk = self._ids[self.searched : self.searched + _AT_ONCE]
            with store.reading() as connection:
                likely = self._likely(connection, chunk)
            if likely:
                wanted = Selection(episode_ids=likely, contains=self._text)
                self.matches += sorted(read_ids(store, wanted))
            self.searched += len(chunk)

    def _likely(self, connection: Connection, ids: Sequence[int]) -> list[int]:
        is_listed = details.c.episode_id.in_(ids)
        used = (
            texts.c.hash.in_(select(details.c[n]).where(is_listed).correlate(None))
            for n in TEXT_COLUMNS
        )
        shared = select(texts.c.hash).where(
            or_(*used), _place(connection, texts.c.text, self._text) > 0
        )
        has_text = _place(connection, details.c.transcript, self._text) > 0
        in_shared = (details.c[name].in_(shared) for name in TEXT_COLUMNS)
        query = select(details.c.episode_id).where(is_listed, or_(*in_shared, has_text))
        return list(connection.scalars(query))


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


def read_excerpts(store: Store, ids: Sequence[int], text: str) -> dict[int, str]:
    """The words around the first match, unless that is in a prompt which episodes share."""
    with store.reading() as connection:
        place = _place(connection, details.c.transcript, text)
        start = (func.max if connection.dialect.name == "sqlite" else func.greatest)(
            place - _BEFORE, 1
        )
        excerpt = func.substr(details.c.transcript, start, _BEFORE + len(escape(text)) + _AFTER)
        query = select(details.c.episode_id, excerpt).where(
            details.c.episode_id.in_(ids), place > 0
        )
        return {episode_id: unescape(found) for episode_id, found in connection.execute(query)}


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


def _place(connection: Connection, column: ColumnElement[str], text: str) -> ColumnElement[int]:
    find = func.instr if connection.dialect.name == "sqlite" else func.strpos
    return find(column, literal(text, AnyText))
