"""Rows in the formats that `sql` and `export` offer."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import IO, Any

from tracking.reports.strict_json import strict_json
from tracking.reports.text import one_line, printable, table

Rows = Iterable[Sequence[Any]]

_MAX_CELL = 120
_ROW_GROUP_ROWS, _ROW_GROUP_TEXT = 20_000, 16_000_000
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_rows(columns: Sequence[str], rows: Rows, form: str, output: IO[bytes]) -> None:
    _WRITERS[form](columns, rows, output)


def write_typed_parquet(columns: Mapping[str, type], rows: Rows, output: IO[bytes]) -> None:
    """With each column's type known, the rows need not all be in memory at once."""
    import pyarrow
    import pyarrow.parquet

    kinds = {int: pyarrow.int64(), float: pyarrow.float64(), str: pyarrow.string()}
    schema = pyarrow.schema([(_utf8(name), kinds[kind]) for name, kind in columns.items()])
    with pyarrow.parquet.ParquetWriter(output, schema) as writer:
        for group in _row_groups(rows):
            arrays = [
                [_utf8(value) for value in values] if kind is str else values
                for kind, values in zip(columns.values(), zip(*group, strict=True), strict=True)
            ]
            writer.write_table(pyarrow.table(arrays, schema=schema))


def spreadsheet_cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, str) and (
        value.lstrip().startswith(_FORMULA_STARTS) or value.startswith(("\t", "\r"))
    ):
        return f"'{value}"
    return value


def _row_groups(rows: Rows) -> Iterator[list[Sequence[Any]]]:
    group, text = [], 0
    for row in rows:
        group.append(row)
        text += sum(len(value) for value in row if isinstance(value, str))
        if len(group) == _ROW_GROUP_ROWS or text > _ROW_GROUP_TEXT:
            yield group
            group, text = [], 0
    if group:
        yield group


def _utf8(value: Any) -> bytes | None:
    return None if value is None else str(value).encode(errors="backslashreplace")


@contextmanager
def _as_text(output: IO[bytes]) -> Iterator[IO[str]]:
    text = io.TextIOWrapper(output, encoding="utf-8", errors="backslashreplace", newline="")
    try:
        yield text
    finally:
        text.detach()  # flushes, and leaves `output` open


def _write_table(columns: Sequence[str], rows: Rows, output: IO[bytes]) -> None:
    values = list(rows)
    numeric = {
        index
        for index in range(len(columns))
        if all(isinstance(row[index], int | float | None) for row in values)
    }
    limit = _MAX_CELL if len(columns) > 1 else None

    def cell(value: Any) -> str:
        if value is None:
            return "NULL"
        return f"{value:.10g}" if isinstance(value, float) else one_line(str(value), limit)

    with _as_text(output) as text:
        print(
            table(columns, ([cell(value) for value in row] for row in values), numeric), file=text
        )


def _write_csv(columns: Sequence[str], rows: Rows, output: IO[bytes]) -> None:
    is_terminal = output.isatty()

    def cell(value: Any) -> Any:
        return spreadsheet_cell(printable(value) if is_terminal and type(value) is str else value)

    with _as_text(output) as text:
        writer = csv.writer(text)
        writer.writerow(map(cell, columns))
        writer.writerows(map(cell, row) for row in rows)


def _write_json(columns: Sequence[str], rows: Rows, output: IO[bytes]) -> None:
    opening = b"["
    for row in rows:
        output.write(opening + strict_json(dict(zip(columns, row, strict=True))).encode())
        opening = b",\n "
    output.write(b"[]\n" if opening == b"[" else b"]\n")


def _write_parquet(columns: Sequence[str], rows: Rows, output: IO[bytes]) -> None:
    import pyarrow
    import pyarrow.parquet

    def column(values: list[Any]) -> Any:
        try:
            return pyarrow.array(values)
        except (pyarrow.ArrowException, UnicodeError):  # SQLite lets one column mix its types
            return pyarrow.array([_utf8(value) for value in values], pyarrow.string())

    values = list(rows)
    arrays = [column([row[index] for row in values]) for index in range(len(columns))]
    pyarrow.parquet.write_table(pyarrow.table(arrays, names=list(columns)), output)


_WRITERS: dict[str, Callable[[Sequence[str], Rows, IO[bytes]], None]] = {
    "table": _write_table,
    "csv": _write_csv,
    "json": _write_json,
    "parquet": _write_parquet,
}
