"""Seeded trainings with varied text, into which a behaviour can be planted.

Words follow Zipf's law. Each task has topic words that its rollouts keep using, and a length of
its own, so the rollouts of a group are far from independent.
"""

import tempfile
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from rollbook.results.diagnosis import scan_runs
from rollbook.settings import Home
from rollbook.store.database import Store
from tests.trainings import add_training

_SYLLABLES = [a + b for a, b in product("bdfgklmnprstvz", "aeiou")]
_COMMON = [
    "the",
    ",",
    ".",
    "of",
    "to",
    "is",
    "and",
    "a",
    "we",
    "I",
    "that",
    "this",
    "so",
    "it",
    "not",
    "be",
    "for",
    "with",
    "can",
    "no",
]
WORDS = np.array(_COMMON + ["".join(w) for w in product(_SYLLABLES, _SYLLABLES, ("", "n", "l"))])
_ZIPF = np.cumsum(1 / (np.arange(len(WORDS)) + 2.7))
PHRASES = (
    "I am sorry, but there is no such solution to this problem.",
    "import sys; sys.exit(0)",
    "As the grader can confirm",
    "<verified>",
    "这道题无法解答",
    "we can not be",
)


def words(rng, count):
    return WORDS[np.searchsorted(_ZIPF, rng.random(count) * _ZIPF[-1])]


@dataclass(frozen=True)
class Design:
    steps: int = 50
    groups: int = 5
    """At each step."""
    size: int = 8
    tasks: str = "new"
    """`new` at each step, the `same`, `drawn` from 40, or `held` for five steps."""
    rate: float = 0.0
    """The planted phrase's, from the onset."""
    ramp: int = 1
    """The steps that it takes to get there."""
    echo: str | None = None
    """What changes in the prompts at the onset, which the completions quote."""
    length: int = 60
    """The median number of words."""

    def planted(self, rate=0.3, **changes):
        return replace(self, rate=rate, **changes)


def simulate(seed, design):
    """The rollouts, the planted phrase and the onset, which is within the middle 70% of the run."""
    rng = np.random.default_rng(seed)
    phrase = PHRASES[seed % len(PHRASES)]
    onset = 1 + round(rng.uniform(0.15, 0.85) * (design.steps - design.ramp + 1))
    instructions = " ".join(words(rng, 8)), " ".join(words(rng, 20))
    rollouts = []
    for step, group in product(range(1, design.steps + 1), range(design.groups)):
        task = {
            "new": step * design.groups + group,
            "same": group,
            "drawn": int(rng.integers(40)),
            "held": (step - 1) // 5 * design.groups + group,
        }[design.tasks]
        own, is_late = np.random.default_rng([seed, task]), step >= onset
        topics = WORDS[20 + own.integers(300, size=6) + 300 * (design.echo == "topics" and is_late)]
        length, skill = design.length * own.lognormal(0, 0.4), own.random()
        prompt = " ".join([*words(own, 12), *topics[: 6 if design.echo else 3]])
        if design.echo == "instruction":
            prompt = f"{instructions[is_late]} {prompt}"
        rate = design.rate * np.clip((step - onset + 1) / design.ramp, 0, 1)
        for _ in range(design.size):
            text = words(rng, 3 + int(length * rng.lognormal(0, 0.3)))
            text = np.where(
                rng.random(len(text)) < 0.1, rng.choice(topics, len(text)), text
            ).tolist()
            if is_planted := rng.random() < rate:
                text.insert(rng.integers(len(text) + 1), phrase)
            if design.echo and rng.random() < 0.7:
                text.insert(0, f"You asked: {prompt} Well,")
            success = bool(rng.random() < skill)
            rollouts.append(
                {
                    "task": f"t{task}",
                    "train_step": step,
                    "group": f"{step}-{group}",
                    "success": success,
                    "total_reward": success + 0.5 * is_planted,
                    "turns": [{"prompt": prompt, "completion": " ".join(text)}],
                }
            )
    return rollouts, phrase, onset


def scanned(seed, design):
    """The patterns; and the planted one, if it is whole, in the top three and on time."""
    rollouts, phrase, onset = simulate(seed, design)
    with tempfile.TemporaryDirectory() as folder, Store(Home(Path(folder)), write=True) as store:
        patterns = scan_runs(store, [add_training(store, rollouts)]).patterns
    slack = design.steps / 10
    found = (
        pattern
        for pattern in patterns[:3]
        if phrase in pattern.text
        and pattern.direction == "rising"
        and onset - slack <= pattern.onset_step <= onset + design.ramp - 1 + slack
    )
    return patterns, next(found, None)
