import subprocess
import sys
from contextlib import closing, contextmanager
from unittest.mock import patch

import pytest

from fusion_lab import StellaratorEnvironment
from fusion_lab import solver as settings
from fusion_lab.models import Design
from fusion_lab.solver.pool import DesignCache, SolverPool, shared_solver
from rollbook import Subprocess, evaluate
from rollbook.subprocesses import _Child

pytestmark = pytest.mark.slow

START = Design(3.6, 1.4, 1.5, 0.55)
OTHER = Design(3.4, 1.4, 1.6, 0.55)
FAILING = Design(3.8, 1.4, 1.9, 0.55)


@pytest.fixture
def pool(tmp_path):
    with closing(SolverPool(tmp_path / "cache", processes=1)) as opened:
        yield opened


@pytest.fixture
def solves(monkeypatch):
    """The designs that reach a real solver process."""
    seen, call = [], Subprocess.call
    monkeypatch.setattr(Subprocess, "call", lambda *a: seen.append(a[2]) or call(*a))
    return seen


@contextmanager
def killing_solvers(limit):
    """Kill a solver process once it has a design to solve, up to `limit` times. One that died
    while idle would only be replaced."""
    killed, send = [], _Child.send

    def send_and_kill(child, message):
        send(child, message)
        if getattr(message, "method", None) == "solve" and len(killed) < limit:
            child.kill()
            killed.append(child)

    with patch.object(_Child, "send", send_and_kill):
        yield killed


def test_a_design_is_solved_once_however_it_is_reached(pool, solves, tmp_path):
    noisy = START._replace(triangularity_scale=0.5 + 0.05000000000001)
    answers = [pool.prefetch(design) for design in (FAILING, START, noisy, FAILING)]
    results = [answer.result() for answer in answers]
    with closing(SolverPool(tmp_path / "cache")) as later:
        assert [later.evaluate(design) for design in (FAILING, START)] == results[:2]
    assert solves == [FAILING, START]
    assert results[1] == results[2]


def test_a_result_does_not_depend_on_what_was_solved_before(pool):
    for design in (OTHER, FAILING):
        pool.evaluate(design)
    assert pool.evaluate(START) == shared_solver().evaluate(START)


def test_two_processes_share_one_solve(tmp_path):
    script = """
import sys, time, pathlib
from fusion_lab.models import Design, Evaluation
from fusion_lab.solver.pool import DesignCache
def slow(design):
    print("solved")
    time.sleep(2)
    return Evaluation(max_elongation=7.0)
cache = DesignCache(pathlib.Path("cache"))
assert cache.read_or_solve(Design(1, 2, 3, 4), slow).max_elongation == 7
"""
    command = [sys.executable, "-c", script]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert sorted(process.communicate()[0] for process in processes) == ["", "", "solved\n"]
    assert [process.returncode for process in processes] == [0, 0, 0]


@pytest.mark.parametrize("damage", [b"", b'{"max_elo', b"{}", b"[1]", b"\xff\xfe\x00"])
def test_a_damaged_cache_entry_is_solved_again(tmp_path, damage):
    cache, real = DesignCache(tmp_path), shared_solver().evaluate
    expected = cache.read_or_solve(START, real)
    [entry] = tmp_path.glob("*.json")
    entry.write_bytes(damage)
    assert cache.read(START) is None
    assert cache.read_or_solve(START, real) == cache.read(START) == expected


def test_a_cache_that_cannot_be_written_only_warns(tmp_path, caplog):
    (tmp_path / "file").touch()
    with closing(SolverPool(tmp_path / "file")) as pool:
        assert pool.evaluate(FAILING).failed
    assert "ROLLBOOK_CACHE_DIR" in caplog.text


def test_other_settings_have_another_version_and_cache(pool, monkeypatch, tmp_path):
    monkeypatch.setitem(settings.SETTINGS, "ftol_array", [1e-17, 1e-13])
    other = SolverPool(tmp_path / "cache")
    assert "vmecpp-0.9.4" in pool.version
    assert StellaratorEnvironment(other).version != StellaratorEnvironment(pool).version


def test_one_crash_is_retried(pool):
    with killing_solvers(limit=1) as killed:
        assert pool.evaluate(START) == shared_solver().evaluate(START)
    assert len(killed) == 1


def test_a_repeated_crash_costs_one_episode_and_is_not_cached(pool):
    env = StellaratorEnvironment(pool)
    with killing_solvers(limit=2):
        result = evaluate(env, lambda messages: "no plan", seeds="0,0", mlflow=False)
    crashed, next_one = result.episodes()
    assert crashed.status == "error"
    assert "solver crashed" in crashed.error
    assert (next_one.status, next_one.outcomes["evaluation_failed"]) == ("ok", False)
