"""Whole commands on a run, beside themselves on a run a tenth of its size."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import rollbook
from benchmarks.common import ROLLBOOK
from benchmarks.speed import furnace, stores
from benchmarks.speed.cost import Cost, of_command
from benchmarks.speed.table import Line, Target, require, scaled
from tracking.settings import Home


def measure(folder: Path, scale: float) -> Iterator[Line]:
    few = scaled(20_000, scale)
    source = stores.played(folder / "source", min(few, 1000))
    _costs(folder, source, 8)  # so that the smaller run is not charged for a first use
    small, large = _costs(folder, source, few), _costs(folder, source, few * 10)
    for name in small:
        work, beside = f"{name} at {few * 10:,} episodes", f"itself at {few:,}"
        ours, tenth = large[name], small[name]
        yield Line(f"{work}: time", ours.seconds, beside, tenth.seconds, "s", Target(12))
        yield Line(f"{work}: memory", ours.megabytes, beside, tenth.megabytes, "MB", Target(2))


def _costs(folder: Path, source: Home, count: int) -> dict[str, Cost]:
    home = Home(folder / "home")

    def command(*arguments: object) -> Cost:
        return of_command([ROLLBOOK, *arguments, "--home", home.path], folder)

    def cell(query: str) -> object:
        [row] = rollbook.query(query, home=home.path)
        return next(iter(row.values()))

    stores.fill(home, stores.new_run(home, "whole"), count, source)
    costs = {
        "`audit`": command("audit", "whole"),
        "`export`": command("export", "whole", "--output", home.path / "whole.jsonl"),
        "`sync`": command("sync"),
    }
    with (home.path / "whole.jsonl").open("rb") as lines:
        require(sum(1 for _ in lines) >= count, "the export lacks episodes")
    require(cell("SELECT mlflow_run_id FROM runs") is not None, "the run was not published")
    shutil.rmtree(home.path)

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
    shutil.rmtree(home.path)
    return costs | {"the start of `resume`": resumed}
