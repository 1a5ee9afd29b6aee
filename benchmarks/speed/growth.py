"""Whole commands on a run, beside themselves on a run a tenth of its size."""

from collections.abc import Iterator
from pathlib import Path

import rollbook
from benchmarks.common import ROLLBOOK
from benchmarks.speed import furnace, stores
from benchmarks.speed.cost import Cost, of_command
from benchmarks.speed.table import Line, Target, require, scaled
from rollbook.settings import Home


def measure(folder: Path, scale: float) -> Iterator[Line]:
    few = scaled(20_000, scale)
    source = stores.played(folder / "source", min(few, 1000))
    list(_costs(folder, source, 4))  # so that the smaller run is not charged for a first use
    small = dict(_costs(folder, source, few))
    for name, ours in _costs(folder, source, few * 10):
        work, beside = f"{name} at {few * 10:,} episodes", f"itself at {few:,}"
        tenth = small[name]
        yield Line(f"{work}: time", ours.seconds, beside, tenth.seconds, "s", Target(12))
        yield Line(f"{work}: memory", ours.megabytes, beside, tenth.megabytes, "MB", Target(2))


def _costs(folder: Path, source: Home, count: int) -> Iterator[tuple[str, Cost]]:
    home = Home(folder / f"home-{count}")

    def command(*arguments: object) -> Cost:
        return of_command([ROLLBOOK, *arguments, "--home", home.path], folder)

    def cell(query: str) -> object:
        [row] = rollbook.query(query, home=home.path)
        return next(iter(row.values()))

    # A run that died before its last seed, and dies again as soon as it is resumed.
    last_seed = count // furnace.SAMPLES
    command(
        *("evaluate", "--env", furnace.ENV, "--policy", f"{furnace.__name__}:dying"),
        *("--seeds", f"0-{last_seed}", "--samples", furnace.SAMPLES, "--workers", 1, "--no-mlflow"),
    )
    stores.fill(home, str(cell("SELECT run_id FROM runs")), count, source)
    resumed = command("resume", "latest", "--no-mlflow")
    asked = int((folder / furnace.LAST_SEED_FILE).read_text())
    require(asked == last_seed, "resume began at the wrong seed")
    yield "the start of `resume`", resumed

    stores.finish(home)
    yield "`audit`", command("audit", "latest")

    file = home.path / "whole.jsonl"
    exported = command("export", "latest", "--output", file)
    with file.open("rb") as lines:
        require(sum(1 for _ in lines) >= count, "the export lacks episodes")
    file.unlink()
    yield "`export`", exported

    synced = command("sync")
    require(cell("SELECT mlflow_run_id FROM runs") is not None, "the run was not published")
    yield "`sync`", synced
