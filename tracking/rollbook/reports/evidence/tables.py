"""The three CSV files. The columns that users rely on come first, and ours after them."""

import csv
import io
from collections.abc import Iterable, Sequence

from rollbook.analysis.curves import LOG_COLUMNS, SUFFIXES, Row, Table
from rollbook.analysis.training import Training
from rollbook.files.query_output import spreadsheet_cell

Cell = float | str | None


def training_log(training: Training) -> bytes | None:
    rows = ([step, *map(values.get, LOG_COLUMNS)] for step, values in training.log.items())
    return _csv(["step", *LOG_COLUMNS], rows)


def reward_components(training: Training) -> bytes | None:
    table = training.components
    rows = ([row.step, row.count, *_cells(table, row)] for row in table.rows)
    return _csv(["step", "n", *_header(table)], rows)


def checkpoint_evals(training: Training) -> bytes | None:
    table = training.evaluations
    rows = (
        [row.step, training.fraction_done(row.step), row.count, *_cells(table, row)]
        for row in table.rows
    )
    return _csv(["step", "fraction_done", "episodes", *_header(table)], rows)


def _header(table: Table) -> list[str]:
    beside = [name + suffix for name in table.columns for suffix in SUFFIXES]
    return [*table.columns, "tasks", "errors", *beside]


def _cells(table: Table, row: Row) -> list[Cell]:
    values = [row.get(name).value for name in table.columns]
    beside = [
        cell for name in table.columns for cell in (*row.get(name)[1:], row.unknown.get(name))
    ]
    return [*values, row.tasks, row.errors, *beside]


def _csv(header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> bytes | None:
    """None with no rows."""
    if not (rows := list(rows)):
        return None
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(spreadsheet_cell, header))
    # Twelve digits keep all that was measured, and drop the noise of binary fractions.
    writer.writerows(
        [f"{cell + 0.0:.12g}" if isinstance(cell, float) else cell for cell in row] for row in rows
    )
    return text.getvalue().encode(errors="backslashreplace")
