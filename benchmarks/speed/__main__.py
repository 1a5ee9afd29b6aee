"""Measure each row of the speed table beside its reference, and print the table."""

import argparse
import os
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

from benchmarks.common import hardware, neutral_environment
from benchmarks.speed.table import HEADING

ROWS = [
    "evaluate",
    "server",
    "log",
    "rollouts",
    "tracking",
    "imports",
    "write",
    "questions",
    "reasoning",
    "growth",
    "many_runs",
    "size",
    "long",
    "scan",
    "help",
    "stellarator",
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)} (all)")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the episodes (1)")
    given = parser.parse_args()
    if unknown := [name for name in given.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}: choose from {', '.join(ROWS)}")
    if not 0 < given.scale <= 100:
        parser.error("give a --scale above 0, such as 0.1")
    environment = neutral_environment()
    os.environ.clear()
    os.environ.update(environment)

    print(f"{hardware()}; scale {given.scale:g}\n\n{HEADING}", flush=True)
    took = []
    for name in given.rows or ROWS:
        began = time.monotonic()
        with tempfile.TemporaryDirectory(prefix="rollbook-bench-") as folder:
            row = import_module(f"benchmarks.speed.{name}")
            for line in row.measure(Path(folder), given.scale):
                print(line, flush=True)
        took.append(f"{name} {time.monotonic() - began:.0f} s")
    print(f"\nMeasuring took: {', '.join(took)}", file=sys.stderr)


if __name__ == "__main__":
    main()
