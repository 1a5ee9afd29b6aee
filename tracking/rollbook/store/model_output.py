"""Reading what the model wrote, and the SQL that finds a feature in it."""

from collections.abc import Iterator, Sequence

from rollbook.records.model_output import (
    SEPARATOR,
    Feature,
    Length,
    ModelOutput,
    Phrase,
    Repetition,
    Tool,
)
from rollbook.store import tables
from rollbook.store.bulk import rows_by_episode
from rollbook.store.database import Store
from rollbook.store.selection import Selection, of_runs, quoted
from rollbook.store.transcript import TEXT_COLUMNS, read_texts

_READ_AT_ONCE = 200
_COLUMNS = (
    (tables.details, ("transcript", *TEXT_COLUMNS)),
    (
        tables.turns,
        ("reasoning_start", "reasoning_length", "completion_start", "completion_length"),
    ),
    (tables.tool_calls, ("name", "arguments_start", "arguments_length", "is_example")),
)


def read_model_outputs(
    store: Store, ids: Sequence[int], *, with_examples: bool = True
) -> Iterator[ModelOutput | None]:
    """One for each id, a few in memory at a time. None where the model's text was not stored.

    The views cannot tell the calls of a prompt's examples from the model's, so a feature has both.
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
                    if start is not None and (with_examples or not is_example):
                        parts.append(own[start : start + length])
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
