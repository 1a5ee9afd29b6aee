"""Episodes into rows and back. `add_episodes` is the one way in."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, RowMapping, Table, and_, select, update

from tracking.episode import Episode, Step, Turn
from tracking.errors import InputError
from tracking.store import tables
from tracking.store.database import Store
from tracking.store.encoding import number_columns, read_number
from tracking.store.transcript import TranscriptReader, TranscriptWriter

Row = dict[str, Any]

_EPISODE_FIELDS = (
    *("task", "seed", "sample", "scenario", "difficulty", "train_step", "split"),
    *("status", "error", "success"),
)
_EPISODE_NUMBERS = ("total_reward", "env_reward", "terminal_reward", "score")
_TURN_FIELDS = ("finish_reason", "parsed_ok", "input_tokens", "output_tokens")
_STEP_FIELDS = ("turn", "action", "action_label", "done", "observation")
_PARTS = (tables.details, tables.turns, tables.steps, tables.terms, tables.outcomes)
_READ_AT_ONCE = 200

PLAN_ORDER = (tables.episodes.c.position, tables.episodes.c.episode_id)


def of_run(run_id: str) -> ColumnElement[bool]:
    """The episodes that count for a run."""
    return and_(tables.episodes.c.run_id == run_id, ~tables.episodes.c.superseded)


def add_episodes(
    store: Store, run_id: str, episodes: Sequence[tuple[int | None, Episode]]
) -> list[int]:
    """Store episodes, each after its position in the run's plan, and return their ids."""
    if not episodes:
        return []
    rows = [
        _episode_row(episode) | {"run_id": run_id, "position": position, "superseded": False}
        for position, episode in episodes
    ]
    parts = [_part_rows(episode) for _, episode in episodes]
    insert = tables.episodes.insert().returning(
        tables.episodes.c.episode_id, sort_by_parameter_order=True
    )
    with store.writing() as connection:
        ids = list(connection.scalars(insert, rows))
        for table in _PARTS:
            part_rows = [
                row | {"episode_id": episode_id}
                for episode_id, part in zip(ids, parts, strict=True)
                for row in part[table]
            ]
            if part_rows:
                connection.execute(table.insert(), part_rows)
    return ids


def supersede_episodes(store: Store, episode_ids: Sequence[int]) -> None:
    """Keep these episodes, but out of the views and of every figure."""
    chosen = tables.episodes.c.episode_id.in_(episode_ids)
    with store.writing() as connection:
        connection.execute(update(tables.episodes).where(chosen).values(superseded=True))


def iter_episodes(store: Store, run_id: str) -> Iterator[tuple[int, Episode]]:
    """A run's episodes with their ids, in the order of its plan, a few in memory at a time."""
    query = select(tables.episodes.c.episode_id).where(of_run(run_id)).order_by(*PLAN_ORDER)
    with store.reading() as connection:
        ids = list(connection.scalars(query))
    yield from read_episodes(store, ids)


def read_episodes(store: Store, ids: Sequence[int]) -> Iterator[tuple[int, Episode]]:
    for start in range(0, len(ids), _READ_AT_ONCE):
        chunk = ids[start : start + _READ_AT_ONCE]
        with store.reading() as connection:
            rows = {table: _rows(connection, table, chunk) for table in (tables.episodes, *_PARTS)}
        for episode_id in chunk:
            yield episode_id, _assemble({table: rows[table][episode_id] for table in rows})


def find_episode(store: Store, run_id: str, episode_id: int) -> Episode:
    """An episode of a run, or of one of its checkpoints."""
    column = tables.episodes.c.episode_id
    query = select(*tables.runs.c["run_id", "parent_run_id"]).join(tables.episodes)
    with store.reading() as connection:
        owners = connection.execute(query.where(column == episode_id)).first()
    if owners is None:
        raise InputError(f"there is no episode {episode_id}: 'rollbook show {run_id}' lists them")
    if run_id not in owners:
        raise InputError(
            f"episode {episode_id} belongs to run {owners.run_id}: name that run, or take an id "
            f"from 'rollbook show {run_id}'"
        )
    return next(read_episodes(store, [episode_id]))[1]


def _episode_row(episode: Episode) -> Row:
    row = {name: getattr(episode, name) for name in _EPISODE_FIELDS}
    for name in _EPISODE_NUMBERS:
        row |= number_columns(name, getattr(episode, name))
    return row | {"group_id": episode.group, "step_count": len(episode.steps)}


def _part_rows(episode: Episode) -> dict[Table, list[Row]]:
    transcript = TranscriptWriter(episode.turns)
    turns = [
        {name: getattr(turn, name) for name in _TURN_FIELDS}
        | number_columns("latency_s", turn.latency_s)
        | transcript.turn_columns(turn)
        | {"turn": index}
        for index, turn in enumerate(episode.turns)
    ]
    steps = [
        {name: getattr(step, name) for name in _STEP_FIELDS}
        | number_columns("reward", step.reward)
        | {"step": index, "info": step.info or None}
        for index, step in enumerate(episode.steps)
    ]
    terms_by_step = [*enumerate(step.terms for step in episode.steps), (None, episode.terms)]
    terms = [
        {"step": step, "term": term} | number_columns("value", value)
        for step, paid in terms_by_step
        for term, value in paid.items()
    ]
    outcomes = [
        {"name": name} | number_columns("value", value) for name, value in episode.outcomes.items()
    ]
    details = {
        "transcript": transcript.text,
        "messages": transcript.messages,
        "truth": episode.truth,
        "metadata": episode.metadata or None,
    }
    return {
        tables.details: [details],
        tables.turns: turns,
        tables.steps: steps,
        tables.terms: [row | {"position": index} for index, row in enumerate(terms)],
        tables.outcomes: [row | {"position": index} for index, row in enumerate(outcomes)],
    }


def _rows(connection: Connection, table: Table, ids: Sequence[int]) -> dict[int, list[RowMapping]]:
    query = select(table).where(table.c.episode_id.in_(ids)).order_by(*table.primary_key)
    by_episode = defaultdict(list)
    for row in connection.execute(query).mappings():
        by_episode[row["episode_id"]].append(row)
    return by_episode


def _number(row: RowMapping, name: str) -> Any:
    return read_number(row[name], row[f"{name}_kind"])


def _assemble(rows: Mapping[Table, list[RowMapping]]) -> Episode:
    [episode], [details] = rows[tables.episodes], rows[tables.details]
    transcript = TranscriptReader(details["transcript"], details["messages"])
    terms: dict[int | None, dict[str, float | None]] = defaultdict(dict)
    for row in rows[tables.terms]:
        terms[row["step"]][row["term"]] = _number(row, "value")
    return Episode(
        **{name: episode[name] for name in _EPISODE_FIELDS},
        **{name: _number(episode, name) for name in _EPISODE_NUMBERS},
        group=episode["group_id"],
        truth=details["truth"],
        metadata=details["metadata"] or {},
        terms=terms[None],
        outcomes={row["name"]: _number(row, "value") for row in rows[tables.outcomes]},
        # They were checked on their way in, and checking copies each turn's whole history.
        turns=[
            Turn.model_construct(
                **{name: row[name] for name in _TURN_FIELDS},
                **transcript.turn_fields(row),
                latency_s=_number(row, "latency_s"),
            )
            for row in rows[tables.turns]
        ],
        steps=[
            Step.model_construct(
                **{name: row[name] for name in _STEP_FIELDS},
                reward=_number(row, "reward"),
                terms=terms[row["step"]],
                info=row["info"] or {},
            )
            for row in rows[tables.steps]
        ],
    )
