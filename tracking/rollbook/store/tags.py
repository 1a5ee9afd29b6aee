"""A run's tags and its label: the only parts of a finished run that can change."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from sqlalchemy import Connection, delete, select, update

from rollbook.records.run import FORMER_LABELS, Run
from rollbook.store import schema
from rollbook.store.database import Store
from rollbook.store.tables import run_tags, runs

_IDS_AT_ONCE = 500


def read_tags(connection: Connection, run_ids: Sequence[str]) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = defaultdict(dict)
    if run_ids and schema.has_conversations(connection):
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
        for run in tagged:
            write_tags(connection, run.run_id, tags, removed)


def rename_runs(store: Store, renamed: Sequence[Run], label: str) -> None:
    with store.writing() as connection:
        for run in renamed:
            former = {FORMER_LABELS: [*run.provenance.get(FORMER_LABELS, []), run.label]}
            changes = {"label": label, "provenance": run.provenance | former}
            connection.execute(update(runs).where(runs.c.run_id == run.run_id).values(changes))
