"""CSV files with a step column, as spreadsheets and people save them."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rollbook.files.json_files import Placed, TornError, bounded_lines
from rollbook.files.json_scanner import MAX_RECORD
from rollbook.files.text import DamagedError, open_text

STEP = "step"
# By preference: where a table has several, the first is its step.
_STEP_NAMES = (STEP, "global_step", "train_step", "training_step", "_step", "steps")
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 30
_GLANCE = 2**18


@dataclass(frozen=True)
class Table:
    path: Path
    delimiter: str
    header_line: int
    columns: list[str]
    """In lower case, with `_` for a space. One of them is `STEP`."""
    is_padded: bool
    """Whether a space follows each delimiter, which is then no part of the cell."""

    def rows(self) -> Iterator[Placed]:
        """Each row as a dictionary of texts, or a `DamagedError`."""
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
        with open_text(self.path, "the path") as file:
            lines = _Lines(islice(bounded_lines(self.path, file), self.header_line, None))
            reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=self.is_padded)
            while True:
                place = f"{self.path}, line {self.header_line + reader.line_num + 1}"
                try:
                    cells = next(reader)
                except StopIteration:
                    return
                except csv.Error as error:
                    raise DamagedError(f"{place} cannot be read as CSV ({error})") from None
                if lines.is_used_up and lines.last.endswith("\n"):
                    yield place, DamagedError(f"{place} opens a quotation that never closes")
                elif not self._is_filler(cells):
                    yield place, self._row(place, cells, lines)

    def _is_filler(self, cells: list[str]) -> bool:
        """A blank row, a comment, or the header again where two logs were joined."""
        text = "".join(cells).strip()
        is_header = len(cells) > 1 and not cells[0][:1].isdigit() and _named(cells) == self.columns
        return not text or (text.startswith("#") and not text.startswith("#N/A")) or is_header

    def _row(self, place: str, cells: list[str], lines: "_Lines") -> object:
        width = len(self.columns)
        needed = max(index for index, name in enumerate(self.columns) if name) + 1
        if len(cells) >= needed and not lines.is_used_up and not "".join(cells[width:]).strip():
            return {name: cell for name, cell in zip(self.columns, cells, strict=False) if name}
        problem = f"{place} has {len(cells)} cells, and the header has {width}"
        if len(cells) > width and self.delimiter == ",":
            problem += " (a number with a decimal comma needs quotes around it)"
        is_torn = len(cells) <= width and not lines.last.endswith("\n")
        return TornError(problem) if is_torn else DamagedError(problem)


class _Lines:
    """Lines that remember how the last one ended, which `csv` does not tell."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines
        self.last, self.is_used_up = "", False

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.last = line
            yield line
        self.is_used_up = True


def find_table(path: Path) -> Table | None:
    """The table under the first line that has a step column among others."""
    with open_text(path, "the path") as file:
        lines = file.read(_GLANCE).split("\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES]
    for number, line in enumerate(lines, start=1):
        if STEP not in line.lower() or len(line) >= _GLANCE // 2 or line.lstrip()[:1] == "{":
            continue
        splits = {
            d: next(csv.reader([line], delimiter=d, skipinitialspace=True)) for d in _DELIMITERS
        }
        for delimiter in sorted(splits, key=lambda d: -len(splits[d])):
            columns = _named(splits[delimiter])
            if STEP in columns and sum(map(bool, columns)) > 1:
                if twice := [name for name in columns if name and columns.count(name) > 1]:
                    raise DamagedError(f"{path}, line {number} has two columns named {twice[0]!r}")
                return Table(path, delimiter, number, columns, f"{delimiter} " in line)
    return None


def _named(cells: list[str]) -> list[str]:
    names = [re.sub(r"\s+", "_", cell.strip("\ufeff# \t\xa0").lower()) for cell in cells]
    # Weights & Biases and TensorBoard put a trainer's names under "train/"; pandas names its index.
    names = ["" if name == "unnamed:_0" else name.removeprefix("train/") for name in names]
    step = next((name for name in _STEP_NAMES if name in names), None)
    return [STEP if name == step else name for name in names]
