"""Auditing a reward against an outcome or an annotation, in place of success and score."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rollbook.analysis.audit.pool import Source
from rollbook.analysis.estimates import is_binary
from rollbook.errors import InputError
from rollbook.records.annotation import PREFIX
from rollbook.records.frame import Floats, Frame


class ChosenOutcome(NamedTuple):
    name: str
    lower_is_better: bool = False

    def put_in_place(self, sources: Sequence[Source]) -> list[Source]:
        """A flag, or a number that is only ever 0 or 1, stands for success; any other for score."""
        tables = [_outcomes(source.columns) for source in sources]
        known = dict.fromkeys(name for table in tables for name in table)
        if not (key := next((k for k in (self.name, PREFIX + self.name) if k in known), None)):
            choices = ", ".join(name.removeprefix(PREFIX) for name in known)
            raise InputError(
                f"--outcome: these runs have no {self.name!r}; use {choices or 'none'}"
            )
        is_flag = all(is_binary(table[key]) for table in tables if key in table)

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
            flag = "false, or 0" if self.lower_is_better else "true, or 1"
            return f"In this audit, success means that {self.name!r} is {flag}."
        sign = "minus " if self.lower_is_better else ""
        return f"In this audit, the score is {sign}the value of {self.name!r}."


def _outcomes(columns: Frame) -> dict[str, Floats]:
    usual = {"success": columns.success, "score": columns.score}
    return columns.outcomes | {name: v for name, v in usual.items() if not np.isnan(v).all()}
