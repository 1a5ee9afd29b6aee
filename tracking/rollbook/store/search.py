"""Searching episodes' text, and reading parts of it: prompts, last replies and the model's
output."""

import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Text, exists, func, or_, select, type_coerce

from rollbook.records.conversation import (
    SEPARATOR,
    Feature,
    Length,
    ModelOutput,
    Phrase,
    Repetition,
    Tool,
)
from rollbook.records.episode import Episode, FirstPrompt
from rollbook.records.message import USER, role_of, text_of, texts_in
from rollbook.records.values import escape, unescape
from rollbook.store import tables
from rollbook.store.bulk import rows_by_episode
from rollbook.store.database import Store
from rollbook.store.episodes import load_episodes
from rollbook.store.reader import read_ids
from rollbook.store.selection import Selection, of_runs, quoted
from rollbook.store.tables import details, episodes, steps, texts, tool_calls, turns
from rollbook.store.transcript import TEXT_COLUMNS, read_texts

_AT_ONCE, _LOADED_AT_ONCE, _WORDS = 500, 25, 3
_START = 200
_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|.)")
_READ_AT_ONCE = 200
_COLUMNS = (
    (tables.details, ("transcript", *TEXT_COLUMNS)),
    (
        tables.turns,
        ("reasoning_start", "reasoning_length", "completion_start", "completion_length"),
    ),
    (tables.tool_calls, ("name", "arguments_start", "arguments_length", "is_example")),
)


class TextSearch:
    """Searches a few episodes at a time, so that a page can show the first matches early.

    The database filters out episodes that lack a long word of `text`, and `is_match` decides.
    """

    def __init__(
        self, store: Store, selection: Selection, text: str, is_match: Callable[[Episode], object]
    ) -> None:
        self._ids, self._is_match = sorted(read_ids(store, selection)), is_match
        # Only letters and digits are searched for, since stored JSON may escape any other
        # character.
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
    """The first prompts by episode id, for the episodes that have a turn or a task checksum."""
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


def read_model_outputs(
    store: Store, ids: Sequence[int], *, as_in_views: bool = True
) -> Iterator[ModelOutput | None]:
    """The model's output for each id, read in batches, or None where no text was stored.

    By default a feature counts as its SQL does, so the tool calls of a prompt's examples are
    included. Otherwise they are left out, and each text within a call's JSON is a part too.
    """
    for first in range(0, len(ids), _READ_AT_ONCE):
        chunk = ids[first : first + _READ_AT_ONCE]
        with store.reading() as connection:
            details, turns, calls = (rows_by_episode(connection, t, c, chunk) for t, c in _COLUMNS)
            keys = {key for at in calls for key in details[at][0][1:] if key}
            shared_texts = read_texts(connection, keys)
        for episode_id in chunk:
            parts, tools, reply = [], [], ""
            for own, *shared in details[episode_id]:
                for reasoning, reasoning_length, completion, length in turns[episode_id]:
                    if reasoning is not None:
                        parts.append(own[reasoning : reasoning + reasoning_length])
                    if completion is not None:
                        parts.append(reply := own[completion : completion + length])
                if called := calls.get(episode_id, ()):
                    own = "".join([shared_texts[key] for key in shared if key]) + own
                for name, start, length, is_example in called:
                    if start is not None and (as_in_views or not is_example):
                        parts.append(arguments := own[start : start + length])
                        parts += () if as_in_views else map(escape, texts_in(unescape(arguments)))
                        tools += [name] if name else []
            output = ModelOutput(SEPARATOR.join(parts), sum(map(len, parts)), tools, reply)
            yield output if parts else None


def feature_sql(selection: Selection, feature: Feature) -> str:
    """The query that lists the selected episodes for which `feature.holds`."""
    sources = [("completion", "turns"), ("reasoning", "turns"), ("arguments", "tool_calls")]
    parts = " UNION ALL ".join(
        f"SELECT episode_id, {name} AS part FROM {view} WHERE {of_runs(selection.run_ids or ())}"
        for name, view in sources
    )
    matches = f"SELECT episode_id FROM ({parts}) AS parts"
    match feature:
        case Phrase():
            matches += f" WHERE replace(part, {quoted(str(feature))}, '') <> part"
        case Tool():
            matches = f"SELECT episode_id FROM tool_calls WHERE name = {quoted(str(feature))}"
        case Length(characters, is_under):
            comparison = f"{'<' if is_under else '>='} {characters}"
            matches += f" GROUP BY episode_id HAVING sum(length(part)) {comparison}"
        case Repetition(SIZE=size, TIMES=times):
            matches += " WHERE " + " OR ".join(
                f"length(part) - length(replace(part, substr(part, length(part) * {quarters} / 4 - "
                f"{size - 1}, {size}), '')) >= {size * times}"
                for quarters in feature.QUARTERS
            )
    listing, order, key = selection.sql().rpartition(" ORDER BY ")
    return f"{listing} AND episode_id IN ({matches}){order}{key}"
