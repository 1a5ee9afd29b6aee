"""Formatting numbers, tables and untrusted text, which must never become control codes."""

import re
from collections.abc import Collection, Iterable, Sequence
from textwrap import fill

from rich.cells import cell_len

# Control codes but newline and tab, halves of surrogate pairs, and changes of text direction.
_UNSAFE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")
# All that could begin a tag, a link, an image or emphasis. An underscore inside a word cannot.
_MARKUP = re.compile(r"[<>&\[\]*`\\~|#@!]|:(?=//|\w{1,40}:)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])")
_SMALL = 0.01
MISSING = "-"

Table = tuple[Sequence[str], Sequence[Sequence[str]], Collection[int]]
"""The arguments of `table`, for a table that both the terminal and an HTML report show."""


def backticks(text: str, least: int) -> str:
    """A Markdown delimiter that nothing in the text can close."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def fenced(text: str) -> str:
    """A Markdown code block that the text cannot break out of."""
    text = printable(text)
    fence = backticks(text, 3)
    return f"{fence}text\n{text}\n{fence}"


def escape_markdown(text: str) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", one_line(text, 500))


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str, limit: int | None = None) -> str:
    if limit and len(text) > limit:
        text = text[: limit - 1] + "…"
    if text.isprintable():
        return text
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def shorten(text: str, limit: int) -> str:
    """Without its middle, since names often differ only at their ends."""
    if len(text) > limit:
        text = f"{text[: limit // 2 - 1]}…{text[limit // 2 - limit :]}"
    return one_line(text)


def number(value: float | None, *, signed: bool = False, places: int | None = None) -> str:
    """By default with three decimals; with fewer from 10 up, and four just beside 0 and 1."""
    if value is None:
        return MISSING
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return str(value)
    size, sign = abs(value), "+" if signed else ""
    places = _usual_places(size) if places is None else places
    is_ordinary = value == 0 or 10**-places / 2 <= size < 1e9
    return format(value + 0.0, f"{sign},.{places}f" if is_ordinary else f"{sign}.2e")


def _usual_places(size: float) -> int:
    if 0 < size < _SMALL or 0.999 < round(size, 4) < 1:
        return 4
    return sum(size < bound for bound in (9.9995, 99.995, 999.95))


def amount(value: float) -> str:
    """A number within a sentence, to three significant digits."""
    return f"{round(value, 9) + 0.0:.3g}" if not 100 <= abs(value) < 1e9 else f"{value:,.0f}"


def interval(
    bounds: tuple[float, float] | None, *, signed: bool = False, places: int | None = None
) -> str:
    """A bound that is all but 0 has the decimals of the other, and no exponent."""
    widest = max(map(abs, bounds or (0,)))

    def bound_text(bound: float) -> str:
        if places is None and abs(bound) < _SMALL <= widest:
            return format(bound + 0.0, f"{'+' if signed else ''}.{_usual_places(widest)}f")
        return number(bound, signed=signed, places=places)

    return " to ".join(map(bound_text, bounds or ()))


def without_blank_columns(
    header: Sequence[str], rows: Sequence[Sequence[str]], right: Collection[int] = ()
) -> Table:
    kept = [at for at in range(len(header)) if any(row[at] not in ("", MISSING) for row in rows)]
    return (
        [header[at] for at in kept],
        [[row[at] for at in kept] for row in rows],
        {place for place, at in enumerate(kept) if at in right},
    )


def table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[int] = ()) -> str:
    """Aligned columns; those whose index is in `right` are right-aligned.

    Rich measures the cells. Its own `Table` is about 60 times slower, and tabulate 5 times.
    """
    columns = []
    for index, column in enumerate(zip(header, *rows, strict=True)):
        cells = [one_line(cell) for cell in column]
        sizes = [len(cell) if cell.isascii() else cell_len(cell) for cell in cells]
        width, pad = max(sizes), str.rjust if index in right else str.ljust
        name, *body = (pad(c, width + len(c) - size) for c, size in zip(cells, sizes, strict=True))
        columns.append([name, "-" * width, *body])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))


def paragraphs(*parts: str | None) -> str:
    """The parts that are not empty, with a blank line between them."""
    return "\n\n".join(filter(None, parts))


def wrapped(text: str, hanging: str = "  ") -> str:
    """Untrusted text as an indented paragraph."""
    return fill(
        one_line(text), 100, initial_indent="  ", subsequent_indent=hanging, break_on_hyphens=False
    )


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Rounding never turns "nearly all" into all, nor "a few" into none."""
    if 0 < round(share, 9) < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < round(share, 9) < 1 else f"{abs(share):.0%}"
