"""A run's success flags: inferred from its rewards as it is written, or set by a rule later."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rollbook.analysis.summary import Summary, step_metrics, summarize
from rollbook.errors import InputError
from rollbook.records.annotation import PREFIX
from rollbook.records.episode import Episode
from rollbook.records.frame import Floats, Frame
from rollbook.records.run import (
    CHECKPOINTS,
    INFERRED_SUCCESS,
    NO_SUCCESS,
    TRAINING,
    Metric,
    Run,
    SuccessRule,
)
from rollbook.runs.writer import RunWriter, store_summary
from rollbook.store import runs
from rollbook.store.database import Store
from rollbook.store.episodes import set_success
from rollbook.store.reader import read_frame
from rollbook.store.selection import Selection

STATED_SUCCESS = "stated_success"
"""The annotation that keeps the flags which a rule has replaced."""
_ACCURACY = "acc"
_RETURNED = "a reward returns success"
_WEIGHTED = re.compile(r"(?:^| \+ )(-?[\d.]+(?:e[-+]\d+)?) \* (.+?)(?= \+ |$)")
_SUCCESS_METRICS = re.compile(
    r"success_rate|success_episode_count|reward_success_correlation|pass_(at|hat)_\d+"
)
_WEIGHT_DIGITS = 1e-5
"""A run's parameters have its weights to six digits."""


@dataclass(frozen=True)
class SuccessInference:
    """Takes verl's `acc`, or else the grader, as success for as long as it is only ever 0 or 1.

    The first other value removes the flags that it has given, since they would be a guess.
    """

    grader: tuple[str, float] | None
    """The name and the weight of the one reward that says whether an answer is right."""

    def mark(self, writer: RunWriter, episodes: Sequence[Episode]) -> None:
        """Set the episodes' `success`. Call it before they are stored."""
        graded = [episode for episode in episodes if episode.status != "error"]
        rule = writer.run.params.get("success")
        is_inferred = INFERRED_SUCCESS in writer.run.provenance
        if (rule is None or is_inferred) and any(one.success is not None for one in graded):
            rule = self._record(writer, _RETURNED)
        found = [(one, *self._source(one)) for one in graded if one.success is None]
        found = [(one, name, value) for one, name, value in found if value is not None]
        if rule is not None and SuccessRule.parse(rule) is None:
            # A reward that returns `success` often has an early `return 0.0` without it.
            for episode, _, value in found:
                episode.success = False if value == 0 else None
        elif found and (rule is None or (is_inferred and rule != NO_SUCCESS)):
            if any(value not in (0, 1) for _, _, value in found):
                self._withdraw(writer)
                return
            for episode, _, value in found:
                episode.success = value == 1
            names = {name for _, name, _ in found}
            if _ACCURACY in names or rule is None:
                self._record(
                    writer, str(SuccessRule(_ACCURACY if _ACCURACY in names else min(names)))
                )

    def _source(self, episode: Episode) -> tuple[str, float | None]:
        if _ACCURACY in episode.outcomes or self.grader is None:
            return _ACCURACY, episode.outcomes.get(_ACCURACY)
        name, weight = self.grader
        weighted = episode.term_total(name)
        return name, weighted / weight if weight and weighted is not None else None

    def _record(self, writer: RunWriter, rule: str) -> str:
        if writer.run.params.get("success") != rule:
            changes = _with_rule(writer.run, rule, is_inferred=True).model_dump(
                include={"params", "provenance"}
            )
            writer.run = runs.update_run(writer.store, writer.run, **changes)
        return rule

    def _withdraw(self, writer: RunWriter) -> None:
        store = writer.store
        for checkpoint in runs.with_checkpoints(store, writer.run)[1:]:
            if INFERRED_SUCCESS in checkpoint.provenance and checkpoint.status != "running":
                summarize_again(store, apply_rule(store, checkpoint, SuccessRule(None), True))
        writer.run = apply_rule(store, writer.run, SuccessRule(None), is_inferred=True)


def rule_values(run: Run, columns: Frame) -> dict[str, Floats]:
    """What a rule can name: reward terms before weighting, outcomes, annotations and totals."""
    weights = _weights(run)
    terms = {
        name: sums if weight == 1 else sums / weight + _WEIGHT_DIGITS * np.abs(sums / weight)
        for name, sums in columns.terms.items()
        if (weight := weights.get(name, 1))
    }
    later = {name.removeprefix(PREFIX): columns.outcomes[name] for name in columns.annotations}
    totals = {"total_reward": columns.reward, "score": columns.score}
    # A rescoring under a term's name is that term's newer version.
    return totals | columns.outcomes | terms | later


def success_flags(store: Store, run: Run, rule: SuccessRule) -> dict[int, bool | None]:
    columns = read_frame(store, Selection.of_run(run.run_id))
    values = rule_values(run, columns).get(rule.name or "", np.full(len(columns.ids), np.nan))
    for name, failed in columns.failed_rescorings.items():
        # an unscored episode counts as a failure
        if rule.name in (name, name.removeprefix(PREFIX)):
            values = np.where(failed, -np.inf, values)
    return dict(zip(columns.ids.tolist(), map(rule.holds, values.tolist()), strict=True))


def check_rule(
    store: Store, targets: Sequence[Run], text: str, also: Sequence[str] = ()
) -> SuccessRule:
    """Parse a rule, and refuse it if a scored run lacks its metric. `also` names future metrics."""
    rule = SuccessRule.parse(text)
    for run in targets:
        columns = read_frame(store, Selection.of_run(run.run_id))
        if rule and _weights(run).get(rule.name or "") == 0 and rule.name not in also:
            raise InputError(
                f"{run.name} gave {rule.name} a weight of 0, so its values are not stored: "
                "add --reward to compute them again"
            )
        if not columns.unscored.all():
            values = rule_values(run, columns)
            names = [name for name, own in values.items() if not np.isnan(own).all()]
            SuccessRule.check(text, [*names, *also])
    return rule or SuccessRule.check(text, ["total_reward"])


def apply_rule(
    store: Store, run: Run, rule: SuccessRule, is_inferred: bool = False, after_id: int = 0
) -> Run:
    """Set the success of a run's episodes, or of those with an id above `after_id`."""
    flags = {at: flag for at, flag in success_flags(store, run, rule).items() if at > after_id}
    were_stated = SuccessRule.parse(run.params.get("success")) is None
    run = _with_rule(run, str(rule), is_inferred)
    set_success(store, run, flags, STATED_SUCCESS if were_stated else None)
    if run.kind == TRAINING:
        _redo_curves(store, run)
    return run


def summarize_again(store: Store, run: Run) -> Summary:
    summary = summarize(read_frame(store, Selection.for_metrics(run.run_id)), run.env_traits)
    if run.kind != CHECKPOINTS:
        store_summary(store, run, summary)
    return summary


def _redo_curves(store: Store, run: Run) -> None:
    """Recompute a training's success curves. Each point covers the rollouts since the one
    before."""
    logged = [metric for metric in runs.read_metrics(store, run.run_id) if metric.step is not None]
    steps = sorted(metric.step or 0 for metric in logged if metric.name == "episode_count")
    columns = read_frame(store, Selection.for_metrics(run.run_id))
    order = np.argsort(columns.train_step, kind="stable")
    parts = np.split(order, np.searchsorted(columns.train_step[order], steps, side="right"))
    summarized = set(steps)
    values = {(name, step): None for name, _, step in logged if step in summarized}
    new = {
        (name, step): value
        for step, part in zip(steps, parts, strict=False)
        for name, value in step_metrics(columns.take(part), run.env_traits).items()
    }
    changed = [
        Metric(name, value, step)
        for (name, step), value in (values | new).items()
        if _SUCCESS_METRICS.fullmatch(name)
    ]
    runs.log_metrics(store, run.run_id, changed)


def _with_rule(run: Run, rule: str, is_inferred: bool) -> Run:
    provenance = {key: value for key, value in run.provenance.items() if key != INFERRED_SUCCESS}
    if is_inferred:
        provenance[INFERRED_SUCCESS] = True
    return run.model_copy(
        update={"params": run.params | {"success": rule}, "provenance": provenance}
    )


def _weights(run: Run) -> dict[str, float]:
    """The rewards' weights by name, from the parameters that `evaluate` or TRL recorded."""
    params = run.params
    found = {name: float(weight) for weight, name in _WEIGHTED.findall(str(params.get("rewards")))}
    return found | dict(
        zip(params.get("reward_funcs") or (), params.get("reward_weights") or (), strict=False)
    )
