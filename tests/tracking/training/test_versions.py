"""`track` on older versions of TRL, and when something in it goes wrong."""

import json
from pathlib import Path
from statistics import fmean

import pytest

import rollbook
from rollbook.api.runs import show_run
from rollbook.store.database import StoreError
from tests.conftest import ROOT
from tests.tracking.training.trainers import by_step, logged, make_trainer, prompts, run_script

pytestmark = pytest.mark.slow
OLDEST = "0.24.0"
MADE = {path.name.removeprefix("trl-") for path in ROOT.glob(".venv/trl-*")}


@pytest.mark.parametrize("version", sorted(MADE | {OLDEST}))
def test_a_training_is_tracked_and_not_changed(version):
    stderr = run_script(f"trl-{version}", "old_trl.py")
    assert "not recorded" not in stderr, stderr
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

    # Every reward of RLOO's odd rows is None, which these versions train on as 0.
    rloo = list(show_run("rloo", "rloo-home").episodes())
    assert [each.advantage for each in rloo[-8:]] == pytest.approx(result["rloo"]["advantages"])
    unscored = [each for each in rloo if each.metadata["number"] % 2]
    assert {(each.total_reward, each.terms["even_only"]) for each in unscored} == {(0, None)}
    steps = [[each.total_reward for each in rloo if each.train_step == n] for n in (1, 2, 3)]
    assert list(map(fmean, steps)) == pytest.approx(result["rloo"]["rewards"], abs=1e-6)


def test_a_version_or_trainer_that_cannot_be_followed_is_refused_at_once(monkeypatch):
    trainer = make_trainer()
    with monkeypatch.context() as patch:
        patch.setattr("trl.__version__", "0.23.1")
        with pytest.raises(rollbook.InputError, match=r"TRL 0\.24 or newer, not 0\.23\.1"):
            rollbook.track(trainer)
    with monkeypatch.context() as patch:
        patch.setattr("rollbook.training.trl.internals.transformers.__version__", "5.23.1")
        with pytest.raises(rollbook.InputError, match=r"Transformers 5\.24 or newer, not 5\.23"):
            rollbook.train(env="collider", model="tiny")
    del trainer.reward_func_names
    with pytest.raises(rollbook.InputError, match="reward_func_names"):
        rollbook.track(trainer)


@pytest.mark.parametrize(
    ("part", "lost"),
    [
        ("rollbook.training.trl.episodes.Converter.episode", ["evaluations", "rollouts"]),
        ("rollbook.training.active.ActiveTraining._own_metrics", ["metrics"]),
        ("rollbook.training.active.ActiveTraining.log_checkpoint", ["evaluations"]),
    ],
)
def test_a_fault_of_ours_warns_once_for_each_kind_and_training_goes_on(
    part, lost, monkeypatch, caplog
):
    monkeypatch.setattr(part, lambda *_: 1 / 0)
    trainer = make_trainer(max_steps=2)
    rollbook.track(trainer, held_out=prompts([100]), mlflow=False)
    trainer.train()
    assert list(logged(trainer)) == [1, 2]
    warned = [line.split()[1] for line in caplog.messages if "ZeroDivisionError" in line]
    assert warned == lost


def test_a_store_that_cannot_be_written_stops_the_training(monkeypatch):
    def refuse(*_):
        raise StoreError("the disk is full")

    monkeypatch.setattr("rollbook.runs.writer.RunWriter.add", refuse)
    trainer = make_trainer()
    rollbook.track(trainer, mlflow=False)
    with pytest.raises(StoreError):
        trainer.train()
