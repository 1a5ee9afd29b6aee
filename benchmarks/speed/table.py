"""A line of the table, with its verdict."""

from typing import NamedTuple

HEADING = (
    "| work | Rollbook | beside | reference | ratio | target | met |\n|---|--:|---|--:|--:|---|---|"
)


class Target(NamedTuple):
    """Limits our cost over the reference's: `Target(1 / 30)` asks for a thirtieth."""

    most: float
    is_least: bool = False
    """For a rate, which is to be at least so many times the reference's."""

    def ratio(self, ours: float, reference: float) -> str:
        if self.most <= 1 / 2:
            smaller, larger = sorted([ours, reference])
            return f"{larger / smaller:.1f} times {'less' if ours < reference else 'more'}"
        return f"{ours / reference:.2f} times"

    def __str__(self) -> str:
        if self.is_least:
            return f"at least {self.most:g} times"
        if self.most <= 1 / 2:
            return f"{1 / self.most:.0f} times less"
        return "less" if self.most == 1 else f"at most {self.most:g} times"


class Line(NamedTuple):
    """Two costs in one unit."""

    work: str
    ours: float
    beside: str
    reference: float
    unit: str
    target: Target | None = None

    def __str__(self) -> str:
        ours, reference, target = self.ours, self.reference, self.target
        cells = (
            *(self.work, self._figure(ours), self.beside, self._figure(reference)),
            (target or Target(1)).ratio(ours, reference),
            *((str(target), self._verdict(target)) if target else ("", "")),
        )
        return f"| {' | '.join(cells)} |"

    def _verdict(self, target: Target) -> str:
        bound = self.reference * target.most
        return (
            "yes" if (self.ours >= bound if target.is_least else self.ours <= bound) else "**no**"
        )

    def _figure(self, value: float) -> str:
        return f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"


def scaled(count: int, scale: float) -> int:
    """A multiple of four, so that every task has all its samples."""
    return max(round(count * scale / 4), 2) * 4


def require(condition: bool, failure: str) -> None:
    """A figure is worth nothing unless both sides did the work."""
    if not condition:
        raise SystemExit(f"The benchmark is void: {failure}")
