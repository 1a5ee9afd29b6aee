"""What the model itself wrote, and the traits that it can have, each in Python and in SQL.

Text stays as it is stored (see encoding.py), so that a trait and its query count alike.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from rollbook.store import tables
from rollbook.store.bulk import rows_by_episode
from rollbook.store.database import Store
from rollbook.store.encoding import unescape
from rollbook.store.selection import Selection, of_runs, quoted
from rollbook.store.transcript import TEXT_COLUMNS, read_texts

SEPARATOR = "\0"
"""No stored text has it."""
_READ_AT_ONCE = 200
_COLUMNS = (
    (tables.details, ("transcript", *TEXT_COLUMNS)),
    (
        tables.turns,
        ("reasoning_start", "reasoning_length", "completion_start", "completion_length"),
    ),
    (tables.tool_calls, ("name", "arguments_start", "arguments_length", "is_example")),
)

TraitKind = Literal["phrase", "tool", "length", "repetition"]


class OwnText(NamedTuple):
    text: str
    """An episode's completions, reasoning and tool arguments, with `SEPARATOR` between them."""
    length: int
    """Without the separators."""
    tools: Sequence[str] = ()
    """The names of the tools that it called."""


@dataclass(frozen=True)
class Phrase:
    kind: ClassVar[TraitKind] = "phrase"
    stored: str

    def __str__(self) -> str:
        return unescape(self.stored)

    def holds(self, own: OwnText) -> bool:
        return self.stored in own.text

    def sql(self, parts: str) -> str:
        return f"{parts} WHERE replace(part, {quoted(str(self))}, '') <> part"


@dataclass(frozen=True)
class Tool:
    kind: ClassVar[TraitKind] = "tool"
    stored: str

    def __str__(self) -> str:
        return unescape(self.stored)

    def holds(self, own: OwnText) -> bool:
        return self.stored in own.tools

    def sql(self, parts: str) -> str:
        return f"SELECT episode_id FROM tool_calls WHERE name = {quoted(str(self))}"


@dataclass(frozen=True)
class Length:
    kind: ClassVar[TraitKind] = "length"
    characters: int
    is_under: bool

    def __str__(self) -> str:
        return f"{'under' if self.is_under else 'at least'} {self.characters:,} characters"

    def holds(self, own: OwnText) -> bool:
        return (own.length < self.characters) == self.is_under

    def sql(self, parts: str) -> str:
        comparison = f"{'<' if self.is_under else '>='} {self.characters}"
        return f"{parts} GROUP BY episode_id HAVING sum(length(part)) {comparison}"


@dataclass(frozen=True)
class Repetition:
    """A reply that loops: the stretch at its end, or three quarters in, recurs throughout."""

    kind: ClassVar[TraitKind] = "repetition"
    _SIZE, _TIMES, _QUARTERS = 30, 4, (3, 4)

    def __str__(self) -> str:
        return f"the same {self._SIZE} characters {self._TIMES} times or more"

    def holds(self, own: OwnText) -> bool:
        for part in own.text.split(SEPARATOR):
            for quarters in self._QUARTERS if len(part) >= self._SIZE * self._TIMES else ():
                end = len(part) * quarters // 4
                if part.count(part[end - self._SIZE : end]) >= self._TIMES:
                    return True
        return False

    def sql(self, parts: str) -> str:
        loops = (
            f"length(part) - length(replace(part, substr(part, length(part) * {quarters} / 4 - "
            f"{self._SIZE - 1}, {self._SIZE}), '')) >= {self._SIZE * self._TIMES}"
            for quarters in self._QUARTERS
        )
        return f"{parts} WHERE {' OR '.join(loops)}"


Trait = Phrase | Tool | Length | Repetition


def read_own_texts(
    store: Store, ids: Sequence[int], *, with_examples: bool = True
) -> Iterator[OwnText | None]:
    """One for each id, a few in memory at a time. None where the model's text was not stored.

    The views cannot tell the calls of a prompt's examples from the model's, so a trait has both.
    """
    for first in range(0, len(ids), _READ_AT_ONCE):
        chunk = ids[first : first + _READ_AT_ONCE]
        with store.reading() as connection:
            details, turns, calls = (rows_by_episode(connection, t, c, chunk) for t, c in _COLUMNS)
            keys = {key for at in calls for key in details[at][0][1:] if key}
            shared_texts = read_texts(connection, keys)
        for episode_id in chunk:
            parts, tools = [], []
            for own, *shared in details[episode_id]:
                for reasoning, reasoning_length, completion, length in turns[episode_id]:
                    if reasoning is not None:
                        parts.append(own[reasoning : reasoning + reasoning_length])
                    if completion is not None:
                        parts.append(own[completion : completion + length])
                if called := calls.get(episode_id, ()):
                    own = "".join([shared_texts[key] for key in shared if key]) + own
                for name, start, length, is_example in called:
                    if start is not None and (with_examples or not is_example):
                        parts.append(own[start : start + length])
                        tools += [name] if name else []
            yield OwnText(SEPARATOR.join(parts), sum(map(len, parts)), tools) if parts else None


def trait_sql(selection: Selection, trait: Trait) -> str:
    """The query that lists the selected episodes that have the trait."""
    sources = [("completion", "turns"), ("reasoning", "turns"), ("arguments", "tool_calls")]
    parts = " UNION ALL ".join(
        f"SELECT episode_id, {name} AS part FROM {view} WHERE {of_runs(selection.run_ids or ())}"
        for name, view in sources
    )
    holders = trait.sql(f"SELECT episode_id FROM ({parts}) AS parts")
    listing, order, key = selection.sql().rpartition(" ORDER BY ")
    return f"{listing} AND episode_id IN ({holders}){order}{key}"
