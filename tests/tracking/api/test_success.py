"""Success is stated, or is a reward that is only ever 0 or 1. It is never a guess."""

import json

import pytest

import rollbook
from rollbook.errors import InputError
from tests.toys import record

ROWS = [{"id": n, "prompt": str(n), "answer": str(n)} for n in range(10)]


def policy(messages):
    return messages[-1]["content"] if int(messages[-1]["content"]) < 7 else "99"


def right(completion, answer):
    return float(completion == answer)


def tidy(completion):
    return 1.0


def evaluate(reward, **options):
    return rollbook.evaluate(policy=policy, dataset=ROWS, reward=reward, mlflow=False, **options)


def successes():
    [row] = rollbook.query("SELECT SUM(success) AS won, COUNT(success) AS known FROM episodes")
    return row["won"], row["known"]


@pytest.mark.parametrize(
    ("reward", "rate", "rule"),
    [
        (right, 0.7, "right >= 1"),
        ([tidy, "exact"], 0.7, "exact >= 1"),
        ([tidy, right], None, None),
        (lambda completion, id: {"score": 0.3, "acc": id < 2}, 0.2, "acc >= 1"),
        (lambda completion, id: {"score": 1, "acc": id / 9}, None, "none"),
        (lambda completion, id: 0.5 if id == 9 else 1, None, "none"),
        (lambda completion, id: id and {"reward": 0.5, "success": id > 5}, 0.4, "returns success"),
    ],
)
def test_what_counts_as_success(home, reward, rate, rule):
    result = evaluate(reward, workers=1)
    assert result.metrics["success_rate"] == rate
    assert successes() == ((None, 0) if rate is None else (10 * rate, 10))
    assert (rule or "None") in str(result.run.params.get("success"))
    assert ("To name it: rollbook rescore" in repr(result)) == (rate is None)


def test_a_weight_does_not_change_success():
    assert evaluate(right, weight={"right": 0.3}).metrics["success_rate"] == 0.7


def test_rescore_sets_success_everywhere(call, home):
    run = evaluate([tidy, right], weight={"right": 1 / 3}, samples=2)
    assert "0.700" in call("rescore", run.run_id, "--success", "right>=1", "--no-mlflow").stdout
    assert successes() == (14, 20)
    assert len(rollbook.episodes(run, succeeded=True)) == 14
    [listed] = json.loads(call("runs", "--json").stdout)
    assert listed["summary"]["pass_at_2"] == listed["summary"]["success_rate"] == 0.7
    rollbook.rescore(run, success="none", mlflow=False)
    assert successes() == (None, 0)
    assert not rollbook.query("SELECT value FROM metrics WHERE name = 'pass_at_2'")


def test_stated_flags_are_kept_and_can_be_restored(home):
    run = record([{"task": n, "total_reward": n, "success": n == 0} for n in range(4)])
    for rule, rate in [
        ("total_reward>=1", 0.75),
        ("total_reward>=2", 0.5),
        ("stated_success>=1", 0.25),
    ]:
        assert rollbook.rescore(run, success=rule, mlflow=False).success[0][1] == rate


def test_a_new_reward_can_name_success_in_one_command():
    run = evaluate([tidy, right], weight={"right": 0})
    with pytest.raises(InputError, match="weight of 0"):
        rollbook.rescore(run, success="right>=1", mlflow=False)
    with pytest.raises(InputError, match="NAME is total_reward or tidy"):
        rollbook.rescore(run, success="wrong>=1", mlflow=False)
    result = rollbook.rescore(run, reward=right, success="right>=1", mlflow=False)
    assert result.as_dict()["success"][0]["rate"] == 0.7


def test_a_resumed_run_follows_the_rule_that_was_set_since():
    down = {1, 8}

    def flaky(messages):
        assert int(messages[-1]["content"]) not in down
        return policy(messages)

    options = {"dataset": ROWS, "reward": [tidy, right], "mlflow": False}
    run = rollbook.evaluate(policy=flaky, **options)
    rollbook.rescore(run, success="right>=1", mlflow=False)
    down.clear()
    rollbook.resume(run, flaky, retry_errors=True, **options)
    assert successes() == (7, 10)


def test_a_trainings_curves_and_checkpoints_follow():
    def rollouts(won):
        return [{"task": n, "terms": {"tidy": 1, "right": float(n < won)}} for n in range(4)]

    with rollbook.start_training("grpo", mlflow=False) as training:
        for step in (1, 2):
            training.log_rollouts(step, rollouts(step))
            training.log_metrics(step, {"loss": 1.0})
        training.log_checkpoint(2, "weights", rollouts(3))
    rollbook.rescore("grpo", success="right>=1", mlflow=False)
    query = "SELECT value FROM metrics WHERE step > 0 AND name LIKE '%success_rate' ORDER BY value"
    assert [row["value"] for row in rollbook.query(query)] == [0.25, 0.5, 0.75]


def test_probe_takes_the_rule_for_the_run_that_it_learns_from():
    run = evaluate([tidy, right])
    options = {"dataset": ROWS, "reward": "exact", "from_run": run, "mlflow": False}
    with pytest.raises(InputError, match="--success"):
        rollbook.probe(**options)
    found = rollbook.probe(success="right>=1", **options)
    assert {one.task for one in rollbook.episodes(found.run.run_id)} == set("0123456")
