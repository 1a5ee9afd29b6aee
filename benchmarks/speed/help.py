"""`rollbook --help`, beside importing click."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import ROLLBOOK
from benchmarks.speed.cost import median, of_command
from benchmarks.speed.table import Line

ROUNDS = 21


def measure(folder: Path, scale: float) -> Iterator[Line]:
    commands = ([ROLLBOOK, "--help"], [sys.executable, "-c", "import click"])
    rounds = [[of_command(command, folder) for command in commands] for _ in range(ROUNDS)]
    ours, bare = (median(costs).seconds * 1000 for costs in zip(*rounds, strict=True))
    yield Line("`rollbook --help`", ours, '`python -c "import click"`', bare, "ms")
