"""Reading CSV files as spreadsheets and people save them, and parsing the numbers in their cells.

In a number, a comma or a point may be a decimal mark or a thousands separator.
"""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rollbook.files.text import (
    MAX_RECORD,
    UNDECODED,
    DamagedError,
    Placed,
    TornError,
    is_undecoded,
    open_text,
    read_lines,
)

STEP = "step"
# In order of preference, for a table that has several.
_STEP_NAMES = (STEP, "global_step", "train_step", "training_step", "_step", "steps")
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 30
_MAX_HEADER = 2**17  # the csv module's default limit for a cell
_MISSING = {"", "-", "–", "—", "na", "n/a", "#n/a", "<na>", "none", "null"}  # noqa: RUF001
_FLAGS = {"true": 1.0, "false": 0.0}
_SPACING = re.compile(r"(?<=\d)[ \xa0\u202f'’](?=\d{3}\b)|\s+(?=%$)")  # noqa: RUF001
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}%?")
_BY_DECIMAL_MARK = {
    decimal: re.compile(
        rf"[-+]?(?=[{decimal}]?\d)(\d*|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{decimal}]\d*)?"
        r"(e[-+]?\d+)?%?",
        re.ASCII,
    )
    for decimal, group in (".,", ",.")
}
_NOT_FINITE = re.compile(r"[-+]?(nan|inf|infinity)")


@dataclass(frozen=True)
class Table:
    path: Path
    header_line: int
    delimiter: str
    is_padded: bool
    """Whether a space follows each delimiter. It is then not part of the cell."""
    columns: list[str]
    """A column without a name, such as pandas' index, is left out of the rows."""

    def rows(self) -> Iterator[Placed]:
        """Each row as a dictionary of strings, or a `DamagedError`."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
        last_line, is_at_end = "", False  # `csv` does not say how a row ended

        def lines() -> Iterator[str]:
            nonlocal last_line, is_at_end
            for line in islice(read_lines(self.path, file, MAX_RECORD), self.header_line, None):
                last_line = line
                yield line
            is_at_end = True

        width = len(self.columns)
        needed = max(index for index, name in enumerate(self.columns) if name) + 1
        with open_text(self.path) as file:
            reader = csv.reader(lines(), delimiter=self.delimiter, skipinitialspace=self.is_padded)
            while True:
                place = f"{self.path}, line {self.header_line + reader.line_num + 1}"
                try:
                    cells = next(reader)
                except StopIteration:
                    return
                except csv.Error as error:
                    raise DamagedError(f"{place} cannot be read as CSV ({error})") from None
                may_be_torn = len(cells) <= width and not last_line.endswith("\n")
                error_type = TornError if may_be_torn else DamagedError
                if is_at_end:
                    yield place, error_type(f"{place} opens a quote that is never closed")
                elif self._is_skipped(cells):
                    continue
                elif any(map(is_undecoded, cells)):
                    yield place, error_type(f"{place} {UNDECODED}")
                elif len(cells) < needed or "".join(cells[width:]).strip():
                    problem = f"{place} has {len(cells)} cells, but the header has {width}"
                    if len(cells) > width and self.delimiter == ",":
                        problem += " (text with a comma, or a decimal comma, needs quotes)"
                    yield place, error_type(problem)
                else:
                    pairs = zip(self.columns, cells, strict=False)
                    yield place, {name: cell for name, cell in pairs if name}

    def _is_skipped(self, cells: list[str]) -> bool:
        return not "".join(cells).strip()


class _Log(Table):
    def _is_skipped(self, cells: list[str]) -> bool:
        """A blank row, a comment, or the header again where two logs were concatenated."""
        text = "".join(cells).strip()
        if not text or (text.startswith("#") and not text.startswith("#N/A")):
            return True
        return len(cells) > 1 and not cells[0][:1].isdigit() and _log_names(cells) == self.columns


def read_rows(path: Path, expected: Collection[str] = ()) -> Iterator[Placed]:
    """The rows of any CSV file, under the names in its header.

    The header is the first line, or the line under a title if it has one of the `expected` names.
    """
    headers = [table for table in _possible_headers(path) if any(table.columns)]
    if not headers:
        raise DamagedError(f"{path} has no header with the names of its columns")
    for table in headers:
        if any(name in expected for name in table.columns):
            return _checked(table).rows()
        if sum(map(bool, table.columns)) > 1:  # not a title, so the lines below it are data
            break
    return _checked(headers[0]).rows()


def find_table(path: Path) -> Table | None:
    """Find a training log's header: the first line with a step column and at least one other. The
    column names are normalised."""
    for table in _possible_headers(path):
        names = _log_names(table.columns)
        if STEP in names and sum(map(bool, names)) > 1:
            return _checked(_Log(path, table.header_line, table.delimiter, table.is_padded, names))
    return None


def _possible_headers(path: Path) -> Iterator[Table]:
    """Each of the first lines split by each delimiter, the one that gives most columns first.

    Sniffers look at the rows too, where decimal commas and prose mislead them.
    """
    with open_text(path) as file:
        lines = file.read(2 * _MAX_HEADER).split("\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES]
    for number, line in enumerate(lines, start=1):
        if len(line) >= _MAX_HEADER:
            return
        if line.lstrip().startswith("{") or line[:-1] == "sep=":
            continue
        splits = []
        for delimiter in _DELIMITERS:
            [cells] = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            names = [cell.strip() for cell in cells]
            splits.append(Table(path, number, delimiter, f"{delimiter} " in line, names))
        yield from sorted(splits, key=lambda table: -len(table.columns))


def _checked(table: Table) -> Table:
    seen = set()
    for name in filter(None, table.columns):
        if name in seen:
            place = f"{table.path}, line {table.header_line}"
            raise DamagedError(f"{place} has two columns named {name!r}")
        seen.add(name)
    return table


def _log_names(cells: list[str]) -> list[str]:
    names = [re.sub(r"\s+", "_", cell.strip("\ufeff# \t\xa0").lower()) for cell in cells]
    names = _without_run_name(names)
    # Weights & Biases and TensorBoard put a trainer's names under "train/"; pandas names its index.
    names = ["" if name == "unnamed:_0" else name.removeprefix("train/") for name in names]
    step = next((name for name in _STEP_NAMES if name in names), None)
    return [STEP if name == step else name for name in names]


def _without_run_name(names: list[str]) -> list[str]:
    """A chart of Weights & Biases is exported as "RUN - NAME", with its range as "__MIN" and
    "__MAX". A chart of several runs keeps its names."""
    runs = {name.rpartition("_-_")[0] for name in names[1:]}
    if len(runs) != 1 or "" in runs or not any(name.endswith("__min") for name in names):
        return names
    metrics = [name.rpartition("_-_")[2] for name in names[1:]]
    is_left_out = [name == names[0] or name.endswith(("__min", "__max")) for name in metrics]
    return [
        names[0],
        *("" if out else name for name, out in zip(metrics, is_left_out, strict=True)),
    ]


def _normalise(cell: str) -> str:
    return _SPACING.sub("", cell.strip().lower().replace("−", "-").replace("∞", "inf"))


def _possible_marks(text: str) -> set[str]:
    return {mark for mark, pattern in _BY_DECIMAL_MARK.items() if pattern.fullmatch(text)}


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def is_numeral(cell: str) -> bool:
    text = _normalise(cell)
    return text in _FLAGS or bool(_possible_marks(text) or _NOT_FINITE.fullmatch(text))


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The decimal marks of those cells that can be read in only one way."""
    possible = (_possible_marks(_normalise(cell)) for cell in cells)
    return {marks.pop() for marks in possible if len(marks) == 1}


def read_numeral(cell: str, marks: set[str], column: str) -> float:
    """Parse a number. `marks` are the file's `decimal_marks`, which decide what 1,234 means."""
    text = _normalise(cell)
    if text in _FLAGS or _NOT_FINITE.fullmatch(text):
        return _FLAGS[text] if text in _FLAGS else float(text)
    possible = _possible_marks(text)
    if not possible:
        raise ValueError(f"{column} must be a number, not {cell!r:.40}")
    if _AMBIGUOUS.fullmatch(text):
        possible = marks or ({"."} if "." in text else possible)
        if len(possible) > 1:
            raise ValueError(
                f"{column} is {cell!r}, which is ambiguous: the separator may mark decimals or "
                "thousands; write every number with a decimal point and no thousands separator"
            )
    decimal = min(possible)
    digits = text.replace("," if decimal == "." else ".", "").replace(",", ".")
    return float(digits[:-1]) / 100 if digits.endswith("%") else float(digits)
