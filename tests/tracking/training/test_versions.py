"""`track` on older versions of TRL, and when something in it goes wrong."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import rollbook
from rollbook.store.database import StoreError
from tests.conftest import ROOT
from tests.tracking.training.trainers import by_step, logged, make_trainer, prompts

pytestmark = pytest.mark.slow
OLDEST = "0.24.0"
MADE = {path.name.removeprefix("trl-") for path in ROOT.glob(".venv/trl-*")}


@pytest.mark.parametrize("version", sorted(MADE | {OLDEST}))
def test_a_training_is_tracked_and_not_changed(version):
    python = ROOT / f".venv/trl-{version}/bin/python"
    assert python.exists(), f"run: make .venv/trl-{version}/.installed"
    script = Path(__file__).with_name("old_trl.py")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run([python, "-P", script], env=offline, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "not recorded" not in done.stderr, done.stderr
    result = json.loads(Path("result.json").read_text())
    assert result["version"] == version
    assert result["tracked"] == result["untracked"]
    assert list(by_step("AVG(total_reward)").values()) == pytest.approx(result["tracked"], abs=1e-6)
    assert set(by_step("COUNT(DISTINCT group_id)").values()) == {2}
    checkpoints = rollbook.query(
        "SELECT r.checkpoint_step, COUNT(*), COUNT(DISTINCT task) FROM episodes JOIN runs r "
        "USING (run_id) WHERE r.checkpoint_step IS NOT NULL GROUP BY 1"
    )
    assert [tuple(row.values()) for row in checkpoints] == [(0, 5, 5), (2, 5, 5), (3, 5, 5)]


def test_a_version_or_trainer_that_cannot_be_followed_is_refused_at_once(monkeypatch):
    trainer = make_trainer()
    with monkeypatch.context() as patch:
        patch.setattr("trl.__version__", "0.23.1")
        with pytest.raises(rollbook.InputError, match=r"TRL 0\.24 or newer, not 0\.23\.1"):
            rollbook.track(trainer)
    del trainer.reward_func_names
    with pytest.raises(rollbook.InputError, match="reward_func_names"):
        rollbook.track(trainer)


@pytest.mark.parametrize(
    "part",
    [
        "rollbook.training.trl.tracker.as_episodes",
        "rollbook.training.active.ActiveTraining._own_metrics",
        "rollbook.training.active.ActiveTraining.log_checkpoint",
    ],
)
def test_a_fault_of_ours_warns_once_and_training_goes_on(part, monkeypatch, caplog):
    monkeypatch.setattr(part, lambda *_: 1 / 0)
    trainer = make_trainer(max_steps=2)
    rollbook.track(trainer, held_out=prompts([100]), mlflow=False)
    trainer.train()
    assert list(logged(trainer)) == [1, 2]
    assert caplog.text.count("ZeroDivisionError") == 1


def test_a_store_that_cannot_be_written_stops_the_training(monkeypatch):
    def refuse(*_):
        raise StoreError("the disk is full")

    monkeypatch.setattr("rollbook.runs.writer.RunWriter.add", refuse)
    trainer = make_trainer()
    rollbook.track(trainer, mlflow=False)
    with pytest.raises(StoreError):
        trainer.train()
