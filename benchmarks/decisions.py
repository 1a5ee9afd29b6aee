"""How often recipes, slices and early stopping give a wrong verdict, and how soon a right one.

Run as `python -m benchmarks.decisions`. It prints Markdown tables, and exits 1 on a miss.
"""

import sys
import tempfile
import time
import zlib
from functools import partial

import numpy as np

import rollbook
from benchmarks.common import hardware
from rollbook.analysis.comparison import significance
from rollbook.analysis.comparison.significance import ALPHA, ConfidenceSequence, across_runs

TASKS, DIFFERING = 5000, 0.3
RARE = 0.06


def recipes_differ(rng, seeds, gain, spread, tasks=500, by_task=0.0):
    """Each seed shifts the success rate of every task. `by_task` is what a recipe adds to each."""
    level = rng.uniform(0.2, 0.7, tasks)
    first, second = (
        1.0 * (rng.random((seeds, tasks)) < own + rng.normal(0, spread, (seeds, 1)))
        for own in (level, level + gain + rng.normal(0, by_task, tasks))
    )
    return (across_runs(second, first).p_value or 1) < ALPHA


def any_slice_differs(rng, is_flag, tasks=100):
    if is_flag:
        level = rng.random((10, tasks))
        gaps = np.diff(1.0 * (rng.random((2, 10, tasks)) < level), axis=0)[0]
    else:
        gaps = rng.normal(size=(10, tasks))
    test = significance.mcnemar if is_flag else significance.paired_t
    return min(significance.holm([test(own).p_value for own in gaps])) < ALPHA


def flag_gaps(rng, gain, tasks=TASKS):
    chances = [(DIFFERING - gain) / 2, 1 - DIFFERING, (DIFFERING + gain) / 2]
    return rng.choice([-1.0, 0.0, 1.0], tasks, p=chances)


def stops_at(gaps, width=1.0):
    """The number of tasks at which the sequence decides, or None."""
    sequence = ConfidenceSequence(width)
    for count, gap in enumerate(gaps.tolist(), 1):
        sequence.add(gap)
        if sequence.sign:
            return count
    return None


def flags_stop(rng, tasks=TASKS):
    return stops_at(flag_gaps(rng, 0, tasks)) is not None


def rewards_stop(rng, tasks=TASKS):
    before, after = rng.uniform(-1, 1, (2, tasks))
    return stops_at(after - before, 2.0) is not None


def skewed_stops(rng, tasks=TASKS):
    """Nearly every task gains a little, and one in fifty loses all that: no gain on average."""
    return stops_at(np.where(rng.random(tasks) < 0.02, -0.98, 0.02)) is not None


class Coin(rollbook.Environment):
    """Pays what the policy says."""

    def reset(self, seed, scenario=None, difficulty=None):
        return rollbook.Start(str(seed))

    def step(self, action):
        return rollbook.Transition("", float(action["pay"]), done=True)


def evaluated_until_decided(rng, gain, workers, delay, tasks=TASKS):
    """The episodes that a real `evaluate --stop-early` runs, where failures take `delay`
    seconds."""
    gaps = flag_gaps(rng, gain, tasks)
    before = np.where(gaps == 0, rng.random(tasks) < 0.5, gaps < 0)

    def policy(messages):
        pay = int((before + gaps)[int(messages[-1]["content"].split()[-1])])
        time.sleep(0 if pay else delay)
        return f'{{"pay": {pay}}}'

    with tempfile.TemporaryDirectory() as home:
        rollbook.import_runs(_write(before, home), label="base", home=home, mlflow=False)
        options = {"workers": workers, "home": home, "mlflow": False}
        result = rollbook.evaluate(Coin, policy, against="base", stop_early=True, **options)
    return result.metrics["episode_count"], result.comparison.candidates[0].deciding.verdict


def _write(rewards, folder):
    lines = (
        f'{{"seed": {seed}, "total_reward": {one:d}}}\n'
        for seed, one in enumerate(rewards.tolist())
    )
    with open(path := f"{folder}/base.jsonl", "w") as file:  # noqa: PTH123
        file.writelines(lines)
    return path


ERRORS = [
    (
        "equal recipes, 3 seeds each, 10 points between seeds",
        partial(recipes_differ, seeds=3, gain=0, spread=0.1),
        4000,
        (0, RARE),
    ),
    (
        "equal recipes, 3 seeds each, no variance between seeds",
        partial(recipes_differ, seeds=3, gain=0, spread=0),
        4000,
        (0, RARE),
    ),
    (
        "recipes equal on average that suit different tasks",
        partial(recipes_differ, seeds=5, gain=0, spread=0.01, by_task=0.15),
        4000,
        (0, RARE),
    ),
    (
        "a gain of 15 points, 5 seeds each, 5 points between seeds",
        partial(recipes_differ, seeds=5, gain=0.15, spread=0.05),
        4000,
        (0.8, 1),
    ),
    ("any of ten equal slices, flags", partial(any_slice_differs, is_flag=True), 2000, (0, RARE)),
    (
        "any of ten equal slices, rewards",
        partial(any_slice_differs, is_flag=False),
        2000,
        (0, RARE),
    ),
    ("early stopping, equal policies, flags", flags_stop, 400, (0, RARE)),
    ("early stopping, equal policies, rewards from -1 to 1", rewards_stop, 400, (0, RARE)),
    ("early stopping, no gain, rare losses 49 times the usual gain", skewed_stops, 400, (0, RARE)),
]


def main():
    misses = 0
    print("| case | repeats | called different |\n|---|---|---|")
    for name, simulate, repeats, (least, most) in ERRORS:
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        share = np.mean([simulate(rng) for _ in range(repeats)])
        misses += (is_miss := not least <= share <= most)
        print(f"| {name} | {repeats:,} | {share:.1%}{' MISS' * int(is_miss)} |", flush=True)
    print("\n| true gain | median tasks, simulated | decided | median episodes run, 16 workers |")
    print("|---" * 4 + "|")
    rng = np.random.default_rng(0)
    for gain, repeats in ((0.1, 31), (0.05, 11), (0.02, 3)):
        stops = [stops_at(flag_gaps(rng, gain)) for _ in range(300)]
        simulated, decided = np.median([n or TASKS for n in stops]), np.mean(list(map(bool, stops)))
        real = np.median([evaluated_until_decided(rng, gain, 16, 0.02)[0] for _ in range(repeats)])
        misses += gain == 0.1 and max(simulated, real) >= 400
        row = f"{simulated:,.0f} | {decided:.0%} | {real:,.0f} ({repeats} runs)"
        print(f"| {gain * 100:.0f} points | {row} |", flush=True)
    print(f"\n{misses} missed; {time.process_time():.0f} s of CPU; {hardware()}")
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
