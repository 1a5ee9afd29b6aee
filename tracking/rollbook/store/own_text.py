"""What the model itself wrote, and the traits that it can have, each in Python and in SQL.

Text stays as it is stored (see encoding.py), so that a trait and its query count alike.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

from sqlalchemy import Connection, bindparam, column, select, table

from rollbook.store.database import Store
from rollbook.store.encoding import unescape
from rollbook.store.selection import Selection, quoted
from rollbook.store.sql_text import of_runs

SEPARATOR = "\0"
"""No stored text has it."""
_READ_AT_ONCE = 200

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


def read_own_texts(store: Store, ids: Sequence[int]) -> Iterator[OwnText | None]:
    """One for each id, a few in memory at a time. None where the model's text was not stored."""
    for first in range(0, len(ids), _READ_AT_ONCE):
        chunk = ids[first : first + _READ_AT_ONCE]
        with store.reading() as connection:
            turns = _rows(connection, "turns", chunk, "reasoning", "completion")
            calls = _rows(connection, "tool_calls", chunk, "name", "arguments")
        parts: dict[int, list[str]] = defaultdict(list)
        tools: dict[int, list[str]] = defaultdict(list)
        for owner, *texts in turns:
            parts[owner] += [text for text in texts if text is not None]
        for owner, name, arguments in calls:
            parts[owner] += [] if arguments is None else [arguments]
            tools[owner] += [name] if name else []
        for owner in chunk:
            own = parts[owner]
            yield OwnText(SEPARATOR.join(own), sum(map(len, own)), tools[owner]) if own else None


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


def _rows(connection: Connection, view: str, ids: Sequence[int], *names: str) -> Sequence[Any]:
    owner: Any = column("episode_id")
    query = select(owner, *map(column, names)).select_from(table(view))
    query = query.where(owner.in_(bindparam("ids", expanding=True)))
    with connection.execute(query, {"ids": ids}) as result:
        return result.cursor.fetchall()
