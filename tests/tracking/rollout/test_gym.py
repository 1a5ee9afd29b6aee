"""Real Gymnasium environments, run through `gym:ID`."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import rollbook
from rollbook.records.values import plain
from rollbook.rollout.adapters.gym import (
    GymEnvironment,
    describe_space,
    neutral_action,
    read_action,
    sample_action,
)

THREE = spaces.Discrete(3, start=1)
PAIR = spaces.Box(-1, 1, (2,))
DIALS = spaces.MultiDiscrete([2, 3], start=[5, 0])
WORD = spaces.Text(4, min_length=2, charset="abc")
NESTED = spaces.Dict(gear=THREE, aim=spaces.Tuple([PAIR, WORD]))
SPACES = [
    *(THREE, PAIR, DIALS, WORD, NESTED),
    spaces.Box(2, 5, ()),
    spaces.Box(0, 255, (2, 2), np.uint8),
    spaces.Box(-np.inf, -3, (1,)),
    spaces.MultiBinary(3),
    spaces.Dict(action=THREE),
    spaces.Sequence(THREE),
    spaces.OneOf([THREE, PAIR]),
]


class Door(gymnasium.Env):
    """Action 1 opens the door."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Discrete(1)

    def __init__(self, key):
        self.key = key

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, np.float32(5), action == 1, False, {self.key: np.float32(action)}


def roll_out(env, policy, **options):
    return list(rollbook.evaluate(f"gym:{env}", policy, mlflow=False, **options).episodes())


def test_an_episode_is_the_one_that_gymnasium_gives():
    (episode,) = roll_out("CartPole-v1", lambda: "1", seeds=7)

    env = gymnasium.make("CartPole-v1")
    seen, ended = [env.reset(seed=7)[0].tolist()], False
    while not ended:
        observation, _, ended, _, _ = env.step(1)
        seen.append(observation.tolist())
    assert [step.observation for step in episode.steps] == seen[:-1]
    assert (episode.status, episode.total_reward) == ("ok", len(seen) - 1)
    assert episode.steps[-1].done
    assert episode.success is None


def test_a_time_limit_truncates_and_nonsense_takes_the_default_action():
    (episode,) = roll_out("Pendulum-v1", lambda: "no idea", seeds=0)
    assert (episode.status, len(episode.steps)) == ("truncated", 200)
    assert not any(step.done or step.action != [0.0] for step in episode.steps)
    assert not any(turn.parsed_ok for turn in episode.turns)


def test_the_random_policy_follows_from_the_seed_and_the_sample():
    def actions(workers):
        episodes = roll_out("Taxi", "random", seeds="0,1", samples=2, max_steps=12, workers=workers)
        assert all(turn.parsed_ok for episode in episodes for turn in episode.turns)
        return [tuple(step.action for step in episode.steps) for episode in episodes]

    first = actions(1)
    assert first == actions(4)
    assert len(set(first)) == 4
    assert len(set(first[0])) > 1


@pytest.mark.parametrize(
    ("key", "expected"),
    [("is_success", [True, False]), ("success", [True, False]), ("other", [None, None])],
)
def test_success_is_what_the_environment_reports(key, expected, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("Door-v0", Door, kwargs={"key": key})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    episodes = roll_out(spec.id, lambda seed: str(1 - seed), seeds="0,1", max_steps=2, workers=1)
    assert [episode.success for episode in episodes] == expected


def test_the_instructions_say_what_the_actions_mean_and_how_to_answer():
    env = GymEnvironment("CartPole-v1")
    text = env.instructions("turns")
    assert "Push cart to the left" in text
    assert "gym.make" not in text
    assert "a list of 4 numbers from [-4.8, -inf" in text
    assert text.endswith('{"action": ACTION}, where ACTION is a whole number from 0 to 1.')
    assert (env.version, env.max_steps) == ("CartPole-v1", 500)


def test_the_model_sees_taxis_action_mask_at_every_step():
    def first_allowed(messages):
        info = json.loads(messages[-1]["content"].partition("\ninfo: ")[2])
        return str(info["action_mask"].index(1))

    (episode,) = roll_out("Taxi", first_allowed, seeds=0, max_steps=8)
    taxi = gymnasium.make("Taxi").unwrapped
    allowed = [taxi.action_mask(step.observation).tolist().index(1) for step in episode.steps]
    assert [step.action for step in episode.steps] == allowed
    assert len(set(allowed)) > 1


def test_info_that_only_a_step_gives_stays_hidden_and_all_of_it_can():
    door = GymEnvironment(Door("is_success"))
    door.reset(0)
    assert door.describe(door.step(0).observation) == "0"
    lake = GymEnvironment("FrozenLake-v1", show_info=False)
    assert lake.describe(lake.reset(0).observation) == "0"


def test_arguments_go_to_gymnasium():
    env = GymEnvironment("FrozenLake-v1", map_name="8x8", max_episode_steps=7)
    assert ("from 0 to 63" in env.instructions("turns"), env.max_steps) == (True, 7)
    with pytest.raises(rollbook.InputError, match=r"'slipery'.*correct --env-arg"):
        GymEnvironment("FrozenLake-v1", slipery=False)


def test_a_module_in_the_working_directory_can_register_the_id(cli):
    Path("mine.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Mine-v3', 'gymnasium.envs.classic_control:CartPoleEnv')"
    )
    done = cli("evaluate", "--env=gym:mine:Mine-v3", "--policy=random", "--no-mlflow", "--json")
    assert json.loads(done.stdout)["env_version"] == "Mine-v3"


@pytest.mark.parametrize("name", ["CartPool-v1", "CartPole-v99", "", "no_such_module:Thing-v0"])
def test_an_unknown_id_is_one_line(name):
    with pytest.raises(rollbook.InputError, match=r"^--env gym:.*give a registered id.*\Z"):
        roll_out(name, "random")


@pytest.mark.parametrize(
    ("space", "completion", "expected"),
    [
        (THREE, "1", 1),
        (THREE, " 2.\n", 2),
        (THREE, "**Action:** 3", 3),
        (THREE, "```json\n2\n```", 2),
        (THREE, 'Not 1, so {"action": 3}', 3),
        (THREE, '{"action": 2.0}', 2),
        (PAIR, "I push [0.5, -1] now", [0.5, -1.0]),
        (spaces.Box(-2, 2, (1,)), "-1.5", [-1.5]),
        (DIALS, '{"action": [6, 2]}', [6, 2]),
        (WORD, " abc\n", "abc"),
        (spaces.Text(4), "12", "12"),
        (NESTED, 'So: {"gear": 2, "aim": [[0, 1], "ab"]}', {"gear": 2, "aim": [[0, 1], "ab"]}),
        (spaces.Dict(action=THREE), '{"action": 2}', {"action": 2}),
    ],
)
def test_actions_are_read(space, completion, expected):
    action = read_action(space, completion)
    assert plain(action) == expected
    assert space.contains(action)


@pytest.mark.parametrize(
    ("space", "completion"),
    [
        *[(THREE, text) for text in ("", "0", "4", "1.5", ".1", "true", "NaN", "1 or 2")],
        *[(THREE, text) for text in ("9" * 400, "[" * 5000, '{"action": 9, "was": [1]}')],
        *[(PAIR, text) for text in ("[0, 2]", "[0]", "[0, [0]]", '["0", "1"]', "[NaN, 0]")],
        (spaces.Box(-np.inf, np.inf, (1,)), "1e99"),
        (spaces.Box(0, 255, (1,), np.uint8), "256"),
        (DIALS, "[0, 0]"),
        (WORD, "abd"),
        (NESTED, '{"gear": 2}'),
        (NESTED, '{"gear": 2, "aim": [[0, 1]]}'),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_outside_the_space_is_unparsed(space, completion):
    assert read_action(space, completion) is None


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_every_space_has_a_default_and_reads_back_its_own_members(space):
    assert space.contains(neutral_action(space))
    assert data_equivalence(neutral_action(space), neutral_action(space))
    for seed in range(5):
        member = plain(sample_action(space, seed))
        assert plain(read_action(space, json.dumps({"action": member}))) == member


def test_a_nested_space_is_described_part_by_part():
    assert describe_space(spaces.Dict(dials=DIALS, aim=spaces.Tuple([PAIR, WORD]))) == (
        'an object {"dials": a list of 2 whole numbers from [5, 0] to [6, 2]; '
        '"aim": a list [a list of 2 numbers from -1.0 to 1.0; '
        'a string of 2 to 4 characters from "abc"]}'
    )


@pytest.mark.parametrize("as_given", [lambda make: make, lambda make: make()])
def test_a_users_own_gymnasium_object_runs_like_its_id(as_given):
    def rewards(env):
        result = rollbook.evaluate(env, "random", mlflow=False)
        return [episode.total_reward for episode in result.episodes()]

    assert rewards(as_given(lambda: gymnasium.make("CartPole-v1"))) == rewards("gym:CartPole-v1")
