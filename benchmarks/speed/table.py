"""A line of the table."""

from typing import NamedTuple

HEADING = "| work | Rollbook | beside | reference | ratio |\n|---|--:|---|--:|--:|"


class Line(NamedTuple):
    """Two figures in one unit."""

    work: str
    ours: float
    beside: str
    reference: float
    unit: str

    def __str__(self) -> str:
        ratio = self.ours / self.reference
        cells = [
            self.work,
            self._figure(self.ours),
            self.beside,
            self._figure(self.reference),
            f"{ratio:.2f}" if ratio > 0.5 else f"1/{1 / ratio:.1f}",
        ]
        return f"| {' | '.join(cells)} |"

    def _figure(self, value: float) -> str:
        return f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"


def scaled(count: int, scale: float) -> int:
    """A multiple of four, so that every task has all its samples."""
    return max(round(count * scale / 4), 2) * 4


def require(condition: bool, failure: str) -> None:
    """A figure is worth nothing unless both sides did the work."""
    if not condition:
        raise SystemExit(f"The benchmark is void: {failure}")
