"""A judge's rate, corrected by a person's labels of a random sample of the episodes.

This is the post-stratified form of prediction-powered inference. The episodes are split by the
judge's answer, the labels give the true rate within each stratum, and the strata are weighted by
their sizes. The interval combines each stratum's own by MOVER (Zou and Donner, 2008), and adds the
variance between tasks.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from rollbook.analysis import estimates
from rollbook.analysis.estimates import TAIL, Estimate
from rollbook.records.frame import NO_VERDICT, Floats, Integers, Review

_PRIOR = 1 / 3
"""The prior count in a stratum's interval, between Clopper-Pearson's (0) and Jeffreys' (1/2). In
simulations the first wasted labels, and the second covered less than 95%."""
_LABELS_PER_WINDOW = 30


class WeightedRun(NamedTuple):
    review: Review
    tasks: Integers
    """Each episode's task code, which must be consistent across the runs that are summed."""
    weights: Floats
    """Each episode's weight: 0 if it was not judged, and negative in a baseline."""


def corrected_rate(review: Review, tasks: Integers) -> Estimate:
    """The true rate among the judged episodes. It is unknown if none of them is labelled."""
    if not review.label_count:
        return Estimate(None)
    return weighted_sum([WeightedRun(review, tasks, review.is_judged / review.is_judged.sum())])


def weighted_sum(runs: Sequence[WeightedRun]) -> Estimate:
    """A mean or a difference of true rates. Each run is corrected by its own labels alone.

    The interval holds whatever the episodes that the person skipped would have been labelled.
    """
    size = max(int(run.tasks.max()) for run in runs) + 1
    fitted, residuals, counted = np.zeros(size), np.zeros(size), 0.0
    strata = []
    for review, tasks, weights in runs:
        predicted = np.zeros(len(tasks))
        for answer in (0, NO_VERDICT, 1):
            if not (members := (review.answers == answer) & (weights != 0)).any():
                continue
            share, drawn = weights[members].sum(), members & ~np.isnan(review.labels)
            labels, own = review.labels[drawn], np.abs(weights[drawn])
            rates = _stratum_rates(labels, tasks[drawn], own, answer)
            strata.append(np.sort(share * rates))
            predicted[members] = rates[2]
            errors = np.where(labels == NO_VERDICT, answer, labels) - rates[2]
            by_task = np.bincount(tasks[drawn], share * own / (own.sum() or 1) * errors, size)
            residuals += by_task
            counted += float(by_task @ by_task)
        predicted -= np.average(predicted, weights=weights)
        fitted += np.bincount(tasks, weights * predicted, size)

    task_count = len(np.unique(np.concatenate([run.tasks[run.weights != 0] for run in runs])))
    between_tasks = 0.0
    if task_count > 1:  # without the variance that the strata's intervals already count
        variance = max(np.sum((fitted + residuals) ** 2) - counted, np.sum(fitted**2))
        variance *= task_count / (task_count - 1)
        between_tasks = estimates.t_quantile(task_count - 1) * math.sqrt(variance)
    lows, least, values, most, highs = np.array(strata).T
    low = least.sum() - math.hypot(between_tasks, *(least - lows))
    high = most.sum() + math.hypot(between_tasks, *(highs - most))
    floor = -1.0 if any(run.weights.min() < 0 for run in runs) else 0.0
    return Estimate(float(values.sum()), max(float(low), floor), min(float(high), 1.0))


def _stratum_rates(labels: Floats, tasks: Integers, weights: Floats, answer: float) -> Floats:
    """Five values: the lower limit, the rate with skipped labels taken as no, as the judge's answer
    and as yes, and the upper limit."""
    if not labels.size:
        return np.array([0, answer, answer, answer, 1], dtype=np.float64)
    filled = [np.where(labels == NO_VERDICT, fill, labels) for fill in (0, answer, 1)]
    least, rate, most = (min(float(np.average(one, weights=weights)), 1) for one in filled)
    trials = weights.sum() ** 2 / (weights @ weights)  # Kish's effective number
    error, task_count = estimates.clustered_error(filled[1], tasks, weights)
    size = min(estimates.effective_size(rate, error, task_count, trials), trials)

    def reach(share: float) -> float:
        """How far the lower limit lies below this rate."""
        hits, misses = share * size + _PRIOR, (1 - share) * size + 1 - _PRIOR
        return max(share - float(scipy.special.betaincinv(hits, misses, TAIL)), 0.0)

    return np.array([least - reach(least), least, rate, most, most + reach(1 - most)])


def corrected_curve(
    review: Review, tasks: Integers, steps: Floats
) -> Callable[[Integers], Estimate]:
    """A function from the positions of some steps' episodes to their corrected rate.

    A step has too few labels of its own. So the training is cut into windows of 30 labels or more,
    and the judge's rate at a step is moved by the judge's bias in that window.
    """
    label_steps = np.sort(steps[review.is_labelled])
    cuts = label_steps[_LABELS_PER_WINDOW : 1 - _LABELS_PER_WINDOW : _LABELS_PER_WINDOW]
    windows = np.searchsorted(np.unique(cuts[cuts > label_steps[0]]), steps, side="right")
    answers = review.answers
    biases = np.zeros((windows.max() + 1, 3))
    for window in np.unique(windows[review.is_labelled]):
        within = windows == window
        found = np.array(corrected_rate(review[within], tasks[within]))
        biases[window] = found - np.nanmean(answers[within])

    def rate_at(places: Integers) -> Estimate:
        places = places[review.is_judged[places]]
        if len(places) in (0, review.judged_count):
            return corrected_rate(review[places], tasks[places])
        own = np.array(estimates.rate_estimate(answers[places], tasks[places]))
        bias = biases[windows[places]].mean(axis=0)
        reaches = np.hypot(own - own[0], bias - bias[0]) * [0, -1, 1]
        return Estimate(*np.clip(own[0] + bias[0] + reaches, 0, 1).tolist())

    return rate_at


def labels_to_halve(
    estimate: Estimate, labelled: int, answers: Floats, tasks: Integers
) -> int | None:
    """About how many more labels would halve the interval. None if labelling all would not."""
    (rate, low, high), judged = estimate, int(np.sum(~np.isnan(answers)))
    if rate is None or low is None or high is None or labelled >= judged:
        return None
    # With every label, a task's episodes would be about as alike as the judge finds them.
    spread = estimates.clustered_error(answers, tasks)
    size = estimates.effective_size(float(np.nanmean(answers)), *spread, judged)
    now, least = (high - low) ** 2, float(np.ptp(estimates.clopper_pearson(rate, size))) ** 2
    if now / 4 <= least:
        return None
    # The squared width is `least` plus a part that falls as 1 / labels.
    inverse = 1 / judged + (1 / labelled - 1 / judged) * (now / 4 - least) / (now - least)
    return math.ceil(1 / inverse) - labelled
