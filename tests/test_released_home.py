"""A home that a release wrote, saved by tests/data/homes/make.py."""

import json
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import rollbook
from rollbook.settings import Home
from rollbook.store.database import Store
from tests.conftest import ROOT


@pytest.fixture(autouse=True, params=["68ea3eb", "3bc011c"])
def _released_home(_own_directory, request):
    with tarfile.open(ROOT / f"tests/data/homes/{request.param}.tar.xz") as archive:
        archive.extractall(filter="data")


def lines(text):
    return [json.dumps(json.loads(line), sort_keys=True) for line in text.splitlines()]


@pytest.mark.parametrize("is_upgraded", [False, True])
@pytest.mark.slow
def test_every_run_reads_as_it_did(call, is_upgraded):
    if is_upgraded:
        Store(Home.locate(), write=True).close()
    expected = json.loads(Path("expected.json").read_text())
    assert [run["run_id"] for run in json.loads(call("runs", "--json").stdout)] == list(expected)
    for run_id, before in expected.items():
        summary = json.loads(call("show", run_id, "--json").stdout)["summary"]
        before["summary"].pop("success_rate_with_errors")
        assert {name: summary[name] for name in before["summary"]} == before["summary"]
        assert lines(call("export", run_id).stdout) == lines(before["export"])


@pytest.mark.parametrize("_released_home", ["3bc011c"], indirect=True)
def test_every_view_has_the_rows_that_it_had():
    for view, rows in json.loads(Path("views.json").read_text()).items():
        assert rows or view == "outcomes"
        assert sorted(map(repr, rollbook.query(f"SELECT * FROM {view}"))) == sorted(map(repr, rows))


@pytest.mark.parametrize("_released_home", ["3bc011c"], indirect=True)  # the first to keep a hash
def test_an_imported_file_is_still_recognised():
    [known] = rollbook.import_runs("lines.jsonl", mlflow=False).runs
    assert (known.is_new, known.run.label) == (False, "imported")


@pytest.mark.slow
@pytest.mark.parametrize("label", ["function", "command", "object"])
def test_an_interrupted_run_resumes(cli, label):
    seeds = f"SELECT seed, total_reward FROM episodes WHERE label = '{label}' ORDER BY seed"
    assert len(rollbook.query(seeds)) < 6
    if label == "object":
        subprocess.run([sys.executable, "script.py", "resume"], check=True)
    else:
        cli("resume", label, "--no-mlflow")
    answer = 0 if label == "object" else 1
    assert [tuple(row.values()) for row in rollbook.query(seeds)] == [
        (seed, seed % 2 == answer) for seed in range(6)
    ]
