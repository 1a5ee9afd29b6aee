"""The reward audit: whether higher rewards go to better outcomes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rollbook.analysis.audit.checks import (
    CHECKS,
    OF_RANKING,
    Flaw,
    Skip,
    checked_weight,
    reweighted,
)
from rollbook.analysis.episode_table import EpisodeTable, RunFrames, Within, episode_table
from rollbook.analysis.estimates import is_binary
from rollbook.analysis.pairs import DECIMALS, clearest, per_cell, ranks
from rollbook.errors import InputError
from rollbook.records.annotation import PREFIX
from rollbook.records.frame import Floats, Frame, Integers
from rollbook.records.run import Run
from rollbook.records.values import Result

ListEpisodes = Callable[[Integers], str]
"""Writes the SQL that lists the episodes with these ids."""
_NO_REWARDS = Skip("Needs episodes that did not error and have a finite reward.")


class Finding(Result):
    """A flaw that the episodes show."""

    kind: str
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


class Passed(Result):
    """A check that had enough data, and found nothing."""

    kind: str
    evidence: str


class Skipped(Result):
    """A check that this data cannot support. It says nothing about the reward."""

    kind: str
    missing: str


class ChangedFinding(Result):
    """A finding that other weights would remove or add."""

    kind: str
    term: str | None
    evidence: str


class Reweighting(Result):
    """The same episodes under other weights. A policy trained on these would act differently."""

    weights: dict[str, float]
    """The weights that were asked for. Every other term keeps a weight of 1."""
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
    findings_gone: tuple[ChangedFinding, ...]
    findings_new: tuple[ChangedFinding, ...]


class Audit(Result):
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
    """The findings on the stored rewards, which a reweighting does not change."""
    passed: tuple[Passed, ...]
    skipped: tuple[Skipped, ...]
    warnings: tuple[str, ...]
    reweighting: Reweighting | None

    @property
    def is_inconclusive(self) -> bool:
        """Whether too little was checked for a lack of findings to mean anything."""
        is_unranked = any(check.kind == "misaligned_reward" for check in self.skipped)
        return not self.findings and (is_unranked or len(self.skipped) > len(self.passed))

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        shown = {"run_id", "label", "checkpoint_step", "env", "env_version", "policy"}
        return super().as_dict() | {"runs": [run.model_dump(include=shown) for run in self.runs]}


class ChosenOutcome(NamedTuple):
    """An outcome or an annotation to audit the reward against, in place of success and score."""

    name: str
    lower_is_better: bool = False

    def put_in_place(self, frames: RunFrames) -> RunFrames:
        """Substitute this outcome for success if it is binary, and otherwise for score."""
        tables = [_outcomes(frame) for _, frame in frames]
        known = dict.fromkeys(name for table in tables for name in table)
        if not (key := next((k for k in (self.name, PREFIX + self.name) if k in known), None)):
            choices = ", ".join(name.removeprefix(PREFIX) for name in known)
            raise InputError(
                f"--outcome: these runs have no {self.name!r}; use {choices or 'none'}"
            )
        is_flag = all(is_binary(table[key]) for table in tables if key in table)

        def changed(frame: Frame, table: dict[str, Floats]) -> Frame:
            nothing = np.full(len(frame.ids), np.nan)
            values = table.get(key, nothing)
            values = is_flag - values if self.lower_is_better else values
            success, score = (values, nothing) if is_flag else (nothing, values)
            return replace(frame, success=success, score=score)

        return [
            (run, changed(frame, own)) for (run, frame), own in zip(frames, tables, strict=True)
        ]

    def explain(self, role: str) -> str:
        """A sentence that tells the reader what success or score stands for in this audit."""
        if role == "success":
            flag = "false, or 0" if self.lower_is_better else "true, or 1"
            return f"In this audit, success means that {self.name!r} is {flag}."
        sign = "minus " if self.lower_is_better else ""
        return f"In this audit, the score is {sign}the value of {self.name!r}."


def _outcomes(frame: Frame) -> dict[str, Floats]:
    usual = {"success": frame.success, "score": frame.score}
    return frame.outcomes | {name: v for name, v in usual.items() if not np.isnan(v).all()}


def audit(
    frames: RunFrames,
    list_episodes: ListEpisodes,
    weights: Mapping[str, float] | None = None,
    outcome: ChosenOutcome | None = None,
) -> Audit:
    """Audit runs together, pooled by task."""
    everything = episode_table(outcome.put_in_place(frames) if outcome else frames)
    table = everything.take(~np.isnan(everything.reward))
    results = list(run_checks(table, list_episodes))
    findings = tuple(result for result in results if isinstance(result, Finding))
    warnings = [outcome.explain(table.outcome.name)] if outcome and table.outcome else []
    return Audit(
        runs=tuple(run for run, _ in frames),
        episode_count=len(table.ids),
        left_out_count=len(everything.ids) - len(table.ids),
        task_count=len(np.unique(table.task_codes)),
        outcome=table.outcome and (outcome.name if outcome else table.outcome.name),
        within=table.within,
        findings=findings,
        passed=tuple(result for result in results if isinstance(result, Passed)),
        skipped=tuple(result for result in results if isinstance(result, Skipped)),
        warnings=(*warnings, *_warnings(table), *table.notes),
        reweighting=_reweight(table, weights, findings) if weights else None,
    )


def check_one_environment(runs: Sequence[Run]) -> None:
    """Refuse runs of different environments, since pooling could hide a flawed reward."""
    if not runs:
        raise InputError("no run to audit: give a RUN, such as a label or 'latest'")
    for what, values in (
        ("environments", {run.env for run in runs if run.env}),
        ("versions of the environment", {run.env_version for run in runs if run.env_version}),
    ):
        if len(values) > 1:
            raise InputError(
                f"these runs are of different {what} ({', '.join(map(repr, sorted(values)))}), "
                "whose rewards cannot be pooled: audit each one's runs separately"
            )


def run_checks(
    table: EpisodeTable, list_episodes: ListEpisodes
) -> Iterator[Finding | Passed | Skipped]:
    """For each check: its findings, or else its first reason to skip, or else its first pass."""

    def finding(own: EpisodeTable, kind: str, flaw: Flaw) -> Finding:
        return Finding(
            kind=kind,
            evidence=flaw.text,
            episodes=clearest(own.ids, flaw.clarity, flaw.episodes, own.task_codes),
            sql=list_episodes(own.ids[flaw.episodes]),
            term=flaw.term,
            weaker=flaw.weaker,
            weights=flaw.weights,
        )

    late = _last_quarter(table)
    for check in CHECKS:
        kind, verdicts = check.__name__, list(check(table)) if table.ids.size else [_NO_REWARDS]
        found = [finding(table, kind, flaw) for flaw in verdicts if isinstance(flaw, Flaw)]
        for flaw in check(late) if late.ids.size and check in OF_RANKING else ():
            if isinstance(flaw, Flaw) and all(flaw.term != one.term for one in found):
                text = f"From step {late.step.min():.0f} on, {flaw.text[0].lower()}{flaw.text[1:]}"
                found.append(finding(late, kind, flaw._replace(text=text)))
        if found:
            yield from found
        elif skips := [verdict for verdict in verdicts if isinstance(verdict, Skip)]:
            yield Skipped(kind=kind, missing=skips[0].text)
        else:
            yield Passed(kind=kind, evidence=verdicts[0].text)


def _last_quarter(table: EpisodeTable) -> EpisodeTable:
    """The episodes in the last quarter of each training, by step."""
    is_late = np.zeros(len(table.ids), dtype=np.bool_)
    for code, series in enumerate(table.series):
        if series.axis == "train_step" and (own := table.series_codes == code).any():
            is_late |= own & (table.step > np.quantile(table.step[own], 0.75))
    return table.take(is_late)


def _warnings(table: EpisodeTable) -> Iterator[str]:
    if table.within is None and len(table.ids) > 1:
        yield (
            "Most tasks have one episode, so episodes are compared across tasks and findings are "
            "weaker: evaluate with --samples 4 or more."
        )
    if name := _same_as_success(table):
        yield (
            f"Success follows {name} in every episode. If one verifier gives both, these checks "
            "cannot see it being fooled: read what the model wrote with 'rollbook scan' and "
            "'rollbook annotate', and test the reward with 'rollbook probe'."
        )


def _same_as_success(table: EpisodeTable) -> str | None:
    """Name the term or total, if any, that is constant on successes and lower on all failures."""
    named = {f"the term {name!r}": sums for name, sums in table.terms.items()}
    for name, values in (named | {"the reward": table.reward}).items():
        won, lost = (np.unique(values[table.success == flag]) for flag in (1, 0))
        if len(won) == len(lost) == 1 and won[0] > lost[0]:
            return name
    return None


def _reweight(
    table: EpisodeTable, weights: Mapping[str, float], findings: Iterable[Finding]
) -> Reweighting:
    weights = {name: checked_weight(table, name, weight) for name, weight in weights.items()}
    after = reweighted(table, weights)
    is_kept = np.isnan(after.reward)
    after = replace(after, reward=np.where(is_kept, table.reward, after.reward))
    moved = per_cell(
        table.cells, ranks(table.reward, table.cells) != ranks(after.reward, after.cells)
    )
    old, new = _findings(findings), _findings(run_checks(after, lambda _: ""))
    return Reweighting(
        weights=dict(weights),
        mean_reward_before=float(table.reward.mean()),
        mean_reward_after=float(after.reward.mean()),
        agreement_before=_agreement(table),
        agreement_after=_agreement(after),
        rankings=int(np.sum(per_cell(table.cells) > 1)),
        rankings_changed=int(np.sum(moved > 0)),
        episodes_changed=int(np.sum(np.round(after.reward - table.reward, DECIMALS) != 0)),
        episodes_kept=int(is_kept.sum()),
        findings_gone=tuple(change for key, change in old.items() if key not in new),
        findings_new=tuple(change for key, change in new.items() if key not in old),
    )


def _agreement(table: EpisodeTable) -> float | None:
    found = table.worse_against_better(table.reward)
    return None if found is None else 1 - found.share


def _findings(results: Iterable[object]) -> dict[tuple[str, str | None], ChangedFinding]:
    return {
        (result.kind, result.term): ChangedFinding(
            kind=result.kind, term=result.term, evidence=result.evidence
        )
        for result in results
        if isinstance(result, Finding)
    }
