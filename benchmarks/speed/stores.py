"""Large stores, made quickly: a thousand episodes are played, and SQL copies their rows."""

import sqlite3
from contextlib import closing
from pathlib import Path

from benchmarks.speed import furnace
from rollbook.records.run import Run, now
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.episodes import add_episodes
from rollbook.store.runs import list_runs, update_run
from tests.stores import add_run

_EPISODE_TABLES = """
    SELECT t.name, group_concat(c.name) FROM source.sqlite_master t, pragma_table_info(t.name) c
    WHERE t.type = 'table' GROUP BY t.name HAVING max(c.name = 'episode_id')"""
_PLAYED = 1000


def new_run(home: Home, label: str) -> str:
    """An empty evaluation, whose id follows from its label."""
    run = Run(run_id=label.encode().hex(), label=label, kind="evaluate", env=furnace.ENV)
    with Store(home, write=True) as store:
        add_run(store, run.model_copy(update={"status": "finished", "finished_at": now()}))
    return run.run_id


def finish(home: Home) -> None:
    """End its runs as they stand."""
    with Store(home, write=True) as store:
        for run in list_runs(store):
            update_run(store, run, status="finished", finished_at=now())


def played(path: Path, count: int = _PLAYED, variant: int = 0) -> Home:
    """A home with one run, `played`, of real episodes."""
    home = Home(path)
    run_id = new_run(home, "played")
    with Store(home, write=True) as store:
        add_episodes(store, run_id, list(enumerate(furnace.play(count, variant))))
    return home


def fill(home: Home, run_id: str, count: int, source: Home) -> None:
    """Fill a run up to `count` episodes: the source's, again and again under new seeds."""
    with closing(sqlite3.connect(home.store_file)) as database:
        # This is only the setting up, and the write-ahead log would write everything twice.
        database.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF")
        database.execute("ATTACH ? AS source", (str(source.store_file),))
        [[size]] = database.execute("SELECT count(*) FROM source.rb_episodes")
        [[last_id]] = database.execute("SELECT coalesce(max(episode_id), 0) FROM main.rb_episodes")
        found = database.execute(_EPISODE_TABLES)  # so that it fills an older schema too
        tables = {table: columns.split(",") for table, columns in found}
        [[held]] = database.execute(
            "SELECT count(*) FROM main.rb_episodes WHERE run_id = ?", (run_id,)
        )
        for done in range(held, count, size):
            shifted = {"episode_id": f"episode_id + {last_id + done - held}"}
            seed = f"seed + {done // furnace.SAMPLES}"
            head = {"run_id": f"'{run_id}'", "position": f"position + {done}"}
            head |= {"seed": seed, "task": f"'seed-' || ({seed})"}
            with database:
                for table, columns in tables.items():
                    changed = shifted | head if table == "rb_episodes" else shifted
                    database.execute(
                        f"INSERT INTO main.{table} ({', '.join(columns)}) "
                        f"SELECT {', '.join(changed.get(name, name) for name in columns)} "
                        f"FROM source.{table} WHERE episode_id <= {count - done}"
                    )
        database.execute("PRAGMA main.journal_mode = WAL")


def bare(home: Home, query: str, *values: object) -> list[tuple]:
    with closing(sqlite3.connect(home.store_file)) as database:
        return database.execute(query, values).fetchall()
