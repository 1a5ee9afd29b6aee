"""Finding when a metric changed along a training. `diagnose`, `audit` and `scan` all do it here.

Every test's threshold depends on the step that it ends at, and not on the length of the run. So
looking again after every step adds few false alarms, and an onset stays put as the run grows.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from rollbook.analysis.episode_table import LARGEST, EpisodeTable
from rollbook.analysis.pairs import centred, per_cell
from rollbook.records.frame import Flags, Floats, Integers

IsLarge = Callable[[Floats, Floats], Flags]
"""Given means before and after, says which changes are large enough to matter."""

_FEW_STEPS = 12
"""With fewer steps, the noise is measured between the groups of a step."""
_LEAST_STEPS, _LEAST_GROUPS, _LEAST_FREEDOM = 3, 4, 6
"""`_LEAST_STEPS` and `_LEAST_GROUPS` apply to each side of a change."""
_MOST_INFLATION = 3.0
_LASTING_STEPS = 5


class Change(NamedTuple):
    """The mean was `before` from `start` until `onset`, and `after` from `first` to `last`."""

    start: int
    onset: int
    first: int
    last: int
    before: float | None
    """None if the metric was at `after` from the first step."""
    after: float
    recovered: int | None = None
    """The step from which it was back near `before`."""


@dataclass(frozen=True)
class Curve:
    """A metric's mean at each step where it is finite, in order of step."""

    metric: str
    steps: Integers
    values: Floats
    counts: Floats
    """The groups behind each value; 1 for a logged one."""
    variances: Floats | None = None
    """The variance of each value, if the steps are few or all have the same tasks. Otherwise the
    noise is measured from step to step, since a whole batch can be hard."""
    freedom: float = 0.0
    """The degrees of freedom of `variances`."""
    spread: float | None = None
    """The standard deviation of single episodes."""

    @classmethod
    def of_log(cls, metric: str, steps: Integers, values: Floats) -> Self:
        known = np.abs(values) < LARGEST
        return cls(metric, steps[known], values[known], np.ones(known.sum()))

    @classmethod
    def of_episodes(cls, metric: str, values: Floats | Flags, table: EpisodeTable) -> Self:
        """A curve whose independent unit is the group, or without groups one task at one step."""
        known = (np.abs(values) < LARGEST) & ~np.isnan(table.step)
        values = values[known].astype(np.float64)
        _, first, groups, sizes = np.unique(table.group_codes[known], True, True, True)
        means = per_cell(groups, values) / sizes
        steps, at, counts = np.unique(table.step[known][first], False, True, True)
        tasks = np.unique(table.task_codes[known][first], return_inverse=True)[1]
        curve = cls(
            metric, steps.astype(np.int64), per_cell(at, means) / counts, counts.astype(float)
        )
        if len(steps) < 2:
            return curve
        curve = replace(curve, spread=float(values.std()))
        task_count = int(tasks.max()) + 1
        is_paired = len(np.unique(tasks * len(steps) + at)) >= 0.9 * task_count * len(steps)
        residuals, freedom = centred(means, at), len(means) - len(steps)
        if is_paired:
            residuals, freedom = centred(residuals, tasks), freedom - task_count + 1
        if freedom < _LEAST_FREEDOM or (len(steps) >= _FEW_STEPS and not is_paired):
            return curve
        own = per_cell(at, residuals**2) / counts * len(means) / freedom
        least = float(np.average(own, weights=counts))
        if np.all((values == 0) | (values == 1)):  # groups can agree by chance
            least = max(least, float(values.var() * np.mean(1 / sizes)) / 2)
        return replace(curve, variances=np.maximum(own, least) / counts, freedom=freedom)

    def __len__(self) -> int:
        return len(self.steps)

    def since(self, step: int) -> Self:
        kept = self.steps >= step
        return replace(
            self,
            steps=self.steps[kept],
            values=self.values[kept],
            counts=self.counts[kept],
            variances=None if self.variances is None else self.variances[kept],
        )

    def mean(self, first: float = -np.inf, last: float = np.inf) -> float:
        """The mean from step `first` to step `last`, or NaN if the curve has no step there."""
        kept = (self.steps >= first) & (self.steps <= last)
        if not kept.any():
            return np.nan
        return float(np.average(self.values[kept], weights=self.counts[kept]))

    @property
    def recent(self) -> float:
        """The mean of the last tenth of the steps."""
        return self.mean(self.steps[-max(len(self) // 10, 1)])

    @property
    def is_testable(self) -> bool:
        if self.variances is None:
            return len(self) >= _LEAST_FREEDOM + 2
        return len(self) > 1 and self.counts.sum() >= 2 * _LEAST_GROUPS

    def gain(self, start: int, onset: int, since: int | None = None) -> tuple[float, float]:
        """The mean from `since` on less that from `start` until `onset`, and its standard error."""
        a, b, c = np.searchsorted(self.steps, [start, onset, onset if since is None else since])
        if a == b or c == len(self) or not self.is_testable:
            return 0.0, np.inf
        early, late = np.array([[a], [b]]), np.array([[c], [len(self)]])
        shift = self._means(late) - self._means(early)
        return float(shift[0]), float(np.sqrt(self._variance(early, late)[0]))

    def least_visible(self, alpha: float) -> float:
        """The size of the smallest change half way along that would be found."""
        error = self.gain(self.steps[0], self.steps[len(self) // 2])[1]
        return float(error * self._critical(len(self), alpha)) if self.is_testable else np.inf

    # A window is a pair of positions: its first, and the one after its last.

    @cached_property
    def _sums(self) -> Floats:
        deviations = self.values - self.values[0]
        moves = np.diff(self.values, prepend=self.values[0]) ** 2
        variances = np.zeros(len(self)) if self.variances is None else self.variances
        rows = np.array([deviations, deviations**2, moves, variances, self.counts])
        return np.pad(np.cumsum(rows, axis=1), ((0, 0), (1, 0)))

    def _means(self, windows: Integers) -> Floats:
        total = self._sums[0, windows[1]] - self._sums[0, windows[0]]
        return np.asarray(self.values[0] + total / (windows[1] - windows[0]))

    @cached_property
    def _noise(self) -> Floats:
        """The noise variance at each position, by von Neumann's successive differences: the larger
        of the estimate so far and the overall one. The largest difference is left out, since it may
        be a real change."""
        moves = np.diff(self.values, prepend=self.values[0]) ** 2
        kept = np.maximum(np.arange(len(self)) - 1, 1)
        so_far = (np.cumsum(moves) - np.maximum.accumulate(moves)) / (2 * kept)
        return np.asarray(np.maximum(so_far, so_far[-1]))

    def _variance(self, early: Integers, late: Integers) -> Floats:
        """The variance of the difference between two windows' means."""
        m, n = early[1] - early[0], late[1] - late[0]
        one, two = (self._sums[:, stop] - self._sums[:, start] for start, stop in (early, late))
        rounding = (1e-6 * np.abs(self.values).max()) ** 2 + 1e-300
        if self.variances is not None:
            return np.asarray(one[3] / m**2 + two[3] / n**2 + rounding)
        first = np.maximum(one[1] - one[0] ** 2 / m, 0)
        second = np.maximum(two[1] - two[0] ** 2 / n, 0)
        student = (first + second) / np.maximum(m + n - 2, 1) * (1 / m + 1 / n)
        welch = first / np.maximum(m * (m - 1), 1) + second / np.maximum(n * (n - 1), 1)
        # A curve that wanders has fewer independent values than steps (Durbin and Watson).
        moves = sum(self._sums[2, stop] - self._sums[2, start + 1] for start, stop in (early, late))
        inflation = np.clip(4 * (first + second) / (moves + rounding) - 1, 1, _MOST_INFLATION)
        local = np.maximum(student, welch) * inflation
        return np.asarray(np.maximum(local, self._noise[late[1] - 1] * (1 / m + 1 / n)) + rounding)

    def _critical(self, stop: Any, alpha: float) -> Any:
        """The t statistic that a window ending at `stop` must exceed.

        A later window needs a higher one, since more tests have been made by then.
        """
        freedom = len(self) - 2 if self.variances is None else self.freedom
        return -scipy.special.stdtrit(freedom, alpha / (np.square(stop) + 100))

    def _strength(self, early: Integers, late: Integers) -> Floats:
        """The t statistic, lowered where values near a bound make a short window's mean skewed."""
        m, n = early[1] - early[0], late[1] - late[0]
        before, after = self._means(early), self._means(late)
        low, span = self.values.min(), np.ptp(self.values)
        p, q = (before - low) / span, (after - low) / span
        share = (m * p + n * q) / (m + n)
        pearson = m * n / (m + n) * (q - p) ** 2 / np.maximum(share * (1 - share), 1e-12)
        skew = np.clip(deviance(p, q, m, n) / np.maximum(pearson, 1e-12), 0, 1)
        return np.asarray(np.abs(after - before) * np.sqrt(skew / self._variance(early, late)))

    @cached_property
    def _windows(self) -> list[Integers]:
        """For each of a geometric series of sizes, its overlapping windows in order."""
        sizes = {round(2 ** (power / 2)) for power in range(2 * len(self).bit_length())}
        least = _LEAST_STEPS if self.variances is None else 1
        found = []
        for size in sorted(size for size in sizes if least <= size < len(self)):
            starts = np.union1d(np.arange(0, len(self) - size, -(-size // 4)), len(self) - size)
            if self.variances is not None:
                groups = self._sums[4, starts + size] - self._sums[4, starts]
                starts = starts[groups >= _LEAST_GROUPS]
            if starts.size:
                found.append(np.array([starts, starts + size]))
        return found

    def _first_change(self, sign: int, is_large: IsLarge, alpha: float) -> Change | None:
        """Find the first change, by testing each window against the most extreme earlier ones."""
        if not (self.is_testable and self._windows and np.ptp(self.values) > 0):
            return None
        every = np.concatenate(self._windows, axis=1)
        afters = self._means(every)
        alarms: list[tuple[int, float, int]] = []
        for windows in self._windows:
            befores = self._means(windows)
            is_record = sign * befores <= np.minimum.accumulate(sign * befores)
            records = np.maximum.accumulate(np.where(is_record, np.arange(len(befores)), 0))
            latest = np.searchsorted(windows[1], every[0], side="right") - 1
            chosen = records[latest]
            tested = (latest >= 0) & (sign * (afters - befores[chosen]) > 0)
            if (tested := tested & is_large(befores[chosen], afters)).any():
                early, late = windows[:, chosen[tested]], every[:, tested]
                strength = self._strength(early, late)
                passes = strength > self._critical(0, alpha)
                passes[passes] = strength[passes] > self._critical(late[1, passes], alpha)
                alarms += zip(late[1, passes], -strength[passes], early[0, passes], strict=True)
        if not alarms:
            return None
        stop, _, start = min(alarms)
        # Only the first alarm and a little more date the change, so later steps cannot move it.
        span = self.values[start : stop + (stop - start) // 4]
        onset = start + _onset(sign * span, stop - start - 1)
        first, last = self.steps[[onset, stop - 1]].tolist()
        before = self.mean(self.steps[start], first - 1)
        return Change(int(self.steps[start]), first, first, last, before, self.mean(first, last))

    def _at_its_clearest(self, change: Change, sign: int) -> Change:
        """Choose the windows before and after the onset that give the largest standardised
        shift."""
        end = np.inf if change.recovered is None else change.recovered
        start, onset, stop = np.searchsorted(self.steps, [change.start, change.onset, end])
        every = np.concatenate([[[onset], [stop]], *self._windows], axis=1)
        late = every[:, (every[0] >= onset) & (every[1] <= stop)]
        shifts = sign * (self._means(late) - self._means(np.array([[start], [onset]])))
        other = max(onset - start, len(self) / 4) / 2
        best = late[:, [np.argmax(shifts / np.sqrt(1 / (late[1] - late[0]) + 1 / other))]]
        if self.variances is None:
            start = min(start, max(onset - _LEAST_STEPS, 0))
        early = np.array([np.arange(start + 1), np.full(start + 1, onset)])
        shifts = sign * (self._means(best) - self._means(early))
        start = np.argmax(shifts / np.sqrt(1 / (onset - early[0]) + 1 / np.ptp(best)))
        start, first, last = self.steps[[start, best[0, 0], best[1, 0] - 1]].tolist()
        before, after = self.mean(start, change.onset - 1), self.mean(first, last)
        return change._replace(start=start, first=first, last=last, before=before, after=after)


def _onset(values: Floats, latest: int) -> int:
    """Where values begin to rise, by position `latest`: the least-squares fit of a ramp between
    two levels, of any width."""
    count, deviations = len(values), values - values.mean()
    after = np.arange(count - latest, count)  # how many values an onset leaves after it
    hinges = np.pad(np.cumsum(np.cumsum(deviations[::-1])), (1, 0))
    widths = np.unique(np.round(1.5 ** np.arange(2 * count.bit_length()))).astype(int)[:, None]
    level, rising = np.maximum(after - widths, 0), np.minimum(after, widths)
    total = level + rising * (rising + 1) / (2 * widths)
    squares = level + rising * (rising + 1) * (2 * rising + 1) / (6 * widths**2)
    fits = (hinges[after] - hinges[level]) / widths / np.sqrt(squares - total**2 / count)
    noise = (deviations @ deviations - fits[0].max() ** 2) / count
    # A ramp has one more parameter than a step, and pays for it as Akaike's criterion asks.
    is_ramp = fits.max() ** 2 > fits[0].max() ** 2 + 2 * noise
    onset = int(count - after[np.argmax(fits.max(axis=0) if is_ramp else fits[0])])
    onset += int(np.argmax(values[onset : latest + 1] > values[:onset].mean()))
    # A slow start belongs to the rise, if its values are all above the many before them.
    lowest_since = np.minimum.accumulate(values[onset:0:-1])[::-1]
    starts = np.flatnonzero(lowest_since > np.maximum.accumulate(values[:onset])) + 1
    return int(min(starts[starts >= max(2 * onset / 3, _LASTING_STEPS)], default=onset))


def find_changes(curve: Curve, sign: int, is_large: IsLarge, alpha: float) -> Iterator[Change]:
    """The rises (`sign` 1) or falls (-1), in order. Each but the last is followed by a recovery.

    `alpha` is about the chance of finding any in a curve of pure noise.
    """
    while change := curve._first_change(sign, is_large, alpha):
        change = curve._at_its_clearest(change, sign)
        recovery = curve.since(change.onset)._first_change(-sign, _is_back(change, sign), alpha)
        if recovery is None:
            yield _if_back_lately(curve, change, sign)
            return
        yield curve._at_its_clearest(change._replace(recovered=recovery.onset), sign)
        curve = curve.since(recovery.onset)


def find_change(curve: Curve, sign: int, is_large: IsLarge, alpha: float) -> Change | None:
    """The change that still lasts, or else the largest of those that recovered."""
    return max(
        find_changes(curve, sign, is_large, alpha),
        key=lambda one: (one.recovered is None, abs(one.after - (one.before or 0))),
        default=None,
    )


def _if_back_lately(curve: Curve, change: Change, sign: int) -> Change:
    """Mark the change as recovered if the latest steps are back, even if not yet significantly."""
    since, is_back = curve.since(change.last + 1), _is_back(change, sign)
    if len(since) < _LEAST_STEPS:
        return change
    means = np.array([since.mean(), curve.recent])
    is_over = is_back(np.array(change.after), means).all()
    return change._replace(recovered=int(since.steps[0])) if is_over else change


def _is_back(change: Change, sign: int) -> IsLarge:
    shift = abs(change.after - (before := change.before or 0))
    return lambda low, back: (sign * (back - before) < shift / 4) & (abs(back - low) > shift / 2)


def find_high_share(curve: Curve, least: float, usual: float, alpha: float) -> Change | None:
    """The step since which a share has been `least` or more, and significantly above `usual`."""

    def last_stretch(level: float) -> int:  # Page's CUSUM, from the end
        return int(np.argmax(np.cumsum((curve.counts * (curve.values - level))[::-1])[::-1]))

    if not len(curve):
        return None
    onset = last_stretch(least)
    late = curve.since(curve.steps[onset])
    share, dispersion = min(late.mean(), 1.0), 1.0
    if np.all(curve.counts == 1) and 0 < curve.mean() < 1 and len(curve) > 2:
        # A logged share stands for an unknown number of groups, which its noise reveals.
        dispersion = float(np.clip(curve._noise[-1] / (curve.mean() * (1 - curve.mean())), 0.25, 1))
    divergence = scipy.special.rel_entr([share, 1 - share], [usual, 1 - usual]).sum()
    evidence = late.counts.sum() * divergence
    if (
        share < least
        or len(late) < min(_LASTING_STEPS, max(len(curve) // 4, 1))
        or late.mean(late.steps[-max(len(late) // 4, 1)]) < usual
        or 2 * evidence / dispersion < scipy.special.ndtri(alpha / (len(curve) + 100)) ** 2
    ):
        return None
    if onset:
        before = curve.mean(last=curve.steps[onset] - 1)
        onset = 0 if before > (least + usual) / 2 else last_stretch((before + share) / 2)
    return _until_the_end(curve, onset)


def find_streak(curve: Curve, holds: Flags, alpha: float) -> Change | None:
    """The step since which something has held at every step, for too long to be chance."""
    if not (len(curve) and holds[-1]):
        return None
    onset = 0 if holds.mean() >= 0.98 else int(np.flatnonzero(~holds)[-1]) + 1
    chance, length = (holds[:onset].sum() + 3) / (onset + 4), float(len(curve) - onset)
    if not onset:  # a step with many groups, or a logged mean of many steps, counts as up to four
        is_logged = curve.spread is None and len(curve) > 1
        worth = np.gradient(curve.steps) if is_logged else curve.counts / 8
        length = float(np.clip(worth, 1, 4).sum())
    is_long = length >= 2 * _LASTING_STEPS and chance**length < alpha / (onset + 50)
    return _until_the_end(curve, onset) if is_long else None


def _until_the_end(curve: Curve, onset: int) -> Change:
    start, first, last = curve.steps[[0, onset, -1]].tolist()
    before = curve.mean(last=first - 1) if onset else None
    return Change(start, first, first, last, before, curve.mean(first))


def deviance(before: Floats, after: Floats, early: Integers, late: Integers) -> Floats:
    """The binomial deviance that two shares of `early` and `late` units explain beyond one."""

    def entropy(share: Floats) -> Any:
        share = np.clip(share, 0, 1)
        return scipy.special.entr(share) + scipy.special.entr(1 - share)

    pooled = (early + late) * entropy((early * before + late * after) / (early + late))
    return np.asarray(2 * (pooled - early * entropy(before) - late * entropy(after)))
