"""checkpoint_evals.csv has a row for each step, and says what else had that step."""

import csv
import json
from pathlib import Path

import pytest

import rollbook
from tests.toys import Counter, add_one, record


def rows(evidence):
    with (evidence.folder / "checkpoint_evals.csv").open() as file:
        return [(row["step"], row["mean_reward"]) for row in csv.DictReader(file)]


def charted(name):
    condition = f"name = '{name}' AND step IS NOT NULL AND value IS NOT NULL"
    return [row["value"] for row in rollbook.query(f"SELECT value FROM metrics WHERE {condition}")]


def test_a_second_evaluation_of_a_step_is_announced_and_replaces_the_first_whole(caplog):
    first = record([{"task": "a", "terms": {"old": 1}}], "sft", checkpoint_step=5)
    assert (caplog.text, charted("term/old")) == ("", [1])
    second = record([{"task": "a", "terms": {"new": 2}}], "sft", checkpoint_step=5)
    warning = (
        f"sft@5 was evaluated 2 times. Tables and charts use only the newest, run {second.run_id}, "
        f"and leave out {first.run_id}."
    )
    assert caplog.messages == [warning]
    assert (charted("term/old"), charted("term/new")) == ([], [2])
    evidence = rollbook.evidence("sft")
    assert (rows(evidence), evidence.warnings) == ([("5", "2")], (warning,))
    assert first.run_id in (evidence.folder / "report.html").read_text()


def test_retrying_the_older_evaluation_does_not_put_it_back_in_the_chart():
    failing = {0}

    def policy(messages, seed):
        if seed in failing:
            raise OSError("flaky")
        return add_one(messages)

    options = {"label": "sft", "checkpoint_step": 5, "mlflow": False}
    older = rollbook.evaluate(Counter, policy, seeds="0-2", **options)
    rollbook.evaluate(Counter, add_one, seeds="0-4", **options)
    failing.clear()
    rollbook.resume(older.run_id, policy, retry_errors=True, mlflow=False)
    assert charted("episode_count") == [5]


@pytest.mark.slow
def test_an_imported_row_that_episodes_contradict_is_named(call):
    Path("old").mkdir()
    Path("old/checkpoint_evals.csv").write_text("step,episodes,mean_reward\n0,1,1\n5,1,3\n9,1,7\n")
    for name, reward in (("pre", 1), ("post", 2)):
        episode = {"task": "a", "total_reward": reward}
        Path(f"old/{name}_eval.jsonl").write_text(json.dumps(episode))
    call("import", "old", "--no-mlflow")
    evidence = rollbook.evidence("old")
    assert rows(evidence) == [("0", "1"), ("5", "3"), ("9", "2")]
    [warning] = [each for each in evidence.warnings if "checkpoint_evals.csv" in each]
    assert "other values at step 9." in warning
