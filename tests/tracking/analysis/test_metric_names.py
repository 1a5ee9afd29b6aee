"""Each trainer's metrics under the standard names."""

import pytest

from rollbook.analysis.metric_names import TRAINER_NAMES, mismatch_metric, standard_metrics


@pytest.mark.parametrize(
    ("logged", "standard"),
    [
        (
            {"critic/score/mean": 0.5, "critic/rewards/mean": 0.4, "actor/ppo_kl": 9.0}
            | {"actor/entropy_loss": 1.0, "actor/entropy": 2.0, "critic/grad_norm": 7.0},
            {"reward": 0.5, "entropy": 2.0},
        ),
        (
            {"env/all/reward/total": 0.0, "env/all/by_group/frac_mixed": 0.75}
            | {"test/env/all/reward/total": 1.0, "optim/kl_sample_train_v1": 0.001},
            {"reward": 0.0, "frac_reward_zero_std": 0.25},
        ),
        (
            {"rollout/raw_reward": 0.5, "rollout/rewards": 0.0, "train/grad_norm": 3.0},
            {"reward": 0.5, "grad_norm": 3.0},
        ),
        ({"reward": 1.0, "critic/score/mean": 2.0, "kl": None}, {"reward": 1.0}),
        ({"eval_reward": 1.0}, {}),
    ],
)
def test_a_step_is_translated(logged, standard):
    assert standard_metrics(logged) == standard


def test_no_name_has_two_meanings():
    names = [name for standard, others in TRAINER_NAMES.items() for name in (standard, *others)]
    assert len(names) == len(set(names))


def test_the_mismatch_keeps_its_name_and_has_its_own_limit():
    name = "train/token_mult_prob_error"
    assert mismatch_metric(["reward", name]) == (name, 1.05)
    assert mismatch_metric(["reward", "kl"]) is None
