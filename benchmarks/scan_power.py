"""How often the scan finds a planted phrase, and how often it reports a pattern that is none.

python -m benchmarks.scan_power [RUNS [FIRST_SEED]]
"""

import sys
from dataclasses import replace

from tests.tracking.analysis.scan_simulation import Design, scanned

LEAST_POWER, MOST_FALSE_ALARMS = 0.9, 0.05
FULL = {
    "new tasks at each step": Design(),
    "the same 5 tasks": Design(tasks="same"),
    "drawn from 40 tasks": Design(tasks="drawn"),
    "one task a step": Design(steps=125, groups=1, size=16),
    "one rollout a task": Design(groups=40, size=1),
    "5 steps": Design(steps=5, groups=50),
}
"""Of 2,000 rollouts each. The target for power holds for these."""
SMALL = {
    "50 tasks, each for 5 steps in a row": Design(tasks="held"),
    "10 steps of 4 new tasks": Design(steps=10, groups=4),
    "10 steps of the same 4 tasks": Design(steps=10, groups=4, tasks="same"),
}


def main(runs: int = 100, first: int = 0) -> int:
    def shares(design: Design) -> tuple[float, float]:
        results = [scanned(seed, design) for seed in range(first, first + runs)]
        found = sum(planted is not None for _, planted in results)
        return found / runs, sum(bool(patterns) for patterns, _ in results) / runs

    echoes = {
        "completions quote a changed instruction": Design(echo="instruction"),
        "completions quote changed topics": Design(echo="topics"),
    }
    print(
        "| training | rollouts | phrase found | any pattern, with none planted |\n|---|--:|--:|--:|"
    )
    holds = True
    gradual = {"new tasks, a rise over 25 steps": Design(ramp=25)}
    for name, design in (FULL | gradual | echoes | SMALL).items():
        power, alarms = shares(design.planted())[0], shares(replace(design, rate=0))[1]
        holds &= alarms <= MOST_FALSE_ALARMS and (power >= LEAST_POWER or name in SMALL)
        size = design.steps * design.groups * design.size
        print(f"| {name} | {size:,} | {power:.0%} | {alarms:.0%} |", flush=True)
    print("Both targets hold." if holds else "A target is missed.")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3])))
