"""Intervals that cover the choice of runs as well as of tasks."""

import math
from collections.abc import Sequence

import numpy as np

from rollbook.analysis.comparison.formulas import Evidence, student
from rollbook.analysis.estimates import ROUNDING
from rollbook.records.frame import Floats, Integers


@np.errstate(over="ignore", invalid="ignore")
def run_by_task(values: Floats, runs: Integers, tasks: Integers, shape: tuple[int, int]) -> Floats:
    """Each run's mean on each task, in a row for each run. NaN where it has no value."""
    known = ~np.isnan(values)
    cells, size = (runs * shape[1] + tasks)[known], shape[0] * shape[1]
    means = np.bincount(cells, values[known], size) / np.bincount(cells, minlength=size)
    return np.asarray(means, dtype=np.float64).reshape(shape)


@np.errstate(over="ignore", invalid="ignore")
def across_runs(
    candidate: Floats, baseline: Floats | None = None, *, is_flag: bool = False
) -> Evidence:
    """A recipe's mean, less the baseline's if there is one. Each has a row for each run.

    Runs and tasks are crossed random effects. The variance is that between the runs' means, as in
    Welch's test, plus what the tasks add beyond the noise which those means already show. The
    degrees of freedom are Satterthwaite's.
    """
    sides = [candidate] if baseline is None else [candidate, baseline]
    gaps = candidate.mean(axis=0) - (0 if baseline is None else baseline.mean(axis=0))
    centre, tasks = float(gaps.mean()), gaps.size
    if tasks < 2 or min(map(len, sides)) < 2:
        return Evidence("none", centre)
    parts = [(float(side.mean(axis=1).var(ddof=1)) / len(side), len(side) - 1) for side in sides]
    between_tasks = float(gaps.var(ddof=1)) - sum(_residual(side) / len(side) for side in sides)
    parts.append((max(between_tasks, 0.0) / tasks, tasks - 1))
    # Without the noise, a few runs that agree by chance would give a very narrow interval.
    noise = sum(_residual(side) / side.size for side in sides)
    variance = sum(part for part, _ in parts)
    size = max(float(np.abs(side).max()) for side in sides)
    if not math.isfinite(variance + noise) or math.sqrt(variance + noise) <= ROUNDING * size:
        return Evidence("none", 0.0 if abs(centre) <= ROUNDING * size else centre)
    freedom = _freedom(parts, variance) if variance else tasks - 1
    found = student("across_runs", centre, math.sqrt(max(variance, noise)), freedom, 1)
    if is_flag and found.low is not None and found.high is not None:
        least = 0.0 if baseline is None else -1.0
        found = found._replace(low=max(found.low, least), high=min(found.high, 1.0))
    return found._replace(effect=None)


def _freedom(parts: Sequence[tuple[float, int]], variance: float) -> float:
    return 1 / math.fsum((part / variance) ** 2 / freedom for part, freedom in parts)


def _residual(side: Floats) -> float:
    """The mean square that is left once each run's and each task's mean is taken out."""
    rest = side - side.mean(axis=0) - side.mean(axis=1, keepdims=True) + side.mean()
    return float((rest**2).sum() / ((side.shape[0] - 1) * (side.shape[1] - 1)))
