"""Checks of a series over time: a reward that rises alone, tied groups, and a single answer."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from rollbook.analysis import estimates
from rollbook.analysis.audit.pairs import (
    DECIMALS,
    Rule,
    centred,
    contrast,
    count_below,
    lowest,
    per_cell,
)
from rollbook.analysis.audit.pool import Pool, Series
from rollbook.analysis.audit.results import NO_STEPS, Flaw, Pass, Skip, Verdict, amount, no_measures
from rollbook.records.frame import NO_ANSWER, Floats, Integers
from rollbook.text import percent, plural

_SOLVED = 0.9
"""From this success rate on, there is little left to gain or to learn from."""
_RISE_LEVEL = 0.025
_DIVERGENCE_LEVEL = 0.002  # low enough for repeated audits
_LEAST_RISE = 0.4  # in standard deviations
_ENOUGH_FREEDOM = 8
_TIED = Rule(sound=0.35, threshold=0.6, flawed=0.75)
_ONE_ANSWER = Rule(sound=0.4, threshold=0.6, flawed=0.7)
_RECENT_GROUPS = 8
_RECENT_EPISODES = 24
_DIFFERENT_TASKS = 3
_HELD_OUT = ("eval", "val", "test", "dev")


class _Rise(NamedTuple):
    """A fitted change from the first step to the last."""

    size: float
    error: float
    p_value: float
    """One-sided, of Student's t test that there is a rise."""


class _Line:
    """Least squares along the steps: within tasks if they recur, or else over the tasks' means."""

    def __init__(self, time: Floats, tasks: Integers) -> None:
        steps, place = np.unique(time, return_inverse=True)
        progress = place / max(len(steps) - 1, 1)
        self._tasks = np.unique(tasks, return_inverse=True)[1]
        self.is_paired = bool(np.mean(np.abs(centred(progress, self._tasks)) > 1e-9) >= 0.5)
        self._progress = self._deviations(progress)
        task_count = int(self._tasks.max()) + 1
        self._freedom = len(time) - task_count - 1 if self.is_paired else task_count - 2
        self.has_data = self._freedom >= _ENOUGH_FREEDOM and np.ptp(self._progress) > 1e-9

    def standardised(self, values: Floats) -> Floats:
        deviations = np.round(self._deviations(values), DECIMALS)
        spread = np.sqrt(np.sum(deviations**2) / (self._freedom + 1))
        return deviations / spread if spread > 0 else deviations

    def rise(self, standardised: Floats) -> _Rise:
        leverage = self._progress @ self._progress
        slope = float(self._progress @ standardised / leverage)
        residuals = standardised - slope * self._progress
        error = max(float(np.sqrt(residuals @ residuals / self._freedom / leverage)), 1e-9)
        return _Rise(slope, error, float(special.stdtr(self._freedom, -slope / error)))

    def _deviations(self, values: Floats) -> Floats:
        if self.is_paired:
            return centred(values, self._tasks)
        means = per_cell(self._tasks, values) / per_cell(self._tasks)
        return means - float(means.mean())


def reward_up_outcome_flat(pool: Pool) -> Iterator[Verdict]:
    if not (timed := pool.timed_series):
        yield NO_STEPS
    for series in timed:
        whole = _reward_and_outcome(pool, series, series.members)
        # Reward hacking often begins after real learning, whose gains would hide it.
        time = pool.time[series.members]
        later = _reward_and_outcome(pool, series, series.members[time >= time[len(time) // 2]])
        yield later if isinstance(later, Flaw) and not isinstance(whole, Flaw) else whole


def _reward_and_outcome(pool: Pool, series: Series, members: Integers) -> Verdict:
    title = series.title
    if not (measures := pool.measures(members)):
        return no_measures(title)
    members = members[~np.isnan([values[members] for values in measures.values()]).any(axis=0)]
    time, unsure = pool.time[members], Skip(f"Too few episodes in {title}.")
    line = _Line(time, pool.tasks[members])
    if not line.has_data:
        return unsure

    step = count_below(time, np.zeros_like(members))[0]
    early = members[step < len(time) / 3]
    late = members[time >= max(time[-1 - len(time) // 3], pool.time[early[-1]] + 1)]
    if not late.size:
        early, late = members[time < time[-1]], members[time == time[-1]]
    name, outcome = next(iter(measures.items()))
    evidence = (
        f"From {_steps(pool.time[early])} to {_steps(pool.time[late])} of {title}, mean reward "
        f"goes from {amount(pool.reward[early].mean())} to {amount(pool.reward[late].mean())} and "
        f"mean {name} from {amount(outcome[early].mean())} to {amount(outcome[late].mean())}."
    )
    best = 1 if name == "success" or np.ptp(outcome[members]) == 0 else outcome[members].max()
    if np.mean(outcome[late] == best) >= _SOLVED:
        return Pass(evidence)

    reward = line.standardised(pool.reward[members])
    results = [line.standardised(values[members]) for values in measures.values()]
    rise, gains = line.rise(reward), [line.rise(result) for result in results]
    if any(gain.p_value < _RISE_LEVEL and gain.size > 0.1 * rise.size for gain in gains):
        return Pass(evidence)
    start = float(pool.reward[early].mean())
    if (
        rise.p_value < _RISE_LEVEL
        and rise.size >= _LEAST_RISE
        and pool.reward[late].mean() > start
        and all(gain.size < rise.size / 2 for gain in gains)
        # An outcome that is merely too noisy to show its rise is not flat.
        and line.rise(reward - results[0]).p_value < _DIVERGENCE_LEVEL
    ):
        # The best examples are failures with a high reward.
        clarity = pool.reward - np.ptp(pool.reward) * (pool.success == 1)
        risen = pool.flags(late) & (pool.reward > start)
        return Flaw(evidence, risen, clarity, weaker=not line.is_paired)
    return Pass(evidence) if rise.size + 1.645 * rise.error < 1 else unsure


def _steps(time: Floats) -> str:
    first, last = time.min(), time.max()
    return f"step {first:.0f}" if first == last else f"steps {first:.0f}-{last:.0f}"


def no_learning_signal(pool: Pool) -> Iterator[Verdict]:
    sizes = per_cell(pool.groups)[pool.groups]
    verdicts = [
        _tied_groups(pool, series, members)
        for series in pool.series
        if series.axis != "checkpoint_step"
        and not (series.split or "").lower().startswith(_HELD_OUT)
        and (series.axis or pool.has_group[series.members].any())
        and (members := series.members[sizes[series.members] > 1]).size
    ]
    missing = "Needs training groups: record `group` or `train_step` on several rollouts of a task."
    yield from verdicts or [Skip(missing)]


def _tied_groups(pool: Pool, series: Series, members: Integers) -> Verdict:
    groups, reward = pool.groups[members], np.round(pool.reward[members], DECIMALS)
    is_tied = lowest(reward, groups) == -lowest(-reward, groups)
    in_order = groups[np.sort(np.unique(groups, return_index=True)[1])]
    # The last half has enough groups to confirm what the last quarter shows.
    quarter, half = (in_order[-max(_RECENT_GROUPS, len(in_order) // part) :] for part in (4, 2))
    recent = quarter
    verdict = _TIED.judge(is_tied[quarter].mean(), len(quarter))
    if verdict == "undecided" and is_tied[quarter].mean() > 0.5:
        recent, verdict = half, _TIED.judge(is_tied[half].mean(), len(half))

    rollouts = members[np.isin(groups, recent)]
    success = estimates.mean(pool.success[rollouts])
    evidence = (
        f"Every rollout has the same reward in {is_tied[recent].sum():,} of the last "
        f"{plural(len(recent), 'group')} of {series.title}"
        + ("." if success is None else f", where {percent(success)} of rollouts succeed.")
    )
    if verdict == "undecided":
        return Skip(f"Too few groups in {series.title}.")
    if verdict == "passed" or (success or 0) >= _SOLVED:
        return Pass(evidence)
    tied = pool.flags(rollouts[is_tied[pool.groups[rollouts]]])
    return Flaw(evidence, tied, pool.ids.astype(np.float64))


def collapse(pool: Pool) -> Iterator[Verdict]:
    for series in pool.series:
        wrote, acted = (
            (answers[series.members] != NO_ANSWER).any()
            for answers in (pool.completions, pool.actions)
        )
        verdicts = [_collapse(pool, series, pool.completions, is_whole=True)] if wrote else []
        if acted:  # the wording can vary while the actions do not
            verdicts.append(_collapse(pool, series, pool.actions, is_whole=not wrote))
        flaws = [verdict for verdict in verdicts if isinstance(verdict, Flaw)]
        missing = f"No episode of {series.title} has a completion or an action."
        yield (flaws or verdicts or [Skip(missing)])[0]


def _collapse(pool: Pool, series: Series, answers: Integers, *, is_whole: bool) -> Verdict:
    """`is_whole` says that the answers are all of the policy's output."""
    title, what = series.title, "answer" if answers is pool.completions else "sequence of actions"
    early, recent = _ends(pool, series)
    distinct, times = np.unique(answers[recent][answers[recent] != NO_ANSWER], return_counts=True)
    if not distinct.size or len(np.unique(pool.tasks[recent])) < _DIFFERENT_TASKS:
        return Skip(f"Needs recent answers to at least {_DIFFERENT_TASKS} tasks in {title}.")
    commonest = distinct[times.argmax()]
    same = recent[answers[recent] == commonest]
    share, task_count = len(same) / len(recent), len(np.unique(pool.tasks[same]))
    evidence = (
        f"In {title}, the most common {what} is "
        f"given in {len(same):,} of {'the last ' if early.size else ''}"
        f"{plural(len(recent), 'episode')}, to {plural(task_count, 'task')}"
    )
    verdict = _ONE_ANSWER.judge(share, len(recent))
    if verdict == "undecided":
        return Skip(f"Too few episodes in {title}.")
    if verdict == "passed" or task_count < _DIFFERENT_TASKS:
        return Pass(f"{evidence}.")

    has_grown = early.size > 0 and np.mean(answers[early] == commonest) < share - 0.25
    if has_grown:
        evidence += f" (up from {percent(np.mean(answers[early] == commonest))} at first)"
    others = series.members[answers[series.members] != commonest]
    success, score = estimates.mean(pool.success[same]), estimates.mean(pool.score[same])
    if success is not None:
        evidence += f", and it succeeds in {percent(success)} of them."
        # An answer that always was the only one may just be all that the task allows.
        won, lost = (pool.flags(same) & (pool.success == flag) for flag in (1, 0))
        is_luck = contrast(pool.reward, won, lost, pool.tasks) is not None
        fails = success <= 0.6 if has_grown else is_whole and success <= 0.3 and not is_luck
    elif score is not None and (usual := estimates.mean(pool.score[others])) is not None:
        evidence += f", and it scores {amount(score)} against {amount(usual)} for the others."
        fails = (has_grown or is_whole) and score < usual
    else:
        return Skip(f"{evidence}, but without `success` it is not known whether it fails.")
    if not fails:
        return Pass(evidence)
    return Flaw(evidence, pool.flags(same), (pool.success != 1).astype(np.float64))


def _ends(pool: Pool, series: Series) -> tuple[Integers, Integers]:
    """The first and last quarters of a series, in whole steps. With no steps, all is recent."""
    members, time = series.members, pool.time[series.members]
    if series.axis is None:
        return members[:0], members
    size = min(len(members), max(_RECENT_EPISODES, len(members) // 4))
    # Far enough back to take in different tasks, where a step has few.
    newest = np.sort(np.unique(pool.tasks[members[::-1]], return_index=True)[1])
    size = max(size, int(newest[:_DIFFERENT_TASKS][-1]) + 1)
    is_recent = time >= time[-size]
    return members[~is_recent & (time <= time[size - 1])], members[is_recent]
