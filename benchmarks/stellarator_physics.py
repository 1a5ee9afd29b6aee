"""The real solver against every design of the reference table."""

import sys
import tempfile
from contextlib import closing
from pathlib import Path

from fusion_lab.solver.pool import SolverPool
from tests.fusion_lab.reference import METRICS, read_designs

TOLERANCE = 1e-3


def main() -> None:
    table = read_designs("stellarator-designs-0.9.4.csv")
    with tempfile.TemporaryDirectory() as cache, closing(SolverPool(Path(cache))) as solver:
        answers = {design: solver.prefetch(design) for design in table}
        pairs = [(answers[design].result(), expected) for design, expected in table.items()]
    mismatches = sum(ours.failed != theirs.failed for ours, theirs in pairs)
    solved = [(ours, theirs) for ours, theirs in pairs if not (ours.failed or theirs.failed)]
    print(f"{solver.version}: {len(solved)} of {len(pairs)} designs solve; {mismatches} mismatches")
    worst = {
        name: max(abs(getattr(ours, name) / getattr(theirs, name) - 1) for ours, theirs in solved)
        for name in METRICS
    }
    for name, difference in worst.items():
        print(f"{name:24} differs by at most {difference:.1e}")
    if mismatches or max(worst.values()) > TOLERANCE:
        sys.exit("the solver does not agree with the table")


if __name__ == "__main__":
    main()
