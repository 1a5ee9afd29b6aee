"""Readying runs to be compared on an annotation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rollbook.analysis.comparison.sides import Side
from rollbook.errors import InputError
from rollbook.records.annotation import PREFIX, deciding
from rollbook.store.annotations import read_annotations
from rollbook.store.database import Store
from rollbook.store.selection import Selection
from rollbook.text import one_line


def with_failed_annotations(store: Store, sides: Sequence[Side], metric: str) -> list[Side]:
    """If the metric is an annotation, the episodes that it failed on are unscored for a verdict.

    A function that returns None has not failed, but a judge that gives no answer has. Results of
    different scorers under one name are refused.
    """
    name = metric.removeprefix(PREFIX)
    key = PREFIX + name
    is_outcome = metric != key and any(metric in side.columns.outcomes for side in sides)
    if is_outcome or not any(key in side.columns.annotations for side in sides):
        return list(sides)
    every = read_annotations(store, Selection([side.run.run_id for side in sides]), name)
    counted = {episode_id: deciding(own)[name] for episode_id, own in every.items()}
    scorers = {one.scorer for one in counted.values() if one.scorer and one.result is not None}
    if len(scorers) > 1:
        first, second = (one_line(scorer, 100) for scorer in sorted(scorers)[:2])
        raise InputError(
            f"the annotation {name} comes from different scorers in these runs ({first}; "
            f"{second}): annotate or rescore them all in one command"
        )
    failed = [
        episode_id
        for episode_id, one in counted.items()
        if one.result is None and (one.has_failed or one.source in ("judge", "reward"))
    ]

    def with_failures(side: Side) -> Side:
        failures = {key: np.isin(side.columns.ids, failed)}
        return replace(side, columns=replace(side.columns, failed_rescorings=failures))

    return list(map(with_failures, sides))
