"""A leaderboard: a row for each label, and a column for each dataset or environment."""

import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rollbook.analysis.comparison.annotated import with_failed_annotations
from rollbook.analysis.comparison.leaderboard import Cell, rank_column
from rollbook.analysis.comparison.matching import match_tasks
from rollbook.analysis.comparison.sides import Side, choose_measures, find_obstacle, tell_apart
from rollbook.errors import InputError
from rollbook.files.query_output import write_rows
from rollbook.records.run import Run
from rollbook.reports.comparison_warnings import run_warnings, task_warnings
from rollbook.store.database import Store
from rollbook.store.reader import read_frame
from rollbook.store.recipes import by_benchmark, full_runs, only_one
from rollbook.store.selection import Selection
from rollbook.text import MISSING, Table, escape_markdown, number, one_line, paragraphs, table

_PLACES = 3
_MARKS = {
    "‡": "has unscored episodes, which count as the worst value",
    "†": "evaluated on other tasks than the rest, and not ranked",
    "?": "too few tasks or runs to test against the best",
}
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
        runs = " over runs and tasks" if any(len(cell.runs) > 1 for cell in self.cells) else ""
        used = "".join(map(cell_mark, self.cells))
        return (
            f"Mean {self.metric}, with its 95% interval{runs}. {mark}: the best of its column, or "
            "not distinguishable from it (paired by task, with Holm's adjustment)."
        ) + "".join(f" {sign}: {meaning}." for sign, meaning in _MARKS.items() if sign in used)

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
        return "\n".join(lines).replace("†", r"\dag{}").replace("‡", r"\ddag{}")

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
    mark = "‡" if cell.unscored else ""
    if cell.has_other_tasks:
        return mark + "†"
    return mark + "?" if cell.tied_with_best is None and cell.estimate.value is not None else mark


def build_leaderboard(
    store: Store,
    rows: Sequence[tuple[str, Run]],
    metric: str,
    lower_is_better: bool,
    across_runs: bool,
) -> LeaderboardResult:
    """`rows` has each evaluation, newest first, after the name of its row."""
    cells: list[Cell] = []
    warnings: list[str] = []
    refusals = []
    for env, members in _columns(store, rows, metric, across_runs, warnings):
        try:
            members = with_failed_annotations(store, members, metric)
            measure = choose_measures(members, metric, lower_is_better)[0]
        except InputError as refusal:
            refusals.append(refusal)
            warnings.append(f"{env} is left out ({refusal}).")
            continue
        labels = dict.fromkeys(side.name for side in members)
        sides = [[side for side in members if side.name == name] for name in labels]
        is_pooled = any(len(own) > 1 for own in sides)
        pooled = [Side.of_recipe(own[0].name, own) if is_pooled else own[0] for own in sides]
        cells += rank_column(env, pooled, measure)
        warnings += [f"{env}: {warning}" for warning in _column_warnings(tell_apart(members))]
    if not cells:
        raise refusals[0]
    return LeaderboardResult(metric, _best_first(cells, measure.lower_is_better), tuple(warnings))


def _columns(
    store: Store,
    rows: Sequence[tuple[str, Run]],
    metric: str,
    across_runs: bool,
    warnings: list[str],
) -> Iterator[tuple[str, list[Side]]]:
    """Each column's name and runs. Runs that cannot be compared get columns of their own."""
    names = {run.run_id: name for name, run in rows}

    def load(run: Run) -> Side:
        columns = read_frame(store, Selection.for_metrics(run.run_id))
        return Side(run, names[run.run_id], columns)

    def choose(runs: Sequence[Run]) -> list[Run]:
        labelled = defaultdict(list)
        for run in runs:
            labelled[names[run.run_id]].append(run)
        chosen = []
        for name, own in labelled.items():
            full = full_runs(store, own, across_runs=across_runs)
            chosen += full if across_runs else full[:1]
            if len(own) > 1 and not across_runs:
                warnings.append(only_one(name, own, full[0]))
            elif short := [run.run_id for run in own if run not in full]:
                warnings.append(f"Left out of {name}, as they lack tasks: {', '.join(short)}.")
        return chosen

    for env, runs in by_benchmark([run for _, run in rows]).items():
        # Without a name, only its tasks say which benchmark a run is on.
        is_named = runs[0].env is not None
        groups = _related(store, map(load, choose(runs) if is_named else runs), metric, warnings)
        for group in groups:
            first = group[0].run
            if not is_named:
                chosen = {run.run_id for run in choose([side.run for side in group])}
                group = [side for side in group if side.run.run_id in chosen]
            yield f"{first.source} ({first.run_id})" if len(groups) > 1 else env, group


def _related(
    store: Store, sides: Iterable[Side], metric: str, warnings: list[str]
) -> list[list[Side]]:
    """Groups of runs that can be compared, each with its tasks under the ids of the first."""
    groups: list[list[Side]] = []
    for side in sides:
        why = ""
        for group in groups:
            matched = match_tasks(store, group[0], side)
            if not (obstacle := find_obstacle(group[0], matched, metric)):
                group.append(matched)
                break
            why = why or (
                f"{group[0].name} and {side.name} have separate columns, since {obstacle.reason}. "
                f"{obstacle.fix}"
            )
        else:
            groups.append([side])
            if why:
                warnings.append(why)
    return groups


def _column_warnings(members: Sequence[Side]) -> Iterator[str]:
    for side in members:
        yield from run_warnings(side)
    found = (list(task_warnings(members[0], side)) for side in members[1:])
    yield from next(filter(None, found), ())  # one example is enough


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
        "unscored_episode_count": cell.unscored,
    }


def _escape_latex(text: str) -> str:
    return re.sub(r"[\\~^<>|\[#$%&_{}]", lambda m: _LATEX.get(m[0], "\\" + m[0]), one_line(text))
