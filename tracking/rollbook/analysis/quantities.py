"""The per-episode values behind each column of a training's tables."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.correction import corrected_curve
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.summary import (
    JUDGE_RATE,
    SCORED_REWARD,
    SCORED_SUCCESS,
    TERM_PREFIX,
    UNSCORED_RATE,
    Outcome,
    counted_reward,
    counted_success,
)
from rollbook.records.annotation import PREFIX
from rollbook.records.frame import Floats, Frame, Integers, numbered
from rollbook.records.run import Run

Kind = Literal["reward", "term", "rate", "number"]
Outcomes = dict[str, bool]
"""An environment's outcomes in its own order, and whether each is a flag."""

CUMULATIVE, TERMINAL, SHAPING = "mean_cumulative", "mean_terminal", "mean_step_shaping"
TOTAL, MEAN_REWARD, MEDIAN_REWARD = "mean_total_reward", "mean_reward", "median_reward"
SUCCESS, SCORE = "success_rate", "mean_score"
PARSED, STEPS = "parsed_rate", "mean_n_steps"
_OWN_NAMES = (CUMULATIVE, TERMINAL, SHAPING, TOTAL, MEAN_REWARD, SUCCESS, SCORE, PARSED, STEPS)
_CORRECT = "_correct"


@dataclass(frozen=True, eq=False)
class Quantity:
    name: str
    kind: Kind
    values: Floats
    """One for each episode. NaN means missing."""
    weights: Floats | None = None
    """For a share of turns: how many turns each value stands for."""
    outcome: str | None = None
    corrected: Callable[[Integers], Estimate] | None = None
    """For a judge's flag that labels correct: the rate of the episodes at some positions."""

    @property
    def is_known(self) -> bool:
        return not np.isnan(self.values).all()

    @cached_property
    def is_rate(self) -> bool:
        """Decided for the whole run, so that every step of a curve has one kind of interval."""
        is_binary = self.name not in (STEPS, SHAPING) and estimates.is_binary(self.values)
        return self.kind == "rate" or is_binary

    def estimate(self, places: Integers, tasks: Integers) -> Estimate:
        if self.corrected:
            return self.corrected(places)
        values = self.values[places]
        if not self.is_rate:
            return estimates.mean_estimate(values, tasks[places])
        if self.weights is None:
            return estimates.estimate(values, tasks[places], is_flag=self.kind == "rate")
        return estimates.rate_estimate(values, tasks[places], self.weights[places])


@dataclass(frozen=True, eq=False)
class RunEpisodes:
    """A training's rollouts, or a checkpoint's episodes."""

    run: Run
    frame: Frame
    """Its `reward` is the environment's own total, where an episode has one."""
    total_reward: Floats
    outcome_names: Sequence[str]

    @cached_property
    def tasks(self) -> Integers:
        return numbered(self.frame.tasks)[1]


def find_outcomes(everything: Sequence[RunEpisodes]) -> Outcomes:
    def is_flag(name: str) -> bool:
        seen = [name in p.frame.flags for p in everything if name in p.frame.outcomes]
        declared = [p.run.env_traits.outcomes.get(name) for p in everything]
        return all(seen) if seen else "number" not in declared

    return {name: is_flag(name) for episodes in everything for name in episodes.outcome_names}


@np.errstate(over="ignore")
def of_rollouts(episodes: RunEpisodes, outcomes: Outcomes) -> list[Quantity]:
    """In the order of reward_components.csv."""
    frame = episodes.frame
    # The terms are columns only where nothing else splits the reward.
    terms = frame.terms if np.isnan(frame.terminal_reward).all() else {}
    return [
        Quantity(CUMULATIVE, "reward", frame.reward),
        Quantity(TERMINAL, "reward", frame.terminal_reward),
        Quantity(SHAPING, "reward", frame.reward - frame.terminal_reward),
        *_outcomes(frame, outcomes),
        _parsed(frame),
        Quantity(STEPS, "number", frame.step_count),
        Quantity(TOTAL, "reward", episodes.total_reward),
        Quantity(SUCCESS, "rate", frame.success),
        Quantity(SCORE, "number", frame.score),
        *(Quantity(TERM_PREFIX + name, "term", sums) for name, sums in terms.items()),
        Quantity(UNSCORED_RATE, "rate", frame.unscored.astype(np.float64)),
    ]


def of_checkpoint(episodes: RunEpisodes, outcomes: Outcomes) -> list[Quantity]:
    """In the order of checkpoint_evals.csv, where a flag `X_correct` is the accuracy `X_acc`."""
    frame, accuracies, others = episodes.frame, [], []
    for quantity in _outcomes(frame, outcomes):
        if quantity.name.endswith(suffix := f"{_CORRECT}_rate") and quantity.kind == "rate":
            accuracies.append(replace(quantity, name=quantity.name.removesuffix(suffix) + "_acc"))
        else:
            others.append(quantity)
    unscored = frame.unscored
    return [
        Quantity(MEAN_REWARD, "reward", counted_reward(frame.reward, unscored)),
        Quantity(SUCCESS, "rate", counted_success(frame.success, unscored)),
        *accuracies,
        *others,
        Quantity(SCORE, "number", frame.score),
        _parsed(frame),
        Quantity(SCORED_REWARD, "reward", frame.reward),
        Quantity(SCORED_SUCCESS, "rate", frame.success),
        Quantity(UNSCORED_RATE, "rate", unscored.astype(np.float64)),
    ]


def kind_by_name(name: str) -> Kind:
    """For a column that came with no episodes."""
    if name.startswith(TERM_PREFIX):
        return "term"
    if name in (CUMULATIVE, TERMINAL, SHAPING, TOTAL, MEAN_REWARD, SCORED_REWARD):
        return "reward"
    return "rate" if name.endswith(("_rate", "_acc", SCORED_SUCCESS)) else "number"


def _outcomes(frame: Frame, outcomes: Outcomes) -> Iterator[Quantity]:
    taken = {*_OWN_NAMES, SCORED_REWARD, UNSCORED_RATE}
    # One that only the other runs of the training have is an annotation if it is named as one.
    elsewhere = {n for n in outcomes.keys() - frame.outcomes.keys() if n.startswith(PREFIX)}
    annotations = frame.annotations | elsewhere
    for name, is_flag in outcomes.items():
        values = frame.outcomes.get(name, np.full(len(frame.ids), np.nan))
        outcome = Outcome(name, values, is_flag, is_annotation=name in annotations)
        outcome = outcome.avoiding(taken)
        taken.add(outcome.metric)
        if name in frame.reviews:
            yield from annotation_quantities(frame, name)
        else:
            yield Quantity(outcome.metric, "rate" if is_flag else "number", values, outcome=name)


def annotation_quantities(frame: Frame, name: str) -> Iterator[Quantity]:
    """The annotation, and then the judge's own rate if labels correct it."""
    values = frame.outcomes[name]
    if review := frame.reviews.get(name):
        curve = corrected_curve(review, numbered(frame.tasks)[1], frame.train_step)
        yield Quantity(name, "rate", values, outcome=name, corrected=curve)
        yield Quantity(name + JUDGE_RATE, "rate", review.verdicts, outcome=name)
    else:
        yield Quantity(name, "rate" if name in frame.flags else "number", values, outcome=name)


def _parsed(frame: Frame) -> Quantity:
    judged = np.where(frame.judged_turns > 0, frame.judged_turns, np.nan)
    return Quantity(PARSED, "rate", frame.parsed_turns / judged, weights=judged)
