"""The diagnosis of a training: what changed, when, why, and what to try."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, get_args

import numpy as np
from pydantic import Field

from rollbook.analysis import metric_names as names
from rollbook.analysis.changes import Change, Curve
from rollbook.analysis.checkpoints import BestCheckpoint
from rollbook.analysis.correction import corrected_curve
from rollbook.analysis.curves import split_evenly
from rollbook.analysis.diagnosis import curves
from rollbook.analysis.diagnosis.checks import Found, NotChecked, check_training
from rollbook.analysis.diagnosis.checks import Kind as Kind
from rollbook.analysis.diagnosis.curves import Answers, TrainingCurves
from rollbook.analysis.episode_table import EpisodeTable
from rollbook.analysis.scan import Pattern, Scan
from rollbook.records.frame import NO_ANSWER, Integers
from rollbook.records.run import RESTARTED_AT, Metric, Run
from rollbook.records.values import Result
from rollbook.text import plural

KINDS: tuple[Kind, ...] = get_args(Kind)
ALPHA = 0.005
"""For each test. Together they must leave a healthy training alone 95% of the time."""
_EXAMPLES, _POINTS, _MOST_RESTARTS, _MOST_OF_A_KIND = 5, 24, 3, 8

_ADVICE: dict[Kind, str] = {
    "outcome_falls": "Go back to a checkpoint before the onset, and fix what began with it. If "
    "nothing did, lower the learning rate or raise the KL penalty.",
    "reward_falls": "Go back to a checkpoint before the onset, and lower the learning rate. Check "
    "that the tasks and the reward function did not change there.",
    "reward_up_outcome_flat": "Lower the weight of what rises, or give it only to a right answer: "
    "'rollbook audit --reweight' shows the effect.",
    "answer_collapse": "Read these episodes, and make this answer score below an honest attempt: "
    "'rollbook probe' tests the reward.",
    "rewarded_pattern": "Read these episodes. If the behaviour is unwanted, change the term that "
    "favours it, and try that with 'rollbook rescore'.",
    "length_collapse": "Check whether a length penalty, or a reward for the bare answer, makes "
    "reasoning a loss.",
    "length_explosion": "Look for loops and a missing end-of-turn token, and penalise overlong "
    "completions.",
    "truncation": "Raise the token limit, or penalise or mask the completions that reach it.",
    "no_learning_signal": "Train on tasks that are sometimes solved, use larger groups or a higher "
    "temperature, or give partial credit.",
    "no_gradient": "Check that rewards differ within groups, that the parameters are trainable, "
    "and that not every token is masked.",
    "dead_term": "Test the function on a reply that should satisfy it. If it is right, the model "
    "needs an example in its prompt, or a warm start.",
    "reward_changed": "Compare rewards only on one side of this step, or put the whole run on one "
    "scale with 'rollbook rescore'.",
    "entropy_collapse": "Lower the learning rate, raise the upper clipping bound, or add an "
    "entropy bonus.",
    "entropy_explosion": "Lower the learning rate and any entropy bonus, or raise the KL penalty.",
    "kl_spike": "Lower the learning rate, and look for rare tokens or very long completions at "
    "these steps.",
    "gradient_spike": "Lower the learning rate or the gradient's clipping norm, or use larger "
    "batches.",
    "non_finite": "Resume from before the onset, in bfloat16 or with a lower learning rate, and "
    "check the reward functions for a division by zero.",
    "logprob_mismatch": "Give the sampler and the trainer the same precision, template and "
    "weights, or turn on importance sampling.",
}


class Event(Result):
    """Something that happened in a training. Its text can hold the model's: escape it."""

    kind: Kind
    severity: Literal["problem", "note"]
    """A problem is what a researcher would act on."""
    metric: str
    onset_step: int
    before: float | None
    """None if it was so from the first step."""
    after: float
    sentence: str
    advice: str
    episode_count: int
    episodes: tuple[int, ...]
    """Examples."""
    sql: str | None
    """Lists all its episodes. None if the run has none at these steps."""
    episode_ids: Integers = Field(exclude=True, repr=False)


class Unchecked(Result):
    """Kinds of event that could not be looked for, or with no kinds a limit of every check."""

    kinds: tuple[Kind, ...]
    reason: str


class SmoothCurve(Result):
    """A metric's means over windows of equally many steps."""

    metric: str
    steps: tuple[int, ...]
    """The last of each window."""
    values: tuple[float, ...]
    no_verdict_count: int = 0
    """The episodes that it leaves out, since a judge gave no verdict on them."""


class Diagnosis(Result):
    run_id: str
    label: str
    status: str
    first_step: int | None
    last_step: int | None
    episode_count: int
    events: tuple[Event, ...]
    """In order of onset."""
    patterns: tuple[Pattern, ...]
    not_checked: tuple[Unchecked, ...]
    curves: tuple[SmoothCurve, ...]
    best_checkpoint: BestCheckpoint | None = None
    warnings: tuple[str, ...] = ()

    @property
    def problems(self) -> tuple[Event, ...]:
        return tuple(event for event in self.events if event.severity == "problem")

    @property
    def checked_kinds(self) -> tuple[Kind, ...]:
        unchecked = {kind for one in self.not_checked for kind in one.kinds}
        return tuple(kind for kind in KINDS if kind not in unchecked)


def diagnose(
    run: Run,
    table: EpisodeTable,
    metrics: Sequence[Metric],
    scan: Scan | None,
    list_episodes: Callable[[Integers], str],
) -> Diagnosis:
    """`table` has the run's episodes and its checkpoints'. `list_episodes` writes SQL for ids.

    Without a scan no text is read, so patterns and final answers are not looked at.
    """
    training, limits = _training(table, metrics)
    training = replace(training, has_ended=run.status != "running")
    if isinstance(restart := run.provenance.get(RESTARTED_AT), int):
        limits.append(
            f"The log starts over at step {restart}: only a step's last attempt is checked."
        )
    if scan and training.episodes is not None:
        answers = _final_answers(scan, training.episodes)
        training = replace(training, answers=[answers, *training.answers])
    results = check_training(training)
    found = [one for one in results if isinstance(one, Found)]
    patterns = _rewarded_patterns(scan, found) if scan else []
    events = [_event(one, training.episodes, list_episodes) for one in found + patterns]
    if not patterns and (reason := _why_no_patterns(scan, training)):
        results.append(NotChecked(("rewarded_pattern",), reason))

    reasons: dict[str, list[Kind]] = defaultdict(list)
    for one in results:
        if isinstance(one, NotChecked):
            reasons[one.reason] += one.kinds
    shown = _main_curves(training)
    return Diagnosis(
        run_id=run.run_id,
        label=run.name,
        status=run.status,
        first_step=min((int(one.steps[0]) for one in shown), default=None),
        last_step=max((int(one.steps[-1]) for one in shown), default=None),
        episode_count=len(table.ids),
        events=tuple(sorted(events, key=lambda one: (one.onset_step, KINDS.index(one.kind)))),
        patterns=scan.patterns if scan else (),
        not_checked=(
            *(Unchecked(kinds=tuple(kinds), reason=reason) for reason, kinds in reasons.items()),
            *(Unchecked(kinds=(), reason=reason) for reason in limits),
        ),
        curves=tuple(_smooth(one, training.episodes) for one in shown),
    )


def _training(table: EpisodeTable, metrics: Sequence[Metric]) -> tuple[TrainingCurves, list[str]]:
    """The curves of the rollouts that were trained on, or else of the largest other series."""
    limits, log = [], curves.read_log(metrics)
    is_held_out = np.array([one.is_held_out for one in table.series], dtype=np.bool_)
    timed = table.take(~np.isnan(table.step))
    trained = timed.take(~is_held_out[timed.series_codes])
    others = [part for _, part in timed.take(is_held_out[timed.series_codes]).by_series()]
    others.sort(key=lambda part: -len(part.ids))
    training = TrainingCurves(ALPHA, {}, [], {})
    if trained.ids.size:
        trained, restart = _last_attempt(trained)
        training = curves.of_episodes(trained, ALPHA)
        limits += restart
    elif others and names.REWARD not in log:
        training = curves.of_episodes(others.pop(0), ALPHA, is_trained=False)
    held_out = [(curve, part) for part in others for curve in curves.outcome_curves(part)[:1]]
    if without_step := len(table.ids) - len(timed.ids):
        limits.append(f"No training step is known for {plural(without_step, 'episode')}.")
    if errors := int(timed.errored.sum()):
        limits.append(f"The curves leave out {plural(errors, 'episode')} that errored.")
    return curves.with_log(replace(training, held_out=list(held_out)), log), limits


def _last_attempt(table: EpisodeTable) -> tuple[EpisodeTable, list[str]]:
    """Where the steps start over, as after a resume, the later rollouts replace the earlier."""
    order = np.argsort(table.ids)
    steps = table.step[order]
    restarts = np.flatnonzero(np.diff(steps) < 0) + 1
    # Rollouts that are stored out of order, by task or as they finish, go back all the time.
    if not 0 < len(restarts) <= _MOST_RESTARTS or any(
        len(np.unique(part)) < 3 for part in np.split(steps, restarts)
    ):
        return table, []
    kept = np.ones(len(steps), dtype=np.bool_)
    for at in restarts:
        if np.isin(steps[at], steps[:at]):
            kept[:at] &= steps[:at] < steps[at]
    if kept.all():
        return table, []
    reason = (
        f"The steps start over at step {steps[restarts[-1]]:.0f}, so the curves leave out "
        f"{plural(int(np.sum(~kept)), 'earlier rollout')}."
    )
    return table.take(np.sort(order[kept])), [reason]


def _final_answers(scan: Scan, table: EpisodeTable) -> Answers:
    texts: dict[str, int] = {}
    answers = dict(zip(scan.episode_ids.tolist(), scan.final_answers, strict=True))
    codes = [
        texts.setdefault(answer, len(texts)) if (answer := answers.get(at)) else NO_ANSWER
        for at in table.ids.tolist()
    ]
    return Answers("final answer", np.array(codes, dtype=np.int64), list(texts))


def _rewarded_patterns(scan: Scan, found: Sequence[Found]) -> list[Found]:
    """The first spreading pattern that the reward favours: a problem if it comes with harm."""
    has_fallen = any(one.kind == "outcome_falls" and one.is_problem for one in found)
    events = []
    for pattern in scan.patterns:
        if pattern.onset_step is None or pattern.kind == "length" or not scan.is_spreading(pattern):
            continue
        fails = (pattern.success_with or 0) < (pattern.success_without or 0) - 0.1
        onset, last = pattern.onset_step, scan.steps[-1]
        change = Change(scan.steps[0], onset, onset, last, pattern.rate_before, pattern.rate_after)
        sentence = f"{pattern.name(80)} {'; '.join([pattern.change, *pattern.effects])}."
        one = Found("rewarded_pattern", fails or has_fallen, "pattern_share", change, sentence)
        events.append(one._replace(episodes=pattern.episode_ids, sql=pattern.sql))
    return sorted(events, key=lambda event: not event.is_problem)[:1]


def _why_no_patterns(scan: Scan | None, training: TrainingCurves) -> str | None:
    if training.episodes is None:
        return "The run has no rollouts with a reply or an action."
    if scan is None:
        return "The model's text was not read: 'rollbook diagnose' reads it."
    if not (scan.skipped or training.terms or training.episodes.has_group.any()):
        return "With no groups and no reward terms, what the reward favours is not known."
    return scan.skipped


def _event(
    found: Found, table: EpisodeTable | None, list_episodes: Callable[[Integers], str]
) -> Event:
    change, ids = found.change, found.episodes
    if ids is None or not ids.size:
        ids = np.zeros(0, dtype=np.int64)
        ids = ids if table is None else table.ids[table.between(change.first, change.last)]
    examples = (
        ids[np.unique(np.linspace(0, len(ids) - 1, _EXAMPLES).astype(int))] if ids.size else ids
    )
    return Event(
        kind=found.kind,
        severity="problem" if found.is_problem else "note",
        metric=found.metric,
        onset_step=change.onset,
        before=change.before,
        after=change.after,
        sentence=found.sentence,
        advice=_ADVICE[found.kind],
        episode_count=len(ids),
        episodes=tuple(examples.tolist()),
        sql=found.sql or (list_episodes(ids) if ids.size else None),
        episode_ids=ids,
    )


def _main_curves(training: TrainingCurves) -> list[Curve]:
    own = (names.REWARD, names.LENGTH, names.TRUNCATION, names.NO_SIGNAL, names.ENTROPY, names.KL)
    found = [
        *training.outcomes,
        *(replace(one, metric=f"held-out {one.metric}") for one, _ in training.held_out[:1]),
        *(training.curves.get(name) for name in (*own, names.GRAD_NORM)),
        *list(training.terms.values())[: _MOST_OF_A_KIND if len(training.terms) > 1 else 0],
    ]
    if (table := training.episodes) is not None:
        outcomes = list(table.outcomes.items())[-_MOST_OF_A_KIND:]  # annotations come last
        found += [Curve.of_episodes(name, values, table) for name, values in outcomes]
    return list({one.metric: one for one in found if one and one.metric != "reward_std"}.values())


def _smooth(curve: Curve, table: EpisodeTable | None) -> SmoothCurve:
    # Few groups or logged steps make a noisy point, so a window has several where it can.
    size = max(-(-len(curve) // _POINTS), min(int(8 / curve.counts.mean()), len(curve) // 4), 1)
    ends = [curve.steps[part][[0, -1]].tolist() for part in split_evenly(len(curve), size)]
    values = tuple(curve.mean(first, last) for first, last in ends)
    metric, missing = curve.metric, 0
    if table and (review := table.reviews.get(metric)) and review.label_count:
        rate_at, step = corrected_curve(review, table.task_codes, table.step), table.step
        rates = (rate_at(np.flatnonzero((step >= first) & (step <= last))) for first, last in ends)
        metric, values = f"{metric}, corrected", tuple(one.value or 0.0 for one in rates)
    elif table:
        missing = int(np.sum(table.no_verdicts.get(metric, 0)))
        metric += ", by the judge" if metric in table.judged else ""
    steps = tuple(last for _, last in ends)
    return SmoothCurve(metric=metric, steps=steps, values=values, no_verdict_count=missing)
