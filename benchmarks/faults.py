"""Kills, crowds, restarts, full disks and a hanging MLflow, on real processes and servers.

Name some of the parts to run only those. A part that loses or doubles anything fails.
"""

import collections
import multiprocessing
import os
import random
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.common import ROLLBOOK, ROOT, hardware, timed
from rollbook.api.evaluate import evaluate, resume
from rollbook.errors import InputError
from rollbook.publish.local import mlflow_environment
from rollbook.records.episode import Episode
from rollbook.store.database import Store
from rollbook.store.episodes import add_episodes
from tests import programs
from tests.faults import process_faults, store_faults
from tests.faults.harness import PRELOADED, Place, evaluation
from tests.faults.proxy import running_proxy
from tests.postgres import Server, free_port, running_postgres
from tests.toys import Counter

KILLS = 200
MIXES = 200
LANES = 2
MAX_DELAY_S = 15
LONG_RUN = 200_000


def kills(folder: Path) -> None:
    forks = multiprocessing.get_context("fork")
    with (
        running_postgres(programs.postgres_folder()) as server,
        ProcessPoolExecutor(2 * LANES, forks) as pool,
    ):
        lanes = {
            name: [pool.submit(_lane, folder / name / str(n), n, used) for n in range(LANES)]
            for name, used in {"SQLite": None, "PostgreSQL": server}.items()
        }
        for name, started in lanes.items():
            tally = sum((each.result() for each in started), collections.Counter())
            print(f"{name}: none lost or doubled, each run as an unbroken one; {dict(tally)}")


def _lane(folder: Path, seed: int, server: Server | None) -> collections.Counter[str]:
    places = (Place(folder / str(n), server and server.new_database()) for n in count())
    return store_faults.kill_at_random(places.__next__, KILLS // LANES, 30, random.Random(seed))


def processes(folder: Path) -> None:
    with running_postgres(programs.postgres_folder()) as server:
        for name, url in {"SQLite": None, "PostgreSQL": server.new_database()}.items():
            place = Place(folder / name, url)
            tallies = (process_faults.mix(place, seed) for seed in range(MIXES))
            print(f"{name}: none lost or doubled; {dict(sum(tallies, collections.Counter()))}")


def crowd(folder: Path) -> None:
    from tests.faults.mlflow_faults import start_together  # kept out of the forked processes

    queries = start_together(Place(folder), commands=16, seeds=25)
    print(f"16 evaluations of 50 episodes are whole and in MLflow; {queries} queries meanwhile")


def outages(folder: Path) -> None:
    with running_postgres(programs.postgres_folder()) as server:
        for down_s, words in {0: "restarted", 10: "down for 10 s", None: "down for good"}.items():
            stored = store_faults.restart_postgres(server, folder / words, 500, down_s=down_s)
            print(f"PostgreSQL {words}: {stored} of 1000 stored by the first process, then whole")
    for make_room, words in {True: "for a moment", False: "for good"}.items():
        stored = store_faults.fill_the_disk(folder / words, 500, make_room=make_room)
        print(f"SQLite full {words}: {stored} of 1000 stored by the first process, then whole")


def mlflow(folder: Path) -> None:
    from mlflow import MlflowClient

    from tests.faults.mlflow_faults import published
    from tests.mlflow_ui import running_ui

    def command(name: str, port: int, *arguments: str, **variables: str) -> float:
        (folder / name).mkdir(exist_ok=True)
        variables |= {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}", "PYTHONPATH": str(ROOT)}
        return timed(
            [ROLLBOOK, *arguments], folder / name, MLFLOW_EXPERIMENT_NAME=name, **variables
        )[0]

    faults = {
        "silent": {"fault": "silent"},
        "trickling": {"fault": "trickling"},
        "3 s an answer": {"delay_s": 3},
        "silent among the artifacts": {"fault": "silent", "healthy_requests": 15},
        "silent among the traces": {"fault": "silent", "healthy_requests": 40},
    }
    play, delays = evaluation(10), []
    with running_ui(folder / "server") as link:
        port = urlsplit(link).port
        client = MlflowClient(f"http://127.0.0.1:{port}")
        alone = command("alone", port, *play, "--no-mlflow")
        healthy = command("healthy", port, *play)
        expected = published(client, "healthy")
        print(f"evaluate takes {alone:.1f} s with --no-mlflow, {healthy:.1f} s with MLflow up")
        for name, behaviour in {"down": {}, **faults}.items():
            with running_proxy(port, **behaviour) as proxy:
                seconds = command(name, proxy.port if behaviour else free_port(), *play)
            assert Place(folder / name).runs()[0].mlflow_run_id is None, "the fault was not met"
            command(name, port, "sync")
            assert published(client, name) == expected
            delays.append(seconds - healthy)
            print(f"MLflow {name}: {seconds:.1f} s, exit 0, and the same run after sync")
        with running_proxy(port, delay_s=0.15) as proxy:
            seconds = command("far", proxy.port, *evaluation(50), ROLLBOOK_TRACES="100")
        assert len(published(client, "far")[0]["traces"]) == 100
        print(f"MLflow 150 ms away: all {proxy.requests} requests got through, in {seconds:.0f} s")
    if max(delays) > MAX_DELAY_S:
        sys.exit(f"a command took more than {MAX_DELAY_S} s longer")


def long_run(folder: Path) -> None:
    """From the call of `resume` to the first question to the policy."""
    place, reached = Place(folder), []

    def policy(seed: int) -> str:
        if seed == 0:
            return '{"add": 9}'
        reached.append((time.process_time(), tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
        raise InputError("far enough")

    options = {"workers": 1, "home": place.home.path, "mlflow": False}
    with suppress(InputError):
        evaluate(Counter, policy, seeds=range(LONG_RUN), **options)
    [run] = place.runs()
    with Store(place.home, write=True) as store:
        for start in range(1, LONG_RUN - 1, 10_000):
            seeds = range(start, min(start + 10_000, LONG_RUN - 1))
            add_episodes(store, run.run_id, [(n, Episode(seed=n, total_reward=1)) for n in seeds])
    began = time.process_time()
    with suppress(InputError):
        resume(run.run_id, policy, **options)
    seconds = reached[-1][0] - began
    tracemalloc.start()
    with suppress(InputError):
        resume(run.run_id, policy, **options)
    megabytes = reached[-1][1] / 1e6
    print(f"resuming at episode {LONG_RUN:,} takes {seconds:.1f} s of CPU and {megabytes:.0f} MB")


def main() -> None:
    parts = {part.__name__: part for part in (kills, processes, crowd, outages, mlflow, long_run)}
    for name in [name for name in os.environ if name.startswith(("ROLLBOOK_", "MLFLOW_"))]:
        del os.environ[name]
    os.environ.update(mlflow_environment())
    multiprocessing.set_forkserver_preload([*PRELOADED, "tests.programs"])
    print(hardware())
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
