"""The workload as a Rollbook environment and policy, and as finished episodes."""

import os
from pathlib import Path
from typing import Any

from benchmarks.speed.workload import RULES, Furnace, answer
from rollbook import Environment, Episode, Result, Start, Transition
from rollbook.rollout.loop import EpisodeSpec, run_episode
from rollbook.rollout.policies.function import FunctionPolicy

SAMPLES = 4
LAST_SEED_FILE = "last-seed"
ENV = f"{__name__}:FurnaceEnvironment"


class FurnaceEnvironment(Environment):
    goal = RULES

    def reset(self, seed: int, scenario: str | None = None, difficulty: str | None = None) -> Start:
        self._furnace = Furnace(seed)
        return Start(self._furnace.report, truth=self._furnace.best)

    def step(self, action: dict[str, int]) -> Transition:
        furnace = self._furnace
        terms = furnace.attempt(action["setting"])
        return Transition(furnace.report, sum(terms.values()), terms, furnace.is_over)

    def result(self) -> Result:
        furnace = self._furnace
        gap = {"gap": 1 - furnace.score}
        return Result(success=furnace.is_solved, score=furnace.score, outcomes=gap)


def instant(messages: list[dict[str, Any]], sample: int) -> str:
    return answer(messages[-1]["content"], sample)


def brevity(completion: str) -> float:
    return -len(completion) / 100


def dying(seed: int) -> str:
    """Ends the whole process at the first question, as a crash would, and notes its seed."""
    Path(LAST_SEED_FILE).write_text(str(seed))
    os._exit(0)


def play(count: int, variant: int = 0) -> list[Episode]:
    """Each seed's samples in turn, as `evaluate` would play them."""
    model = FunctionPolicy(
        lambda messages, sample: instant(messages, sample + SAMPLES * variant), "instant"
    )
    env = FurnaceEnvironment()
    specs = (EpisodeSpec(index // SAMPLES, "turns", index % SAMPLES) for index in range(count))
    return [run_episode(env, model, spec) for spec in specs]
