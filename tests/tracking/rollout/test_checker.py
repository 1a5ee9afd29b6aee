import random
import threading

import pytest

from rollbook import Environment, InputError, Start, Transition, check_env
from rollbook.rollout.policies.function import FunctionPolicy
from tests.toys import Counter, add_one


class Unseeded(Counter):
    def reset(self, seed, scenario=None, difficulty=None):
        return Start(super().reset(seed).observation | {"noise": random.random()})


class Leaky(Counter):
    episodes = 0

    def reset(self, seed, scenario=None, difficulty=None):
        self.episodes += 1
        return Start(super().reset(seed).observation, truth=self.episodes)


class Unweighted(Counter):
    def step(self, action):
        step = super().step(action)
        return Transition(step.observation, step.reward + 0.001, step.terms, step.done)


class Unstorable(Counter):
    def step(self, action):
        step = super().step(action)
        return Transition({"lock": threading.Lock()}, step.reward, step.terms, step.done)


class NoDefault(Counter):
    def __init__(self):
        pass


class LikeGym(Counter):
    def reset(self, seed, scenario=None, difficulty=None):
        return {}, {}


class SharedBoard(Counter):
    state = None

    def reset(self, seed, scenario=None, difficulty=None):
        SharedBoard.state = {"count": 0, "target": 2 + seed % 3}
        return Start(self.state)


def changed(**attributes):
    return type("Changed", (Counter,), attributes)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (Unseeded, r"not repeatable.*steps\[0\]\.observation\.noise"),
        (Leaky, r"not repeatable.*episode\.truth"),
        (SharedBoard, "its instances share state: while another ran, seed 0 gave a different"),
        (Unweighted, r"terms of step \d+ add up to .*, but its reward is"),
        (Unstorable, "the observation holds a lock, which cannot be stored"),
        (NoDefault, "set default_action"),
        (LikeGym, "reset gave tuple: it must give a rollbook.Start"),
        (changed(goal=lambda self: "Win."), "goal or instructions gave method"),
        (changed(describe=lambda self, observation: None), "describe gave NoneType"),
        (changed(lower_is_better="gap"), r"write \['gap'\]"),
        (changed(scenarios="easy"), r"write \['easy'\]"),
        (type("Half", (Environment,), {"reset": Counter.reset}), "has no step: write"),
    ],
)
def test_each_fault_is_named(env, words):
    with pytest.raises(InputError, match=words):
        check_env(env, add_one)


def test_a_policy_that_samples_is_not_the_environments_fault():
    assert check_env(Counter, lambda: f'{{"add": {random.randint(0, 2)}}}') is None


def test_a_policy_that_reasons_is_not_the_environments_fault(monkeypatch):
    monkeypatch.setattr(FunctionPolicy, "stores_reasoning_apart", True)  # as `openai:` does
    assert check_env(Counter, lambda: '<think>{"add": 9}?</think>{"add": 1}') is None


@pytest.mark.slow
def test_the_built_in_environments_pass():
    assert check_env("collider", seeds=[0, 1]) is None
    assert check_env("stellarator", lambda: '[{"intent": "submit"}]', seeds=[0]) is None
