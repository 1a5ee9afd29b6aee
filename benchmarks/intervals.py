"""How often intervals hold the truth, and how often one policy is called different from itself.

Run as `python -m benchmarks.intervals`. It prints Markdown tables, and exits 1 on a miss.
"""

import sys
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.common import hardware
from rollbook.analysis.comparison.pairing import Pairing, task_means
from rollbook.analysis.comparison.significance import ALPHA, holm
from rollbook.analysis.estimates import mean_estimate, rate_estimate

GRID = [(tasks, samples) for samples in (1, 8) for tasks in (5, 30, 300)]
CLOSED_GRID = [(3, 2), (3, 8), (3, 100), (30, 2), (30, 8)]
RATES = (0.02, 0.1, 0.5, 0.98)
CHECKPOINTS = 10
NORMAL, AT_LEAST, RARE, REPORTED = (0.93, 0.97), (0.92, 1.0), (0.0, 0.06), (0.0, 1.0)
SKEWED, SKEWED_FROM = (0.92, 0.99), 30
"""A skewed reward's mean is held to this from so many tasks on."""


class World(NamedTuple):
    """Where episodes come from."""

    levels: Callable
    """From a generator and a number of tasks to each task's true mean."""
    noise: Callable | None
    """From a generator and a shape to what episodes add to that. None for flags."""
    truth: float

    @property
    def is_flag(self):
        return self.noise is None

    def sample(self, rng, levels, samples):
        """The values of one run's episodes, and their tasks."""
        tasks = np.arange(levels.size).repeat(samples)
        if self.is_flag:
            return (rng.random(tasks.size) < levels[tasks]).astype(float), tasks
        return levels[tasks] + self.noise(rng, tasks.size), tasks


def rewards(task_spread):
    return World(lambda rng, n: rng.normal(0, task_spread, n), lambda rng, n: rng.normal(size=n), 0)


def skewed_rewards():
    """Log-normal tasks, with log-normal noise."""
    centre = np.exp(0.5)
    return World(
        lambda rng, n: rng.lognormal(size=n), lambda rng, n: rng.lognormal(size=n) - centre, centre
    )


def flags(rate, correlation=0.0):
    """With a `correlation` between the episodes of a task, tasks' rates are beta-distributed."""
    if not correlation:
        return World(lambda rng, n: np.full(n, rate), None, rate)
    weight = 1 / correlation - 1
    return World(lambda rng, n: rng.beta(rate * weight, (1 - rate) * weight, n), None, rate)


def summary_coverage(world, rng, tasks, samples, repeats):
    estimate = rate_estimate if world.is_flag else mean_estimate
    found = (
        estimate(*world.sample(rng, world.levels(rng, tasks), samples)) for _ in range(repeats)
    )
    return [np.mean([each.low <= world.truth <= each.high for each in found])]


def difference_coverage(world, gain, closed, rng, tasks, samples, repeats):
    """A reward rises by `gain`, more on some tasks; a flag fixes that share of its failures."""
    covered = []
    for _ in range(repeats):
        before = world.levels(rng, tasks)
        room = 1 - before if world.is_flag else rng.normal(1, 1, tasks)
        runs = [
            task_means(*world.sample(rng, at, samples)) for at in (before, before + gain * room)
        ]
        truth = gain * (room.mean() if closed else 1 - world.truth * world.is_flag)
        # Where no interval is given, none is wrong.
        low, high = _weigh(world, closed, *runs).interval or (-np.inf, np.inf)
        covered.append(low <= truth <= high)
    return [np.mean(covered)]


def false_differences(world, closed, rng, tasks, samples, repeats):
    """How often one policy differs from itself: in two runs, and anywhere among ten checkpoints."""
    in_pairs, in_series = [], []
    for _ in range(repeats):
        levels = world.levels(rng, tasks)
        first, *later = (
            task_means(*world.sample(rng, levels, samples)) for _ in range(CHECKPOINTS)
        )
        p_values = [_weigh(world, closed, first, run).p_value for run in later]
        in_pairs += [p_value < ALPHA for p_value in p_values]
        in_series.append(min(holm(p_values)) < ALPHA)
    return [np.mean(in_pairs), np.mean(in_series)]


def _weigh(world, closed, baseline, candidate):
    scope = "these_tasks" if closed else "across_tasks"
    return Pairing(baseline, candidate, scope, closed).test(world.is_flag)


class Row(NamedTuple):
    name: str
    simulate: Callable
    target: tuple[float, float]
    repeats: int


def tables() -> Iterator[tuple[str, list[tuple[int, int]], list[Row]]]:
    def summary(name, world, target, repeats):
        return Row(name, partial(summary_coverage, world), target, repeats)

    yield (
        "Coverage of a run's mean or rate",
        GRID,
        [
            summary("normal reward, tasks alike", rewards(0), NORMAL, 3000),
            summary("normal reward, tasks differ", rewards(2), NORMAL, 3000),
            summary("skewed reward", skewed_rewards(), SKEWED, 1500),
            *(summary(f"rate {r}, tasks alike", flags(r), AT_LEAST, 1500) for r in RATES),
            *(summary(f"rate {r}, tasks differ", flags(r, 0.3), AT_LEAST, 1500) for r in RATES),
        ],
    )
    for closed, grid, where in ((False, GRID, "open"), (True, CLOSED_GRID, "closed")):
        # Two samples a task leave Satterthwaite's degrees of freedom low, and the interval wide.
        worlds = [
            ("normal reward", rewards(2), 0.5, (NORMAL[0], 1.0) if closed else NORMAL, 2000),
            ("skewed reward", skewed_rewards(), 0.5, REPORTED, 800),
            ("rate 0.02 to 0.04", flags(0.02, 0.3), 1 / 49, AT_LEAST, 800),
            ("rate 0.1 to 0.28", flags(0.1, 0.3), 0.2, AT_LEAST, 800),
            ("rate 0.5 to 0.9", flags(0.5, 0.3), 0.8, AT_LEAST, 800),
        ]
        rows = [
            Row(name, partial(difference_coverage, world, gain, closed), target, repeats)
            for name, world, gain, target, repeats in worlds
        ]
        yield f"Coverage of a difference, {where} set of tasks", grid, rows
        worlds = [
            ("normal reward", rewards(2), 1200),
            ("skewed reward", skewed_rewards(), 400),
            ("rate 0.1", flags(0.1, 0.3), 300),
            ("rate 0.5", flags(0.5, 0.3), 600),
        ]
        rows = [
            Row(name, partial(false_differences, world, closed), RARE, repeats)
            for name, world, repeats in worlds
        ]
        yield f"False differences, two runs / ten checkpoints, {where} set of tasks", grid, rows


def main() -> int:
    misses = 0
    for title, grid, rows in tables():
        print(f"\n{title} (%), by tasks × samples\n")
        print("| | repeats |", " | ".join(f"{tasks} × {samples}" for tasks, samples in grid), "|")
        print("|---" * (len(grid) + 2) + "|")
        for name, simulate, (least, most), repeats in rows:
            cells = []
            for tasks, samples in grid:
                rng = np.random.default_rng([zlib.crc32(f"{title}{name}".encode()), tasks, samples])
                shares = simulate(rng, tasks, samples, repeats)
                is_miss = not all(least <= share <= most for share in shares)
                is_miss &= (least, most) != SKEWED or tasks >= SKEWED_FROM
                misses += is_miss
                cells.append(" / ".join(f"{100 * s:.1f}" for s in shares) + " MISS" * is_miss)
            print(f"| {name} | {repeats:,} |", " | ".join(cells), "|", flush=True)
    print(f"\n{misses} missed; {time.process_time():.0f} s of CPU; {hardware()}")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
