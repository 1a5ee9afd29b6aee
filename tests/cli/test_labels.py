"""A label that names several runs means the newest, and every command says so."""

import json

import pytest

from tests.toys import record

EPISODES = [{"task": task, "total_reward": task / 7} for task in range(3)]


def test_each_command_says_which_run_it_took(home, call):
    oldest, older, newest = (record(EPISODES, "A").run_id for _ in range(3))
    record(EPISODES, "B")
    warning = (
        f"'A' names 3 runs, and only the newest is used: {newest}. "
        f"To use another, give its id: {older}, {oldest}."
    )
    for command in ("compare A B --json", "compare B A A --json", "audit A --json"):
        done = call(*command.split())
        assert json.loads(done.stdout)["warnings"].count(warning) == 1
        assert done.stderr.count(warning) == 1
    for command in (f"show {older}", "show B", "show latest", f"compare {oldest} B"):
        assert "names" not in call(*command.split()).stderr
    for command in ("show A", "export A --output a.jsonl", "delete A --yes --no-mlflow"):
        assert call(*command.split()).stderr.count(warning) == 1


def test_checkpoints_are_one_run_unless_a_step_or_the_series_repeats(home, call):
    for step in (0, 100):
        record(EPISODES, "sft", env="e", checkpoint_step=step)
    for command in ("show sft", "show sft@100", "compare sft"):
        assert "names" not in call(*command.split()).stderr
    record(EPISODES, "sft", env="e", checkpoint_step=100)
    assert "'sft@100' names 2 runs" in call("compare", "sft@0", "sft@100").stderr
    record(EPISODES, "sft", env="other", checkpoint_step=0)
    assert "'sft' names 2 runs" in call("evidence", "sft").stderr


@pytest.mark.parametrize("home", ["sqlite"], indirect=True)
def test_a_long_list_of_runs_is_cut_short(home, call):
    for _ in range(8):
        record(EPISODES, "A")
    assert "and 2 more that 'rollbook runs' lists." in call("show", "A").stderr
