"""What changed in the prompts. A phrase that follows it is no change in the model."""

from collections.abc import Sequence

import numpy as np

from rollbook.analysis.changes import LEAST_SHIFT, Change, Timeline, summing
from rollbook.analysis.scan.corpus import LONGEST_GRAM, TOKEN, Corpus, clipped
from rollbook.records.first_prompt import FirstPrompt
from rollbook.records.frame import Floats, numbered

_CHARACTERS = 6_000_000
_ERRORS = 3
"""A shift of this many standard errors in the prompts is enough to doubt a phrase."""


class PromptChanges:
    def __init__(self, prompts: Sequence[FirstPrompt], timeline: Timeline, least: float) -> None:
        self._timeline = timeline
        self._lengths = np.array([len(prompt.system) + len(prompt.user) for prompt in prompts])
        parts = [part for prompt in prompts for part in _parts(prompt)]
        texts, codes = numbered(np.array(parts, dtype=np.object_))
        size = _CHARACTERS // len(set(prompts))
        folded = [clipped(text, size).casefold() for text in texts]
        corpus = Corpus(folded, least, np.bincount(codes).astype(float))
        episodes = np.arange(len(parts)) // (len(parts) // len(prompts))
        # What nearly every prompt has in one text could fill the memory, and cannot have changed.
        uses = summing(episodes) @ summing(codes).T
        counts = corpus.counts.multiply((np.bincount(codes) < len(prompts))[:, None])
        shifts, errors = timeline.shifts(uses @ counts)
        shifts = np.where(np.abs(shifts) > _ERRORS * errors, np.abs(shifts), 0)
        self._shifts: dict[str, Floats] = {}
        for gram in np.flatnonzero(shifts.max(axis=0) >= LEAST_SHIFT / 2).tolist():
            key = "".join(corpus.text(corpus.spans(gram)).split())
            self._shifts[key] = np.maximum(shifts[:, gram], self._shifts.get(key, 0))

    def explain(self, text: str, change: Change) -> bool:
        """Whether some part of the text moved in the prompts, at least half as far."""
        words = [token.lstrip() for token in TOKEN.findall(text.casefold().strip())]
        grams = (
            "".join(words[start : start + size + 1])
            for start in range(len(words))
            for size in range(LONGEST_GRAM)
        )
        moved = (self._shifts[gram][change.cut] for gram in grams if gram in self._shifts)
        return any(shift >= abs(change.shift) / 2 for shift in moved)

    def explain_lengths(self, lengths: Floats, cut: int) -> bool:
        shifts, errors = self._timeline.shifts(np.column_stack([self._lengths, lengths]))
        (theirs, ours), error = shifts[cut], errors[cut, 0]
        return bool(abs(theirs) > _ERRORS * error and theirs * ours >= ours**2 / 2)


def _parts(prompt: FirstPrompt) -> tuple[str, ...]:
    """The first and the last word count twice: where one changes, so does the edge of a quote."""
    first, last = prompt.user[:50].split()[:1], prompt.user[-50:].split()[-1:]
    return prompt.system, prompt.user, "".join(first), "".join(last)
