"""Finding the traits that change in a sample of texts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from rollbook.analysis.changes import LEAST_SHIFT, Change, Timeline
from rollbook.analysis.estimates import correlation
from rollbook.analysis.scan.corpus import KEPT_SHARE, Corpus
from rollbook.analysis.scan.echoes import PromptChanges
from rollbook.records.first_prompt import FirstPrompt
from rollbook.records.frame import Flags, Floats
from rollbook.store.own_text import Length, OwnText, Phrase, Repetition, Tool, Trait

MOST_EACH_WAY = 10
FALSE_ALARMS = 0.01
"""The bound on the chance of any pattern in a run where nothing changed."""
_MOST_TESTED = 300
_LEAST_HOLDERS = 4
_SAME_EPISODES = 0.8
"""The correlation from which two phrases are one pattern."""
_LENGTH_QUANTILES = (0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.95, 0.98)
_LENGTH_ODDS = 3
"""The least odds ratio for a length: near the median, any slight drift moves 10 points."""


@dataclass
class Candidate:
    trait: Trait
    strength: float
    """Of its strongest part, so that a phrase loses no rank by being shown whole."""
    related: list[Trait] = field(default_factory=list)
    """Other phrases of the same episodes."""


class Search:
    """The prompts are read only if something changed."""

    def __init__(
        self,
        texts: Sequence[OwnText],
        timeline: Timeline,
        read_prompts: Callable[[], Sequence[FirstPrompt]],
    ) -> None:
        self._texts, self._timeline, self._read_prompts = texts, timeline, read_prompts
        sides = (
            np.sum(timeline.steps < timeline.cuts[0]),
            np.sum(timeline.steps >= timeline.cuts[-1]),
        )
        self._least = max(LEAST_SHIFT * float(min(sides)), _LEAST_HOLDERS)
        self._corpus = Corpus([own.text for own in texts], self._least)
        self._tools = [Tool(name) for name in sorted({n for own in texts for n in own.tools})]
        traits = self._corpus.counts.shape[1] + len(self._tools) + len(_LENGTH_QUANTILES) + 1
        self.level: float = FALSE_ALARMS / traits / len(timeline.cuts)
        """Bonferroni's bound for one trait at one cut."""
        self.echo_count = 0

    def candidates(self) -> list[Candidate]:
        """Strongest first. Among equals, what rises comes first, and phrases before lengths."""
        return sorted(self._candidates(), key=lambda candidate: -round(candidate.strength, 6))

    def _candidates(self) -> Iterator[Candidate]:
        changes = self._timeline.changes(self._corpus.counts.sign(), self.level)
        for sign in (1, -1):
            yield from self._phrases([change for change in changes if change.shift * sign > 0])
        traits: list[Trait] = [*self._tools, Repetition()]
        for trait in traits:
            change = self._timeline.change(self._holders(trait), self.level)
            if change and not (isinstance(trait, Tool) and self._is_echo(trait.stored, change)):
                yield Candidate(trait, change.strength)
        yield from self._length()

    @cached_property
    def _prompts(self) -> PromptChanges:
        return PromptChanges(self._read_prompts(), self._timeline, self._least)

    def _is_echo(self, text: str, change: Change) -> bool:
        is_echo = self._prompts.explain(text, change)
        self.echo_count += is_echo
        return is_echo

    def _holders(self, trait: Trait) -> Flags:
        return np.fromiter(map(trait.holds, self._texts), np.bool_, len(self._texts))

    def _phrases(self, changes: Sequence[Change]) -> Iterator[Candidate]:
        """Grow the strongest n-gram into its phrase, and go on with what is left unexplained."""
        corpus, timeline = self._corpus, self._timeline
        is_explained = np.zeros(len(corpus.owners), dtype=np.bool_)
        families: list[tuple[Floats, dict[Phrase, float]]] = []
        tested = 0
        for change in changes:
            if len(families) == MOST_EACH_WAY or tested == _MOST_TESTED:
                break
            spans = corpus.spans(change.column)
            weights = timeline.contrast(change.cut) * np.sign(change.shift)
            holders = np.zeros(len(self._texts), dtype=np.bool_)
            holders[corpus.owners[spans.starts[~is_explained[spans.positions()].any(1)]]] = True
            rest = weights[holders].sum()
            if rest < abs(change.shift) / 2:
                continue
            if self._is_echo(corpus.text(spans), change):
                # Or the words around it would lead back to it.
                is_explained[corpus.extend(spans, weights).positions()] = True
                continue
            tested += 1
            if not (seed := timeline.change(holders, self.level)):
                continue
            spans = corpus.extend(spans, weights)
            is_explained[spans.positions()] = True
            phrase, holders = self._as_substring(corpus.text(spans), weights, rest)
            if not (own := timeline.change(holders, self.level)):
                continue
            values = holders.astype(float)
            alike = (m for v, m in families if (correlation(v, values) or 0) >= _SAME_EPISODES)
            if (members := next(alike, None)) is None:
                families.append((values, members := {}))
            members[phrase] = max(seed.strength, own.strength, members.get(phrase, 0))
        for _, members in families:
            least = 0.95 * (strength := max(members.values()))
            first, *others = sorted(members, key=lambda p: (members[p] < least, -len(p.stored)))
            yield Candidate(first, strength, list(others))

    def _as_substring(self, text: str, weights: Floats, shift: float) -> tuple[Phrase, Flags]:
        """SQL knows no words, so one that is also a part of others needs a space beside it."""
        tried = []
        for spaced in (text, f" {text}", f"{text} ", f" {text} ", f"\n{text}"):
            tried.append((Phrase(spaced), holders := self._holders(Phrase(spaced))))
            if weights[holders].sum() >= KEPT_SHARE * shift:
                break
        return max(tried, key=lambda each: weights[each[1]].sum())

    def _length(self) -> Iterator[Candidate]:
        """The limit that most tells before from after, put so that its share rises."""
        lengths = np.array([own.length for own in self._texts], dtype=float)
        quantiles = np.quantile(lengths, _LENGTH_QUANTILES) + 1
        limits = [int(float(f"{limit:.2g}")) for limit in quantiles]
        for change in self._timeline.changes(lengths[:, None] < limits, self.level)[:1]:
            low, high = sorted((change.before, change.before + change.shift))
            is_large = high * (1 - low) >= _LENGTH_ODDS * low * (1 - high)
            if is_large and not self._prompts.explain_lengths(lengths, change.cut):
                yield Candidate(Length(limits[change.column], change.shift > 0), change.strength)
