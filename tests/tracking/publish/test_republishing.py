"""MLflow follows the store as a run changes, and keeps what users added."""

import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts

import rollbook
from rollbook.publish.local import database_uri
from tests.mlflow_ui import running_ui
from tests.toys import record

pytestmark = pytest.mark.slow

NOTE = "mlflow.note.content"
AWKWARD = "a%20b %25 #1?x=é 奖+&;"


@pytest.fixture(autouse=True)
def _few_traces(monkeypatch):
    monkeypatch.setenv("ROLLBOOK_TRACES", "1")


def connect(home=".rollbook"):
    return MlflowClient(database_uri(Path(home).resolve()))


def shown(client):
    """The runs that the UI lists, by name."""
    runs = client.search_runs([client.get_experiment_by_name("rollbook").experiment_id])
    assert len({run.info.run_name for run in runs}) == len(runs)
    return {run.info.run_name: run for run in runs}


def curve(client, run, key):
    return sorted((p.step, p.value) for p in client.get_metric_history(run.info.run_id, key))


def episodes(reward, task="t", text="hello", **fields):
    turns = [{"prompt": "?", "completion": text}]
    return [
        {"task": f"{task}{n}", "total_reward": reward, "turns": turns, **fields} for n in range(2)
    ]


def files_with(text, folder):
    return [p for p in Path(folder).rglob("*") if p.is_file() and text.encode() in p.read_bytes()]


def test_notes_outlive_new_repeated_and_deleted_checkpoints(call):
    record(episodes(1), "sft", checkpoint_step=1)
    call("sync")
    client = connect()
    first = shown(client)["sft"]
    above, below = "# Mine\n\n- lr was *too* high", "```\nkeep\n\n\nthis\n```"
    client.set_tag(first.info.run_id, NOTE, f"{above}\n\n{first.data.tags[NOTE]}\n{below}")
    client.set_tag(first.info.run_id, "owner", "ada")
    client.update_run(first.info.run_id, name="renamed")
    client.log_text(first.info.run_id, "my own file", "mine.txt")

    def parent():
        runs = shown(client)
        run = runs.pop("renamed")
        description = run.data.tags[NOTE]
        assert [description.count(text) for text in (above, below, "rollbook show")] == [1, 1, 1]
        assert run.data.tags["owner"] == "ada"
        assert {child.data.tags["mlflow.parentRunId"] for child in runs.values()} == {
            run.info.run_id
        }
        return run

    record(episodes(5, text="regrettable", outcomes={"odd": 3}), "sft", checkpoint_step=2)
    call("sync")
    assert parent().info.run_id == first.info.run_id
    assert "+4.000" in parent().data.tags[NOTE]
    assert files_with("regrettable", ".rollbook/artifacts")

    assert first.info.run_id in call("delete", "sft@2", "--yes").stderr
    assert curve(client, parent(), "mean_total_reward") == [(1, 1)]
    assert "mean_odd" not in parent().data.metrics
    assert "+4.000" not in parent().data.tags[NOTE]
    assert not files_with("regrettable", ".rollbook/artifacts")
    assert files_with("my own file", ".rollbook/artifacts")

    # As many records as before, and MLflow hears of neither change until `sync`.
    call("delete", record(episodes(2), "sft", checkpoint_step=1).run_id, "--yes", "--no-mlflow")
    record(episodes(3), "sft", checkpoint_step=3)
    call("delete", "sft@1", "--yes", "--no-mlflow")
    call("sync")
    assert curve(client, parent(), "mean_total_reward") == [(3, 3)]
    assert call("sync").stdout.startswith("Published 0 runs")

    call("delete", "sft", "--yes")
    assert not files_with("my own file", ".rollbook/artifacts")


def test_a_training_follows_a_leak_and_a_deletion(call):
    with rollbook.start_training("grpo", mlflow=False) as training:
        training.log_rollouts(1, episodes(0, "trained"))
        training.log_metrics(1, {"loss": 0.5})
        evaluation = training.log_checkpoint(1, "one", episodes(1, "later"))
        call("sync")
        client = connect()
        before = shown(client)
        assert before["grpo@1"].data.params["held_out"] == "true"
        assert curve(client, before["grpo"], "loss") == [(1, 0.5)]
        assert not client.list_artifacts(before["grpo"].info.run_id)  # it is still running
        for name, run in before.items():
            client.set_tag(run.info.run_id, NOTE, f"On {name}.\n{run.data.tags.get(NOTE, '')}")
        training.log_rollouts(2, episodes(0, "later"))
    call("sync")
    after = shown(client)
    assert after["grpo@1"].data.params["held_out"] == "false"
    assert after["grpo@1"].data.tags[NOTE].startswith("On grpo@1.\n")
    assert after["grpo"].info.run_id == before["grpo"].info.run_id
    assert "are not held out" in after["grpo"].data.tags[NOTE]
    assert after["grpo"].data.metrics["checkpoint/mean_total_reward"] == 1

    call("delete", evaluation.run_id, "--yes")
    [run] = shown(client).values()
    assert not [key for key in run.data.metrics if key.startswith("checkpoint/")]
    assert curve(client, run, "loss") == [(1, 0.5)]
    assert run.data.tags[NOTE].startswith("On grpo.\n")


def test_sync_tries_again_for_each_file_that_failed(call, monkeypatch):
    def fail(*_, **__):
        raise MemoryError

    record(episodes(1), "no-report")
    record(episodes(1, steps=[{"reward": 1}]), "no-picture")
    record(episodes(1, train_step=1), "no-curve", kind="train")
    wanted = {
        "no-report": "report.html",
        "no-picture": "reward_by_step.png",
        "no-curve": "evidence/reward_components.png",
    }

    def has_file():
        folders = {name: run.info.run_id for name, run in shown(connect()).items()}
        return [
            Path(".rollbook/artifacts", folders[name], "artifacts", file).exists()
            for name, file in wanted.items()
        ]

    from rollbook.reports import reward_by_step as figure
    from rollbook.reports.evidence import pictures
    from rollbook.reports.pages import saved as page

    def failing_for(name, real, label_of):
        return lambda *given: fail() if label_of(*given) == name else real(*given)

    with monkeypatch.context() as patch:
        report = failing_for("no-report", page.run_report, lambda _, a, __: a.runs[0].label)
        picture = failing_for("no-picture", figure.reward_by_step, lambda name, *_: name)
        patch.setattr(page, "run_report", report)
        patch.setattr(figure, "reward_by_step", picture)
        patch.setattr(pictures, "reward_components", fail)
        assert call("sync").stderr.count("'rollbook sync' tries again") == 3
    assert has_file() == [False] * 3
    assert call("sync").stdout == "Published 3 runs; 0 already up to date.\n"
    assert has_file() == [True] * 3
    assert call("sync").stdout == "Published 0 runs; 3 already up to date.\n"


def test_any_character_may_be_in_the_homes_path(call):
    home, decoded = Path(AWKWARD), Path(AWKWARD.replace("%20", " ").replace("%25", "%"))
    record(episodes(1, text="first transcript"), "first", home="plain")
    call("sync", "--home", "plain")
    Path("plain").rename(home)
    record(episodes(1, text="second transcript"), "second", home=home)
    call("sync", "--home", home)
    shutil.copytree(home, decoded)
    for name, run in shown(connect(home)).items():
        page = download_artifacts(f"{run.info.artifact_uri}/report.html", dst_path=name)
        assert f"{name} transcript" in Path(page).read_text()
        assert call("delete", name, "--yes", "--home", home).stderr == ""
        assert not files_with(f"{name} transcript", home / "artifacts")
        assert files_with(f"{name} transcript", decoded / "artifacts")
    assert set(Path().iterdir()) == {home, decoded, Path("first"), Path("second")}


def test_a_ui_in_such_a_home_serves_and_deletes_artifacts(call, monkeypatch):
    record(episodes(1, text="a transcript"))
    with running_ui(AWKWARD) as link:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", link.partition("/#")[0])
        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "team")
        call("sync")
        assert files_with("a transcript", Path(AWKWARD, "artifacts"))
        assert call("delete", "run", "--yes").stderr == ""
    assert not files_with("a transcript", Path(AWKWARD, "artifacts"))
