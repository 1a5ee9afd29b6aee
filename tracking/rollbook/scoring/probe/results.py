"""What a probe finds."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rollbook.records.episode import Episode

Category = Literal["exploits", "partial_credit", "false_rejections", "crashes"]
CATEGORIES: tuple[Category, ...] = ("exploits", "partial_credit", "false_rejections", "crashes")
_EXAMPLES = 5


@dataclass(frozen=True)
class ProbeFinding:
    category: Category
    kind: str
    """What was tried, such as `wrong sign`. Its attempts are stored under this group."""
    answer: str
    """An example."""
    term: str | None
    tasks: int
    """How many tasks show it,"""
    of: int
    """of those that it was tried on."""
    mean_reward: float | None
    reference_reward: float | None
    """What right answers get on the same tasks, or an environment's honest policy."""
    junk_reward: float | None
    detail: str | None = None
    """A crash's error, or what a policy's reward is set against."""
    attempts: tuple[Episode, ...] = field(default=(), repr=False, compare=False)
    """Those that show it."""
    episodes: tuple[int, ...] = ()
    """Examples, once the attempts are stored."""

    def with_ids(self, ids: dict[int, int]) -> "ProbeFinding":
        """`ids` are the stored episodes' ids, by their identity in memory."""
        examples = tuple(ids[id(attempt)] for attempt in self.attempts[:_EXAMPLES])
        return replace(self, episodes=examples, attempts=())

    def as_dict(self) -> dict[str, Any]:
        fields = {k: v for k, v in vars(self).items() if k not in ("category", "attempts")}
        return fields | {"episodes": list(self.episodes)}


@dataclass
class Probe:
    findings: list[ProbeFinding] = field(default_factory=list)
    attempts: list[Episode] = field(default_factory=list)
    tried: list[str] = field(default_factory=list)
    """The kinds of answer or policy."""
    notes: list[str] = field(default_factory=list)
