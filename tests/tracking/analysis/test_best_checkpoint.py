"""Choosing a checkpoint, and naming it as RUN@best."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit

import rollbook
from rollbook.analysis.checkpoints import best_checkpoint
from rollbook.analysis.comparison.significance import across_runs, luck_of_best
from rollbook.records.run import Run
from rollbook.results.training import read_best_checkpoint
from tests.toys import record
from tests.trainings import add_checkpoint, add_training

SKILLS = {
    "equal": np.zeros(20),
    "one is better": np.r_[np.zeros(19), 0.4],
    "rising": np.linspace(-1, 0.5, 20),
}


def simulate(skills, trials, tasks=200):
    """For each trial: the errors of the plain maximum and of the estimate, whether the interval
    holds the chosen checkpoint's true rate, and whether the truly best is chosen or tied."""
    rng, names = np.random.default_rng(0), np.arange(tasks).astype(str).astype(object)
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    truth = expit(skills[:, None] + 1.2 * nodes) @ weights / weights.sum()
    runs = [Run(label="a", kind="checkpoint", checkpoint_step=at) for at in range(len(skills))]
    for _ in range(trials):
        chances = expit(skills[:, None] + rng.normal(0, 1.2, tasks))
        frames = [
            SimpleNamespace(tasks=names, success=row * 1.0, unscored=np.zeros(tasks, bool))
            for row in rng.random(chances.shape) < chances
        ]
        best = best_checkpoint(list(zip(runs, frames, strict=True)))
        true = truth[best.step]
        is_kept = skills.argmax() in (best.step, *best.tied)
        yield best.observed - true, best.estimate - true, best.low <= true <= best.high, is_kept


@pytest.mark.parametrize("shape", SKILLS)
def test_the_estimate_is_free_of_the_luck_of_being_chosen(shape):
    plain, bias, coverage, kept = np.mean(list(simulate(SKILLS[shape], 150)), axis=0)
    assert plain > 0.02
    assert abs(bias) < 0.01
    assert min(coverage, kept) > 0.92


def solving(count, tasks=range(40), **fields):
    return [{"task": n, "total_reward": n < count, "success": n < count} | fields for n in tasks]


def test_a_lucky_best_checkpoint_is_not_called_better(store):
    training = add_training(store)
    for step, count in enumerate((10, 11, 17, 12, 9)):
        add_checkpoint(store, training, step, solving(count))
    named, picked = (rollbook.compare("grpo@0", name) for name in ("grpo@2", "grpo@best"))
    [named], [picked] = named.candidates, picked.candidates
    assert (named.deciding.verdict, named.deciding.p_adjusted) == (
        "better",
        pytest.approx(2 / 2**7),
    )
    assert picked.deciding.verdict == "not_distinguishable"
    assert picked.deciding.p_adjusted == pytest.approx(5 * 2 / 2**7)
    assert not any(
        "--across-runs" in one for one in rollbook.compare("grpo@0", "grpo@best").warnings
    )
    for name, is_tied in (("grpo@2", False), ("grpo@best", True)):
        cells = {cell.label: cell for cell in rollbook.leaderboard("grpo@0", name).cells}
        assert cells["grpo@0"].tied_with_best is is_tied


def test_every_command_takes_the_best_checkpoint(store, call):
    training = add_training(store)
    runs = [add_checkpoint(store, training, s, solving(n)) for s, n in enumerate((4, 30, 29, 10))]
    best = read_best_checkpoint(store, training)
    assert (best.step, best.tied, best.observed, best.metric) == (1, [2], 0.75, "success")
    assert best.low < 0.725 < best.estimate <= 0.75 < best.high
    for name in ("grpo@best", f"{training.run_id}@best", "latest@best"):
        shown = call("show", name, "--json")
        assert json.loads(shown.stdout)["run_id"] == runs[1].run_id
        assert "step 1" in shown.stderr
        assert "Tied with it: 2." in shown.stderr
    assert {row.run_id for row in rollbook.episodes("grpo@best").rows} == {runs[1].run_id}
    assert runs[1].run_id in call("export", "grpo@best").stdout
    assert runs[1].run_id in call("compare", "grpo@0", "grpo@best", "--json").stdout
    call("tag", "grpo@best", "ship=yes", "--no-mlflow")
    assert [
        one["run_id"] for one in json.loads(call("runs", "--tag", "ship=yes", "--json").stdout)
    ] == [runs[1].run_id]


def test_across_runs_each_training_has_its_own_best(store):
    for counts in ((30, 10), (10, 20)):
        training = add_training(store, env="sums")
        for step, count in enumerate(counts):
            add_checkpoint(store, training, step, solving(count))
    [cell] = rollbook.leaderboard("grpo@best", across_runs=True).as_dict()["cells"]
    assert (cell["label"], cell["mean"]) == ("grpo@best", 25 / 40)


def test_the_luck_of_several_trainings_is_no_gain_across_runs(store):
    rng = np.random.default_rng(3)

    def coin_flips():
        return [{"task": n, "total_reward": int(rng.random() < 0.5)} for n in range(60)]

    for _ in range(6):
        record(coin_flips(), "base", env="sums")
        training = add_training(store, env="sums")
        for step in range(10):
            add_checkpoint(store, training, step, coin_flips())
    found = rollbook.compare("base", "grpo@best", across_runs=True).candidates[0].deciding
    assert found.p_value < 0.05
    assert found.verdict == "not_distinguishable"
    cells = rollbook.leaderboard("base", "grpo@best", across_runs=True).cells
    assert [cell.tied_with_best for cell in cells] == [True, True]


def test_a_real_gain_of_several_trainings_is_found_across_runs(store):
    rng = np.random.default_rng(1)
    for label, rates in [("flat", [0.3] * 5), ("rising", [0.3, 0.5, 0.7, 0.8, 0.8])] * 3:
        training = add_training(store, label=label, env="sums")
        for step, rate in enumerate(rates):
            rewards = [{"task": n, "total_reward": int(rng.random() < rate)} for n in range(100)]
            add_checkpoint(store, training, step, rewards)
    for names, verdict in ((("flat", "rising"), "better"), (("rising", "flat"), "worse")):
        found = rollbook.compare(*(f"{name}@best" for name in names), across_runs=True)
        assert found.candidates[0].deciding.verdict == verdict
        assert not any("different steps" in warning for warning in found.warnings)


@pytest.mark.parametrize(("runs", "checkpoints"), [(3, 5), (10, 20), (30, 2)])
def test_equal_recipes_are_seldom_told_apart_once_their_luck_is_taken_off(runs, checkpoints):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(400):
        base, *flips = (rng.random((1 + checkpoints, runs, 60)) < 0.5) * 1.0
        best = np.array(flips)[np.mean(flips, axis=2).argmax(axis=0), np.arange(runs)]
        found = across_runs(best - luck_of_best(best, [checkpoints] * runs), base)
        alarms += found.difference > 0 and found.p_value < 0.05
    assert alarms / 400 <= 0.025 + 0.015  # one tail, and two standard errors


def test_a_checkpoint_gains_nothing_by_errors_or_easier_tasks(store):
    training = add_training(store)
    rewards = [{"task": n, "total_reward": -1 - n % 2} for n in range(40)]
    add_checkpoint(store, training, 0, rewards)
    add_checkpoint(store, training, 1, [*rewards[:9], *solving(0, range(9, 40), error="down")])
    add_checkpoint(store, training, 2, [{"task": n, "total_reward": -1.6} for n in range(30)])
    best = read_best_checkpoint(store, training)
    assert (best.step, best.metric, best.task_count) == (0, "total_reward", 30)


@pytest.mark.parametrize("path", ["weights/5", "./five", "a/b/five"])
def test_it_says_when_the_weights_are_gone(call, path):
    Path(path).mkdir(parents=True)
    Path(path, "model.safetensors").touch()
    record(solving(4), "sft", checkpoint_step=0, policy="hf:someone/base")
    record(solving(30), "sft", checkpoint_step=5, policy=f"hf:{path}")
    assert "gone" not in call("show", "sft@best").stderr
    shutil.rmtree(path)
    assert f"Its weights are gone from {Path(path)}." in call("show", "sft@best").stderr


def test_what_cannot_be_chosen_is_refused(call):
    record(solving(3), "plain")
    assert "no evaluated checkpoints" in call("show", "plain@best", code=2).stderr
    record(solving(3), "plain@best")
    assert "plain@best (log" in call("show", "plain@best").stdout
    record(solving(4), "smoke", checkpoint_step=0)
    record(solving(3, range(3)), "smoke", checkpoint_step=5)
    assert "share only 3 tasks" in call("show", "smoke@best", code=2).stderr
    for step, rule in enumerate(("a>=1", "b>=1")):
        record(solving(4), "ruled", checkpoint_step=step, params={"success": rule})
    assert "success means a >= 1 in one" in call("show", "ruled@best", code=2).stderr


def test_it_says_when_not_every_task_was_held_out(store, call):
    training = add_training(store)
    for step, solved in enumerate((4, 30)):
        add_checkpoint(store, training, step, solving(solved), held_out=False)
    shown = call("show", "grpo@best")
    assert "Not all its tasks were held out" in shown.stderr
    assert "some or all were also trained on" in shown.stdout
