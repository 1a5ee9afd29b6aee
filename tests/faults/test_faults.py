"""The short form of `benchmarks/faults.py`, with real processes and servers."""

import random
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

import rollbook
from rollbook.api.evaluate import resume
from rollbook.api.maintenance import sync
from rollbook.publish.publisher import Publisher, PublishError
from rollbook.settings import Home
from tests import programs
from tests.faults import process_faults, store_faults
from tests.faults.harness import Place, evaluation, wait_until
from tests.faults.mlflow_faults import local_client, published, start_together
from tests.faults.proxy import running_proxy
from tests.faults.store_faults import QUIET, RESUME
from tests.postgres import running_postgres
from tests.toys import Counter, add_one


@pytest.fixture
def new_place(home, request, tmp_path):
    numbers = count()
    server = home.database_url and request.getfixturevalue("postgres")
    return lambda: Place(tmp_path / str(next(numbers)), server and server.new_database())


def held(place, *arguments):
    """An evaluation of 30 seeds that waits, with 20 of them stored, until it is let go."""
    (place.folder / "hold").touch()
    command = place.start(*evaluation(30), *arguments)
    place.wait_for(40)
    return command


@pytest.mark.slow
def test_kills_at_random_moments_lose_and_double_nothing(new_place):
    assert store_faults.kill_at_random(new_place, 6, 30, random.Random(0))["runs"] >= 1


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_forks_threads_spawns_and_kills_lose_and_double_nothing(new_place, seed):
    tally = process_faults.mix(new_place(), seed)
    assert tally["episodes"] > 0
    assert tally["fork"] > 0


@pytest.mark.slow
def test_a_live_run_is_refused_and_of_two_resumes_one_plays(new_place):
    place = new_place()
    first = held(place, QUIET)
    assert f"still running, as process {first.process.pid}" in place.run(*RESUME, code=2).stderr
    first.process.kill()
    first.wait(-signal.SIGKILL)
    both = [place.start(*RESUME), place.start(*RESUME)]
    wait_until(lambda: any(command.process.exitcode == 2 for command in both))
    assert place.sql("SELECT status FROM runs") == [("running",)]
    (place.folder / "hold").unlink()
    assert sorted(command.wait(0, 2).process.exitcode for command in both) == [0, 2]
    assert len(place.stored()) == 60


@pytest.mark.slow
def test_sigterm_prints_a_command_that_completes_the_run(tmp_path):
    place = Place(tmp_path)
    command = held(place, QUIET, "--home", ".rollbook")
    command.process.terminate()
    advice = command.wait(130).stderr.splitlines()[0].partition("To go on: rollbook ")[2]
    (place.folder / "hold").unlink()
    assert "20 of 60 episodes to run" in place.run(*advice.split()).stderr
    assert place.outcome()["run"]["status"] == "finished"


@pytest.mark.slow
def test_postgresql_restarts_under_a_run(tmp_path):
    with running_postgres(programs.postgres_folder()) as server:
        store_faults.restart_postgres(server, tmp_path / "short", 100, down_s=0)
        store_faults.restart_postgres(server, tmp_path / "long", 100, down_s=None, patience=0.5)


@pytest.mark.slow
def test_a_commit_whose_answer_is_lost_is_stored_once(postgres, monkeypatch):
    url = postgres.new_database() + "?sslmode=disable"
    with running_proxy(postgres.port) as proxy:
        monkeypatch.setenv(
            "ROLLBOOK_DATABASE_URL", url.replace(f":{postgres.port}/", f":{proxy.port}/")
        )
        with rollbook.start_run(mlflow=False) as run:
            proxy.cut_after = lambda sent: b"rb_episodes" in sent
            ids = [run.log_episode({"seed": seed}) for seed in range(3)]
            proxy.cut_after = lambda sent: b"UPDATE rb_runs" in sent
        assert proxy.cuts == 3 + 2  # the run stops taking episodes, and then ends
        rows = rollbook.query("SELECT episode_id FROM episodes ORDER BY seed")
        assert [row["episode_id"] for row in rows] == ids
        assert rollbook.query("SELECT status FROM runs") == [{"status": "finished"}]


@pytest.mark.parametrize("make_room", [True, False])
@pytest.mark.slow
def test_a_store_that_cannot_grow(tmp_path, make_room):
    if make_room:
        programs.require(sys.platform == "linux", "Linux")
    store_faults.fill_the_disk(tmp_path, 100, make_room=make_room, patience=30 if make_room else 0)


@pytest.mark.slow
def test_evaluations_that_start_together_under_a_reader(tmp_path):
    assert start_together(Place(tmp_path), commands=3, seeds=2) > 0


@pytest.mark.slow
def test_after_an_interrupt_errors_and_a_hang_mlflow_has_the_run_of_an_unbroken_one(monkeypatch):
    monkeypatch.setenv("ROLLBOOK_TRACES", "4")
    trouble = {}

    def play(messages, seed):
        if seed in trouble:
            raise trouble[seed]
        return add_one(messages)

    def status():
        return client.get_run(rollbook.query("SELECT * FROM runs")[0]["mlflow_run_id"]).info.status

    options = {"seeds": "0-7", "workers": 1}
    rollbook.evaluate(Counter, play, **options, home="unbroken/.rollbook")
    expected = published(local_client(Place(Path("unbroken"))))

    trouble |= {1: OSError("flaky"), 5: KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        rollbook.evaluate(Counter, play, **options, mlflow=False)
    [[first], _] = sync()
    client = local_client(Place(Path()))
    assert status() == "KILLED"

    del trouble[5]
    assert resume("latest", play).run.mlflow_run_id == first.mlflow_run_id
    assert published(client)[0]["metrics"]["episode_count"] == [(0, 8)]

    trouble.clear()
    with running_proxy(fault="trickling") as proxy, monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{proxy.port}")
        patch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
        assert resume("latest", play, retry_errors=True).run.status == "finished"
        asked = proxy.requests
        with Publisher(Home.locate()) as publisher, pytest.raises(PublishError, match="for 1 s"):
            publisher.experiment_id()
        assert proxy.requests == asked == 1
    sync()
    assert published(client) == expected


@pytest.mark.slow
def test_a_killed_run_is_killed_in_mlflow_and_running_again_when_resumed(tmp_path):
    place = Place(tmp_path, variables={"ROLLBOOK_TRACES": "0"})
    command = held(place, QUIET)
    command.process.kill()
    command.wait(-signal.SIGKILL)
    place.run("sync")
    assert place.sql("SELECT status FROM rb_runs") == [("interrupted",)]
    assert place.sql("SELECT value FROM metrics WHERE name = 'episode_count'") == [(40,)]
    client, [run] = local_client(place), place.runs()
    assert client.get_run(run.mlflow_run_id).info.status == "KILLED"
    command = place.start("resume", "latest")
    wait_until(lambda: client.get_run(run.mlflow_run_id).info.status == "RUNNING")
    command.process.kill()
    command.wait(-signal.SIGKILL)

    with Publisher(place.home) as publisher:
        publisher.delete(run.run_id)
        assert publisher.published() == {}
    assert not list(place.home.path.glob("artifacts/**/*.json"))


_UPLOAD = """
import http.client, sys, time
from rollbook.publish.protocol import Watchdog

def blocks():
    for _ in range(20):
        time.sleep(0.1)
        yield b"x" * int(sys.argv[2])

with Watchdog(0.8, is_server=True).watching():
    http.client.HTTPConnection("127.0.0.1", int(sys.argv[1])).request("PUT", "/", blocks())
"""


@pytest.mark.parametrize(("block", "code"), [(50_000, 0), (10, 1)])
@pytest.mark.slow
def test_an_upload_may_outlast_the_limit_while_it_gets_on(block, code):
    with running_proxy(fault="silent") as proxy:
        command = [sys.executable, "-c", _UPLOAD, str(proxy.port), str(block)]
        assert subprocess.run(command, capture_output=True).returncode == code
