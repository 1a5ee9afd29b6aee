"""An index of the frequent n-grams of many texts, and a screen for those whose share moves."""

import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from rollbook.analysis.changes import deviance
from rollbook.records.frame import Flags, Floats, Integers
from rollbook.records.model_output import SEPARATOR
from rollbook.records.values import MARK

LONGEST_GRAM = 3
KEPT_SHARE = 0.85
"""How much of a shift a longer phrase must keep."""
_LONGEST_PHRASE = 64
_UNSPACED = "\u2e80-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese and Japanese
TOKEN = re.compile(rf"\s*(?:[^\W{_UNSPACED}]{{1,40}}|</?[\w-]{{1,40}}>|\\n|{MARK}\w{{4}}|\S)")
"""A word, a tag, JSON's newline, an escape of the store or a sign, with the space before it."""
LEAST_SHIFT = 0.1
_LEAST_CLUSTERS = 4
"""On each side of a cut."""
_CUTS = np.array([1 / 64, 1 / 32, *np.arange(1, 16) / 16, 31 / 32, 63 / 64])
_COLUMNS_AT_ONCE = 20_000

Matrix = Any
"""A sparse array with a row for each episode and a column for each feature."""


class Spans(NamedTuple):
    """The places of one phrase, in tokens."""

    starts: Integers
    size: int

    def positions(self) -> Integers:
        return self.starts[:, None] + np.arange(self.size)


class Corpus:
    """An n-gram is frequent if the texts that have it weigh `least` or more."""

    def __init__(self, texts: Sequence[str], least: float, weights: Floats | None = None) -> None:
        numbers: dict[str, int] = defaultdict(count(1).__next__, {SEPARATOR: 0})
        tokens, sizes = array("i"), []
        for text in texts:
            tokens.extend(map(numbers.__getitem__, found := TOKEN.findall(text + SEPARATOR)))
            sizes.append(len(found))
        self._words, self._tokens = list(numbers), np.asarray(tokens)
        # An n-gram is the same whatever space comes before it.
        self._bare = np.array([numbers[word.lstrip()] for word in self._words], dtype=np.int64)
        self.owners = np.repeat(np.arange(len(texts), dtype=np.int32), sizes)
        """The text that each token is in."""

        weights = np.ones(len(texts)) if weights is None else weights
        places, counts = [], []
        starts = np.flatnonzero(self._bare[self._tokens])
        keys = self._bare[self._tokens[starts]]
        for size in range(1, LONGEST_GRAM + 1):
            names, grams = np.unique(keys, return_inverse=True)
            ones = np.ones(len(grams), dtype=np.float32)
            times = sparse.csr_array((ones, (grams, self.owners[starts])), (len(names), len(texts)))
            is_frequent = times.sign() @ weights >= least
            shape = len(names), len(tokens)
            places.append(sparse.csr_array((ones > 0, (grams, starts)), shape)[is_frequent])
            counts.append(times[is_frequent])
            following = self._tokens[starts + size]
            goes_on = is_frequent[grams] & (self._bare[following] > 0)
            starts, keys = starts[goes_on], (grams * len(self._words) + following)[goes_on]
        self._places = sparse.vstack(places, format="csr")
        self._sizes = np.repeat(np.arange(LONGEST_GRAM) + 1, [part.shape[0] for part in places])
        self.counts = sparse.vstack(counts, format="csr").T
        """How often each text has each frequent n-gram."""

    def spans(self, gram: int) -> Spans:
        first, stop = self._places.indptr[gram : gram + 2]
        return Spans(self._places.indices[first:stop], int(self._sizes[gram]))

    def text(self, spans: Spans) -> str:
        tokens = self._tokens[spans.starts[0] : spans.starts[0] + spans.size]
        return "".join(self._words[token] for token in tokens).lstrip()

    def extend(self, spans: Spans, weights: Floats) -> Spans:
        """The longest phrase around this one whose texts keep nearly all of their weight."""
        peak = weights[np.unique(self.owners[spans.starts])].sum()
        sides = [1, -1]
        while sides and spans.size < _LONGEST_PHRASE:
            side = sides.pop(0)
            starts, weight = self._best_neighbour(spans, side, weights)
            if weight >= KEPT_SHARE * peak > 0:
                spans, peak = Spans(starts, spans.size + 1), max(peak, weight)
                sides.append(side)
        return spans

    def _best_neighbour(self, spans: Spans, side: int, weights: Floats) -> tuple[Integers, float]:
        """The starts of the heaviest phrase that is one token longer on that side."""
        starts = spans.starts
        added = self._tokens[starts + (spans.size if side > 0 else -1)]
        keys = added if side > 0 else self._bare[added] * len(self._words) + self._tokens[starts]
        is_open = self._bare[added] > 0
        if not is_open.any():
            return starts, 0.0
        starts, choices = starts[is_open], np.unique(keys[is_open], return_inverse=True)[1]
        choice, owner = np.divmod(
            np.unique(choices * len(weights) + self.owners[starts]), len(weights)
        )
        totals = np.bincount(choice, weights[owner])
        return starts[choices == totals.argmax()] + min(side, 0), float(totals.max())


def clipped(text: str, size: int) -> str:
    """Its beginning and its end."""
    return text if len(text) <= size else text[: size // 2] + SEPARATOR + text[-size // 2 :]


class Shift(NamedTuple):
    column: int
    cut: int
    """A position in `Screen.cuts`."""
    before: float
    size: float
    """The share after the cut less the share before it."""
    strength: float
    """The binomial deviance that the cut explains."""


class Screen:
    """Compares the episodes before and after each of a few steps, the cuts.

    The unit of evidence is the cluster: a group, or without groups one task at one step.
    """

    def __init__(self, steps: Integers, clusters: Integers, tasks: Integers) -> None:
        self.steps = steps
        _, first, self._clusters, self._sizes = np.unique(clusters, True, True, True)
        self._cluster_steps, self.cluster_count = steps[first], len(first)
        self._average = summing(self._clusters, 1 / self._sizes[self._clusters])
        self._by_task = summing(np.unique(tasks[first], return_inverse=True)[1])

        candidates, counts = np.unique(self._cluster_steps, return_counts=True)
        before = np.cumsum(counts) - counts
        allowed = np.minimum(before, len(first) - before) >= _LEAST_CLUSTERS
        onsets = candidates[allowed]
        distances = np.abs(before[allowed] - _CUTS[:, None] * len(first))
        nearest = distances.argmin(axis=1) if allowed.any() else []
        self.cuts: Integers = np.unique(onsets[nearest])
        """The first step after each."""
        self._by_period = summing(np.searchsorted(self.cuts, self._cluster_steps, side="right"))

        is_after = self._cluster_steps[:, None] >= self.cuts
        self._after = is_after.sum(axis=0)[:, None]
        self._before = len(first) - self._after
        centred = is_after - self._after.T / len(first)
        self._imbalance = (np.sum((self._by_task @ centred) ** 2, 0) / np.sum(centred**2, 0))[
            :, None
        ]
        """0 with the same tasks on both sides, 1 with new ones, more if those come in runs."""

    def test(self, masks: Matrix, level: float) -> list[Shift]:
        """The columns of flags that change with a p-value below `level`, strongest first.

        Each has its best cut. The test is a quasi-binomial likelihood ratio on the clusters' means.
        """
        found, masks = [], sparse.csc_array(masks)
        for first in range(0, masks.shape[1], _COLUMNS_AT_ONCE):
            means = self._average @ masks[:, first : first + _COLUMNS_AT_ONCE]
            before, after = self._sides(means)
            shift, explained = after - before, deviance(before, after, self._before, self._after)
            dispersion, degrees = self._dispersion(means, before, after)
            passes = _is_large(shift) & (explained > dispersion * special.chdtri(1, level))
            ratio = explained[passes] / dispersion[passes]
            passes[passes] = special.fdtrc(1, degrees[passes], ratio) < level
            best = np.where(passes, explained, 0).argmax(axis=0)
            for column in np.flatnonzero(passes.any(axis=0)).tolist():
                at = int(best[column]), column
                found.append(Shift(first + column, at[0], before[at], shift[at], explained[at]))
        return sorted(found, key=lambda one: -one.strength)

    def test_one(self, mask: Flags, level: float) -> Shift | None:
        return next(iter(self.test(mask[:, None], level)), None)

    def mean_shifts(self, values: Matrix) -> tuple[Floats, Floats]:
        """For each cut and column of numbers: how far the mean moves, and its standard error."""
        means = self._average @ sparse.csc_array(values)
        before, after = self._sides(means)
        count = self.cluster_count
        variance = np.maximum(means.power(2).sum(0) / count - (means.sum(0) / count) ** 2, 0)
        return after - before, np.sqrt(variance * (1 / self._before + 1 / self._after))

    def contrast(self, cut: int) -> Floats:
        """A weight for each episode, such that those of a feature's episodes sum to its shift."""
        is_after = self.steps >= self.cuts[cut]
        sides = np.where(is_after, 1 / self._after[cut], -1 / self._before[cut])
        return np.asarray(sides / self._sizes[self._clusters])

    def _sides(self, means: Matrix) -> tuple[Floats, Floats]:
        sums = np.cumsum((self._by_period @ means).toarray(), axis=0)
        return sums[:-1] / self._before, (sums[-1] - sums[:-1]) / self._after

    def _dispersion(self, means: Matrix, before: Floats, after: Floats) -> tuple[Floats, Floats]:
        """The clusters' variance over a coin's, and its degrees of freedom.

        Tasks are a random effect: their differences count as far as the two sides' tasks differ.
        """
        early, late, count = self._before, self._after, self.cluster_count
        share, squares = (early * before + late * after) / count, means.power(2)
        early_squares, late_squares = self._sides(squares)
        # Welch's weights too, or a few odd tasks on a short side would pass for a change.
        welch = late * _over_coin(early_squares - before**2, before)
        welch += early * _over_coin(late_squares - after**2, after)
        total = np.maximum(_over_coin(squares.sum(0) / count - share**2, share), welch / count)

        paired, degrees = np.maximum(1 - self._imbalance, 0), count - self._by_task.shape[0] - 1
        between = (1 / self._by_task.sum(1)) @ (self._by_task @ means).power(2)
        explained = paired * early * late / count * (after - before) ** 2
        residual = np.maximum(squares.sum(0) - between - explained, 0) / max(degrees, 1)
        least = np.mean(1 / self._sizes)  # what independent rollouts would have
        within = paired * np.maximum(_over_coin(residual, share), least)
        dispersion = np.maximum(self._imbalance * total + within, least)
        return dispersion, max(degrees, 1) / np.maximum(within / dispersion, 1e-3) ** 2


def summing(codes: Integers, weights: Floats | None = None) -> Matrix:
    """The matrix that sums the rows with each code."""
    values = np.ones(len(codes)) if weights is None else weights
    shape = codes.max(initial=0) + 1, len(codes)
    return sparse.csr_array((values, (codes, np.arange(len(codes)))), shape)


def _is_large(shift: Floats) -> Flags:
    return np.abs(shift) > LEAST_SHIFT - 1e-9


def _over_coin(variance: Floats, share: Floats) -> Floats:
    return variance / np.maximum(share * (1 - share), 1e-9)
