"""Annotations into the store and out of it. They are only ever added."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from sqlalchemy import Connection, func, select

from rollbook.records.annotation import Annotation
from rollbook.records.frame import Flags, Floats, numbered
from rollbook.records.values import escape
from rollbook.redaction import hide, secrets_in_environment
from rollbook.store import bulk
from rollbook.store.bulk import Places, decoded, fetch
from rollbook.store.database import Store
from rollbook.store.encoding import read_number, split_number
from rollbook.store.selection import Condition, Selection
from rollbook.store.tables import annotations, episodes

Annotated = tuple[int, Annotation]
"""An episode's id, and an annotation of it."""


def add_annotations(store: Store, added: Sequence[Annotated]) -> None:
    secrets = secrets_in_environment()

    @cache
    def stored(text: str | None) -> str | None:
        return text and escape(hide(text, secrets))

    if not added:
        return
    with store.writing() as connection:
        dialect = connection.dialect
        as_time: Any = annotations.c.created_at.type.dialect_impl(dialect).bind_processor(dialect)
        rows = [
            (
                *(episode_id, escape(one.name), one.source, as_time(one.created_at)),
                *split_number(one.value),
                *(stored(one.text), stored(one.explanation), stored(one.scorer)),
            )
            for episode_id, one in added
        ]
        bulk.insert(connection, annotations, tuple(annotations.c.keys()), rows)


def read_annotations(
    store: Store, selection: Selection, name: str | None = None
) -> dict[int, list[Annotation]]:
    """By episode id, oldest first, with those that newer ones have replaced."""
    names = list(Annotation.model_fields)
    query = select(*annotations.c["episode_id", "value_kind", *names])
    query = query.join(episodes).where(selection.condition())
    if name is not None:
        query = query.where(annotations.c.name == name)
    found = defaultdict(list)
    with store.reading() as connection:
        if not _has_any(connection):
            return {}
        for episode_id, kind, *row in connection.execute(query.order_by(annotations.c.created_at)):
            fields = dict(zip(names, row, strict=True))
            fields["value"] = read_number(fields["value"], kind)
            found[episode_id].append(Annotation.restore(fields))
    return dict(found)


def count_annotations(store: Store, run_ids: Sequence[str]) -> int:
    query = select(func.count()).select_from(annotations.join(episodes))
    with store.reading() as connection:
        if not _has_any(connection):
            return 0
        return connection.scalar(query.where(episodes.c.run_id.in_(run_ids))) or 0


def annotation_columns(
    connection: Connection, chosen: Condition, places: Places
) -> tuple[dict[str, Floats], frozenset[str], dict[str, Flags]]:
    """The flags and numbers that count (see `deciding`), the names of those that are flags, and
    for each rescoring the episodes that it gave no score."""
    if not _has_any(connection):
        return {}, frozenset(), {}
    query = (
        select(*annotations.c["episode_id", "name", "value", "value_kind", "source"])
        .join(episodes)
        .where(chosen)
        .order_by((annotations.c.source == "person").desc(), annotations.c.created_at.desc())
    )
    owners, names, values, kinds, sources = fetch(
        connection, query, int, object, float, object, object
    )
    first = np.unique(np.column_stack([owners, numbered(names)[1]]), axis=0, return_index=True)[1]
    known = first[~np.isnan(values[first])]
    found = places.by_name(owners[known], names[known], values[known], np.nan)
    failed = first[np.isnan(values[first]) & (sources[first] == "reward")]
    failures = places.by_name(owners[failed], names[failed], np.ones(len(failed)), 0.0)
    flags = frozenset(found) - set(decoded(names[known][kinds[known] != "flag"]))
    return found, flags, {name: column == 1 for name, column in failures.items()}


def _has_any(connection: Connection) -> bool:
    """Most stores have none, and then a run's episodes need not be gone through."""
    return bool(connection.scalar(select(select(annotations.c.episode_id).exists())))
