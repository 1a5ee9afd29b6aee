"""`show` and `compare` of two runs among a million episodes, beside bare SQL."""

import math
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import rollbook
from benchmarks.speed import stores
from benchmarks.speed.cost import median, of_call
from benchmarks.speed.table import Line, Target, require, scaled
from rollbook.api.runs import show_run
from rollbook.settings import Home

RUNS, ROUNDS = 20, 5
_BY_TASK = """
    SELECT task, avg(total_reward), count(*), avg(success), avg(score), avg(step_count) {}
    FROM rb_episodes e WHERE run_id IN ({}) AND NOT superseded AND status <> 'error'
    GROUP BY run_id, task"""
# A summary also gives the parse rate, the terms and the outcomes.
_PARTS = """,
    avg((SELECT avg(parsed_ok) FROM rb_turns WHERE episode_id = e.episode_id)),
    avg((SELECT sum(value) FROM rb_terms WHERE episode_id = e.episode_id)),
    avg((SELECT sum(value) FROM rb_outcomes WHERE episode_id = e.episode_id))"""


def measure(folder: Path, scale: float) -> Iterator[Line]:
    home, each = Home(folder / "home"), scaled(1_000_000 // RUNS, scale)
    sources = [stores.played(folder / f"source-{n}", min(each, 1000), n) for n in range(2)]
    run_ids = [stores.new_run(home, f"run-{number}") for number in range(RUNS)]
    for number, run_id in enumerate(run_ids):
        stores.fill(home, run_id, each, sources[number % 2])
    first, second = run_ids[6], run_ids[13]

    rewards = [reward for _, reward, *_ in _aggregate(home, _PARTS, first)]
    shown = show_run(first, home.path).metrics["mean_total_reward"]
    require(math.isclose(shown, sum(rewards) / len(rewards)), "the means differ")

    among = f"{each:,} episodes among {each * RUNS:,}"
    for work, ask, chosen in (
        (f"`show` of {among}", lambda: show_run(first, home.path), [first]),
        (
            f"`compare` of twice {among}",
            lambda: rollbook.compare(first, second, home=home.path),
            [first, second],
        ),
    ):
        yield from _lines(work, ask, home, chosen)


def _lines(work: str, ask: Callable[[], object], home: Home, runs: list[str]) -> Iterator[Line]:
    repr(ask())  # start-up is left aside
    sides = (
        lambda: repr(ask()),
        lambda: _aggregate(home, _PARTS, *runs),
        lambda: _aggregate(home, "", *runs),
    )
    rounds = [[of_call(side) for side in sides] for _ in range(ROUNDS)]
    ours, same, narrow = (median(costs).seconds for costs in zip(*rounds, strict=True))
    yield Line(work, ours, "one aggregate by task of the same rows", same, "s", Target(3))
    yield Line(work, ours, "the same, of the episodes' own rows only", narrow, "s")


def _aggregate(home: Home, parts: str, *run_ids: str) -> list[tuple]:
    query = _BY_TASK.format(parts, ", ".join("?" * len(run_ids)))
    with closing(sqlite3.connect(home.store_file)) as database:
        return database.execute(query, run_ids).fetchall()
