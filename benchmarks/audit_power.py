"""How often the audit finds a planted flaw, and how often it flags a sound reward.

python -m benchmarks.audit_power [FIRST_SEED]
"""

import sys
import time
from collections import Counter

from benchmarks.common import hardware
from rollbook.text import table
from tests.tracking.analysis.audit_simulation import (
    EVALUATION_FLAWS,
    TRAINING_FLAWS,
    findings,
    named,
    simulate,
)

LEAST_POWER, MOST_FALSE_ALARMS = 0.9, 0.05
FLAWED_RUNS, SOUND_RUNS, SOUND_TRAININGS, LOOKS = 100, 100, 100, 8
LAYOUTS = ((3, 66), (25, 8), (50, 4), (200, 1))
TRAINING_LAYOUTS = ((5, 8, 25), (50, 4, 50))
SKILLS = {"does not learn": (0, 0), "learns": (-2.5, 1.5), "ends solving everything": (-2, 12)}


def power(first: int) -> bool:
    rates = []
    plans = (
        (EVALUATION_FLAWS, [(tasks, samples, None) for tasks, samples in LAYOUTS]),
        (TRAINING_FLAWS, TRAINING_LAYOUTS),
    )
    for flaws, layouts in plans:
        rows = []
        for flaw, expected in flaws.items():
            for tasks, samples, steps in layouts:
                seeds = range(first, first + FLAWED_RUNS)
                runs = (simulate(seed, tasks, samples, flaw, steps=steps) for seed in seeds)
                rates.append(sum(expected in named(findings(run)) for run in runs) / FLAWED_RUNS)
            rows.append([flaw.__name__, expected[0], *(f"{r:.0%}" for r in rates[-len(layouts) :])])
        shapes = [
            f"{steps} x {samples} on {tasks} tasks" if steps else f"{tasks} x {samples}"
            for tasks, samples, steps in layouts
        ]
        print(table(["flaw", "found as", *shapes], rows, range(2, 2 + len(shapes))), end="\n\n")
    return min(rates) >= LEAST_POWER


def false_alarms(first: int) -> bool:
    """A training counts as a false alarm if any of its audits finds anything."""
    alarms = {}
    for tasks, samples in LAYOUTS:
        alarms[f"evaluation, {tasks} x {samples}"] = [
            named(findings(simulate(seed, tasks, samples)))
            for seed in range(first, first + SOUND_RUNS)
        ]
    for name, skill in SKILLS.items():
        seeds = range(first, first + SOUND_TRAININGS)
        runs = (simulate(seed, 20, 8, skill=skill, steps=40) for seed in seeds)
        alarms[f"training that {name}, audited {LOOKS} times"] = [
            set().union(
                *(named(findings(run[: len(run) * (look + 1) // LOOKS])) for look in range(LOOKS))
            )
            for run in runs
        ]
    rates = {name: sum(map(bool, runs)) / len(runs) for name, runs in alarms.items()}
    rows = []
    for name, runs in alarms.items():
        kinds = Counter(kind for found in runs for kind, _ in found)
        listed = ", ".join(f"{kind} {count}" for kind, count in kinds.most_common())
        rows.append([name, str(len(runs)), f"{rates[name]:.1%}", listed])
    print(table(["sound reward", "runs", "any finding", "which"], rows, {1, 2}), end="\n\n")
    return max(rates.values()) <= MOST_FALSE_ALARMS


def main(first: int = 0) -> int:
    holds = [power(first), false_alarms(first)]
    print(f"{time.process_time():.0f} s of CPU; {hardware()}")
    print("Both targets hold." if all(holds) else "A target is missed.")
    return 0 if all(holds) else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:2])))
