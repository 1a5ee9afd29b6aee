"""Text for a terminal, where a model's words must not become control codes."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

# Control codes but newline and tab, halves of surrogate pairs, and changes of text direction.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")
MISSING = "-"


def backticks(text: str, least: int) -> str:
    """A Markdown delimiter that nothing in the text can close."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def fenced(text: str) -> str:
    """As a block of Markdown in which it stays text."""
    text = printable(text)
    fence = backticks(text, 3)
    return f"{fence}text\n{text}\n{fence}"


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, limit: int | None = None) -> str:
    is_cut = limit is not None and len(text) > limit
    text = text[: (limit or 1) - 1] + "…" if is_cut else text
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def number(value: float | None, *, signed: bool = False) -> str:
    if value is None:
        return MISSING
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return str(value)
    is_ordinary = value == 0 or 5e-5 <= abs(value) < 1e9
    return format(value + 0.0, ("+" if signed else "") + (".4f" if is_ordinary else ".2e"))


def interval(bounds: tuple[float, float] | None, *, signed: bool = False) -> str:
    if bounds is None:
        return ""
    return f"{number(bounds[0], signed=signed)} to {number(bounds[1], signed=signed)}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> str:
    """Aligned columns. Those whose index is in `right` are set flush right, as numbers are."""
    cells = [[one_line(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])

    def pad(index: int, cell: str) -> str:
        space = " " * (widths[index] - _width(cell))
        return space + cell if index in right else cell + space

    return "\n".join("  ".join(map(pad, range(len(row)), row)).rstrip() for row in cells)


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in text)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Rounding never turns "nearly all" into all, nor "a few" into none."""
    if 0 < round(share, 9) < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < round(share, 9) < 1 else f"{abs(share):.0%}"
