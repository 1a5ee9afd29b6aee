"""The hooks of slime and miles, as miles calls them. `miles_training.py` runs the trainings."""

import json

import pytest

import rollbook
from rollbook.api.runs import list_checkpoints, show_run
from tests.tracking.training.trainers import by_step, run_script

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("miles")
    run_script("miles", "miles_training.py", folder)
    return folder


@pytest.fixture
def training(folder, monkeypatch):
    def select(name):
        monkeypatch.setenv("ROLLBOOK_HOME", str(folder / "homes" / name))
        return show_run("echo")

    return select


def stored(name):
    query = f"SELECT value FROM metrics WHERE name = '{name}' AND step >= 0 ORDER BY step"
    return [row["value"] for row in rollbook.query(query)]


def test_every_sample_is_stored_and_the_trainer_still_logs(training, folder):
    result = training("plain")
    assert (result.run.status, result.run.env) == ("finished", "echo.jsonl")
    assert result.run.mlflow_run_id
    assert result.run.params["wandb_key"] == "***"
    assert by_step("COUNT(*)") == {1: 6, 2: 6, 3: 6}
    assert by_step("COUNT(DISTINCT group_id)") == by_step("COUNT(DISTINCT task)")
    first = list(result.episodes())[:3]
    assert [(e.sample, e.total_reward, e.success, e.status) for e in first] == [
        (0, 1, True, "ok"),
        (1, 0, False, "ok"),
        (2, 0, False, "truncated"),
    ]
    [turn] = first[2].turns
    assert (turn.prompt, turn.completion, turn.finish_reason) == ("Say 0", "x" * 20, "length")
    assert (turn.input_tokens, turn.output_tokens) == (5, 20)
    assert all(e.metadata["weight_version"] == str(e.train_step) for e in result.episodes())

    own = json.loads((folder / "result.json").read_text())[:7]
    for ours, theirs in (
        ("completions/mean_length", "rollout/response_len/mean"),
        ("completions/clipped_ratio", "rollout/truncated_ratio"),
        ("rollout/dropped", "rollout/dropped"),
        ("eval/hard", "eval/hard"),
    ):
        assert stored(ours) == pytest.approx([entry[theirs] for entry in own if theirs in entry])
    assert stored("reward") == pytest.approx([1 / 3] * 3)


def test_each_evaluation_is_the_checkpoint_of_the_updates_before_it(training, folder):
    checkpoints = [run for run, _ in list_checkpoints(training("plain"))]
    saved = [str(folder / "checkpoints" / "echo" / f"iter_000000{n}") for n in (0, 2)]
    assert [run.checkpoint_path for run in checkpoints] == [None, saved[0], None, saved[1]]
    assert stored("checkpoint/success_rate") == [0, 0.25, 0.5, 0.75]
    episodes = list(show_run("echo@3").episodes())
    assert [(e.scenario, e.truth, e.sample) for e in episodes[3:5]] == [
        ("easy", "11", 1),
        ("hard", "12", 0),
    ]


def test_a_baseline_has_the_task_ids_of_the_same_rows(training):
    rows = [{"prompt": f"Say {n}", "label": str(n)} for n in range(6)]
    options = {"reward": "exact", "answer_column": "label", "mlflow": False}
    baseline = rollbook.evaluate(dataset=rows, policy=lambda _: "1", **options)
    tasks = {each.task for each in baseline.episodes()}
    assert {each.task for each in training("plain").episodes()} == tasks


def test_a_training_in_epochs_ends_and_a_reward_may_be_a_dictionary(training):
    result = training("epochs")
    assert (result.run.status, result.run.params["max_steps"]) == ("finished", 2)
    assert [(e.total_reward, e.outcomes, e.success) for e in result.episodes()][:2] == [
        (0.5, {"acc": True}, True),
        (-0.5, {"acc": False}, False),
    ]
    assert [run.checkpoint_step for run, _ in list_checkpoints(result)] == [2]


def test_an_agents_samples(training):
    tool_loop, two_parts, aborted = training("agent").episodes()
    assert {each.task for each in (tool_loop, two_parts, aborted)} == {"repo-7"}
    assert [turn.completion for turn in tool_loop.turns] == ["", "7"]
    assert rollbook.query("SELECT name, result FROM tool_calls") == [
        {"name": "look", "result": "7"}
    ]
    assert [turn.prompt for turn in two_parts.turns] == ["Say 7", "Summary."]
    assert (two_parts.total_reward, two_parts.metadata["weight_versions"]) == (0.5, ["1", "2"])
    assert (aborted.status, aborted.turns[0].finish_reason) == ("error", "abort")


def test_a_fault_of_ours_fails_the_run_and_not_the_training(training):
    run = training("fault").run
    assert (run.status, run.error) == (
        "failed",
        "no rollout after step 0 was stored (KeyError: 'ours')",
    )


def test_a_resumed_training_is_one_run(training):
    run = training("resumed").run
    assert (run.status, run.provenance["replayed_steps"]) == ("finished", [[3, 3]])
    assert by_step("COUNT(*)") == dict.fromkeys(range(1, 5), 6)


def test_a_stop_ends_the_job_with_every_sample_stored(training):
    run, counts = training("stopped").run, by_step("COUNT(*)")
    assert (run.status, run.provenance["stopped_on"][:18]) == ("finished", "no_learning_signal")
    assert len(counts) < 20
    assert set(counts.values()) == {6}
