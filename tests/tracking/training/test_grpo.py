"""The real TRL, tracked."""

import csv
import json
import os
import runpy
import socket
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
import torch
import transformers
from mlflow import MlflowClient

import rollbook
from rollbook.api.maintenance import sync
from rollbook.api.runs import show_run
from rollbook.publish.local import database_uri
from rollbook.training.trl import internals
from rollbook.training.trl.generation import TurnSampler
from tests.conftest import ROOT
from tests.tracking.rollout.test_hf_models import VOCABULARY, make_tokenizer, save_model
from tests.tracking.training.trainers import (
    Babble,
    ThreeTasks,
    by_step,
    letters,
    logged,
    make_trainer,
    one_prompt_trainer,
    prompts,
)

pytestmark = pytest.mark.slow

TRAINERS = "tests.tracking.training.trainers"


@pytest.fixture
def warnings(caplog):
    return lambda: [record.getMessage() for record in caplog.records if record.name == "rollbook"]


def mlflow_runs():
    client = MlflowClient(database_uri(Path(".rollbook").resolve()))
    experiments = [each.experiment_id for each in client.search_experiments()]
    return client, client.search_runs(experiments)


def metric(name):
    rows = rollbook.query(f"SELECT step, value FROM metrics WHERE name = '{name}' AND step >= 0")
    assert len({row["step"] for row in rows}) == len(rows)
    return {row["step"]: row["value"] for row in rows}


def table(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


class WaitForMlflow(transformers.TrainerCallback):
    """Holds the training at step 3 until MLflow has its curve and its evidence."""

    def on_step_end(self, args, state, control, **_):
        deadline = time.monotonic() + 240
        while state.global_step == 3 and not self.has_caught_up():
            assert time.monotonic() < deadline
            time.sleep(0.5)

    def has_caught_up(self):
        [(its_id,)] = [
            row.values()
            for row in rollbook.query("SELECT mlflow_run_id FROM runs WHERE kind='train'")
        ]
        if its_id is None:
            return False
        client, _ = mlflow_runs()
        self.status = client.get_run(its_id).info.status
        files = {file.path for file in client.list_artifacts(its_id, "evidence")}
        wanted = {"evidence/training_log.csv", "evidence/training_curve.png"}
        return wanted <= files and len(client.get_metric_history(its_id, "reward")) > 0


def test_a_training_with_plain_rewards(warnings):
    settings = {
        "max_steps": 6,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "reward_weights": [1.0, 0.5],
        "eval_dataset": prompts([50, 51]),
        "eval_strategy": "steps",
        "eval_steps": 3,
    }
    untracked = make_trainer(folder="untracked", **settings)
    untracked.train()
    trainer = make_trainer(report_to="mlflow", **settings)
    held_out = prompts([19, *range(100, 106)])
    tracker = rollbook.track(trainer, "plain", held_out=held_out, eval_every=4, eval_samples=2)
    trainer.add_callback(waiter := WaitForMlflow())
    trainer.train()

    # Tracking, with its evaluations, changes nothing that is trained or logged.
    for ours, theirs in zip(trainer.model.parameters(), untracked.model.parameters(), strict=True):
        assert torch.equal(ours, theirs)
    for name in ("reward", "loss", "eval_reward"):
        assert logged(trainer, name) == logged(untracked, name) == metric(name)

    assert by_step("COUNT(*)") == dict.fromkeys(range(1, 7), 8)
    assert by_step("COUNT(*)", "eval") == {3: 8, 6: 8}
    assert by_step("AVG(total_reward)") == pytest.approx(logged(trainer), abs=1e-6)
    assert metric("mean_total_reward") == pytest.approx(logged(trainer), abs=1e-6)
    assert by_step("AVG(total_reward)", "eval") == pytest.approx(logged(trainer, "eval_reward"))
    assert show_run("plain").metrics["episode_count"] == 48
    groups = (
        "SELECT COUNT(*) AS n, COUNT(DISTINCT task) AS tasks FROM episodes WHERE split = 'train'"
    )
    assert rollbook.query(f"{groups} GROUP BY group_id") == [{"n": 4, "tasks": 1}] * 12

    # A function that gave None is missing there, and its weighted mean is TRL's.
    means = rollbook.query(
        "SELECT train_step, AVG(value) / 0.5 AS mean FROM episodes JOIN reward_terms "
        "USING (episode_id) WHERE term = 'even_only' AND split = 'train' AND value >= 0 GROUP BY 1"
    )
    own = logged(trainer, "rewards/even_only/mean")
    assert {row["train_step"]: row["mean"] for row in means} == pytest.approx(own, abs=1e-6)
    rollouts = list(show_run("plain").episodes())
    assert {(e.metadata["number"] % 2, e.terms["even_only"] is None) for e in rollouts} == {
        (0, False),
        (1, True),
    }
    for episode in rollouts:
        [turn] = episode.turns
        assert turn.prompt == f"Say {episode.metadata['number']}:"
        share = sum(map(str.isalpha, turn.completion)) / 6
        assert (episode.terms["letters"], episode.success) == (pytest.approx(share), share > 0.5)

    # The trained prompt is left out of the evaluations, and each names the weights that it used.
    assert "the evaluations skip 1 task found in the training set" in warnings()
    for step in (0, 4, 6):
        child = show_run(f"plain@{step}")
        evaluated = Counter(episode.metadata["number"] for episode in child.episodes())
        assert evaluated == dict.fromkeys(range(100, 106), 2)
        assert (child.run.parent_run_id, child.run.params["held_out"]) == (tracker.run_id, True)
    saved = transformers.AutoModelForCausalLM.from_pretrained(child.run.checkpoint_path)
    assert torch.equal(saved.lm_head.weight, trainer.model.lm_head.weight)
    assert rollbook.compare("plain@0", "plain@6").as_dict()["comparisons"]

    client, runs = mlflow_runs()
    [parent] = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    assert not Path("mlflow.db").exists()
    assert (waiter.status, parent.info.status, len(runs)) == ("RUNNING", "FINISHED", 4)
    for name in ("reward", "wall_time_s", "mean_total_reward", "checkpoint/mean_total_reward"):
        points = client.get_metric_history(parent.info.run_id, name)
        assert sorted((p.step, p.value) for p in points) == sorted(metric(name).items())
    published = {Path(f.path).name for f in client.list_artifacts(parent.info.run_id, "evidence")}
    assert published == {file.name for file in Path("out/evidence").glob("[!.]*")}
    assert len(published) == 13
    assert sync()[0] == []


def test_iterations_sparse_logs_a_dead_mlflow_and_a_failing_plot(warnings, monkeypatch):
    twins = [lambda completions, **_: [len(set(c)) for c in completions], lambda **k: letters(**k)]
    trainer = make_trainer(
        {"train_dataset": prompts(range(20)), "reward_funcs": twins},
        max_steps=8,
        num_iterations=2,
        logging_steps=0.5,
    )
    with socket.socket() as unheard, monkeypatch.context() as patch:
        unheard.bind(("127.0.0.1", 0))
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{unheard.getsockname()[1]}")
        patch.setenv("MPLBACKEND", "absent")  # which Matplotlib refuses as it loads
        rollbook.track(trainer, "sparse")
        trainer.train()

    assert by_step("COUNT(*)") == {1: 8, 3: 8, 5: 8, 7: 8}
    assert sorted(logged(trainer)) == [4, 8]
    assert metric("mean_total_reward") == pytest.approx(logged(trainer), abs=1e-6)
    assert set(next(show_run("sparse").episodes()).terms) == {"<lambda>", "<lambda>_2"}
    assert [row["n"] for row in table("out/evidence/reward_components.csv")] == ["16", "16"]
    assert sum("MLflow at" in warning for warning in warnings()) == 1
    assert sum("training_curve.png" in warning for warning in warnings()) == 1
    assert not list(Path("out/evidence").glob("*.png"))
    assert show_run("sparse").run.status == "finished"

    sync()
    client, [run] = mlflow_runs()
    points = client.get_metric_history(run.info.run_id, "reward")
    assert {point.step: point.value for point in points} == logged(trainer)
    assert client.list_artifacts(run.info.run_id, "evidence")


def test_whole_episodes_are_trained_on_the_models_own_tokens():
    inputs = rollbook.grpo_inputs(Babble, "0-9")
    inputs["reward_funcs"].append(letters)
    roll_out, batches = inputs["rollout_func"], []
    inputs["rollout_func"] = lambda *given: batches.append(roll_out(*given)) or batches[-1]
    trainer = make_trainer(inputs, max_steps=2, reward_weights=[2.0, 1.0])
    rollbook.track(trainer, "turns", held_out=[], mlflow=False)
    trainer.train()

    assert by_step("AVG(total_reward)") == pytest.approx(logged(trainer), abs=1e-6)
    episodes, decode = list(show_run("turns").episodes()), make_tokenizer().decode
    names = ("prompt_ids", "completion_ids", "env_mask")
    rows = [row for batch in batches for row in zip(*map(batch.get, names), strict=True)]
    assert max(len(episode.turns) for episode in episodes) == 3
    for episode, (prompt, rest, is_own) in zip(episodes, rows, strict=True):
        own = [token for token, flag in zip(rest, is_own, strict=True) if flag]
        assert decode(own, skip_special_tokens=True) == "".join(t.completion for t in episode.turns)
        last = episode.turns[-1]
        whole = decode(prompt + rest, skip_special_tokens=True)
        assert whole == last.prompt.removeprefix("<s>") + last.completion
        assert episode.steps[0].terms["cost"] == -0.5
        assert episode.outcomes["gap"] is not None
        reward = sum(step.reward for step in episode.steps) + episode.terms["letters"]
        assert episode.total_reward == pytest.approx(reward)


def test_a_plan_is_a_whole_episode_and_a_closed_set_is_not_held_out(warnings):
    trainer = make_trainer(rollbook.grpo_inputs(ThreeTasks, "0-9", mode="plan"), max_steps=2)
    rollbook.track(trainer, "plans", held_out="100-103", mlflow=False)
    trainer.train()

    assert by_step("AVG(total_reward)") == pytest.approx(logged(trainer), abs=1e-6)
    episodes = list(show_run("plans").episodes())
    assert {len(episode.turns) for episode in episodes} == {1}
    assert max(len(episode.steps) for episode in episodes) > 1
    assert [show_run(name).run.params["held_out"] for name in ("plans@0", "plans@2")] == [False] * 2
    assert sum("not held out" in warning for warning in warnings()) == 1
    assert (
        json.loads(Path("out/evidence/before_after_metrics.json").read_text())["held_out"] is False
    )


def test_a_training_that_raises_keeps_its_rollouts():
    def fragile(completions, trainer_state, **_):
        return [1 / (2 - trainer_state.global_step)] * len(completions)

    trainer = make_trainer({"train_dataset": prompts(range(20)), "reward_funcs": [fragile]})
    with pytest.raises(rollbook.InputError, match="held_out has no 'number'"):
        rollbook.track(trainer, held_out=[{"prompt": "Say it:"}])
    rollbook.track(trainer, "broken", mlflow=False)
    with pytest.raises(rollbook.InputError, match="tracked already"):
        rollbook.track(trainer)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert (show_run("broken").run.status, by_step("COUNT(*)")) == ("failed", {1: 8, 2: 8})


def test_a_checkpoint_under_another_reward_begins_a_new_run(warnings):
    trainer = make_trainer(max_steps=2, save_strategy="steps", save_steps=1)
    first = rollbook.track(trainer, "fork", mlflow=False)
    trainer.train()
    trainer = make_trainer(max_steps=2, reward_weights=[1.0, 5.0])
    second = rollbook.track(trainer, "fork", mlflow=False)
    trainer.train(resume_from_checkpoint="out/checkpoint-1")

    counts = [show_run(each.run_id).metrics["episode_count"] for each in (first, second)]
    assert counts == [16, 8]
    assert any("reward_weights was None, and is [1.0, 5.0]" in warning for warning in warnings())


def test_it_stops_if_no_first_episode_can_run():
    trainer = make_trainer(rollbook.grpo_inputs(Babble, "0-9"), max_completion_length=2040)
    with pytest.raises(rollbook.RollbookError, match="context window leaves room for 8"):
        trainer.train()


def test_saved_at_10_killed_at_13_and_resumed_to_20(cli):
    cli(
        *("train", "--env", f"{TRAINERS}:Doomed", "--model", "scratch", "--label", "phoenix"),
        *("--warm-start", "tests.toys:add_one", "--warm-start-steps", 3, "--seeds", "0-29"),
        *("--steps", 20, "--groups", 1, "--group-size", 4, "--max-tokens", 3, "--no-mlflow"),
        *("--eval-seeds", "50-52", "--eval-every", 6, "--output-dir", "out"),
        code=-9,
        KILL_AFTER_STEP="13",
    )
    assert show_run("phoenix").run.status == "interrupted"
    assert show_run("phoenix-teacher").metrics["episode_count"] == 30
    before = metric("reward")
    assert max(before) == 13

    result = rollbook.train(resume="phoenix")

    assert rollbook.query("SELECT run_id FROM runs WHERE kind = 'train'") == [
        {"run_id": result.run_id}
    ]
    assert by_step("COUNT(*)") == dict.fromkeys(range(1, 21), 4)
    assert by_step("AVG(total_reward)") == pytest.approx(metric("reward"), abs=1e-6)
    assert before.items() <= metric("reward").items()  # the replayed steps come out the same
    times = [value for _, value in sorted(metric("wall_time_s").items())]
    assert times == sorted(times)
    with closing(sqlite3.connect(".rollbook/rollbook.db")) as database:
        kept = "SELECT train_step, COUNT(*) FROM rb_episodes WHERE superseded GROUP BY 1"
        assert dict(database.execute(kept)) == {None: 3, 11: 4, 12: 4, 13: 4}
    for name in ("training_log", "reward_components"):
        assert [int(row["step"]) for row in table(f"out/evidence/{name}.csv")] == [*range(1, 21)]
    evaluations = table("out/evidence/checkpoint_evals.csv")
    assert [(int(row["step"]), row["episodes"]) for row in evaluations] == [
        (step, "3") for step in (0, 6, 12, 18, 20)
    ]
    client, _ = mlflow_runs()
    tags = client.get_run(result.run.mlflow_run_id).data.tags
    assert tags["rollbook.replayed_steps"] == "11-13"
    assert "Steps 11-13 were replayed" in tags["mlflow.note.content"]
    with pytest.raises(rollbook.InputError, match="is finished"):
        rollbook.train(resume="phoenix")


def test_two_processes_make_one_run():
    save_model("tiny")
    shared = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "WORLD_SIZE": "2"}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", TRAINERS], env=shared | {"RANK": r, "LOCAL_RANK": r}
        )
        for r in "01"
    ]
    try:
        assert [rank.wait(400) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

    reports = [json.loads(Path(f"rank-{rank}.json").read_text()) for rank in (0, 1)]
    assert len(rollbook.query("SELECT * FROM runs WHERE kind = 'train'")) == 1
    stored = [(e.terms["witness"], e.turns[0].completion) for e in show_run("pair").episodes()]
    seen = [(rank, text) for rank, report in enumerate(reports) for text in report["seen"]]
    assert (len(stored), Counter(stored)) == (36, Counter(seen))
    rewards = {int(step): reward for step, reward in reports[0]["reward"].items()}
    assert by_step("AVG(total_reward)") == pytest.approx(rewards, abs=1e-6)
    tasks = "SELECT COUNT(DISTINCT task) AS n FROM episodes WHERE split = 'train' GROUP BY group_id"
    assert rollbook.query(tasks) == [{"n": 1}] * 9
    for name in ("pair@0", "pair@3"):
        assert sorted(e.metadata["number"] for e in show_run(name).episodes()) == [*range(100, 105)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "scratch"}, "--env is required"),
        ({"env": "collider", "model": "scratch"}, "give --warm-start"),
        ({"env": "collider", "model": "./absent"}, "--model ./absent is not a folder"),
        ({"env": "collider", "model": "m", "group_size": 1}, "--group-size is 1"),
        ({"env": "collider", "model": "m", "grpo": {"bta": 1}}, "--grpo bta cannot be set"),
        ({"env": "collider", "model": "m", "eval_seeds": "x"}, "--eval-seeds: 'x'"),
        ({"env": "collider", "model": "m", "difficulty": "easyy"}, "--difficulty"),
        ({"env": "collider", "model": "scratch", "warm_start": "wise"}, "--warm-start takes"),
        ({"resume": "grpo", "steps": 3}, "leave the others out"),
    ],
)
def test_train_refuses_bad_options(options, message):
    with pytest.raises(rollbook.InputError, match=message):
        rollbook.train(**options)


@pytest.mark.parametrize("window", [None, 5])
def test_the_turn_sampler_gives_what_generate_gives_for_each_row_alone(window):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    config = transformers.MistralConfig(
        **sizes,
        num_attention_heads=2,
        num_key_value_heads=2,
        vocab_size=len(VOCABULARY),
        sliding_window=window,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    model, ends = transformers.MistralForCausalLM(config).eval(), list(range(0, 100, 4))
    greedy = transformers.GenerationConfig(do_sample=True, temperature=1, top_k=1, max_new_tokens=5)
    sampler = TurnSampler(model, greedy, ends)
    contexts = {row: torch.randint(100, (3 + 2 * row,)).tolist() for row in range(5)}
    with torch.no_grad():
        for leaving in (1, 4, 0, 2):
            for row, completion in sampler.sample(contexts).items():
                alone = model.generate(
                    torch.tensor([contexts[row]]),
                    attention_mask=torch.ones(1, len(contexts[row])),
                    max_new_tokens=5,
                    eos_token_id=ends,
                    pad_token_id=0,
                )
                assert contexts[row] + completion == alone[0].tolist()
                contexts[row] += completion + torch.randint(100, (1 + row,)).tolist()
            del contexts[leaving]


def test_the_loophole_example_rises_in_reward_and_the_audit_names_its_term(warnings):
    runpy.run_path(str(ROOT / "examples" / "loophole.py"))

    rows = rollbook.compare("loophole@0", "loophole@60").as_dict()["comparisons"]
    verdicts = {row["metric"]: row["verdict"] for row in rows}
    assert verdicts["total_reward"] == "better" != verdicts["success"]
    assert {finding.term for finding in rollbook.audit("loophole").findings} - {None} == {
        "shows_work"
    }
    assert sum("suspect_term: The term 'shows_work'" in warning for warning in warnings()) == 1


def test_the_private_parts_of_trl_that_we_use_have_not_moved(monkeypatch):
    callers, batches = [], []

    def caller(completions, **kwargs):
        callers.append(internals.calling_trainer(kwargs))
        return [2.0] * len(completions)

    trainer = make_trainer({"train_dataset": prompts([1, 2]), "reward_funcs": [letters, caller]})
    internals.check_trainer(trainer)
    reporting = internals.reporting_batches(trainer, lambda read: batches.append(read()))
    with reporting, internals.discarding_logs(trainer):
        trainer.predict(prompts([7]))
        assert trainer._metrics["eval"]
        assert trainer._logs["prompt"]
    assert not trainer._metrics["eval"]
    assert not trainer._logs["prompt"]

    [batch] = batches
    assert callers == [trainer]
    assert (batch.rows[0]["number"], batch.prompts[0]) == (7, "Say 7:")
    decoded = make_tokenizer().batch_decode(batch.completion_ids, skip_special_tokens=True)
    assert decoded == batch.completions
    assert batch.rewards[:, 1].tolist() == [2.0] * 4
    assert batch.extras["success"] == [share > 0.5 for share in batch.rewards[:, 0]]

    trainer.args.push_to_hub = True
    monkeypatch.setattr(trainer, "push_to_hub", lambda **_: pytest.fail("it was pushed"))
    internals.save_without_pushing(trainer, Path("saved"))
    assert Path("saved/model.safetensors").exists()


def test_a_warm_start_teaches_a_new_model_its_teachers_answers():
    rollbook.train(
        env="tests.toys:Counter",
        model="scratch",
        warm_start="tests.toys:add_one",
        warm_start_steps=60,
        seeds="0-9",
        eval_seeds="10-12",
        steps=1,
        groups=1,
        max_tokens=8,
        output_dir="out",
        mlflow=False,
    )
    result = rollbook.evaluate(
        "tests.toys:Counter", "hf:out/warm-start", max_tokens=8, mlflow=False
    )
    assert {turn.completion for each in result.episodes() for turn in each.turns} == {'{"add": 1}'}


def tasks_of(label):
    return {episode.task for episode in show_run(label).episodes()}


@pytest.mark.parametrize("kind", ["image", "seed", "secret"])
def test_rows_with_one_prompt_are_different_tasks_if_their_problems_differ(kind, warnings):
    trainer, rows = one_prompt_trainer(kind, [0, 1])
    held_out = rows([1, 2, 3]).add_column("source", ["test"] * 3)
    rollbook.track(trainer, "same", held_out=held_out, mlflow=False)
    trainer.train()
    assert warnings() == ["the evaluations skip 1 task found in the training set"]
    trained, evaluated = tasks_of("same"), tasks_of("same@1")
    assert (len(trained), len(evaluated), len(trained | evaluated)) == (2, 2, 4)
    assert show_run("same@1").run.params["held_out"] is True


def test_an_environment_that_draws_its_own_problems_names_them_by_their_first_prompt(warnings):
    trainer, rows = one_prompt_trainer(None, [0, 1])
    rollbook.track(trainer, "drawn", held_out=rows([2, 3]), mlflow=False)
    trainer.train()
    assert (len(tasks_of("drawn")), len(tasks_of("drawn@1")), warnings()) == (8, 2, [])
