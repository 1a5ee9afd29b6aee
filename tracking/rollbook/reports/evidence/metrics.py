"""before_after_metrics.json."""

from typing import Any

from rollbook.analysis.before_after import BeforeAfter
from rollbook.analysis.curves import Row
from rollbook.analysis.quantities import MEAN_REWARD, MEDIAN_REWARD
from rollbook.analysis.training import Training
from rollbook.reports.evidence import words

_OF_A_CHANGE = (
    *("low", "high", "p_value", "verdict", "tasks", "unpaired_tasks"),
    *("wins", "losses", "ties", "tasks_needed", "lower_is_better"),
)


def end_rows(training: Training, ends: BeforeAfter) -> list[Row]:
    return [row for row in training.evaluations.rows if row.step in ends.steps]


def before_after_metrics(training: Training, ends: BeforeAfter) -> dict[str, Any]:
    """`pre`, `post` and `delta` hold nothing but numbers, as their readers expect."""
    rows, (first, last) = end_rows(training, ends), ends.medians

    def figures(values: dict[str, float | None], median: float | None) -> dict[str, float | None]:
        return {MEAN_REWARD: values[MEAN_REWARD], MEDIAN_REWARD: median} | values

    pre, post = (
        {"n": row.count} | figures({name: row.get(name).value for name in ends.changes}, median)
        for row, median in zip(rows, (first, last), strict=True)
    )
    differences = {name: change.difference for name, change in ends.changes.items()}
    return {
        "pre": pre,
        "post": post,
        "delta": figures(differences, None if first is None or last is None else last - first),
        "held_out": training.held_out,
        "headline": words.verdict(training),
        "warnings": words.warnings(training),
        "paired": {
            name: {key: getattr(change, key) for key in _OF_A_CHANGE}
            for name, change in ends.changes.items()
        },
        "checkpoints": {
            key: {"run_id": side.run.run_id} | _details(row)
            for key, side, row in zip(("pre", "post"), ends.sides, rows, strict=True)
        },
    }


def _details(row: Row) -> dict[str, Any]:
    return {
        "step": row.step,
        "tasks": row.tasks,
        "errors": row.errors,
        "intervals": {
            name: [low, high] for name, (_, low, high) in row.figures.items() if low is not None
        },
        "unknown": {name: count for name, count in row.unknown.items() if count},
    }
