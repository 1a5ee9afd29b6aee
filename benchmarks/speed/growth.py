"""Each command that handles a run's episodes, beside itself on a run a tenth of the size."""

import json
from collections.abc import Iterator
from pathlib import Path

import rollbook
from benchmarks.common import ROLLBOOK
from benchmarks.speed import furnace, stores
from benchmarks.speed.cost import Cost, of_command
from benchmarks.speed.table import Line, require, scaled
from rollbook.settings import Home
from tests.postgres import running_postgres
from tests.programs import postgres_folder
from tests.tracking.formats import harness_files

_SCORED = "--no-mlflow", "--name"
QUESTIONS = {
    "`runs`": ("runs",),
    "`show`": ("show", "second"),
    "`episodes`": ("episodes", "second", "--contains", "will try 37"),
    "`compare`": ("compare", "first", "second"),
    "`compare --output`": ("compare", "first", "second", "--output", "comparison.html"),
    "`leaderboard`": ("leaderboard",),
    "`audit`": ("audit", "second"),
    "`tasks`": ("tasks", "first", "second"),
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
        yield Line(f"{work}: time", ours.seconds, beside, tenth.seconds, "s")
        yield Line(f"{work}: memory", ours.megabytes, beside, tenth.megabytes, "MB")


def _costs(folder: Path, sources: list[Home], count: int) -> Iterator[tuple[str, Cost]]:
    home = Home(folder / f"home-{count}")

    def command(*arguments: object, place: str = home.path.name, url: str = "") -> Cost:
        program = ["env", f"ROLLBOOK_DATABASE_URL={url}", ROLLBOOK] if url else [ROLLBOOK]
        return of_command([*program, *arguments, "--home", place], folder)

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
    with running_postgres(postgres_folder()) as server:
        url = server.new_database()
        yield "`copy`", command("copy", url=url)
        for name, arguments in QUESTIONS.items():
            yield name, command(*arguments)
            yield f"{name} on PostgreSQL", command(*arguments, place=f"team-{count}", url=url)

    file, imported = home.path / "whole.jsonl", folder / f"imported-{count}"
    yield "`export`", command("export", "second", "--output", file)
    yield "`import`", command("import", file, "--no-mlflow", place=imported.name)
    require(cell("SELECT count(*) FROM episodes", imported) == count, "episodes were lost")
    file.unlink()

    yield "`delete`", command("delete", "first", "--yes", "--no-mlflow")
    yield "`sync`", command("sync")
    require(cell("SELECT mlflow_run_id FROM runs") is not None, "the run was not published")

    trained = f"trained-{count}"
    command("import", _verl_dumps(folder / f"verl-{count}", count), "--no-mlflow", place=trained)
    yield "`diagnose`", command("diagnose", "latest", place=trained)
    evidence = "evidence", "latest", "--output-dir", f"evidence-{count}"
    yield "`evidence`", command(*evidence, place=trained)

    # These two take longer for each task, and get one for every 25 episodes.
    tasks = count // 25 + 4
    job = _harbor_job(folder / f"job-{count}", tasks)
    watched = command("import", job, "--watch", "--no-mlflow", place=f"watched-{count}")
    yield "`import --watch`", watched
    rows = folder / f"rows-{count}.jsonl"
    sums = ({"prompt": f"Add 7 to {n}.", "answer": str(n + 7)} for n in range(tasks))
    rows.write_text("".join(json.dumps(row) + "\n" for row in sums))
    probed = "--dataset", rows, "--reward", "exact", "--limit", count, "--no-mlflow"
    yield "`probe`", command("probe", *probed, place=f"probed-{count}")


def _verl_dumps(folder: Path, count: int) -> Path:
    """Steps of 25 groups of four."""
    for step in range(1, count // 100 + 3):
        prompts = range(25 * step, 25 * (step + 1))
        harness_files.verl_step(step, folder, wins=1 + step % 3, prompts=prompts)
    return folder


def _harbor_job(folder: Path, trials: int) -> Path:
    for number in range(trials):
        harness_files.harbor_trial(f"task-{number}__0", number % 2, job=folder)
    harness_files.harbor_job(trials=trials, job=folder)
    return folder
