"""Copying runs from a SQLite store into a PostgreSQL one, row for row.

A run is copied in one transaction. Its episodes and metrics are only ever added to, and keep their
order, so a copy that the source has since outgrown is recognised, and gets the rest.
Annotations can come later on either side, so the target gains those that it lacks. A label or a
tag is copied only if the target has not changed it since the two were the same.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from sqlalchemy import Column, Connection, Select, Table, Text, func, select, type_coerce, update
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.exc import DBAPIError

from rollbook.errors import RollbookError
from rollbook.records.run import FORMER_LABELS, FORMER_TAGS
from rollbook.store import bulk, leases, tables
from rollbook.store.database import Store
from rollbook.store.encoding import AnyText, JsonText
from rollbook.store.runs import read_tags, tag_history, write_tags
from rollbook.store.tables import annotations, details, episodes, metrics, run_tags, runs
from rollbook.store.transcript import TEXT_COLUMNS, add_texts, read_texts

Outcome = Literal["copied", "unchanged", "diverged"]

_AT_ONCE = 500
_GROWING = (episodes, metrics)
# A lease belongs to a process, and stays with the store that the process writes.
_APART = (runs, tables.leases, tables.texts, annotations, run_tags, *_GROWING)
_OTHERS = [table for table in tables.metadata.sorted_tables if table not in _APART]
_OF_EPISODES = [table for table in _OTHERS if "episode_id" in table.c]
_OF_RUNS = [table for table in _OTHERS if table not in _OF_EPISODES]

log = logging.getLogger("rollbook")


def copy_run(
    source: Store, target: Store, run_id: str, advance: Callable[[int], object]
) -> Outcome:
    """Copy what the target lacks of a run. `advance` is called with the size of each batch."""
    with source.reading() as here, target.writing() as there:
        is_it = runs.c.run_id == run_id
        found = here.execute(select(runs).where(is_it)).mappings().first()
        if found is None:
            raise RollbookError(f"run {run_id} was deleted during the copy: copy again")
        # The MLflow id is left out: the target has another MLflow, or `sync` finds the run by tag.
        row = {name: value for name, value in found.items() if name != "mlflow_run_id"}
        adding = insert(runs).values(row).on_conflict_do_nothing().returning(runs.c.run_id)
        is_new = there.scalar(adding) is not None
        there.execute(select(runs.c.run_id).where(is_it).with_for_update())
        if not all(_share_prefix(here, there, table, run_id) for table in _GROWING):
            return "diverged"
        held = {table: _count(there, table, run_id) for table in _GROWING}
        lacking = [_count(here, table, run_id) - held[table] for table in _GROWING]
        if not is_new and max(lacking) <= 0:
            changes = _reorganize(here, there, row), _add_annotations(here, there, run_id)
            return "copied" if any(changes) else "unchanged"
        writers = leases.read_leases(there, tables.leases.c.run_id == run_id)
        if min(lacking) < 0 or any(lease.is_alive() for lease in writers):
            return "diverged"
        if is_new:
            write_tags(there, run_id, read_tags(here, [run_id])[run_id])
        else:
            _reorganize(here, there, row, has_grown=True)
        for table in _GROWING:
            _supersede_alike(here, there, table, run_id)
        _copy_success(here, there, run_id)
        _add_episodes(here, there, run_id, held[episodes], advance)
        unnumbered = [column for column in metrics.c if not column.primary_key]
        rest = _in_order(metrics, run_id, unnumbered).offset(held[metrics])
        _write(there, metrics, unnumbered, here.execute(rest))
        for table in _OF_RUNS:
            there.execute(table.delete().where(table.c.run_id == run_id))
            _write(there, table, table.c, here.execute(_in_order(table, run_id, table.c)))
        _add_annotations(here, there, run_id)
        _verify(here, there, run_id)
        return "copied"


def _add_episodes(
    here: Connection, there: Connection, run_id: str, held: int, advance: Callable[[int], object]
) -> None:
    """Copy the episodes after the first `held`, under new ids, since ours may be taken there."""
    next_id = func.nextval(func.pg_get_serial_sequence(episodes.name, "episode_id"))
    rest = _in_order(episodes, run_id, episodes.primary_key).offset(held)
    for ids in here.scalars(rest).partitions(_AT_ONCE):
        fresh = there.scalars(select(next_id).select_from(func.generate_series(1, len(ids))))
        renumbered = dict(zip(ids, sorted(fresh), strict=True))
        used = select(*details.c[TEXT_COLUMNS]).where(details.c.episode_id.in_(ids))
        keys = {key for row in here.execute(used) for key in row if key}
        keys.update(
            here.scalars(select(tables.media.c.hash).where(tables.media.c.episode_id.in_(ids)))
        )
        add_texts(there, read_texts(here, keys))
        for table in (episodes, *_OF_EPISODES):
            key = table.c.episode_id
            columns = [key, *(column for column in table.c if column is not key)]
            rows = here.execute(select(*map(_as_stored, columns)).where(key.in_(ids)))
            _write(there, table, columns, ((renumbered[row[0]], *row[1:]) for row in rows))
        advance(len(ids))


def _reorganize(
    here: Connection, there: Connection, row: dict[str, Any], has_grown: bool = False
) -> bool:
    """Copy the label and tags that are newer in the source, and return whether any were. If the run
    `has_grown`, the rest of its row is copied too."""
    run_id, ours = row["run_id"], row["provenance"]
    is_it = runs.c.run_id == run_id
    label, theirs = there.execute(select(runs.c.label, runs.c.provenance).where(is_it)).one()
    our_tags, their_tags = (read_tags(side, [run_id])[run_id] for side in (here, there))

    def is_later(what: str, our_history: list[Any], their_history: list[Any]) -> bool:
        is_alike = all(a == b for a, b in zip(our_history, their_history, strict=False))
        if not is_alike and our_history[-1] != their_history[-1]:
            log.warning("the database keeps its own %s of run %s, which differs", what, run_id)
        return is_alike and len(our_history) > len(their_history)

    labels, tags = theirs.get(FORMER_LABELS, []), dict(theirs.get(FORMER_TAGS, {}))
    our_labels = ours.get(FORMER_LABELS, [])
    if is_renamed := is_later("label", [*our_labels, row["label"]], [*labels, label]):
        label, labels = row["label"], our_labels
    keys = [
        key
        for key in sorted({*our_tags, *ours.get(FORMER_TAGS, ())})
        if is_later(
            f"tag {key!r}", tag_history(ours, our_tags, key), tag_history(theirs, their_tags, key)
        )
    ]
    write_tags(there, run_id, {key: our_tags[key] for key in keys if key in our_tags}, keys)
    tags |= {key: former for key, former in ours.get(FORMER_TAGS, {}).items() if key in keys}
    histories = {FORMER_LABELS: labels, FORMER_TAGS: tags}
    provenance = (ours if has_grown else theirs) | histories
    provenance = {key: value for key, value in provenance.items() if value or key not in histories}
    changes = (row if has_grown else {}) | {"label": label, "provenance": provenance}
    there.execute(update(runs).where(is_it).values(changes))
    return is_renamed or bool(keys)


def _add_annotations(here: Connection, there: Connection, run_id: str) -> bool:
    """Add those that the target lacks, and say whether there were any."""
    added = 0
    of_run = select(annotations).join(episodes).where(episodes.c.run_id == run_id)
    if here.scalar(select(of_run.exists())):
        ids = (
            side.scalars(_in_order(episodes, run_id, episodes.primary_key)).all()
            for side in (here, there)
        )
        renumbered = dict(zip(*ids, strict=False))
        for rows in here.execute(of_run).mappings().partitions(_AT_ONCE):
            moved = [{**row, "episode_id": renumbered[row["episode_id"]]} for row in rows]
            added += _add_missing(there, annotations, moved)
    return added > 0


def _add_missing(there: Connection, table: Table, rows: list[dict[str, Any]]) -> int:
    adding = insert(table).on_conflict_do_nothing().returning(*table.primary_key)
    return len(there.execute(adding, rows).all()) if rows else 0


def _share_prefix(here: Connection, there: Connection, table: Table, run_id: str) -> bool:
    """Whether one store's rows of the run are a prefix of the other's."""
    may_differ = (*table.primary_key.columns.keys(), "superseded", "success", "logged_at")
    query = _in_order(table, run_id, [c for c in table.c if c.name not in may_differ])
    with here.execute(query) as ours, there.execute(query) as theirs:
        return all(one == other for one, other in zip(ours, theirs, strict=False))


def _supersede_alike(here: Connection, there: Connection, table: Table, run_id: str) -> None:
    [key] = table.primary_key
    query = _in_order(table, run_id, [key, table.c.superseded])
    with here.execute(query) as ours, there.execute(query) as theirs:
        pairs = zip(ours, theirs, strict=False)
        behind = [other[0] for one, other in pairs if one.superseded and not other.superseded]
    for start in range(0, len(behind), _AT_ONCE):
        chosen = key.in_(behind[start : start + _AT_ONCE])
        there.execute(update(table).where(chosen).values(superseded=True))


def _copy_success(here: Connection, there: Connection, run_id: str) -> None:
    """Copy the success flags that `rescore --success` changed. It also stores a new summary, so the
    run counts as grown."""
    query = _in_order(episodes, run_id, episodes.c["episode_id", "success"])
    with here.execute(query) as ours, there.execute(query) as theirs:
        pairs = zip(ours, theirs, strict=False)
        changed = [(one.success, other[0]) for one, other in pairs if one.success != other.success]
    if changed:
        bulk.update(there, episodes, "success = ?", changed)


def _verify(here: Connection, there: Connection, run_id: str) -> None:
    for table in (*_GROWING, *_OTHERS):
        wanted, found = (_count(side, table, run_id) for side in (here, there))
        if wanted != found:
            raise RollbookError(
                f"run {run_id} has {wanted} rows in {table.name}, but its copy had {found}, and "
                "was undone: check the database for triggers or rules on Rollbook's tables"
            )


def _count(connection: Connection, table: Table, run_id: str) -> int:
    rows = table.join(episodes) if table in _OF_EPISODES else table
    owner = episodes if table in _OF_EPISODES else table
    query = select(func.count()).select_from(rows).where(owner.c.run_id == run_id)
    return connection.scalar(query) or 0


def _in_order(table: Table, run_id: str, columns: Iterable[Column[Any]]) -> Select[Any]:
    query = select(*map(_as_stored, columns)).where(table.c.run_id == run_id)
    return query.order_by(*table.primary_key).execution_options(yield_per=_AT_ONCE)


def _as_stored(column: Column[Any]) -> Any:
    """Select text without decoding it, since both databases escape it in the same way."""
    return type_coerce(column, Text) if isinstance(column.type, AnyText | JsonText) else column


def _write(
    there: Connection, table: Table, columns: Iterable[Column[Any]], rows: Iterable[Sequence[Any]]
) -> None:
    names = ", ".join(f'"{column.name}"' for column in columns)
    driver: Any = there.connection.driver_connection
    try:
        with (
            driver.cursor() as cursor,
            cursor.copy(f"COPY {table.name} ({names}) FROM STDIN") as to,
        ):
            for row in rows:
                to.write_row(row)
    except there.dialect.loaded_dbapi.Error as error:  # as SQLAlchemy would have raised it
        raise DBAPIError(None, None, error) from error
