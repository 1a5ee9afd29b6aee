"""Numbers in CSV cells, where a comma or a point may be a decimal or a thousands separator."""

import re
from collections.abc import Iterable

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
    """`marks` are the file's `decimal_marks`, which decide what 1,234 means."""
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
