"""What `track` stores of a real trainer: advantages, success, task ids and evaluated weights."""

import json
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch
import transformers
from datasets import Dataset

import rollbook
from rollbook.api.runs import list_checkpoints, show_run
from tests.tracking.training.trainers import by_step, letters, logged, make_trainer, prompts

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_watcher(monkeypatch):
    """The evidence takes seconds for each training, and `test_grpo.py` checks it."""
    monkeypatch.setattr("rollbook.training.active.Watcher", MagicMock())


def in_turn(*values):
    """A reward that gives these values to the rollouts of each group."""
    return lambda completions, **_: (list(values) * len(completions))[: len(completions)]


def named(**functions):
    for name, function in functions.items():
        function.__name__ = name
    return {"train_dataset": prompts(range(20)), "reward_funcs": list(functions.values())}


def trained_advantages(trainer):
    """A list that fills with the advantages that the trainer computes."""
    found, score = [], trainer._generate_and_score_completions

    def score_and_keep(inputs):
        output = score(inputs)
        found.extend(output["advantages"].tolist() if trainer.model.training else ())
        return output

    trainer._generate_and_score_completions = score_and_keep
    return found


def stored_advantages():
    rows = rollbook.query(
        "SELECT s.advantage FROM episode_stats s JOIN episodes e USING (episode_id) "
        "WHERE e.split = 'train' ORDER BY episode_id"
    )
    return [row["advantage"] for row in rows]


def weights(label):
    runs = [run for run, _ in list_checkpoints(show_run(label))]
    return {run.checkpoint_step: run.checkpoint_path for run in runs if run.checkpoint_path}


@pytest.mark.parametrize("is_chat", [False, True])
def test_rloo_is_tracked_whole_and_not_changed(is_chat, caplog):
    def rows(numbers):
        chat = [[{"role": "user", "content": f"Say {n}:"}] for n in numbers]
        return Dataset.from_dict({"prompt": chat}) if is_chat else prompts(numbers)

    inputs = {"train_dataset": rows(range(20)), "reward_funcs": [letters]}
    settings = {"kind": "RLOO", "max_steps": 3, "beta": 0.5}
    untracked = make_trainer(inputs, **settings)
    untracked.train()
    trainer = make_trainer(inputs, **settings)
    advantages = trained_advantages(trainer)
    rollbook.track(trainer, held_out=rows(range(100, 103)), mlflow=False)
    trainer.train()

    for ours, theirs in zip(trainer.model.parameters(), untracked.model.parameters(), strict=True):
        assert torch.equal(ours, theirs)
    assert not [record for record in caplog.records if record.name == "rollbook"]
    assert by_step("COUNT(*)") == {1: 8, 2: 8, 3: 8}
    assert by_step("COUNT(DISTINCT group_id)") == {1: 2, 2: 2, 3: 2}
    assert by_step("AVG(total_reward)") == pytest.approx(logged(trainer), abs=1e-6)
    lengths = by_step("AVG(output_tokens)", table="turns JOIN episodes USING (episode_id)")
    assert lengths == pytest.approx(logged(trainer, "completions/mean_length"))
    assert stored_advantages() == pytest.approx(advantages)
    assert [show_run(f"rloo@{step}").metrics["episode_count"] for step in (0, 3)] == [3, 3]


def test_the_advantage_is_the_trainers_own():
    rewards = named(
        right=in_turn(1, 0, 0, 0), tidy=in_turn(1, 0, 1, 0), short=in_turn(-9, 0, -5, 0)
    )
    trainer = make_trainer(rewards, max_steps=1, multi_objective_aggregation="normalize_then_sum")
    advantages = trained_advantages(trainer)
    rollbook.track(trainer, mlflow=False)
    trainer.train()
    assert stored_advantages() == pytest.approx(advantages)
    assert advantages[0] > 0 > advantages[1]  # though its reward is the lowest


@pytest.mark.parametrize(
    ("rewards", "success", "expected", "rule"),
    [
        ({"right": (1, 0, 0, 1)}, None, [True, False, False, True], "right >= 1"),
        ({"right": (1, 0, 0.5, 1)}, None, [None] * 4, "none"),
        ({"form": (1, 1, 1, 1), "right": (1, 0, 0, 1)}, None, [None] * 4, None),
        (
            {"form": (1, 1, 1, 1), "right": (1, 0, 0.5, None)},
            "right>=0.5",
            [True, False, True, None],
            "right >= 0.5",
        ),
    ],
)
def test_success_is_named_or_else_a_lone_reward_of_zeros_and_ones(rewards, success, expected, rule):
    inputs = named(**{name: in_turn(*values) for name, values in rewards.items()})
    trainer = make_trainer(inputs, max_steps=1, reward_weights=[0.3] * len(rewards))
    with pytest.raises(rollbook.InputError, match="NAME is"):
        rollbook.track(trainer, success="absent>=1")
    rollbook.track(trainer, held_out=prompts(range(100, 104)), success=success, mlflow=False)
    trainer.train()
    for name in ("grpo", "grpo@0", "grpo@1"):
        assert [each.success for each in show_run(name).episodes()][:4] == expected
    assert show_run("grpo").run.params.get("success") == rule


@pytest.mark.parametrize(
    ("first", "second", "successes"),
    [(None, None, 2), ("right>=0", None, 4), (None, "right>=0", 4), ("right>=0", "right>=1", 2)],
)
def test_one_success_rule_holds_for_all_of_a_resumed_run(first, second, successes):
    for steps, rule, checkpoint in ((1, first, None), (2, second, "out/checkpoint-1")):
        inputs = named(right=in_turn(1, 0, 0, 1))
        trainer = make_trainer(inputs, max_steps=steps, save_strategy="steps", save_steps=1)
        rollbook.track(trainer, success=rule, mlflow=False)
        trainer.train(resume_from_checkpoint=checkpoint)
    assert len(rollbook.query("SELECT * FROM runs")) == 1
    assert by_step("SUM(CAST(success AS INT))") == {1: 2 * successes, 2: 2 * successes}


def test_trainings_whose_reward_was_edited_get_no_verdict():
    def train(label, score, checkpoint=None):
        inputs = named(right=lambda completions, **_: [score] * len(completions))
        steps = 2 if checkpoint else 1
        trainer = make_trainer(inputs, max_steps=steps, save_strategy="steps", save_steps=1)
        rollbook.track(trainer, label, held_out=prompts(range(20, 24)), mlflow=False)
        trainer.train(resume_from_checkpoint=checkpoint)

    def is_refused(*names):
        return "reward right was changed" in rollbook.compare(*names).headlines[-1]

    for label, score in (("edited", 1.0), ("first", 0.5), ("again", 0.5)):
        train(label, score)
    assert is_refused("first", "edited")
    assert not is_refused("first", "again")
    assert not is_refused("again")
    train("again", 1.0, "out/checkpoint-1")
    assert is_refused("again")


@pytest.mark.parametrize("columns", [{}, {"id": [7, 8]}, {"task_id": ["a", "b"]}, {" ID": [1, 2]}])
def test_a_row_has_one_task_id_in_evaluate_and_in_track(columns):
    chats = [[{"role": "user", "content": f"Say {n}"}] for n in (1, 2)]
    rows = Dataset.from_dict({"prompt": chats, "answer": ["1", "2"], "tags": [[], ["x"]]} | columns)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    trainer = make_trainer({"train_dataset": rows, "reward_funcs": [letters]}, max_steps=1)
    rollbook.track(trainer, mlflow=False)
    trainer.train()
    rollbook.evaluate(dataset="rows.jsonl", reward="exact", policy=lambda _: "1", mlflow=False)
    runs = rollbook.query("SELECT COUNT(DISTINCT run_id) AS n FROM episodes GROUP BY task")
    assert runs == [{"n": 2}] * 2


def test_an_id_that_names_no_problem_is_not_taken_for_one(caplog):
    def rows(numbers, ids):
        return prompts(numbers).add_column("id", ids)

    for label, ids, tasks in (("numbered", [0, 1], {"0", "1"}), ("shared", [0, 0], None)):
        inputs = {"train_dataset": rows([1, 2], ids), "reward_funcs": [letters]}
        trainer = make_trainer(inputs, max_steps=1)
        rollbook.track(trainer, label, held_out=rows([3, 4, 2], [0, 1, 2]), mlflow=False)
        trainer.train()
        trained = {each.task for each in show_run(label).episodes()}
        assert trained == tasks if tasks else len(trained) == 2
        child = show_run(f"{label}@1")
        assert ({e.task for e in child.episodes()}, child.run.params["held_out"]) == ({*"01"}, True)
    assert caplog.text.count("skip 1 task found in the training set") == 2


def test_a_checkpoint_with_the_task_ids_of_an_earlier_release_still_pairs():
    rows = prompts(range(100, 104))
    with rollbook.start_run("old", mlflow=False) as old:
        for row in rows:
            old.log_episode({"turns": [{"prompt": row["prompt"]}], "total_reward": 0.5})
    trainer = make_trainer(max_steps=1)
    rollbook.track(trainer, held_out=rows, mlflow=False)
    trainer.train()
    assert next(show_run("old").episodes()).task.startswith("prompt-")
    assert next(show_run("grpo@1").episodes()).task.startswith("row-")
    assert rollbook.compare("old", "grpo@1").as_dict()["comparisons"][0]["tasks"] == 4


def test_evaluating_a_checkpoint_on_rows_that_it_trained_on_says_so(caplog, call):
    trainer = make_trainer(max_steps=2, shuffle_dataset=False, save_strategy="steps", save_steps=1)
    rollbook.track(trainer, held_out=prompts([100]), keep_weights="all", mlflow=False)
    trainer.train()

    def is_flagged(policy, numbers, **options):
        caplog.clear()
        rows = [row | {"answer": "a"} for row in prompts(numbers)]  # so their ids differ
        options |= {"reward": "exact", "max_tokens": 2, "mlflow": False}
        result = rollbook.evaluate(dataset=rows, policy=policy, **options)
        is_marked = show_run(result.run_id).run.params.get("held_out") is False
        assert is_marked == ("trained the model on 1 task" in caplog.text)
        return is_marked

    assert not is_flagged("hf:tiny", [0])
    assert not is_flagged("hf:out/checkpoint-1", [2, 50])  # it came to row 2 in step 2
    assert not is_flagged(f"hf:{weights('grpo')[0]}", [0])
    assert is_flagged(f"hf:{weights('grpo')[2]}", [2])
    assert is_flagged(lambda _, max_tokens: "a", [0], label="grpo", checkpoint_step=1)
    assert is_flagged("hf:out/checkpoint-2", [2, 50], label="leaked")
    assert "not held out" in call("show", "leaked").stdout


@pytest.mark.parametrize(("keep", "steps"), [("best", [1, 3]), ("all", [0, 1, 2, 3]), ("none", [])])
def test_the_best_and_the_last_evaluated_weights_are_kept(keep, steps):
    def peak(completions, trainer_state, **_):
        return [[0.2, 0.9, 0.5, 0.4][trainer_state.global_step]] * len(completions)

    trainer = make_trainer(named(peak=peak), max_steps=3)
    with pytest.raises(rollbook.InputError, match="keep_weights is 'last'"):
        rollbook.track(trainer, keep_weights="last")
    rollbook.track(trainer, held_out=prompts([100]), eval_every=1, keep_weights=keep, mlflow=False)
    trainer.train()
    kept = weights("grpo")
    assert (list(kept), len(list_checkpoints(show_run("grpo")))) == (steps, 4)
    assert {str(path.resolve()) for path in Path("out").glob("evaluated/*")} == set(kept.values())
    for path in kept.values():
        transformers.AutoModelForCausalLM.from_pretrained(path)


def test_a_resumed_training_keeps_the_weights_that_it_saved_again():
    for checkpoint in (None, "out/checkpoint-1"):
        inputs = named(flat=in_turn(0.5))
        trainer = make_trainer(inputs, max_steps=2, save_strategy="steps", save_steps=1)
        rollbook.track(trainer, held_out=prompts([100]), mlflow=False)
        trainer.train(resume_from_checkpoint=checkpoint)
    [row] = rollbook.query("SELECT * FROM runs WHERE checkpoint_path IS NOT NULL")
    assert row["checkpoint_step"] == 2
    assert Path(row["checkpoint_path"], "model.safetensors").is_file()


def test_weights_that_were_not_saved_are_not_named(monkeypatch, caplog):
    trainer = make_trainer(max_steps=1)
    # All that `save_model` does under FSDP with a sharded state dict.
    monkeypatch.setattr(trainer, "_save", lambda folder, **_: Path(folder).mkdir(parents=True))
    rollbook.track(trainer, held_out=prompts([100]), mlflow=False)
    trainer.train()
    assert (weights("grpo"), list(Path("out").glob("evaluated/*"))) == ({}, [])
    assert show_run("grpo@1").metrics["episode_count"] == 1
    assert caplog.text.count("wrote none, as under sharded FSDP") == 1


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_run_without_its_rollouts_does_not_say_that_it_was_recorded(
    is_silent, monkeypatch, capsys
):
    trainer = make_trainer(max_steps=1)
    tracker = rollbook.track(trainer, mlflow=False)
    if is_silent:
        monkeypatch.setattr(tracker, "_on_scored_batch", lambda _: None)
    else:
        monkeypatch.setattr(tracker, "_convert", lambda _: 1 / 0)
    trainer.train()
    said = capsys.readouterr().err
    assert "has recorded" not in said
    assert f"Rollbook failed to record run {tracker.run_id}: no rollout" in said
    assert (show_run("grpo").run.status, list(logged(trainer))) == ("failed", [1])
