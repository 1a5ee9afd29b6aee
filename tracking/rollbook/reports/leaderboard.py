"""A leaderboard: a row for each label, and a column for each dataset or environment."""

import io
import re
from collections.abc import Callable
from typing import Any

from rollbook.analysis.comparison.leaderboard import Cell
from rollbook.files.query_output import write_rows
from rollbook.records.values import Result
from rollbook.text import MISSING, Table, escape_markdown, number, one_line, paragraphs, table

_MARKS = {
    "‡": "has unscored episodes, which count as the worst value",
    "†": "evaluated on other tasks than the rest, and not ranked",
    "?": "too few tasks or runs to test against the best",
}
_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}"}


class LeaderboardResult(Result):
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
    value, low, high = map(number, cell.estimate)
    return value, "" if cell.estimate.low is None else f"({low}, {high})"


def cell_mark(cell: Cell) -> str:
    mark = "‡" if cell.unscored else ""
    if cell.has_other_tasks:
        return mark + "†"
    return mark + "?" if cell.tied_with_best is None and cell.estimate.value is not None else mark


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
