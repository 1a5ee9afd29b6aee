"""Writing and reading annotations, which are append-only."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from sqlalchemy import Connection, case, func, select, true

from rollbook.records.annotation import (
    FAILED,
    PREFIX,
    REVIEW,
    SAMPLE_PREFIX,
    Annotation,
    choices_of,
)
from rollbook.records.frame import (
    FEWEST_LABELS,
    NO_VERDICT,
    Flags,
    Floats,
    Integers,
    Review,
    numbered,
)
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
    """The annotations by episode id, oldest first, including those that newer ones have
    replaced."""
    names = list(Annotation.model_fields)
    query = select(*annotations.c["episode_id", "value_kind", *names])
    query = query.join(episodes).where(selection.condition())
    if name is not None:
        query = query.where(annotations.c.name == name)
    found, shared_names = defaultdict(list), set(names)
    with store.reading() as connection:
        if not _has_any(connection):
            return {}
        for episode_id, kind, *row in connection.execute(query.order_by(annotations.c.created_at)):
            fields = dict(zip(names, row, strict=True))
            fields["value"] = read_number(fields["value"], kind)
            for field in ("name", "source", "scorer"):  # these repeat, and a judge's is long
                fields[field] = fields[field] and sys.intern(fields[field])
            found[episode_id].append(Annotation.restore(fields, shared_names))
    return dict(found)


def count_annotations(store: Store, run_ids: Sequence[str]) -> int:
    query = select(func.count()).select_from(annotations.join(episodes))
    with store.reading() as connection:
        if not _has_any(connection):
            return 0
        return connection.scalar(query.where(episodes.c.run_id.in_(run_ids))) or 0


class AnnotationColumns:
    """The annotations that count (see `deciding`), as the fields of a `Frame`.

    Each of a judge's choices is a flag of its own, named `annotation/NAME=CHOICE`.
    """

    def __init__(self, connection: Connection, chosen: Condition, places: Places) -> None:
        self.outcomes: dict[str, Floats] = {}
        self.flags: set[str] = set()
        self.failed_rescorings: dict[str, Flags] = {}
        self.no_verdicts: dict[str, Flags] = {}
        self.judged: set[str] = set()
        self.reviews: dict[str, Review] = {}
        if not _has_any(connection):
            return
        own, self._places = annotations.c, places
        query = select(
            *own["episode_id", "name", "value", "value_kind", "source"],
            case((own.source.in_(["judge", "person"]), own.text)),
            case((own.scorer == REVIEW, 1), else_=0),
            case((own.explanation.is_not(None), 1), else_=0),
            case((func.substr(own.explanation, 1, len(FAILED)) == FAILED, 1), else_=0),
        )
        query = query.join(episodes).where(chosen)
        query = query.order_by((own.source == "person").desc(), own.created_at.desc())
        fetched = fetch(connection, query, int, object, float, object, object, object, *[bool] * 3)
        self._owners, names, self._values, kinds, self._sources, texts, *marks = fetched
        self._is_label, self._is_explained, has_failed = marks
        distinct, codes = numbered(decoded(names))
        rows = {name: np.flatnonzero(codes == code) for code, name in enumerate(distinct)}
        for name, all_rows in rows.items():
            newest, sample = self._newest(all_rows), rows.get(SAMPLE_PREFIX + name)
            source = self._sources[self._newest(all_rows[self._sources[all_rows] != "person"])]
            if "sample" in source:
                continue
            key, has_value = PREFIX + name, ~np.isnan(self._values[newest])
            columns = {key: self._values} if has_value.any() else {}
            if columns and np.all(kinds[newest[has_value]] == "flag"):
                self.flags.add(key)
            if columns and (failed := ~has_value & (self._sources[newest] == "reward")).any():
                self.failed_rescorings[key] = self._column(newest[failed], self._owners) > 0
            if "judge" in source and not columns:
                said = decoded(texts)
                for choice in _newest_choices(connection, chosen, name):
                    self.flags.add(f"{key}={choice}")
                    is_missing = np.equal(said, np.array(None))
                    columns[f"{key}={choice}"] = np.where(is_missing, np.nan, said == choice)
            # A function's None means that it does not apply, but a judge must answer.
            sources = self._sources[newest]
            needs_answer = (sources == "judge") | ((sources == "function") & has_failed[newest])
            for column, values in columns.items():
                self.outcomes[column] = self._column(newest, values)
                if (unanswered := np.isnan(values[newest]) & needs_answer).any():
                    self.no_verdicts[column] = self._column(newest[unanswered], self._owners) > 0
                if "judge" in source or sample is not None:
                    self.judged.add(column)
                if sample is not None:
                    self._add_review(column, all_rows, values, sample)

    def _add_review(self, key: str, rows: Integers, values: Floats, sample: Integers) -> None:
        is_persons = self._sources[rows] == "person"
        no_answer = np.where(self._is_explained, NO_VERDICT, np.nan)
        answers = self._column(rows[~is_persons], np.where(np.isnan(values), no_answer, values))
        places = np.where(np.isnan(answers), np.nan, self._column(sample, self._values))
        is_labelled = ~np.isnan(places + self._column(rows[self._is_label[rows]], values))
        last = places[is_labelled].max(initial=0)
        labels = np.where(places <= last, NO_VERDICT, np.nan)
        review = Review(answers, np.where(is_labelled, self.outcomes[key], labels))
        is_flag = all(
            np.isin(one[~np.isnan(one)], (0, NO_VERDICT, 1)).all() for one in vars(review).values()
        )
        if is_flag and review.label_count >= (min(FEWEST_LABELS, review.judged_count) or 1):
            self.reviews[key] = review

    def _newest(self, rows: Integers) -> Integers:
        """Keep the row that counts for each episode, which is its first in the query's order."""
        return rows[np.unique(self._owners[rows], return_index=True)[1]]

    def _column(self, rows: Integers, values: Any) -> Floats:
        rows = self._newest(rows)
        return self._places.column(self._owners[rows], values[rows])


def read_judge_scorers(store: Store, name: str, selection: Selection | None = None) -> list[str]:
    """The judges and questions that gave this annotation, by default in any run, newest first."""
    with store.reading() as connection:
        return _judge_scorers(connection, selection.condition() if selection else true(), name)


def _judge_scorers(connection: Connection, chosen: Condition, name: str) -> list[str]:
    own = annotations.c
    query = select(own.scorer).join(episodes).where(chosen, own.name == name, own.source == "judge")
    query = query.group_by(own.scorer).order_by(func.max(own.created_at).desc())
    return list(filter(None, connection.scalars(query)))


def _newest_choices(connection: Connection, chosen: Condition, name: str) -> dict[str, str]:
    return choices_of(next(iter(_judge_scorers(connection, chosen, name)), None))


def _has_any(connection: Connection) -> bool:
    """Whether the store has any annotation. Most have none, which saves a scan of the episodes."""
    return bool(connection.scalar(select(select(annotations.c.episode_id).exists())))
