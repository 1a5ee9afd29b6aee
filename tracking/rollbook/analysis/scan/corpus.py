"""Texts as tokens, with an index of their frequent n-grams."""

import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rollbook.records.frame import Floats, Integers
from rollbook.store.encoding import MARK
from rollbook.store.own_text import SEPARATOR

LONGEST_GRAM = 3
KEPT_SHARE = 0.85
"""How much of a shift a longer phrase must keep."""
_LONGEST_PHRASE = 64
_UNSPACED = "\u2e80-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese and Japanese
TOKEN = re.compile(rf"\s*(?:[^\W{_UNSPACED}]{{1,40}}|</?[\w-]{{1,40}}>|\\n|{MARK}\w{{4}}|\S)")
"""A word, a tag, JSON's newline, an escape of the store or a sign, with the space before it."""


class Spans(NamedTuple):
    """The places of one phrase, in tokens."""

    starts: Integers
    size: int

    def positions(self) -> Integers:
        return self.starts[:, None] + np.arange(self.size)


class Corpus:
    """An n-gram is frequent if the texts that have it test `least` or more."""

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
