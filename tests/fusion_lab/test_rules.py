import json

import pytest

from fusion_lab import StellaratorEnvironment
from fusion_lab.models import Evaluation, StellaratorAction
from fusion_lab.reward import TERMS
from rollbook import collect_episode
from tests.fusion_lab.reference import TableSolver, read_episodes

EPISODES = read_episodes()
STEP_KEYS = ("p1_score", "p1_feasibility", "constraints_satisfied", "evaluation_failed")


@pytest.fixture
def env():
    return StellaratorEnvironment(TableSolver())


def roll_out(env, seed, completion, **options):
    return collect_episode(env=env, seed=seed, generate_fn=lambda *_: completion, **options)


def test_all_reference_episodes_are_here():
    assert len(EPISODES) == 46


@pytest.mark.parametrize("expected", EPISODES, ids=range(len(EPISODES)))
def test_every_reference_step_comes_out_the_same(env, expected):
    episode = roll_out(env, expected["seed"], json.dumps(expected["plan"]))

    assert episode.status == "ok"
    for step, reference in zip(episode.steps, expected["steps"], strict=True):
        monitor = step.info["action_monitor"]
        assert step.action_label == reference["action_label"]
        assert step.reward == reference["reward"]
        assert {*step.terms, *reference["terms"]} <= set(TERMS)
        for term in TERMS:
            assert step.terms.get(term, 0) == pytest.approx(
                reference["terms"].get(term, 0), abs=1e-9
            )
        assert list(monitor["params_after"].values()) == pytest.approx(reference["design"])
        for flag in ("clamped", "no_op", "repeat_state"):
            assert monitor[flag] is reference[flag]
        for key in (*STEP_KEYS, "budget_remaining"):
            assert step.info[key] == pytest.approx(reference[key], abs=1e-9)
    assert episode.total_reward == pytest.approx(expected["total_reward"], abs=1e-9)
    for key in ("final_score", "final_feasibility", "constraints_satisfied", "evaluation_failed"):
        assert episode.metadata[key] == pytest.approx(expected[key], abs=1e-9)


def test_a_failed_ending_has_no_feasibility_as_an_outcome(env):
    failed = next(episode for episode in EPISODES if episode["evaluation_failed"])
    episode = roll_out(env, failed["seed"], json.dumps(failed["plan"]))
    assert episode.outcomes["evaluation_failed"] is True
    assert episode.outcomes["final_feasibility"] is None
    assert episode.metadata["final_feasibility"] == 1e6
    assert (episode.success, episode.score) == (False, 0)


def test_no_plan_means_no_steps_and_no_reward(env):
    episode = roll_out(env, 0, "I cannot tell.")
    assert (episode.status, episode.steps, episode.total_reward) == ("ok", [], 0)
    assert episode.turns[0].parsed_ok is False
    assert episode.outcomes["submitted"] is False


def test_there_are_three_frozen_tasks_however_many_seeds(env):
    tasks = [env.reset(seed).task for seed in range(300)]
    assert tasks == ["start-0", "start-1", "start-2"] * 100
    assert list(env.closed_tasks(None)) == tasks[:3]
    assert env.closed_tasks("random") is None


def test_a_run_that_lacks_a_field_costs_an_action_and_one_penalty(env):
    env.reset(0)
    incomplete = StellaratorAction(intent="run", parameter="elongation")
    transitions = [env.step(incomplete) for _ in range(6)]
    assert [step.terms for step in transitions] == [{"invalid_action_penalty": -1}] * 6
    assert [step.done for step in transitions] == [False] * 5 + [True]
    with pytest.raises(RuntimeError, match="over"):
        env.step(incomplete)


def test_turns_mode_gives_the_same_reward_as_the_plan(env):
    plan = EPISODES[0]["plan"]
    answers = iter(map(json.dumps, plan))
    episode = collect_episode(env=env, seed=0, mode="turns", generate_fn=lambda *_: next(answers))
    assert [step.turn for step in episode.steps] == [0, 1, 2, 3]
    assert episode.total_reward == pytest.approx(EPISODES[0]["total_reward"])


def test_an_unparseable_turn_is_penalised(env):
    episode = roll_out(env, 0, "hmm", mode="turns")
    assert [turn.parsed_ok for turn in episode.turns] == [False] * 6
    assert episode.total_reward == -6


@pytest.mark.parametrize(
    ("metrics", "dominant", "feasibility"),
    [
        ((3.0, -0.5, 0.3), "none", 0),
        ((3.0, -0.5, -0.3), "none", 0),
        ((4.4, -0.5, 0.3), "aspect_ratio", 0.1),
        ((3.0, -0.4, 0.29), "average_triangularity", 0.2),
        ((3.0, -0.49, 0.15), "edge_iota_over_nfp", 0.5),
    ],
)
def test_the_worst_violation_is_named(metrics, dominant, feasibility):
    evaluation = Evaluation(5.5, *metrics)
    assert evaluation.dominant_constraint == dominant
    assert evaluation.feasibility == pytest.approx(feasibility)
    assert evaluation.score == (0.5 if feasibility == 0 else 0)
