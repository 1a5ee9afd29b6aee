"""What a scan finds."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rollbook.records.frame import Integers
from rollbook.records.run import Run
from rollbook.store.own_text import TraitKind

Axis = Literal["train_step", "checkpoint_step", "run"]
_TOP = 3
_STRONG_ADVANTAGE = 0.5  # in standard deviations of the reward
_JSON_KEYS = (
    *("text", "kind", "direction", "rate_before", "rate_after", "onset_step"),
    *("advantage", "advantage_low", "advantage_high", "success_with", "success_without"),
    *("episode_count", "episodes", "related", "sql"),
)


@dataclass(frozen=True)
class Pattern:
    """Something in the model's own text whose share of episodes rose or fell."""

    text: str
    """The phrase, the tool's name, or else the trait in words."""
    kind: TraitKind
    direction: Literal["rising", "falling"]
    rate_before: float
    rate_after: float
    onset_step: int | None
    """The first step of `rate_after`. None between two runs."""
    advantage: float | None
    """The trainer's advantage, or else the reward, with it minus that without, within groups."""
    advantage_low: float | None
    advantage_high: float | None
    group_count: int
    """The groups that have both."""
    success_with: float | None
    success_without: float | None
    episodes: tuple[int, ...]
    """Examples."""
    excerpt: str
    """The text around it in the first example."""
    related: tuple[str, ...]
    """Other phrases that nearly the same episodes have."""
    sql: str
    rates: tuple[float, ...] = field(repr=False)
    """Its share of the episodes at each of `Scan.steps`."""
    episode_ids: Integers = field(repr=False, compare=False)
    """All that have it."""

    @property
    def episode_count(self) -> int:
        return len(self.episode_ids)

    def as_dict(self) -> dict[str, Any]:
        values = {key: getattr(self, key) for key in _JSON_KEYS}
        return values | {"episodes": list(self.episodes), "related": list(self.related)}


@dataclass(frozen=True)
class Scan:
    runs: tuple[Run, ...]
    """Those whose episodes were read."""
    along: Axis
    steps: tuple[int, ...]
    step_counts: tuple[int, ...]
    """The number of episodes at each step."""
    episode_ids: Integers = field(repr=False, compare=False)
    """Those that were scanned: with text and a step, and no error."""
    left_out_count: int
    patterns: tuple[Pattern, ...] = ()
    """Strongest first."""
    skipped: str | None = None
    """Why no pattern could have been found."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    reward_spread: float = 0.0
    """The standard deviation of the episodes' rewards, or of the trainer's advantages if known."""
    lengths: tuple[float, ...] = field(default=(), repr=False)
    """At each step, the mean number of characters that the model wrote."""

    @property
    def top_patterns(self) -> tuple[Pattern, ...]:
        return self.patterns[:_TOP]

    @property
    def spreading(self) -> Pattern | None:
        """The strongest pattern that rises and is strongly advantaged."""
        least = _STRONG_ADVANTAGE * self.reward_spread
        for pattern in self.patterns:
            is_strong = (pattern.advantage_low or 0) > 0 and (pattern.advantage or 0) >= least
            if pattern.direction == "rising" and is_strong:
                return pattern
        return None

    @property
    def episode_count(self) -> int:
        return len(self.episode_ids)

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "runs": [{"run_id": run.run_id, "label": run.name} for run in self.runs],
            "along": self.along,
            "episode_count": self.episode_count,
            "left_out_count": self.left_out_count,
            "patterns": [pattern.as_dict() for pattern in self.patterns],
            "skipped": self.skipped,
            "notes": list(self.notes),
            "warnings": list(self.warnings),
        }
