"""Every example, run as its own text says to."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT


@pytest.fixture(autouse=True)
def _examples(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path, dirs_exist_ok=True)


def python(script):
    return subprocess.check_output([sys.executable, script], text=True)


def test_the_own_environment_is_short_and_sound():
    assert len(Path("own_environment.py").read_text().splitlines()) <= 40
    assert python("own_environment.py") == "No fault found.\n"


@pytest.mark.slow
def test_the_own_policies_play_it(cli):
    command = documented_command("own_environment.py")
    cli(*command, "--no-mlflow", "--label", "bisect")
    command[command.index("--policy") + 1] = "own_policy:hunch"
    cli(*command, "--no-mlflow", "--label", "hunch")
    rows = json.loads(cli("compare", "hunch", "bisect", "--json").stdout)["comparisons"]
    success = next(row for row in rows if row["metric"] == "success")
    assert (success["candidate_mean"], success["verdict"]) == (1, "better")


def documented_command(name):
    return shlex.split(Path(name).read_text().splitlines()[2])[1:]


def test_the_sums_are_what_their_script_writes():
    python("make_sums.py")
    assert Path("sums.jsonl").read_text() == (ROOT / "examples" / "sums.jsonl").read_text()


@pytest.mark.parametrize(
    ("example", "episodes", "tool_calls"),
    [("sums.py", 100, None), ("tool_agent.py", 100, 1), ("textarena_game.py", 20, None)],
)
@pytest.mark.slow
def test_a_scripted_policy_solves_its_example(example, episodes, tool_calls, cli):
    summary = json.loads(cli(*documented_command(example), "--no-mlflow", "--json").stdout)[
        "summary"
    ]
    assert (summary["episode_count"], summary["success_rate"]) == (episodes, 1)
    assert summary.get("mean_tool_calls") == tool_calls


@pytest.mark.slow
def test_reasoning_gym_is_evaluated():
    printed = python("reasoning_gym_task.py")
    assert "50 episodes of 50 tasks\n" in printed
    assert "Success means: score_answer >= 1" in printed


@pytest.mark.slow
def test_the_own_loop_logs_and_queries():
    printed = python("own_loop.py")
    assert "5 episodes of 5 tasks" in printed
    assert "[{'task': '17+25'}, {'task': '8+9'}, {'task': '58+67'}]" in printed
