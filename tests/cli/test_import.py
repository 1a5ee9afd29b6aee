import json
import logging
from pathlib import Path

import pytest

from rollbook.api.imports import import_runs
from tests.postgres import free_port
from tests.tracking.formats.common import FORMATS, LOG, collected, lines, stored_runs, write
from tests.tracking.publish.test_mlflow import all_runs, connect


@pytest.mark.slow
def test_the_command_reports_what_was_imported_and_what_failed(cli):
    write("old/log.csv", LOG)
    write("old/torn.jsonl", lines(collected(1), collected(2, 2.0)) + '{"seed": ')
    write("old/bad.jsonl", "{oops\n" + lines(collected(3)))
    done = cli("import", "old", "--no-mlflow", code=2)
    _, _, log, torn, _, *closing = done.stdout.splitlines()
    assert log.split()[1:] == ["log", "log", "-", "3", "0.375", "old/log.csv"]
    assert torn.split()[1:] == ["torn", "collector", "2", "-", "1.500", "old/torn.jsonl"]
    assert closing == ["Imported 2 runs with 2 episodes.", "Skipped 1 invalid record."]
    warning, error = done.stderr.splitlines()
    assert warning.startswith("Warning: old/torn.jsonl, line 3 ")
    assert error.startswith("Error: old/bad.jsonl, line 1 ")

    result = json.loads(cli("import", "old", "--skip-bad", "--dry-run", "--json").stdout)
    rows = [
        (run["label"], run["is_new"], run["summary"]["episode_count"]) for run in result["runs"]
    ]
    assert rows == [("bad", True, 1), ("log", False, 0), ("torn", False, 2)]
    assert (result["failures"], len(stored_runs())) == ([], 2)
    assert not Path(".rollbook/mlflow.db").exists()


@pytest.mark.slow
def test_imported_runs_are_in_mlflow_with_their_dates_and_nesting(monkeypatch, caplog):
    monkeypatch.setenv("ROLLBOOK_TRACES", "1")
    run = {"run_id": "abc", "label": "row", "kind": "import", "status": "finished"}
    header = {"format": 1, "run": run | {"checkpoint_step": 5}, "metrics": []}
    write("one.jsonl", lines({"run": header, "seed": 1, "total_reward": 2.0}))
    old, checkpoint = import_runs(FORMATS / "llm_monitor.json", "one.jsonl").runs
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    there = {run.info.run_name: run for run in all_runs(connect())}
    assert there["monitor"].info.run_id == old.run.mlflow_run_id
    assert there["monitor"].info.start_time == old.run.created_at.timestamp() * 1000
    assert there["monitor"].data.metrics["mean_total_reward"] == old.metrics["mean_total_reward"]
    assert there["row@5"].info.run_id == checkpoint.run.mlflow_run_id
    assert there["row@5"].data.tags["mlflow.parentRunId"] == there["row"].info.run_id


@pytest.mark.slow
def test_mlflow_being_down_is_one_warning(monkeypatch, caplog):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
    import_runs(*(write(f"{seed}.jsonl", lines(collected(seed))) for seed in range(2)))
    [warning] = caplog.messages
    assert warning.endswith("'rollbook sync' publishes them later")
    assert len(stored_runs()) == 2
