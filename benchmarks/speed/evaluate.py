"""A whole evaluation with an instant model, beside Inspect AI on the same work."""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import ROLLBOOK
from benchmarks.speed import furnace
from benchmarks.speed.cost import Cost, median, of_command
from benchmarks.speed.table import Line, require, scaled

INSPECT_PYTHON = Path(sys.prefix, "inspect", "bin", "python")
ROUNDS = 3


def measure(folder: Path, scale: float) -> Iterator[Line]:
    require(INSPECT_PYTHON.exists(), f"{INSPECT_PYTHON} is missing; 'make bench' installs it")
    count = scaled(1000, scale)
    # Once each beforehand, so that no side is charged for a first use on this machine.
    _inspect(folder, 2)
    _rollbook(folder, 2, "first")
    reference = _inspect(folder, count)
    completed, reward = json.loads(reference.output)

    for way, options in (("`--no-mlflow`", ["--no-mlflow"]), ("published", [])):
        homes = [f"home-{len(options)}-{number}" for number in range(ROUNDS)]
        ours = median(_rollbook(folder, count, home, *options) for home in homes)
        run = json.loads(ours.output)
        require(run["summary"]["episode_count"] == completed == count, "episodes are missing")
        require(math.isclose(run["summary"]["mean_total_reward"], reward), "the rewards differ")
        require(bool(options or run["mlflow_run_id"]), "the run was not published")
        work, beside = f"{count:,} episodes of 6 turns, {way}", "Inspect AI"
        yield Line(f"{work}: CPU", ours.cpu_seconds, beside, reference.cpu_seconds, "s")
        yield Line(f"{work}: memory", ours.megabytes, beside, reference.megabytes, "MB")


def _inspect(folder: Path, count: int) -> Cost:
    # It keeps traces and buffers in the user's data folder.
    command = ["env", f"XDG_DATA_HOME={folder}", INSPECT_PYTHON]
    return of_command([*command, "-m", "benchmarks.speed.inspect_task", count], folder)


def _rollbook(folder: Path, count: int, home: str, *options: str) -> Cost:
    players = ["--env", furnace.ENV, "--policy", f"{furnace.__name__}:instant"]
    command = [ROLLBOOK, "evaluate", *players, "--seeds", f"0-{count - 1}", "--json"]
    return of_command([*command, "--home", home, *options], folder)
