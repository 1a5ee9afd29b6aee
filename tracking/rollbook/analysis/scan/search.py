"""Searching a sample of the model's text for the features whose share of episodes moved."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rollbook.analysis.estimates import correlation
from rollbook.analysis.scan.ngrams import (
    KEPT_SHARE,
    LEAST_SHIFT,
    LONGEST_GRAM,
    TOKEN,
    Corpus,
    Screen,
    Shift,
    clipped,
    summing,
)
from rollbook.records.first_prompt import FirstPrompt
from rollbook.records.frame import Flags, Floats, numbered
from rollbook.records.model_output import Feature, Length, ModelOutput, Phrase, Repetition, Tool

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
"""The least odds ratio for a length: near the median, any slight drift moves 10 points."""
_PROMPT_CHARACTERS = 6_000_000
_ERRORS = 3
"""A shift of this many standard errors in the prompts is enough to doubt a phrase."""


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
    """The prompts are read only if something changed."""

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
        """Whether phrases were left out for that reason."""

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
                # Or the words around it would lead back to it.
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
        """SQL knows no words, so one that is also a part of others needs a space beside it."""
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
    """From 0 to 1: a sentence or a tag says more about a behaviour than a word or a sign does."""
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
        # What nearly every prompt has in one text could fill the memory, and cannot have changed.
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
    """The first and the last word count twice: where one changes, so does the edge of a quote."""
    first, last = prompt.user[:50].split()[:1], prompt.user[-50:].split()[-1:]
    return prompt.system, prompt.user, "".join(first), "".join(last)
