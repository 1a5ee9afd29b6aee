"""How often `diagnose` finds what was planted in a training, and alarms in a healthy one.

python -m benchmarks.diagnose_power [RUNS [FIRST_SEED]]
"""

import sys
from collections import Counter

from rollbook.analysis.diagnosis import KINDS
from tests.tracking.analysis.diagnosis_simulation import OF_TEXT, Design, false_alarm, is_found

LEAST_POWER, MOST_FALSE_ALARMS = 0.9, 0.05
DESIGNS = {
    "rollouts: 120 steps of 4 groups": Design(120, 4, 8, has_rollouts=True),
    "log: 250 steps of 2 groups": Design(250, 2, 8),
    "log: 200 steps of 64 groups": Design(200, 64, 8),
}


def main(runs: int = 100, first: int = 0) -> int:
    seeds, holds = range(first, first + runs), True
    print(f"| planted | {' | '.join(DESIGNS)} |\n|---|{'--:|' * len(DESIGNS)}")
    for kind in KINDS:
        cells = []
        for design in DESIGNS.values():
            if kind in OF_TEXT and not design.has_rollouts:
                cells.append("-")
                continue
            share = sum(is_found(seed, design, kind) for seed in seeds) / runs
            holds &= share >= LEAST_POWER
            cells.append(f"{share:.0%}")
        print(f"| `{kind}` | {' | '.join(cells)} |", flush=True)
    cells = []
    for design in DESIGNS.values():
        alarms = Counter(one.kind for seed in seeds if (one := false_alarm(seed, design)))
        holds &= alarms.total() / runs <= MOST_FALSE_ALARMS
        cells.append(f"{alarms.total() / runs:.0%} {', '.join(alarms)}".strip())
    print(f"| nothing: any problem, at any step | {' | '.join(cells)} |")
    print("Both targets hold." if holds else "A target is missed.")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3])))
