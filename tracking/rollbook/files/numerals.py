"""The numbers in a table's cells, whose commas and points can mean two things."""

import re
from collections.abc import Iterable

_MISSING = {"", "-", "–", "—", "na", "n/a", "#n/a", "<na>", "none", "null"}  # noqa: RUF001
_FLAGS = {"true": 1.0, "false": 0.0}
_SPACING = re.compile(r"(?<=\d)[ \xa0\u202f'’](?=\d{3}\b)|\s+(?=%$)")  # noqa: RUF001
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}%?")
_WRITTEN_WITH = {
    decimal: re.compile(
        rf"[-+]?(?=[{decimal}]?\d)(\d*|[1-9]\d{{0,2}}([{group}]\d{{3}})+)([{decimal}]\d*)?"
        r"(e[-+]?\d+)?%?",
        re.ASCII,
    )
    for decimal, group in (".,", ",.")
}
_NOT_FINITE = re.compile(r"[-+]?(nan|inf|infinity)")


def _tidy(cell: str) -> str:
    return _SPACING.sub("", cell.strip().lower().replace("−", "-").replace("∞", "inf"))


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def is_numeral(cell: str) -> bool:
    text = _tidy(cell)
    return text in _FLAGS or any(p.fullmatch(text) for p in (*_WRITTEN_WITH.values(), _NOT_FINITE))


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some cell can only be using as its decimal mark."""
    marks = set()
    for text in map(_tidy, cells):
        fitting = [mark for mark, pattern in _WRITTEN_WITH.items() if pattern.fullmatch(text)]
        if len(fitting) == 1:
            marks.add(fitting[0])
    return marks


def read_numeral(cell: str, marks: set[str], column: str) -> float:
    """`marks` are the file's `decimal_marks`, which settle what 1,234 means."""
    text = _tidy(cell)
    if text in _FLAGS or _NOT_FINITE.fullmatch(text):
        return _FLAGS[text] if text in _FLAGS else float(text)
    fitting = {mark for mark, pattern in _WRITTEN_WITH.items() if pattern.fullmatch(text)}
    if not fitting:
        raise ValueError(f"{column} must be a number, not {cell!r:.40}")
    if _EITHER.fullmatch(text):
        fitting = marks or ({"."} if "." in text else fitting)
        if len(fitting) > 1:
            raise ValueError(
                f"{column} is {cell!r}, which is ambiguous: its mark may be a decimal one or set "
                "off thousands; write every number with a decimal point and no grouping"
            )
    decimal = min(fitting)
    digits = text.replace("," if decimal == "." else ".", "").replace(",", ".")
    return float(digits[:-1]) / 100 if digits.endswith("%") else float(digits)
