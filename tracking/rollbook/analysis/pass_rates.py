"""pass@k and pass^k: the chance that any, or all, of k samples of a task succeed."""

import re
from itertools import count, takewhile
from typing import NamedTuple, Self

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.estimates import Estimate
from rollbook.records.frame import Floats, Frame, Integers

_NAME = re.compile(r"pass(@|\^|_at_|_hat_)([1-9][0-9]{0,8})")
_EVERY_K_UP_TO = 8


class PassRate(NamedTuple):
    k: int
    needs_all: bool
    """True for pass^k."""

    @classmethod
    def parse(cls, name: str) -> Self | None:
        match = _NAME.fullmatch(name)
        return cls(int(match[2]), match[1] in ("^", "_hat_")) if match else None

    @property
    def name(self) -> str:
        return f"pass{'^' if self.needs_all else '@'}{self.k}"

    @property
    def metric(self) -> str:
        """Its name in SQL and in MLflow, which allows neither sign."""
        return f"pass_{'hat' if self.needs_all else 'at'}_{self.k}"


class Samples:
    """Each task's samples and successes.

    In a training, a task counts anew at each step: samples of different policies do not mix.
    """

    def __init__(self, frame: Frame, tasks: Integers, success: Floats) -> None:
        steps = np.unique(frame.train_step, return_inverse=True)[1]
        keys = steps * len(tasks) + tasks
        _, first, self._of_episode = np.unique(keys, return_index=True, return_inverse=True)
        self._tasks, self._is_known = tasks[first], ~np.isnan(success)
        self._planned = np.bincount(self._of_episode)
        self._known, self._successes = (
            np.bincount(self._of_episode[chosen], minlength=len(first))
            for chosen in (self._is_known, success == 1)
        )

    @property
    def largest_k(self) -> int:
        """The samples, errors included, that at least half of the tasks have.

        So a few repeated tasks cannot stand for the whole run.
        """
        return int(np.sort(self._planned)[len(self._planned) // 2]) if self._planned.size else 0

    @property
    def usual_ks(self) -> list[int]:
        """Up to 8, and then the powers of two. None with one sample a task, or no `success`."""
        largest = self.largest_k
        if largest < 2 or not self._is_known.any():
            return []
        powers = takewhile(lambda k: k <= largest, (_EVERY_K_UP_TO << n for n in count(1)))
        return [*range(1, min(largest, _EVERY_K_UP_TO) + 1), *powers]

    def count_short(self, k: int) -> int:
        """How many tasks have fewer than k samples."""
        return np.unique(self._tasks[self._known < k]).size

    def estimate(self, rate: PassRate) -> Estimate:
        """n samples of a task are worth at most n / k independent trials."""
        values = self._values(rate)
        if not (is_known := ~np.isnan(values)).any():
            return Estimate(None)
        trials = np.full(len(values), self._known[is_known].mean() / rate.k)
        return estimates.rate_estimate(values, self._tasks, trials)

    def by_episode(self, rate: PassRate) -> Floats:
        """Each task's value, for each of the episodes that it comes from."""
        return np.where(self._is_known, self._values(rate)[self._of_episode], np.nan)

    def _values(self, rate: PassRate) -> Floats:
        if rate.needs_all:
            return _chance_of_all(self._successes, self._known, rate.k)
        return 1 - _chance_of_all(self._known - self._successes, self._known, rate.k)


def _chance_of_all(marked: Integers, sizes: Integers, k: int) -> Floats:
    """C(marked, k) / C(size, k), as a product that cannot overflow. NaN where size < k."""
    base = int(sizes.max(initial=0)) + 1
    cases, places = np.unique(marked * base + sizes, return_inverse=True)
    drawn = np.arange(min(k, base))
    chances = [
        np.prod(np.maximum(some - drawn, 0) / (size - drawn)) if size >= k else np.nan
        for some, size in zip(*np.divmod(cases, base), strict=True)
    ]
    return np.array(chances, dtype=np.float64)[places]
