"""`show`, `compare` and the explorer among a million episodes, beside bare SQL."""

import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import rollbook
from benchmarks.speed import explorer, stores
from benchmarks.speed.cost import median, of_call
from benchmarks.speed.table import Line, require, scaled
from rollbook.api.runs import show_run
from rollbook.settings import Home

RUNS, ROUNDS, VISITS = 20, 5, 60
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
    stores.finish(home)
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
    yield from _explorer_lines(home, run_ids, each * RUNS)


def _explorer_lines(home: Home, run_ids: list[str], count: int) -> Iterator[Line]:
    rng = random.Random(0)
    listed = "SELECT * FROM episodes WHERE {} ORDER BY episode_id LIMIT 50"
    runs = [rng.choice(run_ids) for _ in range(VISITS)]
    rewards = [round(rng.uniform(0.6, 0.69), 3) for _ in range(VISITS)]
    ids = [rng.randrange(count) + 1 for _ in range(VISITS)]
    pages = {
        "a run's list": [(f"episodes?run={r}", listed.format(f"run_id = '{r}'")) for r in runs],
        "a filter on reward": [
            (f"episodes?from={r}", listed.format(f"total_reward >= {r}")) for r in rewards
        ],
        "a transcript": [
            (f"episodes/{n}", f"SELECT * FROM messages WHERE episode_id = {n}") for n in ids
        ],
    }
    with explorer.serving(home) as get:
        for page, visits in pages.items():
            ours = explorer.percentile_95(partial(get, path) for path, _ in visits)
            bare = explorer.percentile_95(partial(stores.bare, home, sql) for _, sql in visits)
            work = f"the explorer among {count:,} episodes, {page}: 95th percentile"
            yield Line(work, ours, "the bare query", bare, "ms")


def _lines(work: str, ask: Callable[[], object], home: Home, runs: list[str]) -> Iterator[Line]:
    repr(ask())  # start-up is left aside
    sides = (
        lambda: repr(ask()),
        lambda: _aggregate(home, _PARTS, *runs),
        lambda: _aggregate(home, "", *runs),
    )
    rounds = [[of_call(side) for side in sides] for _ in range(ROUNDS)]
    ours, same, narrow = (median(costs).seconds for costs in zip(*rounds, strict=True))
    yield Line(work, ours, "one aggregate by task of the same rows", same, "s")
    yield Line(work, ours, "the same, of the episodes' own rows only", narrow, "s")


def _aggregate(home: Home, parts: str, *run_ids: str) -> list[tuple]:
    query = _BY_TASK.format(parts, ", ".join("?" * len(run_ids)))
    return stores.bare(home, query, *run_ids)
