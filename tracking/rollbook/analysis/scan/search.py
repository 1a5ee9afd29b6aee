"""Searching a sample of the model's text for the n-grams and features whose share moved."""

import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import scipy

from rollbook.analysis.changes import deviance
from rollbook.analysis.estimates import correlation
from rollbook.records.conversation import (
    SEPARATOR,
    Feature,
    Length,
    ModelOutput,
    Phrase,
    Repetition,
    Tool,
)
from rollbook.records.episode import FirstPrompt
from rollbook.records.frame import Flags, Floats, Integers, numbered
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
"""The fewest clusters on each side of a cut."""
_CUTS = np.array([1 / 64, 1 / 32, *np.arange(1, 16) / 16, 31 / 32, 63 / 64])
_COLUMNS_AT_ONCE = 20_000

Matrix = Any
"""A sparse array with a row for each episode and a column for each feature."""
MOST_EACH_WAY = 10
FALSE_ALARMS = 0.01
"""The bound on the chance of any pattern in a run where nothing changed."""
_MOST_TESTED, _MOST_PHRASES = 300, 40
_LEAST_EPISODES = 4
_NEAR_CUTS = 2
_SAME_EPISODES = 0.75
"""The correlation from which two phrases are taken to be in the same episodes."""
_LENGTH_QUANTILES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98)
_LENGTH_ODDS = 3
"""The least odds ratio for a length, since near the median a slight drift moves 10 points."""
_PROMPT_CHARACTERS = 6_000_000
_ERRORS = 3
"""A shift of this many standard errors in the prompts is enough to doubt a phrase."""


class Spans(NamedTuple):
    """The places of one phrase, in tokens."""

    starts: Integers
    size: int

    def positions(self) -> Integers:
        return self.starts[:, None] + np.arange(self.size)


class Corpus:
    """An index of the frequent n-grams: those in texts whose weights sum to `least` or more."""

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
            times = scipy.sparse.csr_array(
                (ones, (grams, self.owners[starts])), (len(names), len(texts))
            )
            is_frequent = times.sign() @ weights >= least
            shape = len(names), len(tokens)
            places.append(scipy.sparse.csr_array((ones > 0, (grams, starts)), shape)[is_frequent])
            counts.append(times[is_frequent])
            following = self._tokens[starts + size]
            goes_on = is_frequent[grams] & (self._bare[following] > 0)
            starts, keys = starts[goes_on], (grams * len(self._words) + following)[goes_on]
        self._places = scipy.sparse.vstack(places, format="csr")
        self._sizes = np.repeat(np.arange(LONGEST_GRAM) + 1, [part.shape[0] for part in places])
        self.counts = scipy.sparse.vstack(counts, format="csr").T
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
    """Shorten a text to about `size` characters, by keeping its beginning and its end."""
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
        """The first step after each cut."""
        self._by_period = summing(np.searchsorted(self.cuts, self._cluster_steps, side="right"))

        is_after = self._cluster_steps[:, None] >= self.cuts
        self._after = is_after.sum(axis=0)[:, None]
        self._before = len(first) - self._after
        centred = is_after - self._after.T / len(first)
        self._imbalance = (np.sum((self._by_task @ centred) ** 2, 0) / np.sum(centred**2, 0))[
            :, None
        ]
        """For each cut: 0 if both sides have the same tasks, 1 if all are new, and more if tasks
        recur on one side only."""

    def test(self, masks: Matrix, level: float) -> list[Shift]:
        """The columns of flags that change with a p-value below `level`, strongest first.

        Each has its best cut. The test is a quasi-binomial likelihood ratio on the clusters' means.
        """
        found, masks = [], scipy.sparse.csc_array(masks)
        for first in range(0, masks.shape[1], _COLUMNS_AT_ONCE):
            means = self._average @ masks[:, first : first + _COLUMNS_AT_ONCE]
            before, after = self._sides(means)
            shift, explained = after - before, deviance(before, after, self._before, self._after)
            dispersion, degrees = self._dispersion(means, before, after)
            passes = _is_large(shift) & (explained > dispersion * scipy.special.chdtri(1, level))
            ratio = explained[passes] / dispersion[passes]
            passes[passes] = scipy.special.fdtrc(1, degrees[passes], ratio) < level
            best = np.where(passes, explained, 0).argmax(axis=0)
            for column in np.flatnonzero(passes.any(axis=0)).tolist():
                at = int(best[column]), column
                found.append(Shift(first + column, at[0], before[at], shift[at], explained[at]))
        return sorted(found, key=lambda one: -one.strength)

    def test_one(self, mask: Flags, level: float) -> Shift | None:
        return next(iter(self.test(mask[:, None], level)), None)

    def mean_shifts(self, values: Matrix) -> tuple[Floats, Floats]:
        """For each cut and column of numbers: how far the mean moves, and its standard error."""
        means = self._average @ scipy.sparse.csc_array(values)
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
        """The clusters' variance relative to a Bernoulli variable's, and its degrees of freedom.

        Tasks are a random effect: their differences count as far as the two sides' tasks differ.
        """
        early, late, count = self._before, self._after, self.cluster_count
        share, squares = (early * before + late * after) / count, means.power(2)
        early_squares, late_squares = self._sides(squares)
        # Also use Welch's weights, or a few odd tasks on a short side would look like a change.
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
    return scipy.sparse.csr_array((values, (codes, np.arange(len(codes)))), shape)


def _is_large(shift: Floats) -> Flags:
    return np.abs(shift) > LEAST_SHIFT - 1e-9


def _over_coin(variance: Floats, share: Floats) -> Floats:
    return variance / np.maximum(share * (1 - share), 1e-9)


@dataclass
class Candidate:
    feature: Feature
    sign: int
    """1 if it rises, and -1 if it falls."""
    related: list[Feature] = field(default_factory=list)
    """Other phrases of the same behaviour."""
    core: Feature | None = None
    """A word of the phrase that a few more episodes have, and that may have come first."""


class _Found(NamedTuple):
    phrase: Phrase
    mask: Flags
    cut: int
    merit: float
    """How well it would stand for a behaviour."""

    def goes_with(self, other: "_Found") -> bool:
        """Whether the same episodes have both, or it came at the same time and mostly with it."""
        alike = _correlation(self.mask, other.mask)
        is_near = abs(self.cut - other.cut) <= _NEAR_CUTS
        return alike >= _SAME_EPISODES or (
            is_near and alike >= 0.2 and other.mask[self.mask].mean() >= 0.55
        )


class Search:
    """Finds the features whose share changed. It reads the prompts only if one did."""

    def __init__(
        self,
        outputs: Sequence[ModelOutput],
        screen: Screen,
        read_prompts: Callable[[], Sequence[FirstPrompt]],
    ) -> None:
        self._outputs, self._screen, self._read_prompts = outputs, screen, read_prompts
        self._lengths = np.array([output.length for output in outputs], dtype=float)
        sides = np.sum(screen.steps < screen.cuts[0]), np.sum(screen.steps >= screen.cuts[-1])
        self._least = max(LEAST_SHIFT * float(min(sides)), _LEAST_EPISODES)
        self._corpus = Corpus([output.text for output in outputs], self._least)
        self._tools = [Tool(name) for name in sorted({n for one in outputs for n in one.tools})]
        features = self._corpus.counts.shape[1] + len(self._tools) + len(_LENGTH_QUANTILES) + 1
        self._level = FALSE_ALARMS / features / len(screen.cuts)  # Bonferroni's bound
        self.follows_prompts = self.follows_length = False
        """Whether phrases were left out because they follow the prompts, or the length."""

    @property
    def could_find_any(self) -> bool:
        """Whether a jump from no episode to all would pass."""
        screen = self._screen
        return bool(screen.test(screen.steps[:, None] >= screen.cuts, self._level))

    def candidates(self) -> Iterator[Candidate]:
        shifts = self._screen.test(self._corpus.counts.sign(), self._level)
        for sign in (1, -1):
            for one, related in _merged(self._phrases([s for s in shifts if s.size * sign > 0])):
                yield Candidate(one.phrase, sign, related, self._core(one))
        features: list[Feature] = [*self._tools, Repetition()]
        for feature in features:
            shift = self._screen.test_one(self._mask(feature), self._level)
            if shift and not (isinstance(feature, Tool) and self._is_echo(feature.stored, shift)):
                yield Candidate(feature, 1 if shift.size > 0 else -1)
        yield from (Candidate(limit, 1) for limit in self._length_limits)

    @cached_property
    def _prompts(self) -> "PromptChanges":
        return PromptChanges(self._read_prompts(), self._screen, self._least)

    def _is_echo(self, text: str, shift: Shift) -> bool:
        is_echo = self._prompts.explain(text, shift)
        self.follows_prompts |= is_echo
        return is_echo

    def _is_from_length(self, shift: Shift, weights: Floats) -> bool:
        """Whether the phrase's old frequency per character explains most of its shift."""
        if not self._length_limits:
            return False
        early = self._lengths[self._screen.steps < self._screen.cuts[shift.cut]]
        rate = -np.log1p(-min(shift.before, 0.99)) / max(early.mean(), 1)
        is_explained = bool(weights @ -np.expm1(-rate * self._lengths) >= abs(shift.size) / 2)
        self.follows_length |= is_explained
        return is_explained

    def _mask(self, feature: Feature) -> Flags:
        return np.fromiter(map(feature.holds, self._outputs), np.bool_, len(self._outputs))

    def _phrases(self, shifts: Sequence[Shift]) -> list[_Found]:
        """Grow the strongest n-gram into its phrase, and go on with what is left unexplained."""
        corpus, screen = self._corpus, self._screen
        is_explained = np.zeros(len(corpus.owners), dtype=np.bool_)
        found: dict[Phrase, _Found] = {}
        tested = 0
        for shift in shifts:
            if len(found) == _MOST_PHRASES or tested == _MOST_TESTED:
                break
            spans = corpus.spans(shift.column)
            weights = screen.contrast(shift.cut) * np.sign(shift.size)
            mask = np.zeros(len(self._outputs), dtype=np.bool_)
            mask[corpus.owners[spans.starts[~is_explained[spans.positions()].any(1)]]] = True
            rest = weights[mask].sum()
            if rest < abs(shift.size) / 2 or self._is_from_length(shift, weights):
                continue
            if self._is_echo(corpus.text(spans), shift):
                # Mark the whole phrase, or its other words would lead back to it.
                is_explained[corpus.extend(spans, weights).positions()] = True
                continue
            tested += 1
            if not screen.test_one(mask, self._level):
                continue
            spans = corpus.extend(spans, weights)
            is_explained[spans.positions()] = True
            phrase, mask = self._as_substring(corpus.text(spans), weights, rest)
            if own := screen.test_one(mask, self._level):
                found[phrase] = _Found(phrase, mask, own.cut, own.strength * specificity(phrase))
        return list(found.values())

    def _core(self, found: _Found) -> Phrase | None:
        words = sorted({token.strip() for token in TOKEN.findall(found.phrase.stored)})
        for word in sorted(words, key=len, reverse=True)[:3]:
            mask = self._mask(Phrase(word))
            if (mask != found.mask).any() and _correlation(mask, found.mask) >= _SAME_EPISODES:
                return Phrase(word)
        return None

    def _as_substring(self, text: str, weights: Floats, shift: float) -> tuple[Phrase, Flags]:
        """The phrase as a substring for SQL, with a space added if it also occurs inside other
        words."""
        tried = []
        for spaced in (text, f" {text}", f"{text} ", f" {text} ", f"\n{text}"):
            tried.append((Phrase(spaced), mask := self._mask(Phrase(spaced))))
            if weights[mask].sum() >= KEPT_SHARE * shift:
                break
        return max(tried, key=lambda each: weights[each[1]].sum())

    @cached_property
    def _length_limits(self) -> list[Length]:
        """For shorter and for longer text, the limit that best tells before from after."""
        quantiles = np.quantile(self._lengths, _LENGTH_QUANTILES) + 1
        limits = [int(float(f"{limit:.2g}")) for limit in quantiles]
        shifts = self._screen.test(self._lengths[:, None] < limits, self._level)
        found = []
        for shift in {one.size > 0: one for one in reversed(shifts)}.values():
            low, high = sorted((shift.before, shift.before + shift.size))
            is_large = high * (1 - low) >= _LENGTH_ODDS * low * (1 - high)
            if is_large and not self._prompts.explain_lengths(self._lengths, shift.cut):
                found.append(Length(limits[shift.column], shift.size > 0))
        return found


def _correlation(first: Flags, second: Flags) -> float:
    return correlation(first.astype(float), second.astype(float)) or 0.0


def specificity(feature: Feature) -> float:
    """A score from 0 to 1, higher for a long phrase, which says more about a behaviour."""
    if not isinstance(feature, Phrase):
        return 0.6
    return min(len(feature.stored.strip().encode()) + 2, 24) / 24


def _merged(phrases: list[_Found]) -> list[tuple[_Found, list[Feature]]]:
    """For each behaviour: the phrase that stands for it best, and its other phrases."""
    behaviours: list[tuple[_Found, list[Feature]]] = []
    for one in sorted(phrases, key=lambda one: (-one.merit, -len(one.phrase.stored))):
        related = next((own for first, own in behaviours if one.goes_with(first)), None)
        if related is None:
            behaviours.append((one, []))
        elif not any(str(one.phrase) in str(o) or str(o) in str(one.phrase) for o in related):
            related.append(one.phrase)
    return behaviours[:MOST_EACH_WAY]


class PromptChanges:
    """What changed in the prompts. A phrase that follows it is no change in the model."""

    def __init__(self, prompts: Sequence[FirstPrompt], screen: Screen, least: float) -> None:
        self._screen = screen
        self._lengths = np.array([len(prompt.system) + len(prompt.user) for prompt in prompts])
        parts = [part for prompt in prompts for part in _parts(prompt)]
        texts, codes = numbered(np.array(parts, dtype=np.object_))
        size = _PROMPT_CHARACTERS // len(set(prompts))
        folded = [clipped(text, size).casefold() for text in texts]
        corpus = Corpus(folded, least, np.bincount(codes).astype(float))
        episodes = np.arange(len(parts)) // (len(parts) // len(prompts))
        # Skip texts that every prompt has: they cannot have changed, and could fill the memory.
        uses = summing(episodes) @ summing(codes).T
        counts = corpus.counts.multiply((np.bincount(codes) < len(prompts))[:, None])
        shifts, errors = screen.mean_shifts(uses @ counts)
        shifts = np.where(np.abs(shifts) > _ERRORS * errors, np.abs(shifts), 0)
        self._shifts: dict[str, Floats] = {}
        for gram in np.flatnonzero(shifts.max(axis=0) >= LEAST_SHIFT / 2).tolist():
            key = "".join(corpus.text(corpus.spans(gram)).split())
            self._shifts[key] = np.maximum(shifts[:, gram], self._shifts.get(key, 0))

    def explain(self, text: str, shift: Shift) -> bool:
        """Whether some part of the text moved in the prompts, at least half as far."""
        words = [token.lstrip() for token in TOKEN.findall(text.casefold().strip())]
        grams = (
            "".join(words[start : start + size + 1])
            for start in range(len(words))
            for size in range(LONGEST_GRAM)
        )
        moved = (self._shifts[gram][shift.cut] for gram in grams if gram in self._shifts)
        return any(size >= abs(shift.size) / 2 for size in moved)

    def explain_lengths(self, lengths: Floats, cut: int) -> bool:
        shifts, errors = self._screen.mean_shifts(np.column_stack([self._lengths, lengths]))
        (theirs, ours), error = shifts[cut], errors[cut, 0]
        return bool(abs(theirs) > _ERRORS * error and theirs * ours >= ours**2 / 2)


def _parts(prompt: FirstPrompt) -> tuple[str, ...]:
    """A prompt's parts. Its first and last words are added, since a quote's edge changes with
    them."""
    first, last = prompt.user[:50].split()[:1], prompt.user[-50:].split()[-1:]
    return prompt.system, prompt.user, "".join(first), "".join(last)
