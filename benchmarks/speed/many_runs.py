"""The commands that read many small runs, beside themselves on a tenth of the runs."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import ROLLBOOK
from benchmarks.speed import furnace, stores
from benchmarks.speed.cost import Cost, of_command
from benchmarks.speed.table import Line, scaled
from rollbook.records.run import Run, now
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.episodes import add_episodes
from tests.stores import add_run

EPISODES, LABELS = 40, 20
COMMANDS = {
    "`runs`": ("runs",),
    "`leaderboard --across-runs`": ("leaderboard", "--across-runs"),
    "`compare --across-runs`": ("compare", "model-0", "model-1", "--across-runs"),
}


def measure(folder: Path, scale: float) -> Iterator[Line]:
    few = max(scaled(200, scale), 2 * LABELS)
    small = dict(_costs(folder, few))
    for name, ours in _costs(folder, few * 10):
        work = f"{name} of {few * 10:,} runs"
        yield Line(work, ours.seconds, f"itself on {few:,}", small[name].seconds, "s")


def _costs(folder: Path, count: int) -> Iterator[tuple[str, Cost]]:
    variants = [list(enumerate(furnace.play(EPISODES, variant))) for variant in range(7)]

    def home_with(labels: int) -> Home:
        home = Home(folder / f"{count}-runs-{labels}-labels")
        with Store(home, write=True) as store:
            for number in range(count):
                run = Run(label=f"model-{number % labels}", kind="evaluate", env=furnace.ENV)
                add_run(store, run.model_copy(update={"status": "finished", "finished_at": now()}))
                add_episodes(store, run.run_id, variants[number % len(variants)])
        stores.finish(home)
        return home

    recipes = home_with(LABELS)
    for name, arguments in COMMANDS.items():
        yield name, of_command([ROLLBOOK, *arguments, "--home", recipes.path], folder)
    distinct = home_with(count)
    yield "`leaderboard`", of_command([ROLLBOOK, "leaderboard", "--home", distinct.path], folder)
