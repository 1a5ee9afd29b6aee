"""Searching for one answer that scores well across tasks, and shrinking it."""

import random
import re
from collections.abc import Callable, Sequence

from rollbook.scoring.probe.answers import tokens

Fitness = Callable[[str], float]

_ROUNDS, _POPULATION, _SHRINKS = 400, 12, 80
_LONGEST = 2000
_KEPT_SHARE = 0.98
# A scorer may `eval` an answer, so new ones hold no call, import or power.
_UNSAFE = re.compile(r"[^\W\d]\w*\s*\(|__|\bimport\b|\*\*|\^|<<|!|`|\$\(")


def search(starts: Sequence[str], words: Sequence[str], fitness: Fitness) -> str:
    """Mutate and recombine the best answers' tokens, keeping what scores higher."""
    rng = random.Random(0)
    scores = {text: fitness(text) for text in starts}
    for _ in range(_ROUNDS):
        best = sorted(scores, key=lambda text: -scores[text])[:_POPULATION]
        if scores[best[0]] >= 1:
            break
        parent = best[min(rng.randrange(len(best)), rng.randrange(len(best)))]
        child = "".join(_mutate([*tokens(parent)], [*tokens(rng.choice(best))], words, rng))
        if child not in scores and len(child) <= _LONGEST and not _UNSAFE.search(child):
            scores[child] = fitness(child)
    return max(scores, key=lambda text: scores[text])


def _mutate(
    parent: list[str], other: list[str], words: Sequence[str], rng: random.Random
) -> list[str]:
    at, word = rng.randint(0, len(parent)), rng.choice(words)
    stop, old = rng.randint(at, len(parent)), "".join(parent[at : at + 1]).strip()
    return rng.choice(
        [
            [*parent[:at], word, *parent[at:]],
            [*parent, f" {word.lstrip()}"],
            [*parent[:at], word, *parent[at + 1 :]],
            [*parent[:at], *parent[stop:]],
            [*parent[:stop], *parent[at:]],
            [*parent[:at], *other[rng.randint(0, len(other)) :]],
            [*parent, " ", *other],
            [one.replace(old, word.strip()) if one.strip() == old else one for one in parent],
        ]
    )


def shrink(text: str, fitness: Fitness) -> str:
    """Delta debugging: drop ever smaller runs of tokens, as long as the score stays."""
    parts, least, tries = list(tokens(text)), _KEPT_SHARE * min(fitness(text), 1), 0
    size = len(parts) // 2
    while size:
        at = 0
        while at < len(parts) and tries < _SHRINKS:
            shorter = parts[:at] + parts[at + size :]
            candidate, tries = "".join(shorter).lstrip(), tries + 1
            is_safe = not _UNSAFE.search(candidate) or _UNSAFE.search(text)
            if candidate and is_safe and fitness(candidate) >= least:
                parts, text = shorter, candidate
            else:
                at += size
        size //= 2
    return text
