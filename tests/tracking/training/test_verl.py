"""verl's two trainers with `rollbook` in `trainer.logger`. `verl_training.py` runs them."""

import json
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest

import rollbook
from rollbook.api.runs import list_checkpoints, show_run
from tests.tracking.training.trainers import by_step, run_script

pytestmark = pytest.mark.slow
BOTH = pytest.mark.parametrize("name", ["v0", "v1"])


@pytest.fixture(scope="module")
def trainings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verl")
    stderr = run_script("verl", "verl_training.py", folder)
    return folder, json.loads((folder / "result.json").read_text()), stderr


@pytest.fixture
def training(trainings, monkeypatch):
    """Selects a training's home, and gives what verl itself computed in it."""
    folder, result, _ = trainings

    def select(name):
        monkeypatch.setenv("ROLLBOOK_HOME", str(folder / "homes" / name))
        return result.get(name)

    return select


def logged(result, name):
    return {int(step): data[name] for step, data in result["logged"].items() if name in data}


def stored(name):
    rows = rollbook.query(f"SELECT step, value FROM metrics WHERE name = '{name}' AND step >= 0")
    return {row["step"]: row["value"] for row in rows}


def test_without_the_logger_the_plugin_loads_and_changes_nothing(trainings):
    folder, result, _ = trainings
    light = ["rollbook", "rollbook.errors", "rollbook.training", "rollbook.training.verl"]
    assert result["loaded_at_import"] == result["loaded_untracked"] == light
    assert not (folder / "homes" / "untracked").exists()
    trained = [[sorted(step) for step in result[name]["trained"]] for name in ("untracked", "v1")]
    assert trained[0] == trained[1]


@pytest.mark.parametrize("name", ["v0", "v1", "colocated", "async"])
def test_every_rollout_and_metric_is_as_verl_has_it(name, training):
    result = training(name)
    run = show_run("echo").run
    assert (run.status, run.params["max_steps"]) == ("finished", 3)
    assert run.params["actor_rollout_ref.rollout.n"] == 4
    assert by_step("COUNT(*)") == {1: 8, 2: 8, 3: 8}
    assert by_step("COUNT(DISTINCT group_id)") == {1: 2, 2: 2, 3: 2}
    assert by_step("AVG(total_reward)") == pytest.approx(logged(result, "critic/score/mean"))
    for own, standard in (("critic/score/mean", "reward"), ("actor/grad_norm", "grad_norm")):
        assert stored(own) == stored(standard) == pytest.approx(logged(result, own))
    episodes = list(show_run("echo").episodes())
    for step, advantages in enumerate(result["trained"], start=1):
        own = [each for each in episodes if each.train_step == step]
        assert sorted(each.advantage for each in own) == pytest.approx(sorted(advantages))
        turns, data = [each.turns[0] for each in own], result["logged"][str(step)]
        assert fmean(turn.output_tokens for turn in turns) == data["response_length/mean"]
        assert fmean(turn.input_tokens for turn in turns) == data["prompt_length/mean"]
        cut = fmean(turn.finish_reason == "length" for turn in turns)
        assert cut == data["response_length/clip_ratio"] == 0.25


@BOTH
def test_a_rollout_has_its_row_and_what_the_reward_returned(name, training):
    training(name)
    episodes = list(show_run("echo").episodes())
    assert Counter(each.sample for each in episodes) == dict.fromkeys(range(4), 6)
    for episode in episodes:
        [turn], number = episode.turns, int(episode.truth)
        is_right = turn.completion == f"It is {number}"
        assert turn.messages == [{"role": "user", "content": f"Say {number}"}]
        assert (episode.success, episode.advantage > 0) == (is_right, is_right)
        assert episode.terms == {"score": 1.1 if is_right else 0.1}
        assert episode.outcomes == {"acc": is_right, "style": 0.5}
        assert episode.scenario == episode.metadata["data_source"] == ("even", "odd")[number % 2]
        assert episode.metadata["pred"] == turn.completion[-1]
        assert episode.metadata["extra_info"] == {"index": number}


@pytest.mark.parametrize(
    ("name", "file"), [("v0", "test"), ("v1", "test"), ("agent", "agent-test")]
)
def test_a_baseline_has_the_task_ids_of_the_same_rows(name, file, training, trainings):
    rows = trainings[0] / f"{file}.parquet"
    baseline = rollbook.evaluate(dataset=rows, reward="exact", policy=lambda _: "6", mlflow=False)
    tasks = {each.task for each in baseline.episodes()}
    training(name)
    assert {each.task for each in show_run("echo@0").episodes()} == tasks


@BOTH
def test_validations_are_checkpoints_that_name_the_weights_that_remain(name, training, trainings):
    result = training(name)
    checkpoints = [run for run, _ in list_checkpoints(show_run("echo"))]
    last = str(trainings[0] / "checkpoints" / name / "global_step_3" / "actor")
    assert [run.checkpoint_path for run in checkpoints] == [None, None, None, last]
    assert all(run.params["held_out"] for run in checkpoints)
    for step in range(4):
        episodes = list(show_run(f"echo@{step}").episodes())
        assert Counter(each.sample for each in episodes) == {0: 3, 1: 3}
        even = fmean(each.success for each in episodes if each.scenario == "even")
        assert even == logged(result, "val-core/even/acc/mean@2")[step]


def test_the_training_is_published_with_its_evidence(training):
    training("v1")
    run = show_run("echo").run
    assert run.mlflow_run_id
    assert Path(run.params["output_dir"]).is_dir()
    assert rollbook.evidence("echo").held_out is True


def test_an_agents_turns_are_told_from_its_tools_and_a_failed_session_counts(training):
    result = training("agent")
    episodes = sorted(show_run("echo").episodes(), key=lambda each: (each.truth, each.sample))
    assert [each.status for each in episodes] == ["ok", "ok", "ok", "error"]
    assert [[turn.completion for turn in each.turns] for each in episodes[:2]] == [
        ["", episodes[0].truth],
        ["Thinking", "No"],
    ]
    assert (len(episodes), episodes[1].turns[1].prompt) == (4, "Summary.")
    assert [each.advantage > 0 for each in episodes[:2]] == [True, False]
    assert [turn.output_tokens for turn in episodes[1].turns] == [9, 3]
    calls = rollbook.query(
        "SELECT name, result FROM tool_calls JOIN episodes USING (episode_id) "
        "WHERE train_step = 1 ORDER BY result"
    )
    assert calls == [{"name": "look", "result": "0"}, {"name": "look", "result": "1"}]
    validated = list(show_run("echo@1").episodes())
    assert [each.truth for each in validated if each.status == "error"] == ["8"]
    even = fmean(bool(each.success) for each in validated if each.scenario == "even")
    assert even == logged(result, "val-core/even/acc/mean@2")[1] == 0.5


def test_a_length_penalty_is_a_term_and_the_environment_may_set_the_success_rule(training):
    result = training("dapo")
    assert by_step("AVG(total_reward)") == pytest.approx(logged(result, "critic/score/mean"))
    episodes = list(show_run("echo").episodes())
    cut = [each.terms for each in episodes if each.turns[0].finish_reason == "length"]
    assert cut == [pytest.approx({"score": 0.1, "shaping": -1})] * 2
    assert {each.success for each in episodes} == {True}
    assert show_run("echo").run.params["success"] == "style >= 0.5"


def test_a_colocated_reward_model_keeps_its_extras(training):
    training("colocated")
    for name in ("echo", "echo@3"):
        for episode in show_run(name).episodes():
            assert episode.outcomes["tokens"] == episode.turns[0].output_tokens


def test_a_fault_of_ours_fails_the_run_and_not_the_training(training, trainings):
    assert len(training("fault")["trained"]) == 3
    run = show_run("echo").run
    assert (run.status, list(stored("actor/grad_norm"))) == ("failed", [1, 2, 3])
    assert f"Rollbook failed to record run {run.run_id}: no rollout" in trainings[2]
    assert f"recorded run {run.run_id}" not in trainings[2]


@BOTH
def test_a_resumed_training_is_one_run_and_a_later_validation_is_another(name, training):
    assert training(f"failing-{name}")["error"] == "division by zero"
    training(f"resumed-{name}")
    runs = rollbook.query("SELECT run_id FROM runs WHERE kind = 'train' ORDER BY created_at")
    trained, validated = (show_run(row["run_id"]) for row in runs)
    assert (trained.run.status, trained.run.provenance["replayed_steps"]) == ("finished", [[3, 3]])
    assert by_step("COUNT(*)") == {1: 8, 2: 8, 3: 8}
    assert [run.checkpoint_step for run, _ in list_checkpoints(trained)] == [0, 1, 2, 3]
    assert [run.checkpoint_step for run, _ in list_checkpoints(validated)] == [2]
    assert validated.run.status == "finished"


def test_what_cannot_be_recorded_is_refused_before_training(training):
    assert "set ROLLBOOK_HOME" in training("failing-home")["error"]
    assert training("failing-home")["trained"] == []
    assert "follows only the fit of" in training("failing-loop")["error"]


def test_a_stop_makes_the_next_step_the_last_and_saves_it(training, trainings):
    steps, run = len(training("stopped")["trained"]), show_run("echo").run
    assert 3 <= steps <= 8
    assert (run.status, run.provenance["stopped_on"][:10]) == ("finished", "non_finite")
    assert (trainings[0] / "checkpoints" / "stopped" / f"global_step_{steps}" / "actor").is_dir()
