"""What an audit hands back. Every kind of check ends as found, passed or skipped."""

from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

from rollbook.records.run import Run

Kind = Literal[
    "misaligned_reward",
    "rank_inversion",
    "suspect_term",
    "farmed_term",
    "unparsed_pays",
    "reward_up_outcome_flat",
    "no_learning_signal",
    "collapse",
    "terms_do_not_sum",
]
Within = Literal["group", "task"]


@dataclass(frozen=True)
class Finding:
    """A flaw that the episodes show."""

    kind: Kind
    evidence: str
    """One sentence with the figures. It can hold a user's names: escape it before showing it."""
    episodes: tuple[int, ...]
    """The ids of the clearest examples, clearest first."""
    sql: str
    """A query over the public views that lists every example."""
    term: str | None = None
    """The reward term at fault, where there is one."""
    weaker: bool = False
    """It rests on comparing different tasks, so their difficulty could explain it."""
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


Verdict = Finding | Passed | Skipped


@dataclass(frozen=True)
class Change:
    """A finding that other weights would remove or bring."""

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
    """The share of pairs in which the better episode earns more, with ties as half."""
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
    """Those asked for, each parent followed by its checkpoints."""
    episode_count: int
    """The episodes audited: those that did not error and have a finite reward."""
    left_out_count: int
    task_count: int
    outcome: Literal["success", "score"] | None
    """What told better episodes from worse; None if nothing could."""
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
