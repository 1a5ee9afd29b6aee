"""Auditing a reward against an outcome or an annotation, in place of success and score."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rollbook.analysis.audit.pool import Source
from rollbook.errors import InputError
from rollbook.records.annotation import PREFIX
from rollbook.store.arrays import Floats
from rollbook.store.columns import EpisodeColumns


class ChosenOutcome(NamedTuple):
    name: str
    lower_is_better: bool = False

    def put_in_place(self, sources: Sequence[Source]) -> list[Source]:
        """A flag stands for success, and a number for the score."""
        tables = [_outcomes(source.columns) for source in sources]
        known = dict.fromkeys(name for table in tables for name in table)
        if not (key := next((k for k in (self.name, PREFIX + self.name) if k in known), None)):
            choices = ", ".join(name.removeprefix(PREFIX) for name in known)
            raise InputError(
                f"--outcome: these runs have no {self.name!r}; use {choices or 'none'}"
            )
        owners = (s.columns for s, table in zip(sources, tables, strict=True) if key in table)
        is_flag = all(key == "success" or key in columns.flags for columns in owners)

        def changed(source: Source, table: dict[str, Floats]) -> Source:
            nothing = np.full(len(source.columns.ids), np.nan)
            values = table.get(key, nothing)
            values = is_flag - values if self.lower_is_better else values
            success, score = (values, nothing) if is_flag else (nothing, values)
            return source._replace(columns=replace(source.columns, success=success, score=score))

        return list(map(changed, sources, tables))

    def explain(self, role: str) -> str:
        """The checks speak of success and score, whatever stands for them."""
        if role == "success":
            return (
                f"Here success means that {self.name} is {str(not self.lower_is_better).lower()}."
            )
        return f"Here the score is {'minus ' * self.lower_is_better}{self.name}."


def _outcomes(columns: EpisodeColumns) -> dict[str, Floats]:
    usual = {"success": columns.success, "score": columns.score}
    return columns.outcomes | {name: v for name, v in usual.items() if not np.isnan(v).all()}
