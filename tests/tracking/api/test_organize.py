"""Tags, notes, renaming, and getting results into a notebook."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from mlflow import MlflowClient

import rollbook
from rollbook.api.maintenance import copy_home
from rollbook.publish.local import database_uri
from rollbook.settings import Home
from rollbook.store.runs import tag_runs
from tests.toys import Counter, add_one, record

ODD = """it's <b>"odd"</b>"""
ONE = [{"task": "t", "total_reward": 1}]


def labels(call, *options):
    return [run["label"] for run in json.loads(call("runs", "--json", *options).stdout)]


def tags(**options):
    return {row["key"]: row["value"] for row in rollbook.query("SELECT * FROM run_tags", **options)}


def test_runs_are_found_by_tag_label_environment_and_their_trainings_parameters(call, home):
    rollbook.evaluate(Counter, add_one, label="a", tags={ODD: ODD, "lr": 0.1}, mlflow=False)
    parent = record([], "grpo", kind="train", params={"seed": 3}, tags={"recipe": "x"})
    record(ONE, "grpo", env="sums", parent_run_id=parent.run_id, checkpoint_step=5)
    assert labels(call, "--tag", f"{ODD}={ODD}", "--tag", "lr=0.1") == ["a"]
    assert labels(call, "--tag", "recipe=x") == labels(call, "--label", "g*") == ["grpo"] * 2
    assert labels(call, "--param", "seed=3", "--env", "sums") == ["grpo"]
    assert labels(call, "--param", "seed=4") == []


def test_tags_and_a_new_label_survive_export_and_import(call, home, monkeypatch):
    record(ONE, "old", tags={"gone": "soon"})
    shown = call("tag", "old", f"k={ODD}=1", "--note", "Why", "--remove", "gone").stdout
    assert "Note: Why" in shown
    call("rename", "old", "new")
    call("export", "new", "--output", "new.jsonl")
    monkeypatch.delenv("ROLLBOOK_DATABASE_URL", raising=False)
    [imported] = rollbook.import_runs("new.jsonl", home="other", mlflow=False).runs
    assert imported.run.label == "new"
    assert tags(home="other") == {"k": f"{ODD}=1", "note": "Why"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["tag", "a"], "nothing to change"),
        (["tag", "a", "k"], "KEY=VALUE"),
        (["tag", "a", "mlflow.user=me"], "reserved"),
        (["tag", "a", "--remove", "k"], "no tag 'k'"),
        (["rename", "a", "latest"], "cannot be called"),
        (["rename", "a@1", "b"], "is a checkpoint"),
    ],
)
def test_bad_input_is_named(call, words, message):
    record(ONE, "a", checkpoint_step=1)
    assert message in call(*words, code=2).stderr


def test_many_can_set_one_tag_at_once(store):
    run = record(ONE).run
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: tag_runs(store, [run], {"k": str(n), f"k{n}": ""}), range(40)))
    assert len(tags()) == 41


def test_a_secret_in_a_tag_is_masked():
    rollbook.tag(record(ONE), {"api_key": "hunter2hunter2"})
    assert "hunter2" not in tags()["api_key"]


@pytest.mark.slow
def test_later_tags_and_labels_reach_a_copy(postgres, monkeypatch):
    url = postgres.new_database()
    result = record(ONE, "old", tags={"k": "1"})
    for change in (
        lambda: None,
        lambda: rollbook.tag(result, {"k": 2}),
        lambda: rollbook.rename(result, "new"),
    ):
        change()
        with monkeypatch.context() as target:
            target.setenv("ROLLBOOK_DATABASE_URL", url)
            copy_home()
    monkeypatch.setenv("ROLLBOOK_DATABASE_URL", url)
    assert rollbook.query("SELECT label, value FROM run_tags") == [{"label": "new", "value": "2"}]


@pytest.mark.slow
def test_mlflow_follows_tags_notes_and_labels():
    run = rollbook.evaluate(Counter, add_one, label="old", tags={"a": 1, "b": 2}).run
    client = MlflowClient(database_uri(Home.locate().path))
    client.set_tag(run.mlflow_run_id, "theirs", "kept")
    rollbook.tag("old", {"a": 3}, remove="b", note="A note")
    tagged = client.get_run(run.mlflow_run_id).data.tags
    assert (tagged["a"], "b" in tagged) == ("3", False)
    assert tagged["mlflow.note.content"].split("\n\n")[1] == "A note"
    renamed = client.get_run(rollbook.rename("old", "new").mlflow_run_id)
    assert renamed.info.run_name == renamed.data.tags["rollbook.label"] == "new"
    assert (renamed.data.tags["a"], renamed.data.tags["theirs"]) == ("3", "kept")


def test_a_query_takes_parameters_which_stay_values(home):
    record([{"task": ODD, "success": True}, {"task": "50%?", "success": False}])
    by_name = "SELECT task FROM episodes WHERE task = :task AND ':x?' <> '' -- :y"
    assert rollbook.query(by_name, {"task": ODD}) == [{"task": ODD}]
    by_place = "SELECT task FROM episodes WHERE success = ? AND task LIKE '50%'"
    assert rollbook.query(by_place, [False]) == [{"task": "50%?"}]
    for params in ([], [1, 2], {"other": 1}, "text"):
        with pytest.raises(rollbook.InputError, match="params"):
            rollbook.query(by_place, params)


def test_episodes_become_a_data_frame_with_their_dataset_columns():
    rows = [
        {"prompt": "1", "answer": 1, "topic": "a", "score": "mine"},
        {"prompt": "2", "answer": 3, "topic": "b"},
    ]
    result = rollbook.evaluate(
        dataset=rows, reward="exact", policy=lambda messages: messages[-1]["content"], mlflow=False
    )
    frame = result.to_pandas()
    assert dict(zip(frame.topic, frame.total_reward, strict=True)) == {"a": 1, "b": 0}
    assert frame["metadata/score"][0] == "mine"
    assert rollbook.episodes(result, failed=True).to_pandas().topic.tolist() == ["b"]
