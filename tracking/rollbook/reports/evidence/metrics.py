"""The evidence's three CSV files and before_after_metrics.json.

In each, the columns and keys that older scripts read come first, and Rollbook's own follow.
"""

import csv
import io
from collections.abc import Sequence
from typing import Any

from rollbook.analysis.checkpoints import BeforeAfter
from rollbook.analysis.curves import (
    LOG_COLUMNS,
    MEAN_REWARD,
    MEDIAN_REWARD,
    SUFFIXES,
    StepRow,
    StepTable,
)
from rollbook.files.json_files import strict_json
from rollbook.files.query_output import spreadsheet_cell
from rollbook.reports.evidence import words
from rollbook.results.training import Training

Cells = Sequence[float | None]

_PAIRED_KEYS = (
    *("low", "high", "p_value", "verdict", "tasks", "unpaired_tasks"),
    *("wins", "losses", "ties", "tasks_needed", "lower_is_better"),
)


def training_log(training: Training) -> str | None:
    rows = [[step, *map(values.get, LOG_COLUMNS)] for step, values in training.log.items()]
    return _csv(["step", *LOG_COLUMNS], rows)


def reward_components(training: Training) -> str | None:
    table = training.components
    rows = [[row.step, row.count, *_cells(table, row)] for row in table.rows]
    return _csv(["step", "n", *_header(table)], rows)


def checkpoint_evals(training: Training) -> str | None:
    table, done = training.evaluations, training.fraction_done
    rows = [[row.step, done(row.step), row.count, *_cells(table, row)] for row in table.rows]
    return _csv(["step", "fraction_done", "episodes", *_header(table)], rows)


def _header(table: StepTable) -> list[str]:
    details = [name + suffix for name in table.columns for suffix in SUFFIXES]
    return [*table.columns, "tasks", "errors", *details]


def _cells(table: StepTable, row: StepRow) -> Cells:
    names = table.columns
    details = [cell for name in names for cell in (*row.get(name)[1:], row.unknown.get(name))]
    return [*(row.get(name).value for name in names), row.tasks, row.errors, *details]


def _csv(header: Sequence[str], rows: Sequence[Cells]) -> str | None:
    if not rows:
        return None
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(spreadsheet_cell, header))
    # Twelve digits keep all that was measured, and drop floating-point noise.
    writer.writerows(
        [f"{cell + 0.0:.12g}" if isinstance(cell, float) else cell for cell in row] for row in rows
    )
    return text.getvalue()


def before_after_json(training: Training) -> str | None:
    ends = training.before_after
    return strict_json(before_after_metrics(training, ends), indent=2) + "\n" if ends else None


def end_rows(training: Training, ends: BeforeAfter) -> list[StepRow]:
    return [row for row in training.evaluations.rows if row.step in ends.steps]


def before_after_metrics(training: Training, ends: BeforeAfter) -> dict[str, Any]:
    """`pre`, `post` and `delta` hold only numbers, as older scripts expect."""
    rows, (first, last) = end_rows(training, ends), ends.medians

    def with_median(values: dict[str, float | None], median: float | None) -> dict[str, Any]:
        return {MEAN_REWARD: values[MEAN_REWARD], MEDIAN_REWARD: median} | values

    pre, post = (
        {"n": row.count} | with_median({name: row.get(name).value for name in ends.changes}, median)
        for row, median in zip(rows, (first, last), strict=True)
    )
    differences = {name: change.difference for name, change in ends.changes.items()}
    return {
        "pre": pre,
        "post": post,
        "delta": with_median(differences, None if first is None or last is None else last - first),
        "held_out": training.held_out,
        "headline": words.verdict(training),
        "warnings": words.warnings(training),
        "paired": {
            name: {key: getattr(change, key) for key in _PAIRED_KEYS}
            for name, change in ends.changes.items()
        },
        "checkpoints": {
            key: {"run_id": side.run.run_id} | _details(row)
            for key, side, row in zip(("pre", "post"), ends.arms, rows, strict=True)
        },
    }


def _details(row: StepRow) -> dict[str, Any]:
    return {
        "step": row.step,
        "tasks": row.tasks,
        "errors": row.errors,
        "intervals": {
            name: [low, high] for name, (_, low, high) in row.figures.items() if low is not None
        },
        "unknown": {name: count for name, count in row.unknown.items() if count},
    }
