"""A run's tags and its label: the only parts of a finished run that can change."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, delete, select, update

from rollbook.records.run import FORMER_LABELS, FORMER_TAGS, Run
from rollbook.store.database import RunDeletedError, Store
from rollbook.store.tables import run_tags, runs

_IDS_AT_ONCE = 500


def read_tags(connection: Connection, run_ids: Sequence[str]) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = defaultdict(dict)
    if run_ids:
        is_few = len(run_ids) <= _IDS_AT_ONCE
        query = select(run_tags).where(*[run_tags.c.run_id.in_(run_ids)] * is_few)
        for run_id, key, value in sorted(connection.execute(query).all()):
            found[run_id][key] = value
    return found


def write_tags(
    connection: Connection, run_id: str, tags: Mapping[str, str], removed: Collection[str] = ()
) -> None:
    if keys := [*tags, *removed]:
        connection.execute(
            delete(run_tags).where(run_tags.c.run_id == run_id, run_tags.c.key.in_(keys))
        )
    if tags:
        rows = [{"run_id": run_id, "key": key, "value": value} for key, value in tags.items()]
        connection.execute(run_tags.insert(), rows)


def tag_runs(
    store: Store, tagged: Sequence[Run], tags: Mapping[str, str], removed: Collection[str] = ()
) -> None:
    with store.writing() as connection:
        for run_id in (run.run_id for run in tagged):
            _, provenance = _lock(connection, run_id)
            before = read_tags(connection, [run_id])[run_id]
            former = {
                key: tag_history(provenance, before, key)
                for key in {*tags, *removed}
                if tags.get(key) != before.get(key) and tag_history(provenance, before, key)
            }
            if former:
                provenance[FORMER_TAGS] = provenance.get(FORMER_TAGS, {}) | former
                _update(connection, run_id, provenance=provenance)
            write_tags(connection, run_id, tags, removed)


def tag_history(
    provenance: Mapping[str, Any], tags: Mapping[str, str], key: str
) -> list[str | None]:
    """A hash of each value that the tag has had, and None for each removal. By this `copy` tells
    which of two stores has the later value. A removed text is not kept."""
    former = provenance.get(FORMER_TAGS, {}).get(key, [])
    if key in tags:
        return [*former, hashlib.sha256(ascii(tags[key]).encode()).hexdigest()[:8]]
    return [*former, None] if former else []


def rename_runs(store: Store, renamed: Sequence[Run], label: str) -> None:
    with store.writing() as connection:
        for run in renamed:
            before, provenance = _lock(connection, run.run_id)
            provenance[FORMER_LABELS] = [*provenance.get(FORMER_LABELS, []), before]
            _update(connection, run.run_id, label=label, provenance=provenance)


def _lock(connection: Connection, run_id: str) -> tuple[str, dict[str, Any]]:
    """The run's label and provenance. Others who tag or rename it wait for this transaction."""
    query = select(runs.c.label, runs.c.provenance).where(runs.c.run_id == run_id)
    if not (row := connection.execute(query.with_for_update(key_share=True)).first()):
        raise RunDeletedError(f"there is no run {run_id} any more: it was deleted")
    return row.label, row.provenance


def _update(connection: Connection, run_id: str, **changes: object) -> None:
    connection.execute(update(runs).where(runs.c.run_id == run_id).values(changes))
