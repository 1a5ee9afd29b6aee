"""Any CSV log with a step column."""

from collections.abc import Iterator
from typing import Any

from rollbook.files import numerals
from rollbook.files.tables import STEP, Table, find_table
from rollbook.files.text import DamagedError
from rollbook.formats.logs import Row, metrics_of, refuse_episode_rows
from rollbook.formats.shared.source import Draft, Parts, Source
from rollbook.formats.shared.values import integer
from rollbook.records.run import TRAINING, Metric, Run

_NAME_COLUMNS = ("name", "key", "metric", "tag")


def read(source: Source) -> Parts:
    table = find_table(source.path)
    draft = Draft(Run(label=source.name, kind=TRAINING))
    if table:
        draft.metrics = read_log(table, source, draft.run.params)
    if draft.metrics:
        yield draft


def read_log(
    table: Table, source: Source, params: dict[str, Any], prefix: str = ""
) -> list[Metric]:
    """The numbers as metrics. A column of text that never changes goes into `params`."""
    texts, marks = _classify_columns(table)
    name_column = next((name for name in _NAME_COLUMNS if name in texts), None)
    is_long = "value" in table.columns and name_column is not None  # a row for each metric

    def row(cells: dict[str, str]) -> Row:
        values = {
            name: numerals.read_numeral(cell, marks, name)
            for name, cell in cells.items()
            if name not in texts and not numerals.is_missing(cell)
        }
        step = integer(values.pop(STEP, None), "the step")
        if step is None:
            raise ValueError("it has no step")
        if is_long:
            name = cells[str(name_column)].strip().removeprefix("train/")
            values = {name: values["value"]} if "value" in values else {}
        return Row(step, values)

    rows = list(source.convert(table.rows(), row))
    refuse_episode_rows(rows, table.path)
    metrics = metrics_of(rows, source, table.path, prefix)
    params |= {prefix + name: min(seen) for name, seen in texts.items() if len(seen) == 1}
    varying = [name for name, seen in texts.items() if len(seen) > 1]
    if lost := [name for name in varying if not (is_long and name == name_column)]:
        source.warn(f"{table.path} has text columns, which are not imported: {', '.join(lost)}")
    return metrics


def _classify_columns(table: Table) -> tuple[dict[str, set[str]], set[str]]:
    """The columns that are mostly text, with up to two values of each, and the decimal marks."""
    texts: dict[str, set[str]] = {}
    balance = dict.fromkeys(table.columns, 0)  # numbers minus texts
    marks: set[str] = set()
    for cells in _valid_rows(table):
        for name, cell in cells.items():
            if numerals.is_numeral(cell):
                balance[name] += 1
                marks |= numerals.decimal_marks([cell])
            elif not numerals.is_missing(cell):
                balance[name] -= 1
                if len(seen := texts.setdefault(name, set())) < 2:
                    seen.add(cell.strip())
    texts.pop(STEP, None)
    return {name: seen for name, seen in texts.items() if balance[name] < 0}, marks


def _valid_rows(table: Table) -> Iterator[dict[str, str]]:
    try:
        yield from (cells for _, cells in table.rows() if isinstance(cells, dict))
    except DamagedError:  # the second pass reports it
        return
