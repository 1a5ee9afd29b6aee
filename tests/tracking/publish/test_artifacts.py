"""MLflow gets each episode once, and a change sends only what it changed."""

import base64
import json
import random
from contextlib import ExitStack
from pathlib import Path

import pytest
from xopen import xopen

import rollbook
from rollbook.formats import jsonl
from rollbook.publish import artifacts as episode_files
from rollbook.publish.publisher import Publisher
from rollbook.publish.sync import sync, sync_parts
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.runs import find_run
from tests.mlflow_ui import running_ui
from tests.toys import Counter, add_one, record
from tests.tracking.publish.test_features import until
from tests.tracking.publish.test_mlflow import all_runs, artifacts, connect


@pytest.fixture(autouse=True)
def _few_traces(monkeypatch):
    monkeypatch.setenv("ROLLBOOK_TRACES", "1")


def chat(task, reply="a", prompt="q", **fields):
    messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
    return {"task": task, "total_reward": 1, "messages": messages} | fields


def written(run_id, folder, published=()):
    Path(folder).mkdir()
    with Store(Home.locate()) as store:
        episode_files.write_episodes(store, find_run(store, run_id), Path(folder), list(published))
    return Path(folder)


def text_of(folder):
    text = b""
    for file in sorted(folder.glob("traces/*")):
        with xopen(file, "rb") as part:
            text += part.read()
    return text.decode()


def episodes_of(folder):
    return [jsonl.episode(json.loads(line)) for line in text_of(folder).splitlines()]


def stamps(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {str(file.relative_to(folder)): file.stat().st_mtime_ns for file in files}


def test_each_message_is_written_once_and_is_imported_again(home, call):
    texts = [f"unique text {number}" for number in range(6)]
    roles = ["user", "assistant"] * 3
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    result = record([{"task": "t", "total_reward": 1, "messages": messages}])
    folder = written(result.run_id, "out")
    assert stamps(folder).keys() == {"episodes.json", "traces/episodes.jsonl"}
    assert [text_of(folder).count(text) for text in texts] == [1] * 6
    call("import", "out/traces/episodes.jsonl", "--label", "again", "--no-mlflow")
    assert list(rollbook.episodes("again")) == list(result.episodes())


def test_a_large_run_is_compressed_unasked_and_shared_images_take_little_room(monkeypatch):
    images = [base64.b64encode(random.Random(n).randbytes(2_400_000)).decode() for n in range(2)]
    prompts = [[{"type": "image_url", "image_url": {"url": f"data:,{one}"}}] for one in images]
    result = record([chat(f"t{n % 2}", prompt=prompts[n % 2]) for n in range(6)])
    [part] = written(result.run_id, "auto").glob("traces/*")
    assert part.name == "episodes-00000.jsonl.zst"
    assert part.stat().st_size < sum(map(len, images))

    monkeypatch.setenv("ROLLBOOK_ARTIFACTS", "plain")
    plain = written(result.run_id, "plain")
    assert (plain / "traces/episodes.jsonl").read_text() == text_of(Path("auto"))


def test_only_parts_that_match_the_store_are_kept(monkeypatch):
    monkeypatch.setenv("ROLLBOOK_ARTIFACTS", "compressed")
    monkeypatch.setattr(episode_files, "PART_BYTES", 2500)
    result = record([chat(f"t{n}", "x" * 500) for n in range(10)])
    whole = written(result.run_id, "whole")
    parts = json.loads((whole / "parts.json").read_text())
    assert len(parts) > 2
    assert episodes_of(whole) == list(result.episodes())
    for number in range(len(parts)):
        outdated = [*parts[:number], parts[number] | {"digest": "other"}, *parts[number + 1 :]]
        folder = written(result.run_id, f"from-{number}", outdated)
        assert json.loads((folder / "parts.json").read_text()) == parts
        assert episodes_of(folder) == episodes_of(whole)[number * parts[0]["episode_count"] :]


@pytest.mark.slow
def test_a_tag_a_mark_and_a_rename_send_only_what_they_change(call, monkeypatch):
    monkeypatch.setenv("ROLLBOOK_ARTIFACTS", "compressed")
    run = rollbook.evaluate(Counter, add_one, label="old").run
    client = connect()
    folder = artifacts(client.get_run(run.mlflow_run_id))
    assert not list(folder.glob("llm_*"))

    def sent_by(*command):
        before = stamps(folder)
        call(*command)
        assert [one.info.run_id for one in all_runs(client)] == [run.mlflow_run_id]
        assert stamps(folder).keys() == before.keys()
        return {name for name, _ in stamps(folder).items() - before.items()}

    assert sent_by("tag", "old", "paper=yes") == {"run.json"}
    assert sent_by("tag", "old", "--note", "Read this") == {"run.json"}
    for pattern, rate in ((".", 1), ("absent", 0)):
        annotate = ("annotate", "old", "--name", "odd", "--regex", pattern)
        assert sent_by(*annotate) == {"run.json", "report.html"}
        assert client.get_run(run.mlflow_run_id).data.metrics["annotation/odd"] == rate
    part = "traces/episodes-00000.jsonl.zst"
    written_once = stamps(folder)[part]
    call("rename", "old", "new")
    [now] = all_runs(client)
    assert (now.data.params["label"], stamps(artifacts(now))[part]) == ("new", written_once)
    assert (now.info.run_name, now.data.tags["paper"]) == ("new", "yes")
    assert "Read this" in now.data.tags["mlflow.note.content"]
    assert call("sync").stdout.startswith("Published 0 runs")


@pytest.mark.slow
def test_a_run_is_sent_whole_when_a_change_replaces_it(call):
    record([chat("a", "yes"), chat("b", "no", total_reward=0)], "m")
    call("annotate", "m", "--name", "odd", "--regex", "yes", "--no-mlflow")
    call("sync")
    client = connect()
    assert all_runs(client)[0].data.metrics["annotation/odd_reward_correlation"] == pytest.approx(1)
    call("annotate", "m", "--name", "odd", "--regex", "absent")
    [run] = all_runs(client)
    assert "annotation/odd_reward_correlation" not in run.data.metrics
    assert len(episodes_of(artifacts(run))) == 2

    call("rename", "m", "n")
    [run] = all_runs(client)
    assert (run.info.run_name, run.data.params.get("label")) == ("n", "n")
    assert len(episodes_of(artifacts(run))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("is_server", [False, True])
def test_a_resumed_training_keeps_its_earlier_parts_and_loses_the_superseded(
    is_server, monkeypatch, request
):
    monkeypatch.setenv("ROLLBOOK_ARTIFACTS", "compressed")
    monkeypatch.setattr(episode_files, "LIVE_PART_BYTES", 1)
    if is_server:
        stack = ExitStack()
        request.addfinalizer(stack.close)
        link = stack.enter_context(running_ui("server", MLFLOW_EXPERIMENT_NAME="other"))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", link.partition("/#")[0])

    def replies():
        [listing] = Path().rglob("parts.json")
        return [episode.turns[0].completion for episode in episodes_of(listing.parent)]

    def train(training, steps, reply):
        for step in steps:
            training.log_rollouts(step, [chat("t", f"{reply} {step}")])
            run = sync(store, find_run(store, "grpo"), publisher)
            assert sync_parts(store, run, publisher)
            assert not sync_parts(store, run, publisher)

    with Publisher(Home.locate()) as publisher, Store(Home.locate(), write=True) as store:
        with rollbook.start_training("grpo", mlflow=False) as training:
            train(training, (1, 2), "first")
            training.log_checkpoint(2, "weights", [chat("u")])  # the resume withdraws its metrics
            train(training, (3,), "first")
        [first] = Path().rglob("episodes-00000.jsonl.zst")
        stamp = first.stat().st_mtime_ns
        assert replies() == ["first 1", "first 2", "first 3"]

        with rollbook.start_training("grpo", resume_step=1, mlflow=False) as training:
            assert sync_parts(store, find_run(store, "grpo"), publisher)
            assert replies() == ["first 1"]
            train(training, (2,), "second")
            training.log_rollouts(3, [chat("t", "second 3")])
        before = find_run(store, "grpo")
        assert sync(store, before, publisher).mlflow_run_id != before.mlflow_run_id
    assert replies() == ["first 1", "second 2", "second 3"]
    [first] = Path().rglob("episodes-00000.jsonl.zst")
    assert is_server or first.stat().st_mtime_ns == stamp


@pytest.mark.slow
def test_a_training_sends_parts_while_it_runs():
    with rollbook.start_training("grpo") as training:
        training.log_rollouts(1, [chat(f"t{n}", "x" * 1000, "q" * 1_000_000) for n in range(11)])
        [listing] = until(lambda: list(Path().rglob("parts.json")))
        early = stamps(listing.parent / "traces")
        training.log_rollouts(2, [chat("last")])
    assert early.items() < stamps(listing.parent / "traces").items()
    assert [one.train_step for one in episodes_of(listing.parent)] == [1] * 11 + [2]
