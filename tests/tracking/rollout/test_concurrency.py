"""The adaptive limit against simulated servers, and rewards, tools and annotators that wait."""

import asyncio
import heapq
import random
import signal
import sqlite3
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

import rollbook
from rollbook.rollout.concurrency import MAX_WORKERS, AdaptiveLimit
from tests.toys import Counter

ROWS = [{"id": n, "prompt": f"Question {n}", "answer": "a"} for n in range(8)]


class Simulated(NamedTuple):
    rate: float
    """In the second half of the calls."""
    limits: list[int]
    refused: int


def simulate(slots, count, spread=0.0, refuses=False, seconds=lambda done: 1.0, has_sizes=True):
    """A server that works on `slots` calls at once, and queues or refuses the others."""
    now, generator = 0.0, random.Random(count)
    limit = AdaptiveLimit(lambda: now)
    running, queued, limits, refused, half = [], deque(), [], 0, 0.0
    while len(limits) < count:
        calls = [limit.begin() for _ in range(limit.value - limit.in_flight)]
        queued.extend(calls)
        while queued and len(running) < slots:
            size = generator.lognormvariate(-(spread**2) / 2, spread)
            heapq.heappush(running, (now + seconds(len(limits)) * size, queued.popleft(), size))
        while queued and refuses:
            limit.end(queued.pop(), is_overloaded=True)
            refused += 1
        now, call, size = heapq.heappop(running)
        limit.end(call, size if has_sizes else 1)
        limits.append(limit.value)
        half = now if len(limits) <= count / 2 else half
    return Simulated(count / 2 / (now - half), limits, refused)


@pytest.mark.parametrize(("spread", "has_sizes"), [(0, True), (1, True), (0.5, False)])
@pytest.mark.parametrize("slots", [1, 4, 48, 300])
def test_the_limit_keeps_a_server_busy_without_a_long_queue(slots, spread, has_sizes):
    rate, limits, _ = simulate(slots, 2000 + 60 * slots, spread, has_sizes=has_sizes)
    later = sorted(limits[len(limits) // 2 :])
    assert rate > 0.8 * slots
    assert later[len(later) // 2] <= 4 * slots


def test_the_limit_reaches_its_most_in_a_few_rounds():
    limits = simulate(10**6, 2000).limits
    assert list(dict.fromkeys(limits)) == [8, 16, 64, 256, 1024, MAX_WORKERS]


@pytest.mark.parametrize("slots", [1, 20, 200])
def test_the_limit_backs_off_from_refusals(slots):
    rate, _, refused = simulate(slots, 20_000, 0.5, refuses=True)
    assert rate > 0.85 * slots
    assert refused < 2000


def test_replies_that_get_slower_are_not_taken_for_a_queue():
    rate, _, _ = simulate(64, 12_000, 0.5, seconds=lambda done: 1 if done < 3000 else 10)
    assert rate > 0.8 * 6.4


def evaluate(reward, **options):
    options = {"dataset": ROWS, "policy": lambda messages: "a", "mlflow": False} | options
    return rollbook.evaluate(reward=reward, **options)


def test_a_reward_that_waits_overlaps_and_shares_the_callers_state():
    meeting, seen = threading.Barrier(8, timeout=30), []

    def waits(completion, id):
        if seen:  # after the trial
            meeting.wait()
        seen.append(id)
        return 1

    assert evaluate(waits, workers=8).metrics["mean_total_reward"] == 1
    assert len(seen) == 9


@pytest.mark.parametrize("kind", ["alarm", "sqlite"])
def test_a_reward_that_needs_the_main_thread_gets_it_even_if_it_hides_the_failure(kind):
    connection = sqlite3.connect(":memory:")

    def reward(completion, id):
        if kind == "sqlite":
            return connection.execute("SELECT 1").fetchone()[0]
        try:
            if id:  # not on the trial
                signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
        except Exception:
            return 0
        return 1

    assert evaluate(reward, workers=4).metrics["mean_total_reward"] == 1
    connection.close()


@pytest.mark.parametrize("is_async", [False, True])
def test_annotating_and_rescoring_overlap(is_async):
    run, meeting, calls = evaluate("exact"), threading.Barrier(8, timeout=30), []

    def waits(completion):
        calls.append(completion)
        return 1 if len(calls) == 1 else meeting.wait()

    async def awaits(completion):
        return await asyncio.get_running_loop().run_in_executor(pool, waits, completion)

    with ThreadPoolExecutor(8) as pool:
        function = awaits if is_async else waits
        rescored = rollbook.rescore(run, reward=function, name="r", mlflow=False)
        workers = None if is_async else 8
        marked = rollbook.annotate(run, name="a", function=function, workers=workers, mlflow=False)
    assert (rescored.counts.new_count, marked.counts.new_count) == (8, 8)


def calls_once(messages, tools):
    if messages[-1]["role"] == "tool":
        return messages[-1]["content"]
    call = {"function": {"name": tools[0]["function"]["name"], "arguments": "{}"}}
    return {"role": "assistant", "tool_calls": [call]}


@pytest.mark.parametrize("is_async", [False, True])
def test_a_tool_that_hangs_is_an_error_that_the_model_sees(is_async):
    async def awaits():
        await asyncio.sleep(5)

    def waits():
        time.sleep(5)

    tool = awaits if is_async else waits
    options = {"dataset": ROWS[:1], "policy": calls_once, "tools": tool, "timeout": 0.3}
    [episode] = evaluate("exact", **options).episodes()
    assert episode.status == "ok"
    assert episode.turns[1].completion == f"Error: the tool {tool.__name__} timed out after 0.3 s"


def test_an_environments_tool_keeps_its_thread_and_ends_the_episode_if_it_hangs():
    class Database(Counter):
        def reset(self, seed, scenario=None, difficulty=None):
            self.connection, self.seconds = sqlite3.connect(":memory:"), 5 * (seed == 0)
            return super().reset(seed)

        def model_tools(self):
            return [self.look]

        def look(self):
            time.sleep(self.seconds)
            return self.connection.execute("SELECT 7").fetchone()[0]

    options = {"seeds": "0,1", "max_steps": 1, "workers": 1, "timeout": 0.5, "mlflow": False}
    hung, sound = rollbook.evaluate(Database, calls_once, **options).episodes()
    assert hung.error.startswith("the tool look timed out after 0.5 s")
    assert sound.turns[1].completion == "7"
