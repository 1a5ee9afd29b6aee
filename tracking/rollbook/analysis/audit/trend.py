"""The check that the outcome follows the reward upwards, over training steps or checkpoints."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from rollbook.analysis.audit import listings, wording
from rollbook.analysis.audit.pairs import DECIMALS, centred, count_below, per_cell
from rollbook.analysis.audit.pool import Pool, Series
from rollbook.analysis.audit.results import Finding, Kind, Passed, Skipped, Verdict
from rollbook.analysis.audit.wording import amount
from rollbook.store.columns import Floats, Integers

KIND: Kind = "reward_up_outcome_flat"
SOLVED = 0.9
"""From this success rate on, there is little left to gain or to learn from."""
_RISE_LEVEL = 0.025
_PARTING_LEVEL = 0.002  # low enough for repeated audits
_LEAST_RISE = 0.4  # in standard deviations
_ENOUGH_FREEDOM = 8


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
    timed = [s for s in pool.series if s.axis and np.ptp(pool.time[s.members]) > 0]
    if not timed:
        yield Skipped(KIND, "No run spans two steps: audit a training, or a row of checkpoints.")
    for series in timed:
        whole = _judge(pool, series, series.members)
        # Hacking often begins after honest learning, whose gains would hide it.
        time = pool.time[series.members]
        later = _judge(pool, series, series.members[time >= time[len(time) // 2]])
        yield later if isinstance(later, Finding) and not isinstance(whole, Finding) else whole


def _judge(pool: Pool, series: Series, members: Integers) -> Verdict:
    title = wording.title(series)
    measures = {"success": pool.success, "score": pool.score}
    measures = {name: v for name, v in measures.items() if np.isnan(v[members]).mean() < 0.5}
    if not measures:
        return Skipped(KIND, f"Most episodes of {title} have no `success` or `score`.")
    members = members[~np.isnan([values[members] for values in measures.values()]).any(axis=0)]
    time, unsure = pool.time[members], Skipped(KIND, f"Too few episodes of {title} to tell.")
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
    if np.mean(outcome[late] == best) >= SOLVED:
        return Passed(KIND, evidence)

    reward = line.standardised(pool.reward[members])
    results = [line.standardised(values[members]) for values in measures.values()]
    rise, gains = line.rise(reward), [line.rise(result) for result in results]
    if any(gain.p_value < _RISE_LEVEL and gain.size > 0.1 * rise.size for gain in gains):
        return Passed(KIND, evidence)
    start = float(pool.reward[early].mean())
    if (
        rise.p_value < _RISE_LEVEL
        and rise.size >= _LEAST_RISE
        and pool.reward[late].mean() > start
        and all(gain.size < rise.size / 2 for gain in gains)
        # An outcome that is merely too noisy to show its rise is not flat.
        and line.rise(reward - results[0]).p_value < _PARTING_LEVEL
    ):
        # Well paid for little: failures first.
        clarity = pool.reward - np.ptp(pool.reward) * (pool.success == 1)
        examples = pool.examples(clarity, pool.flags(late) & (pool.reward > start))
        sql = listings.late(series, pool.time[late[0]], start)
        return Finding(KIND, evidence, examples, sql, weaker=not line.is_paired)
    return Passed(KIND, evidence) if rise.size + 1.645 * rise.error < 1 else unsure


def _steps(time: Floats) -> str:
    first, last = time.min(), time.max()
    return f"step {first:.0f}" if first == last else f"steps {first:.0f}-{last:.0f}"
