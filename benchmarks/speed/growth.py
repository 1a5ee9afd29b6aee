"""Each command that handles a run's episodes, beside itself on a run a tenth of the size."""

from collections.abc import Iterator
from pathlib import Path

import rollbook
from benchmarks.common import ROLLBOOK
from benchmarks.speed import furnace, stores
from benchmarks.speed.cost import Cost, of_command
from benchmarks.speed.table import Line, Target, require, scaled
from rollbook.settings import Home

_SCORED = "--no-mlflow", "--name"
QUESTIONS = {
    "`runs`": ("runs",),
    "`show`": ("show", "second"),
    "`episodes`": ("episodes", "second", "--contains", "will try 37"),
    "`compare`": ("compare", "first", "second"),
    "`compare --output`": ("compare", "first", "second", "--output", "comparison.html"),
    "`leaderboard`": ("leaderboard",),
    "`audit`": ("audit", "second"),
    "`scan`": ("scan", "first", "second"),
    "`annotate`": ("annotate", "first", "second", "--regex", r"try 1\d\d", *_SCORED, "low"),
    "`show --by`": ("show", "second", "--by", "low"),
    "`compare --by`": ("compare", "first", "second", "--by", "low"),
    "`rescore`": ("rescore", "second", "--reward", f"{furnace.__name__}:brevity", *_SCORED, "new"),
}


def measure(folder: Path, scale: float) -> Iterator[Line]:
    few = scaled(5000, scale)
    sources = [stores.played(folder / f"source-{n}", min(few, 1000), n) for n in range(2)]
    list(_costs(folder, sources, 8))  # so that the smaller run is not charged for a first use
    small = dict(_costs(folder, sources, few))
    for name, ours in _costs(folder, sources, few * 10):
        work, beside = f"{name} at {few * 10:,} episodes", f"itself at {few:,}"
        tenth = small[name]
        yield Line(f"{work}: time", ours.seconds, beside, tenth.seconds, "s", Target(10))
        yield Line(f"{work}: memory", ours.megabytes, beside, tenth.megabytes, "MB", Target(10))


def _costs(folder: Path, sources: list[Home], count: int) -> Iterator[tuple[str, Cost]]:
    home = Home(folder / f"home-{count}")

    def command(*arguments: object, place: str = home.path.name) -> Cost:
        return of_command([ROLLBOOK, *arguments, "--home", place], folder)

    def evaluate(policy: str, seeds: int, *options: object, **place: str) -> Cost:
        players = "--env", furnace.ENV, "--policy", f"{furnace.__name__}:{policy}"
        plan = "--seeds", f"0-{seeds - 1}", "--samples", furnace.SAMPLES
        return command("evaluate", *players, *plan, "--no-mlflow", *options, **place)

    def cell(query: str, place: Path = home.path) -> object:
        [row] = rollbook.query(query, home=place)
        return next(iter(row.values()))

    last_seed = count // furnace.SAMPLES
    yield "`evaluate`", evaluate("instant", last_seed, place=f"evaluated-{count}")

    # A run that died before its last seed, and dies again as soon as it is resumed.
    evaluate("dying", last_seed + 1, "--workers", 1, "--label", "first")
    stores.fill(home, str(cell("SELECT run_id FROM runs")), count, sources[0])
    resumed = command("resume", "first", "--no-mlflow")
    asked = int((folder / furnace.LAST_SEED_FILE).read_text())
    require(asked == last_seed, "resume began at the wrong seed")
    yield "the start of `resume`", resumed

    stores.fill(home, stores.new_run(home, "second"), count, sources[1])
    stores.finish(home)
    for name, arguments in QUESTIONS.items():
        yield name, command(*arguments)

    file, imported = home.path / "whole.jsonl", folder / f"imported-{count}"
    yield "`export`", command("export", "second", "--output", file)
    yield "`import`", command("import", file, "--no-mlflow", place=imported.name)
    require(cell("SELECT count(*) FROM episodes", imported) == count, "episodes were lost")
    file.unlink()

    yield "`delete`", command("delete", "first", "--yes", "--no-mlflow")
    yield "`sync`", command("sync")
    require(cell("SELECT mlflow_run_id FROM runs") is not None, "the run was not published")
