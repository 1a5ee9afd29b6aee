"""Logging a training's rollouts with their text, beside Trackio's traces.

Run as a program, this module logs a file of steps with one of the two, and prints the seconds
that it took until the last rollout was stored.
"""

import json
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from benchmarks.speed.cost import of_command
from benchmarks.speed.table import Line, require, scaled

TRACKIO_PYTHON = Path(sys.prefix, "trackio", "bin", "python")


def measure(folder: Path, scale: float) -> Iterator[Line]:
    from benchmarks.speed.reasoning import steps

    require(TRACKIO_PYTHON.exists(), f"{TRACKIO_PYTHON} is missing; 'make bench' installs it")
    count, file = scaled(20_000, scale), folder / "steps.json"
    file.write_text(json.dumps(list(steps(count))))
    offline = ["env", f"TRACKIO_DIR={folder}", "HF_HUB_OFFLINE=1"]
    theirs = of_command([*offline, TRACKIO_PYTHON, "-m", __name__, "trackio", file], folder)
    ours = of_command([sys.executable, "-m", __name__, "rollbook", file], folder)
    for name, table in (("bench.db", "traces"), ("home/rollbook.db", "episodes")):
        with closing(sqlite3.connect(folder / name)) as database:
            [[stored]] = database.execute(f"SELECT count(*) FROM {table}")
        require(stored == count, f"{name} lacks rollouts")
    seconds, reference = (float(cost.output.splitlines()[-1]) for cost in (ours, theirs))
    work = f"`log_rollouts` of {count:,} rollouts of 17 kB"
    yield Line(work, seconds, "Trackio's traces", reference, "s")


def _log_with_rollbook(steps: list[list[dict]]) -> float:
    import rollbook

    with rollbook.start_training("bench", home="home", mlflow=False) as training:
        began = time.perf_counter()
        for step, rollouts in enumerate(steps, 1):
            training.log_rollouts(step, rollouts)
        return time.perf_counter() - began


def _log_with_trackio(steps: list[list[dict]]) -> float:
    import trackio

    trackio.init("bench", embed=False, auto_log_gpu=False, auto_log_cpu=False)
    began = time.perf_counter()
    for step, rollouts in enumerate(steps, 1):
        traces = [trackio.Trace(rollout.pop("messages"), rollout) for rollout in rollouts]
        trackio.log({"rollouts": traces}, step=step)
    trackio.finish()
    return time.perf_counter() - began


if __name__ == "__main__":
    log = {"rollbook": _log_with_rollbook, "trackio": _log_with_trackio}[sys.argv[1]]
    print(log(json.loads(Path(sys.argv[2]).read_text())))
