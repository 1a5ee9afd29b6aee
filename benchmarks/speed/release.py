"""Whole commands on large runs and on many small ones, beside the first release."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import ROLLBOOK
from benchmarks.speed import furnace, stores
from benchmarks.speed.cost import Cost, of_command
from benchmarks.speed.table import Line, Target, require, scaled
from benchmarks.speed.workload import collector_line
from rollbook.settings import Home

RELEASED = Path(sys.prefix, "released", "bin", "rollbook")
SMALL_RUNS = 50


def measure(folder: Path, scale: float) -> Iterator[Line]:
    require(RELEASED.exists(), f"{RELEASED} is missing; 'make bench' installs it")
    before = dict(_costs(RELEASED, folder / "before", scale))
    for work, seconds in _costs(ROLLBOOK, folder / "now", scale):
        yield Line(work, seconds, "the first release", before[work], "s", Target(1 / 4))


def _costs(program: object, folder: Path, scale: float) -> Iterator[tuple[str, float]]:
    """Each program makes its own stores."""
    folder.mkdir()

    def command(home: str, *arguments: object) -> Cost:
        return of_command([program, *arguments, "--home", home], folder)

    def evaluate(home: str, count: int, *options: str) -> None:
        players = "--env", furnace.ENV, "--policy", f"{furnace.__name__}:instant"
        seeds = "--seeds", f"0-{count // furnace.SAMPLES - 1}", "--samples", furnace.SAMPLES
        command(home, "evaluate", *players, *seeds, *options)

    def require_published(home: str) -> None:
        query = "SELECT 1 FROM runs WHERE mlflow_run_id IS NULL"
        require(not stores.bare(Home(folder / home), query), "a run was not published")

    evaluate("small", 20)  # so that the next is not charged for a first use
    for number in range(runs := max(round(SMALL_RUNS * scale), 2)):
        evaluate("small", 20, "--label", f"run-{number}", "--no-mlflow")
    yield f"`sync` of {runs} runs of 20 episodes", command("small", "sync").seconds
    require_published("small")

    count, home = scaled(200_000, scale), Home(folder / "large")
    evaluate("source", min(count, 1000), "--no-mlflow")
    evaluate("large", furnace.SAMPLES, "--no-mlflow")
    [[run_id]] = stores.bare(home, "SELECT run_id FROM runs")
    stores.fill(home, run_id, count, Home(folder / "source"))
    if program == ROLLBOOK:
        stores.finish(home)
    yield f"`audit` of {count:,} episodes", command("large", "audit", run_id).seconds
    exported = command("large", "export", run_id, "--output", file := folder / "episodes.jsonl")
    yield f"`export` of {count:,} episodes", exported.seconds
    file.unlink()
    yield f"`sync` of {count:,} episodes", command("large", "sync").seconds
    require_published("large")

    with file.open("w") as lines:
        lines.writelines(collector_line(seed) for seed in range(count // 2))
    imported = command("imported", "import", file, "--no-mlflow", "--json")
    [run] = json.loads(imported.output)["runs"]
    require(run["summary"]["episode_count"] == count // 2, "the import is incomplete")
    yield f"`import` of {count // 2:,} short episodes: CPU", imported.cpu_seconds
