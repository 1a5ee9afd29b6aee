"""The numbers of many episodes as NumPy columns. Every statistic and chart starts from a frame."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]
Texts = NDArray[np.object_]

NO_PROMPT = 0
"""Both prompt hashes of an episode that has no first prompt."""
NO_ANSWER = -1
"""The digest of an episode that has no completions, or no actions."""
NO_VERDICT = 0.5
"""Between no (0) and yes (1): the judge gave no answer, or the person skipped the episode."""
FEWEST_LABELS = 10
"""A run's rate is corrected once it has this many labels, or one for every judged episode."""


@dataclass(frozen=True, eq=False)
class Review:
    """A judge's answers on one flag, and a person's labels of a random sample, for each episode."""

    answers: Floats
    """0, 1 or `NO_VERDICT`. NaN if the judge was not asked."""
    labels: Floats
    """0, 1 or `NO_VERDICT`. NaN outside the sample, and after the last labelled episode in the
    sample's order, since a prefix of a random sample is also a random sample."""

    def __getitem__(self, chosen: Flags | Integers) -> "Review":
        return Review(self.answers[chosen], self.labels[chosen])

    @cached_property
    def is_judged(self) -> Flags:
        return ~np.isnan(self.answers)

    @cached_property
    def judged_count(self) -> int:
        return int(self.is_judged.sum())

    @property
    def is_labelled(self) -> Flags:
        return np.isin(self.labels, (0, 1))

    @property
    def label_count(self) -> int:
        return int(self.is_labelled.sum())

    @property
    def verdicts(self) -> Floats:
        """The judge's answers, with NaN where it gave none."""
        return np.where(self.answers == NO_VERDICT, np.nan, self.answers)


@dataclass(frozen=True)
class Frame:
    """The numbers of some episodes, as columns with one entry for each episode.

    A number is missing (NaN) if it is unknown, not finite, or belongs to an unscored episode.
    """

    ids: Integers
    tasks: Texts
    seeds: Floats
    train_step: Floats
    group: Texts
    split: Texts
    prompt_hashes: Integers
    """The hash of the first prompt without its system message, or `NO_PROMPT`."""
    system_hashes: Integers

    status: Texts
    unscored: Flags
    """Whether the episode errored, or was graded and got no finite reward. An episode that was
    never graded does not count as unscored."""
    overflowed: Flags
    """Its conversation outgrew the model's context window."""

    reward: Floats
    env_reward: Floats
    terminal_reward: Floats
    advantage: Floats
    """The advantage that the trainer reported."""
    success: Floats
    score: Floats
    terms: dict[str, Floats]
    """Each term's sum over the episode: 0 where it never occurred."""
    positive_counts: dict[str, Floats]
    """How many times each term was above zero."""
    outcomes: dict[str, Floats]
    flags: frozenset[str]
    """The outcomes that are true or false, held as 1 and 0."""
    annotations: frozenset[str]
    """The outcomes that are annotations, named `annotation/NAME`. An unscored episode has them
    too, so that a rescoring can recover it."""
    failed_rescorings: dict[str, Flags]
    """For an annotation that holds another reward: the episodes that it gave no score."""
    judged: frozenset[str]
    """The annotations that are a judge's opinion: from `--judge`, or with a sample to review."""
    reviews: dict[str, Review]
    """The labels of those judged annotations whose rate is corrected (analysis/correction.py)."""

    step_count: Floats
    steps_with_terms: Floats
    step_total: Floats
    """The sum of the steps' own rewards."""
    step_gap: Floats
    """The largest gap between a step's reward and its terms, over the steps where all are known."""
    judged_turns: Floats
    """The number of turns whose `parsed_ok` is known."""
    parsed_turns: Floats
    input_tokens: Floats
    output_tokens: Floats
    cost: Floats
    """Kept for an unscored episode, since the money was spent."""
    tool_calls: Floats
    tool_errors: Floats
    finish_reasons: Floats
    """The number of turns that have a finish reason."""
    length_cutoffs: Floats
    characters: Floats
    """The number of characters in the model's completions, reasoning and tool arguments."""
    completions: Integers
    """A digest of the model's completions and tool calls, or `NO_ANSWER`."""
    actions: Integers
    """A digest of its actions, or `NO_ANSWER`."""

    has_negative_reward: bool
    """Whether any reward of the whole run is negative. `take` does not change it."""
    non_finite_count: int
    """How many rewards, scores, outcomes and terms were NaN or infinite."""
    no_verdicts: dict[str, Flags] = field(default_factory=dict, kw_only=True)
    """For an annotation: where its judge gave no valid answer, or its function failed."""

    @property
    def errored(self) -> Flags:
        return np.asarray(self.status == "error", dtype=np.bool_)

    def take(self, chosen: Flags | Integers) -> "Frame":
        taken: dict[str, Any] = {"non_finite_count": 0}
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                taken[name] = value[chosen]
            elif isinstance(value, dict):
                taken[name] = {key: column[chosen] for key, column in value.items()}
        return replace(self, **taken)

    def term(self, name: str) -> Floats:
        """A term's column, as in `terms`, even if only other runs have that term."""
        if name in self.terms:
            return self.terms[name]
        has_terms = np.any([~np.isnan(sums) for sums in self.terms.values()], axis=0)
        return np.where(terms_are_unknown(self.reward, self.unscored, has_terms), np.nan, 0.0)


def terms_are_unknown(reward: Floats, unscored: Flags, has_terms: Flags) -> Flags:
    """Which episodes' terms are unknown: unscored ones, and those with a nonzero reward but no
    terms."""
    return np.asarray(unscored | (np.logical_not(has_terms) & (reward != 0)))


def joined(frames: Sequence[Frame]) -> Frame:
    """Concatenate the frames of several runs."""

    def table(attribute: str, absent: Any) -> dict[str, Any]:
        tables = [(getattr(frame, attribute), len(frame.ids)) for frame in frames]
        return {
            name: np.concatenate([own.get(name, np.full(size, absent)) for own, size in tables])
            for name in sorted({name for own, _ in tables for name in own})
        }

    arrays = [name for name, value in vars(frames[0]).items() if isinstance(value, np.ndarray)]
    numbers = {name for frame in frames for name in frame.outcomes.keys() - frame.flags}
    terms = sorted({name for frame in frames for name in frame.terms})
    return Frame(
        **{name: np.concatenate([getattr(frame, name) for frame in frames]) for name in arrays},
        terms={name: np.concatenate([frame.term(name) for frame in frames]) for name in terms},
        positive_counts=table("positive_counts", 0.0),
        outcomes=table("outcomes", np.nan),
        flags=frozenset(name for frame in frames for name in frame.flags) - numbers,
        annotations=frozenset(name for frame in frames for name in frame.annotations),
        failed_rescorings=table("failed_rescorings", False),
        no_verdicts=table("no_verdicts", False),
        judged=frozenset(name for frame in frames for name in frame.judged),
        reviews={},  # each run's labels correct only that run
        has_negative_reward=any(frame.has_negative_reward for frame in frames),
        non_finite_count=sum(frame.non_finite_count for frame in frames),
    )


def numbered(texts: Texts) -> tuple[Texts, Integers]:
    """As `np.unique` with its inverse, but sorting only the distinct texts."""
    listed = texts.tolist()
    codes = {text: code for code, text in enumerate(sorted(set(listed)))}
    inverse = np.fromiter(map(codes.__getitem__, listed), np.int64, len(listed))
    return np.array(list(codes), dtype=np.object_), inverse
