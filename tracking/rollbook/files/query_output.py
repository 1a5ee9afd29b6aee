"""Writing rows as a table, CSV, JSON or Parquet, without holding them all in memory."""

import codecs
import csv
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from rollbook.files.json_files import strict_json
from rollbook.text import one_line, printable, table

Rows = Iterable[Sequence[Any]]

_MAX_CELL = 120
_ROW_GROUP_ROWS, _ROW_GROUP_TEXT = 20_000, 16_000_000
_FORMULA_STARTS = ("=", "+", "-", "@")


def write_rows(columns: Sequence[str], rows: Rows, form: str, output: IO[bytes]) -> None:
    _WRITERS[form](columns, rows, output)


def write_typed_parquet(columns: Mapping[str, type], rows: Rows, output: IO[bytes]) -> None:
    """Write Parquet in one pass, which is possible because the columns' types are given."""
    import pyarrow

    kinds = {int: pyarrow.int64(), float: pyarrow.float64(), str: pyarrow.string()}
    _write_row_groups(
        {name: kinds[kind] for name, kind in columns.items()}, _row_groups(rows), output
    )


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
        text += sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
        if len(group) == _ROW_GROUP_ROWS or text > _ROW_GROUP_TEXT:
            yield group
            group, text = [], 0
    if group:
        yield group


def _utf8(value: Any) -> bytes | None:
    return None if value is None else str(value).encode(errors="backslashreplace")


def _write_table(columns: Sequence[str], rows: Rows, output: IO[bytes]) -> None:
    """A long table is aligned a group of rows at a time, so a column may widen further down."""
    groups = _row_groups(rows)
    first = next(groups, [])
    numeric = {
        index
        for index in range(len(columns))
        if all(isinstance(row[index], int | float | None) for row in first)
    }
    limit = _MAX_CELL if len(columns) > 1 else None

    def cell(value: Any) -> str:
        if value is None:
            return "NULL"
        return f"{value:.10g}" if isinstance(value, float) else one_line(str(value), limit)

    def aligned(header: Sequence[str], group: Rows) -> str:
        return table(header, ([cell(value) for value in row] for row in group), numeric) + "\n"

    text = aligned(columns, first)
    output.write(text.encode())
    for group in groups:
        rule = text.split("\n", 2)[1]  # as the next header, it keeps the widths so far
        text = aligned(rule.split("  "), group)
        output.write(text.split("\n", 2)[2].encode())


def _write_csv(columns: Sequence[str], rows: Rows, output: IO[bytes]) -> None:
    is_terminal = output.isatty()

    def cell(value: Any) -> Any:
        return spreadsheet_cell(printable(value) if is_terminal and type(value) is str else value)

    writer = csv.writer(codecs.getwriter("utf-8")(output, "backslashreplace"))
    writer.writerow(map(cell, columns))
    writer.writerows(map(cell, row) for row in rows)


def _write_json(columns: Sequence[str], rows: Rows, output: IO[bytes]) -> None:
    opening = b"["
    for row in rows:
        output.write(opening + strict_json(dict(zip(columns, row, strict=True))).encode())
        opening = b",\n "
    output.write(b"[]\n" if opening == b"[" else b"]\n")


def _write_parquet(columns: Sequence[str], rows: Rows, output: IO[bytes]) -> None:
    """A column's type is known only after its last row, so the rows go to a temporary file."""
    target = Path(output.name)
    # Put the temporary file beside the output, because /tmp is often held in memory.
    with tempfile.TemporaryFile(dir=target.parent if target.is_file() else None) as spool:
        types, count = [_ColumnType() for _ in columns], 0
        for group in _row_groups(rows):
            for column, values in zip(types, zip(*group, strict=True), strict=True):
                column.widen(values)
            pickle.dump(group, spool)
            count += 1
        spool.seek(0)
        found = {name: column.type for name, column in zip(columns, types, strict=True)}
        _write_row_groups(found, (pickle.load(spool) for _ in range(count)), output)


class _ColumnType:
    """The Arrow type that holds every value so far. It is text if SQLite mixed types."""

    def __init__(self) -> None:
        import pyarrow

        self.type = pyarrow.null()
        self._fits_a_float = True

    def widen(self, values: Sequence[Any]) -> None:
        import pyarrow

        if self.type == pyarrow.string():  # text can hold any value
            return
        self._fits_a_float &= all(abs(value) <= 2**53 for value in values if type(value) is int)
        try:
            both = [pyarrow.schema({"": kind}) for kind in (self.type, pyarrow.array(values).type)]
            [self.type] = pyarrow.unify_schemas(both, promote_options="permissive").types
        except (pyarrow.ArrowException, UnicodeError, OverflowError):
            self.type = pyarrow.string()
        if self.type == pyarrow.float64() and not self._fits_a_float:
            self.type = pyarrow.string()


def _write_row_groups(types: Mapping[str, Any], groups: Iterable[Rows], output: IO[bytes]) -> None:
    import pyarrow
    import pyarrow.parquet

    schema = pyarrow.schema([(_utf8(name), kind) for name, kind in types.items()])
    with pyarrow.parquet.ParquetWriter(output, schema) as writer:
        for group in groups:
            arrays = [
                [_utf8(value) for value in values] if kind == pyarrow.string() else values
                for kind, values in zip(schema.types, zip(*group, strict=True), strict=True)
            ]
            writer.write_table(pyarrow.table(arrays, schema=schema))


_WRITERS: dict[str, Callable[[Sequence[str], Rows, IO[bytes]], None]] = {
    "table": _write_table,
    "csv": _write_csv,
    "json": _write_json,
    "parquet": _write_parquet,
}
