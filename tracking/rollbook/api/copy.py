"""Moving from a laptop's SQLite store to a team's PostgreSQL."""

from dataclasses import dataclass, field, replace

from tqdm import tqdm

from rollbook.errors import InputError
from rollbook.records.run import Run, parents_first
from rollbook.settings import Home, StrPath
from rollbook.store import copying, engines
from rollbook.store.database import Store
from rollbook.store.runs import list_runs


@dataclass
class Copied:
    """What became of each of the home's runs."""

    target: str
    """The database, without its password."""
    episode_count: int = 0
    """The episodes that were added to it, superseded ones too."""
    copied: list[Run] = field(default_factory=list)
    unchanged: list[Run] = field(default_factory=list)
    """The database had all of these already."""
    running: list[Run] = field(default_factory=list)
    """Left out, since they or their parent are still being written."""
    diverged: list[Run] = field(default_factory=list)
    """Left as they are, since they went on in both places."""


def copy_home(home: StrPath | None = None) -> Copied:
    """Copy the runs of the home's SQLite store into the database of `ROLLBOOK_DATABASE_URL`.

    Each run arrives whole or not at all, so it is safe to repeat.
    """
    place = Home.locate(home)
    if engines.sqlite_file(engines.store_url(place)):
        raise InputError(
            "there is no PostgreSQL database to copy into: set ROLLBOOK_DATABASE_URL to "
            "postgresql://USER@HOST/DATABASE"
        )
    with (
        Store(replace(place, database_url=None)) as source,
        Store(place, write=True) as target,
        tqdm(unit="episode", disable=None, leave=False) as bar,
    ):
        done = Copied(target.location)

        def advance(count: int) -> None:
            done.episode_count += count
            bar.update(count)

        runs = parents_first(list_runs(source))
        alive = {run.run_id for run in runs if run.status == "running"}
        for run in runs:
            if alive & {run.run_id, run.parent_run_id}:
                done.running.append(run)
            else:
                getattr(done, copying.copy_run(source, target, run.run_id, advance)).append(run)
    return done
