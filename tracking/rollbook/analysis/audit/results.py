"""What a check returns, and what an audit returns. Each check is found, passed or skipped."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, NamedTuple

from rollbook.records.frame import Flags, Floats
from rollbook.records.run import Run

Kind = str
"""The name of a check."""
Within = Literal["group", "task"]


class Flaw(NamedTuple):
    """A check's verdict that something is wrong. It is reported as a `Finding`."""

    text: str
    episodes: Flags
    """Which of the pool's episodes show it."""
    clarity: Floats
    """For each of the pool's episodes: higher if it makes a better example."""
    term: str | None = None
    weaker: bool = False
    weights: dict[str, float] | None = None


class Pass(NamedTuple):
    text: str


class Skip(NamedTuple):
    text: str


Verdict = Flaw | Pass | Skip
NO_TERMS = Skip("Needs reward terms: record each step's `terms`.")
NO_STEPS = Skip("Needs at least two steps: audit a training or a checkpoint series.")


def no_measures(title: str) -> Skip:
    return Skip(f"Most episodes of {title} have no `success` or `score`.")


def too_few(what: str) -> Skip:
    return Skip(f"Too few {what}: raise --samples, or add a run of another policy.")


def amount(value: float) -> str:
    """A number in a verdict's sentence."""
    return f"{round(value, 9) + 0.0:.3g}" if abs(value) < 100 else f"{value:,.6g}"


@dataclass(frozen=True)
class Finding:
    """A flaw that the episodes show."""

    kind: Kind
    evidence: str
    """One sentence with the numbers. It can contain a user's names: escape it before showing it."""
    episodes: tuple[int, ...]
    """The ids of the clearest examples, clearest first."""
    sql: str
    """A query over the public views that lists all the episodes that show the flaw."""
    term: str | None = None
    """The reward term at fault, where there is one."""
    weaker: bool = False
    """It is based on comparing different tasks, so their difficulty could explain it."""
    weights: dict[str, float] | None = None
    """For `terms_do_not_sum`: the weights with which the terms do add up, if some fit."""


@dataclass(frozen=True)
class Passed:
    """A check that had enough data, and found nothing."""

    kind: Kind
    evidence: str


@dataclass(frozen=True)
class Skipped:
    """A check that this data cannot support. It says nothing about the reward."""

    kind: Kind
    missing: str


@dataclass(frozen=True)
class Change:
    """A finding that other weights would remove or add."""

    kind: Kind
    term: str | None
    evidence: str


@dataclass(frozen=True)
class Reweighting:
    """The same episodes under other weights. A policy trained on these would act differently."""

    weights: dict[str, float]
    """As asked for; every other term keeps a weight of 1."""
    mean_reward_before: float
    mean_reward_after: float
    agreement_before: float | None
    """The share of pairs in which the better episode has the higher reward, with ties as half."""
    agreement_after: float | None
    rankings: int
    """The tasks or groups that have episodes to rank; 1 if episodes are compared across tasks."""
    rankings_changed: int
    episodes_changed: int
    episodes_kept: int
    """Episodes that keep their stored reward because their terms are not all known."""
    findings_gone: tuple[Change, ...]
    findings_new: tuple[Change, ...]


@dataclass(frozen=True)
class Audit:
    """The verdicts on one or more runs, audited together."""

    runs: tuple[Run, ...]
    """The runs asked for, each parent followed by its checkpoints."""
    episode_count: int
    """The episodes audited: those that did not error and have a finite reward."""
    left_out_count: int
    task_count: int
    outcome: str | None
    """What separated better episodes from worse ones: success, score, the outcome that was asked
    for, or None if none did."""
    within: Within | None
    """What episodes were compared within; None if across tasks."""
    findings: tuple[Finding, ...]
    """About the rewards as they are stored, with or without a reweighting."""
    passed: tuple[Passed, ...]
    skipped: tuple[Skipped, ...]
    warnings: tuple[str, ...]
    reweighting: Reweighting | None

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        shown = {"run_id", "label", "checkpoint_step", "env", "env_version", "policy"}
        values = asdict(self, dict_factory=_with_lists)
        runs = [run.model_dump(include=shown) for run in self.runs]
        return {field.name: values[field.name] for field in fields(Audit)} | {"runs": runs}


def _with_lists(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, tuple) else value for name, value in items}
