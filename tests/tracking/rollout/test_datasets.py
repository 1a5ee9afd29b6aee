"""Datasets as people save them, and what is refused before a model is called."""

import gzip
import json
import os
import random
import signal
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rollbook
from rollbook.errors import InputError
from rollbook.rollout.datasets.dataset import (
    Dataset,
    DatasetOptions,
    hold_out_dataset,
    hold_out_sample,
)

ROWS = [
    {"prompt": "Bond?", "answer": "007", "topic": "films"},
    {"prompt": "Half; é, or so?", "answer": "1/2", "topic": "sums"},
    {"prompt": "Ten?", "answer": "10", "topic": "sums"},
]
REPLIES = {"Bond?": "007", "Half; é, or so?": "1/2", "Ten?": "10.0"}


def reply(prompt):
    return next(text for question, text in REPLIES.items() if question in prompt)


def never(prompt):
    Path("called").touch()
    return ""


def dies_once(prompt):
    """Notes each call, and kills its process at the 20th."""
    with Path("calls").open("a") as calls:
        calls.write("x")
    if Path("calls").stat().st_size == 20:
        os.kill(os.getpid(), signal.SIGKILL)
    return "1"


def evaluate(dataset, policy=reply, **options):
    options = {"reward": "exact", "mlflow": False} | options
    return rollbook.evaluate(dataset=dataset, policy=policy, **options)


def write_lines(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def read(rows, **options):
    return Dataset.read(rows, DatasetOptions(**options))


def numbered(count, start=0):
    return [{"prompt": f"Say {n}.", "answer": str(n % 2)} for n in range(start, start + count)]


def saved(kind):
    frame = pd.DataFrame(ROWS)
    table = frame.to_csv(index=False, sep=";").replace("prompt", "Prompt")
    files = {
        "d.jsonl": frame.to_json(orient="records", lines=True).encode(),
        "d.jsonl.gz": gzip.compress(frame.to_json(orient="records", lines=True).encode()),
        "d.json": json.dumps(ROWS, indent=2).encode("utf-16"),
        "d.csv": frame.to_csv(index=False).encode(),
        "excel.csv": (table + ";;\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
        "d.tsv": frame.to_csv(index=False, sep="\t").encode(),
        "d.parquet": frame.to_parquet(),
    }
    if kind in files:
        Path(kind).write_bytes(files[kind])
    return {"frame": frame, "shuffled": ROWS[::-1]}.get(kind, kind)


@pytest.mark.parametrize(
    "kind",
    [
        *("d.jsonl", "d.jsonl.gz", "d.json", "d.csv", "excel.csv", "d.tsv", "d.parquet"),
        *("frame", "shuffled", f"{__name__}:ROWS"),
    ],
)
def test_however_it_is_saved_it_gives_the_same_episodes(kind):
    def facts(result):
        return {
            e.task: (e.messages[0]["content"], e.success, e.metadata) for e in result.episodes()
        }

    expected, result = evaluate(ROWS), evaluate(saved(kind))
    assert [success for _, success, _ in facts(expected).values()] == [True, True, False]
    assert facts(result) == facts(expected)
    assert result.run.params["dataset_hash"] == expected.run.params["dataset_hash"]
    assert rollbook.compare(expected, result).as_dict()["warnings"] == []


def test_a_hugging_face_dataset_with_conversations_and_a_system_message():
    from datasets import Dataset as Rows

    asked = [{"role": "user", "content": "Bond?"}]
    rows = Rows.from_list([{"id": 7, "messages": asked, "answer": "007"}])
    [episode] = evaluate(rows, system="Be brief.").episodes()
    assert (episode.task, episode.success, episode.seed) == ("7", True, None)
    assert episode.turns[0].messages == [{"role": "system", "content": "Be brief."}, *asked]


def test_identical_rows_are_further_samples_and_a_seed_keeps_rows_apart():
    result = evaluate([ROWS[0], ROWS[0], ROWS[0] | {"seed": 1}], samples=2)
    counts = [result.metrics[name] for name in ("episode_count", "task_count")]
    assert counts == [6, 2]
    assert sorted(episode.sample for episode in result.episodes()) == [0, 0, 1, 1, 2, 3]


@given(st.integers(1, 40), st.randoms())
@pytest.mark.slow
def test_a_limit_takes_the_same_rows_in_any_order(limit, generator):
    def taken(rows):
        dataset = read(rows, limit=limit)
        return {dataset.problems[seed].task for seed in dataset.seeds}

    rows = numbered(30)
    assert taken(rows) == taken(generator.sample(rows, 30))
    assert len(taken(rows)) == min(limit, 30)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "d.jsonl (has no rows|is empty)"),
        ([{"text": "a"}], {}, "none of the usual columns.*text with --prompt-column"),
        (ROWS, {"id_column": "key"}, "no column 'key': --id-column takes one of prompt, answer"),
        ([{"prompt": "a"}], {}, "needs 'answer'.*--answer-column"),
        ([ROWS[0], {"prompt": "a"}], {}, "line 2 has no answer"),
        ([ROWS[0], {"answer": "a"}], {}, "line 2 has no prompt"),
        ([row | {"id": 1} for row in ROWS], {}, "line 2 has the id '1'.*line 1"),
        ([ROWS[0], [1]], {}, "line 2"),
        (ROWS, {"reward": None}, "--dataset needs --reward"),
        (ROWS, {"reward": "exactly"}, "there is no reward 'exactly'"),
        (ROWS, {"reward": "tests.toys:mentions_anser"}, "did you mean mentions_answer"),
        (ROWS, {"weight": {"other": 2}}, "no reward 'other'; use exact"),
        (ROWS, {"success": "exact"}, "'NAME>=X'"),
        (ROWS, {"seeds": "0-9"}, "use --limit"),
        (ROWS, {"env": "collider"}, "either --env or --dataset"),
        (ROWS, {"promt_column": "a"}, "no option 'promt_column'"),
    ],
)
def test_bad_input_is_refused_before_any_call(rows, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(write_lines("d.jsonl", rows), never, **options)
    assert not Path("called").exists()
    assert not Path(".rollbook").exists()


@pytest.mark.slow
def test_a_killed_run_resumes_unless_its_file_has_changed(cli):
    rows = numbered(45)
    command = ["evaluate", "--dataset", write_lines("d.jsonl", rows), "--reward", "exact"]
    cli(*command, "--policy", f"{__name__}:dies_once", "--workers=1", "--no-mlflow", code=-9)

    write_lines("d.jsonl", [rows[0] | {"answer": "2"}, *rows[1:]])
    assert "has changed" in cli("resume", "model", "--no-mlflow", code=2).stderr
    write_lines("d.jsonl", rows)
    summary = json.loads(cli("resume", "model", "--no-mlflow", "--json").stdout)["summary"]

    assert (summary["episode_count"], summary["task_count"]) == (45, 45)
    assert summary["success_rate"] == pytest.approx(22 / 45)
    assert Path("calls").stat().st_size == 46


def test_a_held_out_sample_shares_no_prompt_with_the_training():
    rows = [row | {"level": level} for row in numbered(50) for level in (1, 2)]

    def prompts(rows):
        dataset, held_out = hold_out_sample(read(rows))
        return [{dataset.problems[n].prompt for n in part} for part in (dataset.seeds, held_out)]

    trained, held_out = prompts(rows)
    assert (len(trained), len(held_out), trained & held_out) == (40, 10, set())
    assert prompts(random.Random(0).sample(rows, 100)) == [trained, held_out]
    with pytest.raises(InputError, match="too few to hold some out"):
        hold_out_sample(read(numbered(4)))


def test_two_files_that_both_count_from_zero_keep_their_problems_apart():
    def file(rows):
        return read([row | {"id": index} for index, row in enumerate(rows)])

    dataset, held_out = hold_out_dataset(file(numbered(4)), file(numbered(2, start=3)))
    tasks = [[dataset.problems[seed].task for seed in part] for part in (dataset.seeds, held_out)]
    assert tasks == [["train/0", "train/1", "2"], ["0", "1"]]


def test_the_rollout_tools_file_is_written_only_where_it_is_asked_for(call):
    command = ["evaluate", "--dataset", write_lines("d.jsonl", ROWS), "--reward=exact"]
    command += [f"--policy={__name__}:reply", "--no-mlflow"]
    assert call(*command).stdout.startswith("Run ")
    assert call("resume", "model", "--no-mlflow").stdout.startswith("Run ")
    assert not list(Path().rglob("llm_*"))
    first_line = call(*command, "--output-dir=out").stdout.splitlines()[0]
    assert list(Path().rglob("llm_*")) == [Path(first_line)]
