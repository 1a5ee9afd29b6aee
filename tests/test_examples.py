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


def test_the_own_policies_play_it(cli):
    command = shlex.split(Path("own_environment.py").read_text().splitlines()[2])[1:]
    cli(*command, "--no-mlflow", "--label", "bisect")
    cli(*command, "--no-mlflow", "--label", "hunch", "--policy", "own_policy:hunch")
    rows = json.loads(cli("compare", "hunch", "bisect", "--json").stdout)["comparisons"]
    success = next(row for row in rows if row["metric"] == "success")
    assert (success["candidate_mean"], success["verdict"]) == (1, "better")


def test_the_own_loop_logs_and_queries():
    printed = python("own_loop.py")
    assert "5 episodes of 5 tasks" in printed
    assert "[{'task': '17+25'}, {'task': '8+9'}, {'task': '58+67'}]" in printed
