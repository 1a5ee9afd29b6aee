import csv
import gzip
import io
import json
import math
import tracemalloc
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from rollbook import Episode, load_episodes_jsonl
from rollbook.api.export import export_run
from rollbook.errors import InputError
from rollbook.records.run import Metric, Run
from rollbook.store import runs
from rollbook.store.episodes import supersede_episodes
from tests.toys import record
from tests.tracking import strategies

MIXED = [
    {"task": "a", "success": True, "steps": [{"terms": {"x": 1.0}}, {"terms": {"x": 2, "y": 1}}]},
    {"task": "b", "success": False, "terms": {"y": -1.0}, "outcomes": {"won": True, "gap": 2.5}},
    {"task": "c", "total_reward": math.nan, "score": math.inf, "outcomes": {"won": False}},
    {"task": "d", "total_reward": 9.0, "terms": {"x": 9.0}, "error": "it broke"},
    {"task": "e", "total_reward": 5.0},
    {"task": "f", "total_reward": 0.0},
]


def exported(run, form="jsonl"):
    output = io.BytesIO()
    export_run(run, output, format=form)
    return output.getvalue()


def lines(run, form="jsonl"):
    return [json.loads(line) for line in exported(run, form).splitlines()]


@pytest.mark.slow
@settings(max_examples=15, phases=[Phase.generate])
@given(st.lists(strategies.episodes, min_size=1, max_size=3))
def test_any_episode_comes_out_exactly_and_fits_every_format(episodes):
    run_id = record(episodes).run_id
    found = lines(run_id)
    assert found[0].pop("run")["run"]["run_id"] == run_id
    # JSON itself reads two halves of a surrogate pair that stand together as one character.
    assert json.dumps(found) == json.dumps([episode.model_dump() for episode in episodes])
    assert len(lines(run_id, "collector")) == len(episodes)
    assert len(pd.read_parquet(io.BytesIO(exported(run_id, "parquet")))) == len(episodes)
    table = csv.DictReader(io.StringIO(exported(run_id, "csv").decode(), newline=""))
    assert [row["run_id"] for row in table] == [run_id] * len(episodes)


def test_a_lone_surrogate_comes_out_as_a_value_and_as_a_key():
    odd = [{}, {"error": "\ud800"}, {"terms": {"\ud800": 1}}, {"metadata": {"\ud800": "\ufffd"}}]
    episodes = [Episode(task="t", **fields) for fields in odd]
    assert lines(record(episodes).run_id)[1:] == [item.model_dump() for item in episodes[1:]]


def test_a_parent_is_followed_by_every_checkpoint_and_each_run_is_described_once(store):
    late = record(MIXED[:2], "sft", checkpoint_step=20, params={"clip": math.inf}).run
    early = record(MIXED[:1], "sft", checkpoint_step=10).run
    again = record(MIXED[:1], "sft", checkpoint_step=10).run
    runs.log_metrics(store, late.run_id, [Metric("loss", math.nan, 3)])

    found = lines("sft")
    headings = [line["run"] for line in found if "run" in line]
    assert [(list(line) == ["run"], "run" in line) for line in found] == [
        *[(True, True), (False, True), (False, True), (False, True), (False, False)]
    ]
    assert [Run(**item["run"]) for item in headings[1:]] == [early, again, late]
    assert headings[0]["run"]["run_id"] == late.parent_run_id
    assert ["mean_total_reward", 1.5, 20] in headings[0]["metrics"]
    assert repr(headings[3]["metrics"]) == "[['loss', nan, 3]]"
    assert {item["format"] for item in headings} == {1}
    assert "mlflow_run_id" not in headings[0]["run"]

    assert len(lines("sft@20")) == 2
    assert [line["checkpoint_step"] for line in lines("sft", "collector")] == [10, 10, 20, 20]


def test_superseded_episodes_stay_behind(store):
    first, _ = (number for number, _ in record(MIXED[:2]).numbered_episodes())
    supersede_episodes(store, [first])
    assert [line["task"] for line in lines("run")] == ["b"]
    assert b"term/x" not in exported("run", "csv")


@pytest.mark.parametrize(("name", "read"), [("t.csv", pd.read_csv), ("t.parquet", pd.read_parquet)])
def test_the_mean_of_a_column_is_the_summarys_metric(home, name, read):
    figures = record(MIXED).summary.metrics
    assert export_run("run", name).episode_count == 6
    table = read(name)
    assert list(table["task"]) == list("abcdef")
    means = {
        "mean_scored_reward": "total_reward",
        "success_rate_scored": "success",
        "won_rate": "outcome/won",
        "mean_gap": "outcome/gap",
        "term/x": "term/x",
        "term/y": "term/y",
    }
    for figure, column in means.items():
        scored = table[table["total_reward"].notna()]
        assert scored[column].mean() == pytest.approx(figures[figure]), column


@pytest.mark.parametrize(("name", "read"), [("t.csv", pd.read_csv), ("t.parquet", pd.read_parquet)])
def test_a_table_shows_a_prompt_of_parts_and_the_last_tool_calls(name, read):
    parts = [{"type": "text", "text": "Where?"}, {"type": "image_url", "image_url": {"url": "x"}}]
    calls = [{"function": {"name": "find", "arguments": {"city": n}}} for n in (1, 2)]
    turn = {"messages": [{"role": "user", "content": parts}], "tool_calls": calls}
    record([{"task": "t", "turns": [turn | {"completion": text}]} for text in ("", "Looking.")])
    export_run("run", name)
    table, called = read(name), 'find({"city":1})\nfind({"city":2})'
    assert list(table["prompt"]) == ["User:\nWhere?\n[image]\n\nAssistant:"] * 2
    assert list(table["completion"]) == [called, f"Looking.\n{called}"]


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-A1", "@SUM(A1)", " =1", "\t1", "\r=1", "\n=1"])
def test_no_text_in_a_csv_is_a_formula(text):
    turn = {"prompt": text, "completion": text}
    names = dict.fromkeys(["task", "scenario", "difficulty", "group", "split"], text)
    record([{**names, "turns": [turn], "total_reward": -1.5}], label="=label")
    [row] = csv.DictReader(io.StringIO(exported("=label", "csv").decode(), newline=""))
    columns = ["task", "scenario", "difficulty", "group_id", "split", "prompt", "completion"]
    assert [row[column] for column in columns] == [f"'{text}"] * 7
    assert (row["label"], row["total_reward"]) == ("'=label", "-1.5")


def test_the_files_extension_chooses_the_format_and_compression():
    record(MIXED)
    assert export_run("run", "out/A.CSV.GZ").format == "csv"
    assert gzip.decompress(Path("out/A.CSV.GZ").read_bytes()) == exported("run", "csv")
    assert export_run("run", "notes.txt").format == "jsonl"
    export_run("run", "c.jsonl", format="collector")
    assert load_episodes_jsonl("c.jsonl")[0]["cumulative_reward"] == 4.0


def test_a_refused_export_leaves_the_file_as_it_was():
    record(MIXED)
    Path("kept.csv").write_text("mine")
    with pytest.raises(InputError, match="no run 'other'"):
        export_run("other", "kept.csv")
    with pytest.raises(InputError, match="no format 'xlsx'"):
        export_run("run", "kept.csv", format="xlsx")
    with pytest.raises(InputError, match="part of a database"):
        export_run("run", ".rollbook/rollbook.db")
    assert Path("kept.csv").read_text() == "mine"


@pytest.mark.parametrize("form", ["jsonl", "chat", "collector", "csv", "parquet"])
@pytest.mark.slow
def test_a_run_is_never_in_memory_whole(form, monkeypatch):
    monkeypatch.setattr("rollbook.store.episodes._READ_AT_ONCE", 5)
    monkeypatch.setattr("rollbook.files.query_output._ROW_GROUP_TEXT", 500_000)
    turns = [{"completion": "x" * 100_000}]
    record([Episode(seed=seed, turns=turns, steps=[{}]) for seed in range(100)])
    export_run("run", "warm", format=form)
    tracemalloc.start()
    try:
        export_run("run", "out", format=form)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4_000_000  # of 10 MB


@pytest.mark.slow
def test_the_command_prints_only_the_data_or_says_where_it_went(cli):
    record(MIXED)
    assert cli("export", "run").stdout.encode() == exported("run")
    done = cli("export", "run", "--output", "t.parquet")
    assert (done.stdout, done.stderr) == ("", "Wrote 6 episodes of run to t.parquet, as parquet.\n")
    assert "needs --output" in cli("export", "run", "--format", "parquet", code=2).stderr
