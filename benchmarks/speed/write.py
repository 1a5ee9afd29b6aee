"""`add_episodes`, beside bare sqlite3 that is handed the finished rows."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from benchmarks.speed import furnace
from benchmarks.speed.cost import Cost, median, of_call
from benchmarks.speed.stores import new_run
from benchmarks.speed.table import Line, require, scaled
from rollbook.records.episode import Episode
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.episodes import add_episodes
from rollbook.store.rows import WRITTEN

ROUNDS = 3


def measure(folder: Path, scale: float) -> Iterator[Line]:
    played = furnace.play(scaled(5000, scale))
    # The largest batch that a rollout hands over, and the smallest.
    for size, episodes in ((256, played), (1, played[: len(played) // 10 + 1])):
        batches = [episodes[start : start + size] for start in range(0, len(episodes), size)]
        rounds = [_both(folder / f"{size}-{turn}", batches) for turn in range(ROUNDS)]
        ours, bare = (median(costs) for costs in zip(*rounds, strict=True))
        work, beside = f"writing {len(episodes):,} episodes, {size} a commit", "bare `sqlite3`"
        yield Line(f"{work}: time", ours.seconds, beside, bare.seconds, "s")
        yield Line(f"{work}: CPU", ours.cpu_seconds, beside, bare.cpu_seconds, "s")


def _both(folder: Path, batches: Sequence[Sequence[Episode]]) -> tuple[Cost, Cost]:
    home, bare_home = Home(folder / "ours"), Home(folder / "bare")
    for place in (home, bare_home):
        run_id = new_run(place, "run")
    numbered = [[(None, episode) for episode in batch] for batch in batches]
    ids: list[list[int]] = []
    with Store(home, write=True) as store:
        ours = of_call(lambda: ids.extend(add_episodes(store, run_id, one) for one in numbered))
    rows = _stored(home, ids)
    with closing(sqlite3.connect(bare_home.store_file, isolation_level=None)) as database:
        database.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = FULL")
        bare = of_call(lambda: _insert(database, rows))
    require(_stored(bare_home, ids) == rows, "the two databases differ")
    return ours, bare


def _stored(home: Home, ids: Sequence[Sequence[int]]) -> list[dict[str, list[tuple]]]:
    query = "SELECT * FROM {} WHERE episode_id BETWEEN ? AND ?"
    with closing(sqlite3.connect(home.store_file)) as database:
        return [
            {
                table: database.execute(query.format(table), (batch[0], batch[-1])).fetchall()
                for table in (table.name for table in WRITTEN)
            }
            for batch in ids
        ]


def _insert(database: sqlite3.Connection, batches: Sequence[dict[str, list[tuple]]]) -> None:
    statements = {
        table: f"INSERT INTO {table} VALUES ({', '.join('?' * len(rows[0]))})"
        for table, rows in batches[0].items()
        if rows
    }
    for batch in batches:
        database.execute("BEGIN IMMEDIATE")
        for table, statement in statements.items():
            database.executemany(statement, batch[table])
        database.execute("COMMIT")
