"""A leaderboard: a row for each label, and a column for each dataset or environment."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rollbook.analysis.comparison.leaderboard import Cell, rank_column
from rollbook.analysis.comparison.matching import match_tasks
from rollbook.analysis.comparison.sides import Side, choose_measures, tell_apart
from rollbook.errors import InputError
from rollbook.files.query_output import write_rows
from rollbook.records.run import Run
from rollbook.reports.comparison_warnings import run_warnings, scoring_warnings, task_warnings
from rollbook.store.database import Store
from rollbook.store.reader import read_columns
from rollbook.store.recipes import by_benchmark, only_newest
from rollbook.store.selection import Selection
from rollbook.text import MISSING, Table, escape_markdown, number, one_line, paragraphs, table

_PLACES = 3
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}"}


@dataclass(frozen=True, repr=False)
class LeaderboardResult:
    metric: str
    cells: tuple[Cell, ...]
    """Row by row. The labels that are most often tied with the best come first."""
    warnings: tuple[str, ...]

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(cell.label for cell in self.cells))

    @property
    def envs(self) -> list[str]:
        return sorted({cell.env for cell in self.cells})

    @property
    def grid(self) -> dict[str, list[Cell | None]]:
        found, envs = {(cell.label, cell.env): cell for cell in self.cells}, self.envs
        return {label: [found.get((label, env)) for env in envs] for label in self.labels}

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        cells = [
            _values(cell) | {"run_ids": [run.run_id for run in cell.runs]} for cell in self.cells
        ]
        return {"metric": self.metric, "cells": cells, "warnings": list(self.warnings)}

    def caption(self, mark: str) -> str:
        runs = " over runs and tasks" * any(len(cell.runs) > 1 for cell in self.cells)
        return (
            f"Mean {self.metric}, with its 95% interval{runs}. {mark}: the best of its column, or "
            "not distinguishable from it (paired by task, with Holm's adjustment)."
            + " †: evaluated on other tasks than the rest, and not ranked."
            * any(cell.has_other_tasks for cell in self.cells)
            + " ?: too few tasks or runs to test against the best."
            * any(cell_mark(cell) == "?" for cell in self.cells)
        )

    @property
    def text(self) -> str:
        cells = self._table(lambda text: one_line(text, 40), "{} *".format)
        return paragraphs(table(*cells), one_line(self.caption("*")))

    def to_markdown(self) -> str:
        header, rows, _ = self._table(escape_markdown, "**{}**".format)
        lines = [header, ["---"] * len(header), *rows]
        text = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return paragraphs(text, escape_markdown(self.caption("Bold")))

    def to_latex(self) -> str:
        """A table for the booktabs package."""
        header, rows, _ = self._table(_escape_latex, r"\textbf{{{}}}".format)
        first, *body = (" & ".join(line) + r" \\" for line in (header, *rows))
        lines = [
            *(
                r"\begin{table}",
                r"\centering",
                rf"\caption{{{_escape_latex(self.caption('Bold'))}}}",
            ),
            *(rf"\begin{{tabular}}{{{'l' * len(header)}}}", r"\toprule", first, r"\midrule", *body),
            *(r"\bottomrule", r"\end{tabular}", r"\end{table}"),
        ]
        return "\n".join(lines).replace("†", r"\dag{}")

    def to_csv(self) -> str:
        """A line for each cell."""
        rows, output = list(map(_values, self.cells)), io.BytesIO()
        write_rows(list(rows[0]), (list(row.values()) for row in rows), "csv", output)
        return output.getvalue().decode().rstrip()

    def __repr__(self) -> str:
        return paragraphs(self.text, "\n".join(f"Warning: {one_line(w)}" for w in self.warnings))

    def _table(self, escape: Callable[[str], str], bold: Callable[[str], str]) -> Table:
        def text(cell: Cell | None) -> str:
            if cell is None:
                return MISSING
            mean, bounds = cell_text(cell)
            parts = [bold(mean) if cell.tied_with_best else mean, cell_mark(cell), bounds]
            return " ".join(filter(None, parts))

        rows = [[escape(label), *map(text, row)] for label, row in self.grid.items()]
        return ["label", *map(escape, self.envs)], rows, ()


def cell_text(cell: Cell) -> tuple[str, str]:
    value, low, high = (number(each, places=_PLACES) for each in cell.estimate)
    return value, "" if cell.estimate.low is None else f"({low}, {high})"


def cell_mark(cell: Cell) -> str:
    is_untested = cell.tied_with_best is None and cell.estimate.value is not None
    return "†" if cell.has_other_tasks else "?" * is_untested


def build_leaderboard(
    store: Store,
    rows: Sequence[tuple[str, Run]],
    metric: str,
    lower_is_better: bool,
    across_runs: bool,
) -> LeaderboardResult:
    """`rows` has each evaluation, newest first, after the name of its row."""
    names = {run.run_id: name for name, run in rows}
    cells: list[Cell] = []
    warnings: list[str] = []
    refusals = []
    for env, runs in by_benchmark([run for _, run in rows]).items():
        labelled = defaultdict(list)
        for run in runs:
            labelled[names[run.run_id]].append(run)
        chosen = {name: _choose(own, across_runs) for name, own in labelled.items()}
        members = list(_load(store, chosen))
        try:
            measure = choose_measures(members, metric, lower_is_better)[0]
        except InputError as refusal:
            refusals.append(refusal)
            warnings.append(f"{env} is left out ({refusal}).")
            continue
        sides = [[side for side in members if side.name == name] for name in chosen]
        is_pooled = any(len(own) > 1 for own in sides)
        pooled = [Side.of_recipe(own[0].name, own) if is_pooled else own[0] for own in sides]
        cells += rank_column(env, pooled, measure)
        if not across_runs:
            warnings += [only_newest(n, own) for n, own in labelled.items() if len(own) > 1]
        warnings += [f"{env}: {warning}" for warning in _column_warnings(tell_apart(members))]
    if not cells:
        raise refusals[0]
    return LeaderboardResult(metric, _best_first(cells, measure.lower_is_better), tuple(warnings))


def _choose(runs: list[Run], across_runs: bool) -> list[Run]:
    """A run that stopped early gives way to one that has all the tasks."""
    runs[:] = [run for run in runs if not run.early_stop] or runs[:1]
    return runs if across_runs else runs[:1]


def _load(store: Store, chosen: dict[str, list[Run]]) -> Iterator[Side]:
    first = None
    for name, runs in chosen.items():
        for run in runs:
            columns = read_columns(store, Selection.for_metrics(run.run_id), with_terms=False)
            side = Side(run, name, columns)
            yield match_tasks(store, first, side) if first else side
            first = first or side


def _column_warnings(members: Sequence[Side]) -> Iterator[str]:
    for side in members:
        yield from run_warnings(side)
    for check in (task_warnings, scoring_warnings):  # one example of each is enough
        yield from next(filter(None, (list(check(members[0], side)) for side in members[1:])), ())


def _best_first(cells: Sequence[Cell], lower_is_better: bool) -> tuple[Cell, ...]:
    """Then by how many other labels each beats, since the columns' scales may differ."""
    sign = -1 if lower_is_better else 1
    ranked = defaultdict(list)
    for cell in cells:
        if cell.estimate.value is not None and not cell.has_other_tasks:
            ranked[cell.env].append((sign * cell.estimate.value, cell))
    scores: dict[str, list[int]] = defaultdict(lambda: [0, 0])
    for column in ranked.values():
        for value, cell in column:
            scores[cell.label][0] -= bool(cell.tied_with_best)
            scores[cell.label][1] -= sum(value >= other for other, _ in column)
    return tuple(sorted(cells, key=lambda cell: (scores[cell.label], cell.label, cell.env)))


def _values(cell: Cell) -> dict[str, Any]:
    return {
        "label": cell.label,
        "env": cell.env,
        "run_id": cell.runs[0].run_id,
        **dict(zip(("mean", "low", "high"), cell.estimate, strict=True)),
        "tied_with_best": cell.tied_with_best,
        "is_best": cell.is_best,
        "tasks": cell.tasks,
        "runs": len(cell.runs),
        "has_other_tasks": cell.has_other_tasks,
    }


def _escape_latex(text: str) -> str:
    return re.sub(r"[\\~^<>|\[#$%&_{}]", lambda m: _LATEX.get(m[0], "\\" + m[0]), one_line(text))
