"""A training's rollouts by step, and what is not counted as training."""

import json
import random

import pytest
from click.testing import CliRunner
from rollbook.cli import main

import rollbook
from rollbook.results.training import read_step_metrics
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.episodes import add_episodes, supersede_episodes
from tests.toys import record
from tests.trainings import add_checkpoint, add_training, logged, plain_rollout


def rollout(step, reward, split="train", **fields):
    return {
        "task": f"t{reward}",
        "train_step": step,
        "split": split,
        "terms": {"a": reward},
    } | fields


def test_a_range_of_steps_counts_only_what_was_trained_on(store):
    run = add_training(
        store,
        [
            *(rollout(1, 100), rollout(2, 1), rollout(4, 100), rollout(2, 100, "eval")),
            *(rollout(3, 2, None, terms={"a": 2, "b": 4}), rollout(3, 0, terms={"a": None})),
            rollout(3, 100, error="lost"),
        ],
    )
    abandoned = rollbook.Episode.model_validate(rollout(2, 100))
    supersede_episodes(store, add_episodes(store, run.run_id, [(None, abandoned)]))

    metrics = read_step_metrics(store, run, 2, 3)
    assert (metrics["episode_count"], metrics["error_episode_count"]) == (4, 1)
    assert (metrics["mean_total_reward"], metrics["unscored_rate"]) == (3.5, 0.5)
    assert metrics["term/a"] == 1.5
    assert "mean_total_reward" not in read_step_metrics(store, run, 5, 9)


def test_an_evaluation_keeps_its_episodes_of_the_eval_split():
    assert record([rollout(1, 3, "eval")]).metrics["mean_total_reward"] == 3


def test_the_audit_and_its_queries_pass_over_the_trainers_evaluation(store):
    def inverted(split):
        for task in range(30):
            for won in (True, False):
                place = {"task": f"t{task}", "group": "g", "success": won}
                yield rollout(1, float(not won), split, **place)

    add_training(store, inverted("eval"), label="quiet")
    assert rollbook.audit("quiet").episode_count == 0

    add_training(store, [*inverted("train"), *inverted("eval")])
    audit = rollbook.audit("grpo")
    [finding] = [found for found in audit.findings if found.kind == "rank_inversion"]
    assert (audit.episode_count, len(rollbook.query(finding.sql))) == (60, 30)


def command(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.mark.parametrize("held_out", [True, False])
def test_the_commands_say_where_a_training_stands(held_out):
    rng = random.Random(0)
    with Store(Home.locate(), write=True) as store:
        rollouts = [rollout(1, 1), rollout(2, 3), rollout(3, 5), rollout(3, 100, "eval")]
        metrics = [*logged(1, reward=1.0), *logged(2, reward=3.0)]
        run = add_training(store, rollouts, metrics, params={"max_steps": 200}, status="running")
        for step, skill in ((0, 0), (2, 1)):
            episodes = [plain_rollout(rng, task, skill) for task in range(8)]
            add_checkpoint(store, run, step, episodes, held_out)

    tasks = "held out" if held_out else "not held out"
    line = f"step 3 of 200; latest reward 3.000 (at step 2); 2 checkpoints, {tasks}\n"
    assert line in command("runs").stdout
    shown = command("show", "grpo").stdout
    assert f"step 3 of 200; 2 checkpoints, {tasks}\n" in shown
    assert "3 episodes of 3 tasks" in shown
    assert "the trainer's own evaluation: 1 rollout" in shown
    assert "t100" not in shown
    assert ("not held out" in command("show", "grpo@2").stdout) != held_out

    described = json.loads(command("show", "grpo", "--json").stdout)
    assert described["summary"]["mean_total_reward"] == 3
    assert described["progress"] == {
        "last_step": 3,
        "max_steps": 200,
        "reward": 3,
        "reward_step": 2,
        "checkpoint_steps": [0, 2],
        "held_out": held_out,
        "rollouts": 3,
        "errors": 0,
        "eval_rollouts": 1,
    }
    for references in (["grpo"], ["grpo@0", "grpo@2"]):
        compared = command("compare", *references)
        assert compared.stdout.startswith("grpo@2 is better than grpo@0")
        assert ("not held out" in compared.stderr) != held_out


def test_comparing_a_training_with_no_checkpoint_gives_no_verdict():
    with Store(Home.locate(), write=True) as store:
        add_training(store, [rollout(1, 1), rollout(2, 3)])
    record([rollout(None, 1), rollout(None, 3)], "base")
    for names in [("base", "grpo"), ("grpo", "base")]:
        result = rollbook.compare(*names)
        assert result.candidates[0].deciding.verdict == "inconclusive"
        assert "grpo has no evaluated checkpoint" in result.gate_failures[0]
    assert "latest reward 3.000; no checkpoint evaluated" in command("runs").stdout
