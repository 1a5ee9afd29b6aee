import threading
import time

import pytest

from rollbook import InputError, RollbookError, evaluate, query
from rollbook.runs.writer import RunWriter
from tests.toys import Counter, add_one


def run(policy, env=Counter, **options):
    return evaluate(env, policy, mlflow=False, **options)


def wait_for_episodes(count):
    for _ in range(1000):
        if query("SELECT count(*) AS n FROM episodes") == [{"n": count}]:
            return
        time.sleep(0.02)
    raise AssertionError("the finished episodes were not stored")


def test_the_number_of_workers_changes_no_result():
    def records(workers):
        episodes = run(add_one, seeds="0-19", samples=2, workers=workers).episodes()
        return [e.model_dump(exclude={"turns": {"__all__": {"latency_s"}}}) for e in episodes]

    assert records(1) == records(7)


def test_workers_run_at_the_same_time():
    meeting = threading.Barrier(8, timeout=60)

    def policy(messages, turn):
        if turn == 0:
            meeting.wait()
        return add_one(messages)

    assert run(policy, seeds="0-7", workers=8).metrics["success_rate"] == 1


def test_episodes_are_stored_as_they_finish():
    def policy(messages, seed):
        wait_for_episodes(seed)
        return add_one(messages)

    assert run(policy, seeds="0-2", workers=1).metrics["error_episode_count"] == 0


def test_a_fatal_error_stops_the_run_and_keeps_what_finished():
    def policy(messages, seed):
        if seed == 2:
            raise InputError("the key has expired")
        return add_one(messages)

    with pytest.raises(InputError, match="expired"):
        run(policy, seeds="0-99", workers=1)
    assert query("SELECT seed FROM episodes ORDER BY 1") == [{"seed": 0}, {"seed": 1}]
    assert query("SELECT status FROM runs") == [{"status": "failed"}]


def test_a_store_that_fails_stops_the_run(monkeypatch):
    def refuse(*_):
        raise RollbookError("the disk is full")

    monkeypatch.setattr(RunWriter, "add", refuse)
    with pytest.raises(RollbookError, match="disk is full"):
        run(add_one, seeds="0-99999")


def test_an_instance_that_failed_is_closed_and_replaced():
    closed = []

    class Fragile(Counter):
        is_broken = False

        def reset(self, seed, scenario=None, difficulty=None):
            self.is_broken |= seed == 1
            if self.is_broken:
                raise OSError("connection lost")
            return super().reset(seed)

        def close(self):
            closed.append(self.is_broken)

    episodes = run(add_one, Fragile, seeds="0-2", workers=1).episodes()
    assert [episode.status for episode in episodes] == ["ok", "error", "ok"]
    assert closed == [False, True, False]


def test_one_instance_is_run_by_one_worker():
    assert run(add_one, Counter(), seeds="0-9").metrics["success_rate"] == 1
    with pytest.raises(InputError, match="pass its class"):
        run(add_one, Counter(), workers=2)


def test_a_fast_policy_is_never_more_than_an_episode_a_worker_ahead_of_the_store(monkeypatch):
    add, begun, stored, leads = RunWriter.add, set(), [], []

    def slow_add(recording, batch):
        time.sleep(0.005)
        leads.append(len(begun) - len(stored))
        stored.extend(ids := add(recording, batch))
        return ids

    monkeypatch.setattr(RunWriter, "add", slow_add)
    run(lambda messages, seed: begun.add(seed) or add_one(messages), seeds="0-199", workers=3)
    assert len(stored) == 200
    assert max(leads) <= 3
