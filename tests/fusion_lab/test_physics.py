"""The real solver."""

import numpy as np
import pytest
from scipy import special

from fusion_lab import StellaratorEnvironment, llm_agent
from fusion_lab.models import Design
from fusion_lab.solver.pool import shared_solver
from fusion_lab.solver.vmec import ellipse_axis_ratio
from rollbook import collect_episode, evaluate
from tests.fusion_lab.reference import METRICS, read_designs, read_episodes

TABLE = read_designs("stellarator-designs-0.9.4.csv")


@pytest.mark.parametrize(
    "design",
    [(3.2, 1.4, 1.6, 0.5), (3.6, 1.4, 1.5, 0.55), (3.4, 1.4, 1.7, 0.6), (3.8, 1.4, 1.7, 0.7)],
)
@pytest.mark.slow
def test_the_solver_agrees_with_the_table(design):
    ours, expected = shared_solver().evaluate(Design(*design)), TABLE[design]
    for name in METRICS:
        assert getattr(ours, name) == pytest.approx(getattr(expected, name), rel=1e-3)


@pytest.mark.slow
def test_the_solver_fails_where_the_table_does():
    failing = [design for design, expected in TABLE.items() if expected.failed]
    assert len(failing) == 5
    for design in failing:
        evaluation = shared_solver().evaluate(design)
        assert "FATAL ERROR" in evaluation.failure_reason
        assert (evaluation.feasibility, evaluation.max_elongation, evaluation.score) == (1e6, 10, 0)


def test_an_ellipse_gives_back_its_axis_ratio():
    ratios = np.array([1.001, 2, 7.5, 40])
    perimeters = 4 * ratios * special.ellipe(1 - ratios**-2)
    assert ellipse_axis_ratio(np.pi * ratios, perimeters) == pytest.approx(ratios, rel=1e-9)


@pytest.mark.slow
def test_the_first_reference_plan_gets_the_documented_reward():
    plan = read_episodes()[0]["plan"]
    rewards = [llm_agent.run_episode_with_actions(plan, seed).total_reward for seed in range(3)]
    assert rewards == pytest.approx([6.168, 5.774, 5.805], abs=2e-3)


@pytest.mark.slow
def test_the_agent_builds_the_prompt_that_an_evaluation_sends():
    start = StellaratorEnvironment().reset(seed=1)
    [turn] = collect_episode(env="stellarator", seed=1, generate_fn=lambda *_: "").turns
    assert llm_agent.build_messages(start) == turn.messages
    assert llm_agent.build_prompt(start.observation) == turn.prompt
    assert turn.prompt.startswith("System:\n")
    assert "\n\nUser:\n" in turn.prompt
    assert turn.prompt.endswith("\n\nAssistant:")


@pytest.mark.parametrize("mode", ["plan", "turns"])
@pytest.mark.slow
def test_the_heuristic_ends_feasible_from_every_start(mode):
    result = evaluate("stellarator", "heuristic", mode=mode, mlflow=False)
    assert (
        result.metrics["feasible_episode_count"] == result.metrics["submitted_episode_count"] == 3
    )


@pytest.mark.slow
def test_the_random_policy_follows_its_seed_and_sample():
    policy = StellaratorEnvironment.policies["random"]
    plans = [policy(seed, sample, 0, "plan") for seed in range(5) for sample in range(5)]
    assert len(set(plans)) == 25
    assert plans[7] == policy(1, 2, 0, "plan")
    assert all(llm_agent.parse_action_plan(plan) for plan in plans)


@pytest.mark.slow
def test_a_random_start_is_solvable_infeasible_and_repeatable():
    env = StellaratorEnvironment()
    first, second, again = (env.reset(seed, "random").observation for seed in (0, 1, 0))
    assert first == again != second
    assert not any(start["feasible"] or start["evaluation_failed"] for start in (first, second))
