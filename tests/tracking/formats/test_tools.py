"""Files that the real Inspect, verifiers and TRL wrote, against the metrics that they report."""

import json
import shutil
import zipfile
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbook
from rollbook.analysis.estimates import clustered_error
from rollbook.files.archives import open_archive
from tests.tracking.formats.common import TOOLS, Read, bring, episodes_of, lines, log_of, write

INSPECT = json.loads((TOOLS / "inspect/sums.json").read_text())
STATE = json.loads((TOOLS / "trl/checkpoint-4/trainer_state.json").read_text())


def inspect_entries():
    with open_archive(TOOLS / "inspect/sums.eval") as archive:
        return {name: archive.read(name)[1] for name in archive.names}


@pytest.mark.parametrize("ending", ["eval", "json"])
def test_an_inspect_log_has_inspects_metrics(ending):
    header = INSPECT if ending == "json" else inspect_entries()["header.json"]
    [run] = bring(TOOLS / f"inspect/sums.{ending}")
    episodes = [episode for episode in episodes_of(run) if episode.status == "ok"]
    tasks = np.array([episode.task for episode in episodes])
    names = ["includes", "graded", "style/short", "style/characters"]
    for name, score in zip(names, header["results"]["scores"], strict=True):
        mean, *error = (metric["value"] for metric in score["metrics"].values())
        assert run.metrics[f"mean_{name}"] == pytest.approx(mean)
        values = np.array([episode.outcomes[name] for episode in episodes])
        assert error == pytest.approx([clustered_error(values, tasks)[0]][: len(error)])
    assert run.metrics["mean_scored_reward"] == run.metrics["success_rate_scored"] == 0.5
    assert run.metrics["mean_total_reward"] == run.metrics["success_rate"] == 3 / 8
    assert (run.metrics["episode_count"], run.metrics["error_episode_count"]) == (8, 2)
    assert (run.run.env, run.run.policy, run.warnings) == ("sums", "mockllm/model", [])
    assert run.run.created_at == datetime.fromisoformat(header["eval"]["created"])

    first, second = episodes[0].turns
    assert (episodes[0].task, episodes[0].sample, episodes[0].truth) == ("1", 0, "2")
    assert (first.completion, second.completion) == ("Let me think. " * 10, "2")
    assert (first.input_tokens, first.output_tokens, first.finish_reason) == (10, 5, "stop")
    assert [m["role"] for m in second.messages] == ["system", "user", "assistant", "user"]


def test_an_older_inspect_archive_of_a_run_that_crashed():
    entries = inspect_entries()
    header = entries.pop("header.json")
    entries["_journal/start.json"] = {key: header[key] for key in ("version", "eval", "plan")}
    with zipfile.ZipFile("crashed", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, value in entries.items():
            archive.writestr(name, json.dumps(value))
    read = Read("crashed")
    assert read.episodes == Read(TOOLS / "inspect/sums.eval").episodes
    assert read.run.status == "interrupted"


def test_inspects_attachments_and_every_kind_of_score():
    values = {"includes": "N", "list": [1, "P"], "word": "yes", "text": "0.25", "prose": "fine"}
    sample = INSPECT["samples"][0] | {
        "messages": [
            {"role": "assistant", "content": "an example", "source": "input"},
            {
                "role": "assistant",
                "content": [
                    {"type": "reasoning", "reasoning": "hm"},
                    {"type": "text", "text": "attachment://a"},
                ],
            },
        ],
        "events": [],
        "attachments": {"a": "a long answer"},
        "scores": {name: {"value": value} for name, value in values.items()},
        "limit": {"type": "token"},
    }
    [episode] = Read(write("log", json.dumps(INSPECT | {"samples": [sample]}))).episodes
    assert [(turn.completion, turn.reasoning) for turn in episode.turns] == [
        ("a long answer", "hm")
    ]
    assert (episode.total_reward, episode.success, episode.status) == (0, False, "truncated")
    expected = {"includes": 0, "list/0": 1, "list/1": 0.5, "word": 1, "text": 0.25, "prose": None}
    assert episode.outcomes == expected


def test_verifiers_traces_have_verifiers_metrics():
    [run] = bring(TOOLS / "verifiers")
    ours = ("mean_total_reward", "term/correct", "term/brief", "mean_characters")
    theirs = json.loads((TOOLS / "verifiers-figures.json").read_text())
    assert [run.metrics[name] for name in ours] == pytest.approx(list(theirs.values()))
    episodes = episodes_of(run)
    assert [(e.task, e.sample) for e in episodes] == [(t, s) for t in "012" for s in (0, 1)]
    assert [turn.completion for turn in episodes[0].turns] == ["Let me see.", "2"]
    assert [len(turn.messages) for turn in episodes[0].turns] == [1, 3]
    assert (run.run.label, run.run.env, run.run.policy) == ("sums--mock", "sums", "mock")


def test_a_failed_verifiers_episode_counts_and_a_judges_trace_does_not():
    line = json.loads((TOOLS / "verifiers/traces.jsonl").read_text().splitlines()[0])
    judge = line["traces"][0] | {"agent": {"name": "judge", "trainable": False}, "rewards": {}}
    failed = {"traces": [], "ok": False, "errors": [{"type": "Timeout", "message": "too slow"}]}
    judged, lost = Read(
        write("file", lines(line | {"traces": [judge, *line["traces"]]}, line | failed))
    ).episodes
    assert (judged.total_reward, lost.status, lost.error) == (1.2, "error", "Timeout: too slow")


def test_verifiers_results_have_verifiers_metrics():
    [run] = bring(TOOLS / "verifiers-0.3")
    theirs = json.loads((TOOLS / "verifiers-0.3/metadata.json").read_text())
    assert run.metrics["mean_total_reward"] == pytest.approx(theirs["avg_reward"])
    assert run.summary.terms == pytest.approx(theirs["avg_metrics"])
    assert (run.metrics["task_count"], run.run.label, run.warnings) == (3, "sums--mock", [])
    began = episodes_of(run)[0].metadata["timing"]["start_time"]
    assert run.run.created_at.timestamp() == pytest.approx(began, abs=1e-3)
    findings = {finding.kind: finding for finding in rollbook.audit(run.run_id).findings}
    assert findings["terms_do_not_sum"].weights == {"correct": 1, "brief": 0.2, "num_turns": 0}


def test_older_verifiers_results_with_terms_at_the_top_and_a_wrong_mean():
    row = {"prompt": "Guess.", "completion": "crane", "answer": "7", "total_ms": 3.0, "task": "x"}
    rows = [row | {"id": 4.0, "reward": r, "format": 0.5, "right": str(r)} for r in (0, 1)]
    about = {"env_id": "words", "model": "a/b", "avg_reward": 0.0, "date": "2025-08-01"}
    write("out/results.jsonl", lines(*rows))
    write("out/metadata.json", json.dumps(about | {"time": "10:30:00", "api_key": "hunter2"}))
    [run] = bring("out")
    assert (run.run.label, run.summary.terms) == ("words--a--b", {"format": 0.5, "right": 0.5})
    assert run.run.created_at.isoformat() == "2025-08-01T10:30:00+00:00"
    assert "mean_total_reward is 0 in the file and 0.5 from the episodes" in run.warnings[0]
    assert (run.run.params["api_key"], episodes_of(run)[1].task) == ("***", "4")


def test_a_trl_output_folder_is_one_training_with_trls_metrics():
    [run] = bring(TOOLS / "trl")
    log, episodes = log_of(run), episodes_of(run)
    assert (run.run.kind, run.run.params["max_steps"], run.logged_steps) == ("train", 4, 4)
    for entry in STATE["log_history"]:
        step = entry["step"]
        assert (
            entry.items()
            <= ({name: own[step] for name, own in log.items()} | {"step": step}).items()
        )
        assert log["mean_total_reward"][step] == pytest.approx(entry["reward"])
        rollouts = [episode for episode in episodes if episode.train_step == step]
        assert np.mean([e.total_reward for e in rollouts]) == pytest.approx(entry["reward"])
        digits = np.mean([episode.terms["digits"] for episode in rollouts])
        assert digits == pytest.approx(entry["rewards/digits/mean"])
        assert [e.group for e in rollouts] == [f"{step}-0"] * 4 + [f"{step}-1"] * 4
    assert {episode.split for episode in episodes} == {"train"}
    assert (run.metrics["task_count"], run.warnings) == (4, [])
    [again] = bring(*sorted((TOOLS / "trl").glob("*/*")))
    assert (again.run_id, again.is_new) == (run.run_id, False)


def test_trls_reward_weights_are_found_from_its_log_or_else_must_be_given():
    def write_log(reward):
        history = [row | {"reward": reward(row)} for row in STATE["log_history"]]
        write("out/trainer_state.json", json.dumps(STATE | {"log_history": history}))

    shutil.copytree(TOOLS / "trl/completions", "out/completions")
    write_log(lambda row: row["rewards/digits/mean"] + 0.25 * row["rewards/letters/mean"])
    read = Read("out")
    first = np.mean([episode.total_reward for episode in read.episodes[:8]])
    assert first == pytest.approx(read.log["reward"][1])
    assert (read.run.params["reward_weights"], read.warnings) == (
        {"digits": 1, "letters": 0.25},
        [],
    )
    write_log(lambda row: row["step"] ** 2)
    with pytest.raises(rollbook.InputError, match="no weighted sum of digits, letters"):
        Read("out")
    assert Read("out", reward="digits+0.25*letters").episodes == read.episodes


def test_trls_older_keys_also_get_their_current_names():
    history = [{"step": 1, "rewards/format": 0.5, "completion_length": 9, "note": "x", "kl": None}]
    expected = {"rewards/format/mean": {1: 0.5}, "completions/mean_length": {1: 9}}
    expected |= {"rewards/format": {1: 0.5}, "completion_length": {1: 9}}
    assert Read(write("state", json.dumps({"log_history": history}))).log == expected
    assert Read(write("list", json.dumps(history))).log == expected


def test_a_table_of_texts_as_parquet_and_as_csv():
    rows = [
        {"step": 1, "prompt": "Add.", "completion": " 4,\n5", "right": 1.0, "advantage": 0.5},
        {"step": 1, "prompt": "Add.", "completion": " no", "right": np.nan, "advantage": 0.0},
    ]
    pq.write_table(pa.Table.from_pylist(rows), "table")
    text = 'step;prompt;completion;right;advantage\n1;Add.;" 4,\n5";1;0,5\n1;Add.; no;NaN;0\n'
    paid, unscored = episodes = Read("table").episodes
    assert Read(write("csv", text)).episodes == episodes
    assert (paid.terms, paid.metadata, unscored.total_reward) == (
        {"right": 1},
        {"advantage": 0.5},
        None,
    )
