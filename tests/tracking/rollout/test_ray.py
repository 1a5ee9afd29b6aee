import importlib
import inspect
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from rollbook import episodes, evaluate
from rollbook.errors import InputError, RollbookError
from rollbook.rollout.ray_workers import check_address, run_on_ray
from rollbook.rollout.settings import RolloutSettings
from tests import programs
from tests.ray_cluster import running_cluster
from tests.toys import Counter, add_one
from tests.tracking.rollout.test_datasets import numbered, write_lines
from tests.tracking.rollout.test_rewards import SHARES, agreement, votes

OWN_MODULE = """
from tests.toys import Counter

class Fragile(Counter):
    is_broken = False

    def reset(self, seed, scenario=None, difficulty=None):
        assert not self.is_broken
        if seed == 3:
            self.is_broken = True
            raise ValueError("no such level")
        return super().reset(seed)
"""


@pytest.fixture(scope="module")
def shared_cluster():
    programs.require_module("ray")
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    for name, value in shared_cluster.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return shared_cluster


def run(address, env, policy, seeds, keep, command=None, directory=None, workers=None):
    settings = RolloutSettings(seeds=list(seeds), mode="turns", workers=workers)
    jobs = enumerate(settings.specs())
    run_on_ray(address, env, policy, command, settings, jobs, keep, directory=directory)


def without_times(result):
    times = {"turns": {"__all__": {"latency_s"}}}
    return [episode.model_dump(exclude=times) for _, episode in result.numbered_episodes()]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_two_nodes_give_the_local_episodes_though_one_is_killed(cluster, caplog):
    Path("own_levels.py").write_text(OWN_MODULE)
    Path("rollbook.py").write_text("raise SystemExit('a module of the user, never named')")
    doomed = cluster.add_node()

    def policy(messages, seed):
        if (
            os.getppid() == doomed
            and Path("seen").exists()
            and seed != int(Path("seen").read_text())
        ):
            Path("stuck").touch()
            time.sleep(600)
        if os.getppid() == doomed:
            Path("seen").write_text(str(seed))
        else:  # or the head might run them all
            wait_for(Path("stuck").exists)
        return add_one(messages)

    def kill():
        wait_for(Path("stuck").exists)
        cluster.kill_node(doomed)

    killer = threading.Thread(target=kill, daemon=True)
    killer.start()
    handler = signal.getsignal(signal.SIGTERM)
    options = {"seeds": "0-149", "samples": 2, "mlflow": False}
    found = evaluate("own_levels:Fragile", policy, ray=cluster.address, **options)
    killer.join()

    expected = evaluate("own_levels:Fragile", add_one, **options)
    assert without_times(found) == without_times(expected)
    counts = [found.summary.count(name) for name in ("episode_count", "error_episode_count")]
    assert counts == [300, 2]
    assert caplog.text.count("retrying seed") == 1
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.slow
def test_an_episode_that_kills_every_worker_is_an_error_and_the_rest_continue(cluster):
    def policy(messages, seed):
        return os._exit(1) if seed == 0 else add_one(messages)

    found = []
    run(cluster.address, Counter, policy, [0, 1], found.extend)
    assert [(position, episode.error) for position, episode in found] == [
        (0, "its Ray worker died in all 3 attempts: see Ray's logs"),
        (1, None),
    ]


@pytest.mark.slow
def test_a_module_that_a_node_lacks_stops_the_run_and_is_named(cluster, tmp_path):
    Path("only_here.py").write_text(OWN_MODULE)
    sys.path.append(str(tmp_path))
    module = importlib.import_module("only_here")
    Path("only_here.py").unlink()
    with pytest.raises(InputError, match=r"on the Ray node .*'only_here'.*every node needs"):
        run(cluster.address, module.Fragile, add_one, [0], pytest.fail)


HANGS_ON_SEED_1 = """
if [ "$ROLLBOOK_SEED" = 1 ]; then echo $$ > pid; exec sleep 600; fi
until [ -s pid ]; do sleep 0.1; done; cat answer
"""


@pytest.fixture
def two_nodes(cluster):
    node = cluster.add_node()
    yield cluster
    cluster.kill_node(node)


@pytest.mark.slow
def test_a_failure_to_store_stops_the_run_and_the_command_in_progress(two_nodes, tmp_path):
    folder = tmp_path / "elsewhere"
    folder.mkdir()
    (folder / "answer").write_text('{"add": 9}')

    def keep(batch):
        assert [(position, episode.steps[0].action) for position, episode in batch] == [
            (0, {"add": 9})
        ]
        raise OSError("the disk is full")

    with pytest.raises(OSError, match="disk is full"):
        run(two_nodes.address, Counter, None, range(5), keep, HANGS_ON_SEED_1, folder, workers=2)
    wait_for(lambda: not psutil.pid_exists(int((folder / "pid").read_text())))


@pytest.mark.slow
def test_an_episode_starts_only_after_the_one_before_is_stored(cluster):
    def policy(messages, seed):
        Path(f"started-{seed}").touch()
        return add_one(messages)

    def keep(batch):
        time.sleep(0.3)
        started.append(len(list(Path().glob("started-*"))))

    started = []
    run(cluster.address, Counter, policy, range(3), keep, workers=1)
    assert started == [1, 2, 3]


@pytest.mark.slow
def test_a_driver_that_dies_between_calls_stops_the_run(cluster):
    def keep(batch):
        for child in psutil.Process().children():
            if "rollbook.rollout.ray_driver:Driver" in child.cmdline():
                child.kill()
        time.sleep(0.5)

    with pytest.raises(RollbookError, match="lost the Ray cluster"):
        run(cluster.address, Counter, add_one, range(3), keep, workers=1)


@pytest.mark.parametrize(
    "address",
    ["local", " local ", "", "auto", "LOCAL", "local://", "ray://", "host", ":1", "h:x", "h:1/p"],
)
def test_no_address_starts_a_cluster(address, monkeypatch):
    programs.require_module("ray")
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(InputError, match="Rollbook does not start one"):
        check_address(address)


@pytest.mark.parametrize("scheme", ["", "ray://"])
def test_an_address_where_nothing_listens_is_refused(scheme):
    programs.require_module("ray")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"{scheme}127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(InputError, match=f"no Ray cluster answers at {address}"):
            run(address, Counter, add_one, [0], pytest.fail)


def test_what_cannot_be_sent_is_refused_before_joining():
    programs.require_module("ray")
    lock = threading.Lock()
    with socket.create_server(("127.0.0.1", 0)) as open_port:
        address = f"127.0.0.1:{open_port.getsockname()[1]}"
        with pytest.raises(InputError, match=r"cannot be sent to Ray.*module:name"):
            run(address, Counter, lambda messages: str(lock), [0], pytest.fail)


FATAL_ROW = """
import os

def policy(prompt):
    if "Say 3." in prompt:
        os._exit(1)
    return "1"

def same(completion, answer):
    return completion == answer
"""


@pytest.mark.slow
def test_a_dataset_runs_on_ray_and_a_row_that_kills_its_workers_keeps_its_task(cluster, cli):
    Path("own.py").write_text(FATAL_ROW)
    write_lines("d.jsonl", [row | {"id": f"t{n}"} for n, row in enumerate(numbered(6))])
    command = ["evaluate", "--dataset=d.jsonl", "--reward=own:same", "--policy=own:policy"]
    cli(*command, "--ray", cluster.address, "--no-mlflow", code=1)
    assert {one.task: (one.status, one.success, one.seed) for one in episodes("model")} == {
        f"t{n}": ("error", None, None) if n == 3 else ("ok", n % 2 == 1, None) for n in range(6)
    }


@pytest.mark.slow
def test_samples_from_several_workers_are_graded_together(cluster):
    Path("voting.py").write_text("\n".join(map(inspect.getsource, (votes, agreement))))
    options = {"samples": 4, "ray": cluster.address, "mlflow": False}
    result = evaluate(
        dataset=numbered(2), reward="voting:agreement", policy="voting:votes", **options
    )
    assert [episode.total_reward for episode in result.episodes()] == SHARES * 2
