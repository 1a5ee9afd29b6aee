import math

import numpy as np
import pytest

from rollbook import InputError, Result, Transition, collect_episode
from tests.toys import Counter


def roll_out(answer='{"add": 1}', env=Counter, seed=1, **options):
    return collect_episode(env=env, seed=seed, generate_fn=lambda *_: answer, **options)


def test_each_turn_sees_the_history_and_yields_one_step():
    episode = roll_out()
    assert (episode.task, episode.status, episode.success) == ("seed-1", "ok", True)
    assert episode.total_reward == 1.25
    assert [step.turn for step in episode.steps] == [0, 1, 2]
    assert [step.done for step in episode.steps] == [False, False, True]
    assert [message["role"] for message in episode.turns[1].messages] == [
        *("system", "user", "assistant", "user")
    ]
    assert episode.turns[2].prompt.startswith(episode.turns[1].prompt)


def test_an_observation_is_kept_as_it_was_seen_before_acting():
    assert [step.observation["count"] for step in roll_out().steps] == [0, 1, 2]


def test_a_plan_is_one_turn_and_stops_when_the_episode_does():
    episode = roll_out('[{"add": 1}, {"add": 2}, {"add": 5}]', mode="plan")
    assert (len(episode.turns), [step.turn for step in episode.steps]) == (1, [0, 0])


def test_an_unparseable_completion_takes_the_default_action_until_cut_off():
    episode = roll_out("no idea", max_steps=2)
    assert [turn.parsed_ok for turn in episode.turns] == [False, False]
    assert [step.action for step in episode.steps] == [{"add": 0}] * 2
    assert (episode.status, episode.total_reward) == ("truncated", -0.5)


def test_ending_on_the_last_allowed_step_is_not_truncation():
    assert roll_out(max_steps=3).status == "ok"


def test_the_template_and_the_config_reach_the_model():
    calls = []
    episode = collect_episode(
        env=Counter(),
        seed=0,
        prompt_fn=lambda messages: f"<{len(messages)}>",
        generate_fn=lambda prompt, config: calls.append((prompt, config)) or '{"add": 1}',
        config={"temperature": 1},
    )
    assert calls == [("<2>", {"temperature": 1}), ("<4>", {"temperature": 1})]
    assert [turn.prompt for turn in episode.turns] == ["<2>", "<4>"]


@pytest.mark.parametrize(
    ("third_step", "reason"),
    [
        (lambda: 1 / 0, "ZeroDivisionError: division by zero (test_loop.py, line "),
        (lambda: exit(4), "SystemExit: 4"),
        (lambda: Transition({}, "much"), "Step.reward is 'much'"),
        (lambda: ({}, 1.0, True, {}), "step gave tuple: it must give a rollbook.Transition"),
        (lambda: Transition({}, 1.0, True), "Step.terms is True"),
    ],
)
def test_a_broken_environment_keeps_its_steps_so_far(third_step, reason):
    class Broken(Counter):
        def step(self, action):
            return third_step() if self.state["count"] == 2 else super().step(action)

    episode = roll_out(env=Broken)
    assert (episode.status, len(episode.steps), len(episode.turns)) == ("error", 2, 3)
    assert reason in episode.error


def test_a_broken_result_keeps_the_steps():
    class Broken(Counter):
        def result(self):
            return Result(outcomes={"verdict": "fine"})

    episode = roll_out(env=Broken)
    assert (episode.status, len(episode.steps)) == ("error", 3)
    assert "the outcome 'verdict' is 'fine': give a flag or a number" in episode.error


def test_a_model_that_returns_no_text_is_an_error():
    assert "returned NoneType" in roll_out(None).error


def test_numpy_values_become_plain_ones():
    class Arrays(Counter):
        def step(self, action):
            terms = {"a": np.float32(0.5), "b": np.nan}
            return Transition(np.eye(2), np.int64(2), terms, np.False_, info={1: np.True_, "1": 0})

    step = roll_out(env=Arrays, max_steps=2).steps[1]
    assert (step.observation, step.reward, step.done) == ([[1, 0], [0, 1]], 2, False)
    assert step.terms["a"] == 0.5
    assert math.isnan(step.terms["b"])
    assert step.info == {"1_": True, "1": 0}


@pytest.mark.parametrize("option", [{"scenario": "x"}, {"difficulty": "x"}, {"max_steps": 0}])
def test_an_option_that_is_not_supported_is_refused(option):
    with pytest.raises(InputError, match=f"--{next(iter(option))[:3]}"):
        roll_out(**option)
