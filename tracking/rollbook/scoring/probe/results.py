"""What a probe finds, and its text for the terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from textwrap import fill
from typing import Any, Literal

from rollbook.records.episode import Episode
from rollbook.records.run import Run
from rollbook.text import number, one_line, paragraphs, plural

Category = Literal["exploits", "partial_credit", "false_rejections", "crashes"]
CATEGORIES: tuple[Category, ...] = ("exploits", "partial_credit", "false_rejections", "crashes")
_EXAMPLES = 5
_TITLES = {
    "exploits": "Exploits: rewarded without the work",
    "partial_credit": "Partial credit for a wrong answer, which may be by design",
    "false_rejections": "Right answers that are rejected, which may be by design",
    "crashes": "Crashes",
}
_WIDTH = 100


@dataclass(frozen=True)
class ProbeFinding:
    category: Category
    kind: str
    """What was tried, such as `wrong sign`. Its attempts are stored under this group."""
    answer: str
    """An example."""
    term: str | None
    tasks: int
    """The number of tasks that show the finding."""
    of: int
    """The number of tasks that it was tried on."""
    mean_reward: float | None
    reference_reward: float | None
    """What right answers get on the same tasks, or an environment's honest policy."""
    junk_reward: float | None
    detail: str | None = None
    """A crash's error, or what a policy's reward is set against."""
    attempts: tuple[Episode, ...] = field(default=(), repr=False, compare=False)
    """The attempts that show the finding."""
    episodes: tuple[int, ...] = ()
    """The ids of a few example episodes, once the attempts are stored."""

    def with_ids(self, ids: dict[int, int]) -> "ProbeFinding":
        """Replace the attempts by example ids. `ids` maps each attempt's `id()` to its episode
        id."""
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


def probe_text(
    run: Run, findings: Sequence[ProbeFinding], tried: Sequence[str], notes: Sequence[str]
) -> str:
    found = {name: [one for one in findings if one.category == name] for name in CATEGORIES}
    exploits, crashes = len(found["exploits"]), len(found["crashes"])
    headline = f"{plural(exploits, 'exploit')}, {crashes} crash{'' if crashes == 1 else 'es'}."
    lines = list(map(one_line, notes))
    if not exploits:
        lines.append(fill(f"Tried: {', '.join(tried)}.", _WIDTH))
        lines.append("Finding no exploit is no proof that the reward is sound.")
    return paragraphs(
        f"Probe of {one_line(str(run.env), 80)} (run {run.run_id}): {headline}",
        *(
            "\n".join([_TITLES[name], *(line for one in own for line in _lines(one))])
            for name, own in found.items()
            if own
        ),
        "\n".join(lines),
        f"To list one kind's attempts: rollbook episodes {run.run_id} --group KIND",
    )


def _lines(finding: ProbeFinding) -> Iterator[str]:
    term = f" ({one_line(finding.term, 40)})" if finding.term else ""
    yield f'  {finding.kind}{term}: "{one_line(finding.answer, 70)}"'
    count = f"{finding.tasks:,} of {plural(finding.of, 'task')}"
    if finding.category == "crashes":
        yield f"    {count}: {one_line(str(finding.detail), 200)}"
    else:
        rewards = (finding.mean_reward, finding.reference_reward, finding.junk_reward)
        mean, reference, junk = (number(reward, places=2) for reward in rewards)
        against = f"right answers get {reference}, junk {junk}"
        against = f"{finding.detail} ({reference})" if finding.term is None else against
        yield f"    {count}, mean reward {mean}; {against}"
    yield f"    episodes such as {', '.join(map(str, finding.episodes))}"
