import json

import pytest
from xopen import xopen

import rollbook
from rollbook.api.export import export_run
from rollbook.publish.artifacts import write_artifacts
from rollbook.runs.results import summarize_run
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.runs import list_runs
from tests.toys import Counter, add_one


@pytest.fixture
def evaluated(home):
    return rollbook.evaluate(Counter, add_one, seeds=range(250), mlflow=False).run


def artifacts(folder):
    with Store(Home.locate()) as store:
        [run] = list_runs(store)
        folder.mkdir()
        write_artifacts(store, run, summarize_run(store, run), folder)
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.*")}


@pytest.mark.slow
def test_several_processes_write_the_same_bytes_as_one(evaluated, tmp_path, monkeypatch):
    def written(name):
        for form in ("jsonl", "chat"):
            export_run(evaluated.run_id, tmp_path / f"{name}.{form}", format=form)
        exports = [(tmp_path / f"{name}.{form}").read_bytes() for form in ("jsonl", "chat")]
        return exports, artifacts(tmp_path / name)

    alone = written("alone")
    monkeypatch.setattr("rollbook.store.parallel.FEWEST_EPISODES", 2)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr("rollbook.store.parallel.load_episodes", None)  # only the workers read
    assert written("several") == alone


def test_compressed_artifacts_hold_every_episode_once(evaluated, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("rollbook.publish.artifacts.LARGE_BYTES", 1000)
    monkeypatch.setattr("rollbook.publish.artifacts.PART_BYTES", 100_000)
    plain = artifacts(tmp_path / "plain")
    assert "ROLLBOOK_ARTIFACTS=compressed" in caplog.text

    monkeypatch.setenv("ROLLBOOK_ARTIFACTS", "compressed")
    files = artifacts(tmp_path / "small")
    parts = sorted(name for name in files if name.startswith("traces/"))
    assert len(parts) > 1
    joined = b""
    for name in parts:
        with xopen(tmp_path / "small" / name, "rb") as part:
            joined += part.read()
    assert joined == plain["traces/episodes.jsonl"]
    assert len(json.loads(files["episodes.json"])["data"]) == 100
    assert files.keys() - parts == {"run.json", "episodes.json", "reward_by_step.png"}
