import random
import threading
import time

import numpy as np
import pytest

from rollbook import Environment, Start, Transition, check_env, evaluate
from tests.toys import Counter, add_one


class Dice(Environment):
    max_steps = 5
    generator = random

    def reset(self, seed, scenario=None, difficulty=None):
        self.generator.seed(seed)
        return Start("Roll.")

    def step(self, action):
        time.sleep(0.001)
        return Transition("Roll.", self.generator.random())

    def describe(self, observation):
        return f"{observation} {self.generator.random()}"


class NumpyDice(Dice):
    generator = np.random


def slow(messages):
    time.sleep(0.002)
    return "{}"


def rewards(env, workers):
    result = evaluate(env, slow, seeds="0-19", workers=workers, mlflow=False)
    return [[step.reward for step in episode.steps] for episode in result.episodes()]


@pytest.mark.parametrize("env", [Dice, NumpyDice])
@pytest.mark.slow
def test_workers_change_no_result(env):
    alone = rewards(env, 1)
    env.generator.seed(0)  # the state that the first reset also leaves
    assert rewards(env, 8) == alone
    assert len({tuple(episode) for episode in alone}) == 20


def test_model_calls_still_overlap():
    meeting = threading.Barrier(4, timeout=60)
    result = evaluate(Dice, lambda: str(meeting.wait()), seeds="0-3", workers=4, mlflow=False)
    assert result.metrics["error_episode_count"] == 0


def test_an_environment_that_only_draws_runs_in_parallel():
    meeting = threading.Barrier(4, timeout=60)

    class Jittery(Counter):
        def reset(self, seed, scenario=None, difficulty=None):
            random.random(), np.random.random()
            return super().reset(0)

        def step(self, action):
            meeting.wait()
            return super().step(action)

    assert evaluate(Jittery, add_one, seeds="0-3", workers=4, mlflow=False).metrics["success_rate"]


def test_the_callers_generators_are_left_as_they_were():
    random.seed(7), np.random.seed(7)
    rewards(Dice, 4)
    assert random.random() == random.Random(7).random()
    assert np.random.random() == np.random.RandomState(7).random()


def test_a_first_reset_that_fails_holds_nobody_up():
    class Shaky(Dice):
        def reset(self, seed, scenario=None, difficulty=None):
            return super().reset(seed) if seed > 2 else 1 / 0

    assert rewards(Shaky, 4) == [[]] * 3 + rewards(Dice, 1)[3:]


def test_check_env_warns(caplog):
    check_env(Counter, add_one)
    assert not caplog.text
    check_env(Dice)
    assert "seeds the global random generator" in caplog.text
