"""Which test suits two runs' task means."""

import math

import numpy as np

from rollbook.analysis.comparison import formulas
from rollbook.analysis.comparison.formulas import Evidence
from rollbook.analysis.comparison.tasks import TaskMeans, average, differences


@np.errstate(over="ignore", invalid="ignore")
def across_tasks(baseline: TaskMeans, candidate: TaskMeans, is_flag: bool) -> Evidence:
    """The difference on tasks like these paired ones."""
    gaps = differences(baseline.means, candidate.means)
    if gaps.size == 1:
        return _if_finite(Evidence("none", float(gaps[0])))
    if is_flag:
        samples = float(np.minimum(baseline.counts, candidate.counts).mean())
        evidence = formulas.mcnemar(gaps, samples)
    else:
        evidence = formulas.paired_t(gaps)
    if (gaps == gaps[0]).all():
        p_value = formulas.sign_test(int(np.count_nonzero(gaps)), 0)
        evidence = evidence.tested_by("sign", p_value)._replace(effect=math.inf)
    return _if_finite(evidence)


@np.errstate(over="ignore", invalid="ignore")
def on_these_tasks(baseline: TaskMeans, candidate: TaskMeans, is_flag: bool) -> Evidence | None:
    """The difference on exactly these paired tasks, if each has two or more samples a run."""
    counts = np.concatenate([baseline.counts, candidate.counts])
    if counts.min() < 2:
        return None
    gaps = differences(baseline.means, candidate.means)
    errors = np.concatenate([baseline.errors, candidate.errors])
    varies = errors.any()
    if is_flag:
        # Price and Bonett's added counts: a task that never succeeded is not sure to fail.
        hits = np.concatenate([baseline.means, candidate.means]) * counts
        rates = (hits + 1 / gaps.size) / (counts + 2 / gaps.size)
        errors = np.sqrt(rates * (1 - rates) / (counts - 1))
    evidence = _if_finite(formulas.stratified_t(gaps, errors, counts))
    if varies or evidence.difference is None:
        return evidence
    p_value = formulas.permutation_test(gaps, baseline.counts, candidate.counts)
    return evidence.tested_by("permutation", p_value)._replace(effect=None)


@np.errstate(over="ignore", invalid="ignore")
def unpaired(baseline: TaskMeans, candidate: TaskMeans, is_flag: bool) -> Evidence:
    """The difference between runs that have no task in common."""
    sides = baseline.means, candidate.means
    if not all(side.size for side in sides):
        return Evidence("none")
    difference = float(differences(*(np.array([average(side)]) for side in sides))[0])
    if any(side.size == 1 for side in sides):
        return _if_finite(Evidence("none", difference))
    evidence = formulas.welch(*sides, difference, is_flag)
    if not any(differences(side, np.full_like(side, side[0])).any() for side in sides):
        p_value = formulas.split_test(sides[0].size, sides[1].size) if difference else 1.0
        evidence = evidence.tested_by("permutation", p_value)._replace(effect=None)
    return _if_finite(evidence)


def _if_finite(evidence: Evidence) -> Evidence:
    """Values near the largest float overflow, and must not give a verdict."""
    figures = (evidence.difference, evidence.low, evidence.high, evidence.p_value)
    is_finite = all(figure is None or math.isfinite(figure) for figure in figures)
    return evidence if is_finite else Evidence("none")
