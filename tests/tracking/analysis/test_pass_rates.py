from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import rollbook
from rollbook.analysis.comparison.arms import Arm, Extremes, Measure
from rollbook.analysis.comparison.pairing import pair_on
from rollbook.analysis.estimates import PassRate
from rollbook.errors import InputError
from rollbook.records.run import EnvTraits, Run
from tests.toys import record

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def run(tasks, label="run", **fields):
    """A text for each task, with 1 for a success, 0 for a failure and E for an error."""
    episodes = [
        {"task": f"t{task}"}
        | (
            {"error": "boom"}
            if mark == "E"
            else {"success": mark == "1", "total_reward": int(mark)}
        )
        for task, marks in enumerate(tasks)
        for mark in marks
    ]
    return record(episodes, label, **fields)


def by_counting(tasks, k, rule):
    """For each task with k samples: the share of all its sets of k that pass."""
    samples = ([mark == "1" for mark in marks] for marks in tasks)
    return [np.mean([rule(s) for s in combinations(own, k)]) for own in samples if len(own) >= k]


def columns_of(successes):
    """From a row of samples for each task, without the time that storing takes."""
    return SimpleNamespace(
        tasks=np.arange(len(successes)).repeat(successes.shape[1]).astype(object),
        success=successes.ravel().astype(float),
        train_step=np.full(successes.size, np.nan),
        unscored=np.zeros(successes.size, dtype=bool),
        ids=np.arange(successes.size),
        reward=None,
        score=None,
        outcomes={},
        failed_rescorings={},
        reviews={},
    )


def side_of(successes):
    return Arm(Run(label="run", kind="log"), "run", columns_of(successes))


@pytest.mark.parametrize("seed", range(3))
def test_the_estimates_equal_counting_every_set_of_samples(seed):
    rng = np.random.default_rng(seed)

    def tasks():
        chances = ([0.95 * (1 - p), 0.95 * p, 0.05] for p in rng.beta(0.7, 0.7, 12))
        return ["".join(rng.choice(list("01E"), 9, p=p)) for p in chances]

    old, new = tasks(), tasks()
    runs = run(old, "old"), run(new, "new")
    for k in range(1, 9):
        for metric, name, rule in [("pass_at_", "pass@", any), ("pass_hat_", "pass^", all)]:
            expected = np.mean(by_counting(old, k, rule))
            assert runs[0].metrics[f"{metric}{k}"] == pytest.approx(expected)
            if k in (3, 8):
                pairs = [by_counting(pair, k, rule) for pair in zip(old, new, strict=True)]
                gaps = [pair[1] - pair[0] for pair in pairs if len(pair) == 2]
                result = rollbook.compare(*runs, metric=f"{name}{k}")
                found = result.candidates[0].deciding
                assert (found.difference, found.tasks) == (pytest.approx(np.mean(gaps)), len(gaps))
                assert result.baseline.estimate[1:] == runs[0].summary.intervals[f"{metric}{k}"]


@pytest.mark.parametrize(
    ("tasks", "ks"),
    [
        (["1", "0"], []),
        (["10", "0", "1"], []),
        (["100", "011", "1"], [1, 2, 3]),
        (["10" * 20] * 2, [1, 2, 3, 4, 5, 6, 7, 8, 16, 32]),
        (["EE", "EE"], [1, 2]),
    ],
)
def test_k_goes_up_to_the_samples_that_most_tasks_have(tasks, ks):
    names = [name for name in run(tasks).metrics if name.startswith("pass_")]
    assert names == [f"pass_{kind}_{k}" for k in ks for kind in ("at", "hat")]


def test_thousands_of_samples_do_not_overflow():
    samples = side_of(np.arange(5000)[None] < 3).samples
    expected = stats.hypergeom.sf(0, 5000, 3, 4096)
    assert samples.estimate(PassRate(4096, False)).value == pytest.approx(expected)


def test_the_ends_have_the_intervals_of_the_rates_that_they_are():
    summary = run(["1100", "0000", "1111", "1000", "0000", "1110"] * 3).summary
    assert summary.intervals["pass_at_1"] == pytest.approx(summary.intervals["success_rate"])
    for name, hits in [("pass_at_4", 12), ("pass_hat_4", 3)]:
        assert summary.intervals[name] == pytest.approx(stats.binomtest(hits, 18).proportion_ci())


def test_tasks_with_too_few_samples_are_left_out_and_counted():
    old, new = run(["1100"] * 5, "old"), run(["1100", "1111", "1EEE", "110", "1"], "new")
    assert "1 task from k = 2, 2 tasks from k = 4." in repr(new)
    assert new.metrics["pass_hat_4"] == pytest.approx(1 / 3)
    assert "pass@4 in 3, pass^4 in 3." in repr(rollbook.compare(old, new))
    warning = "new: pass^4 leaves out 2 tasks with fewer than 4 samples."
    assert warning in rollbook.compare(old, new, metric="pass^4").warnings


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("pass@8", "new have at most 2 samples; use pass@2, or evaluate with --samples 8"),
        ("pass@0", "no 'pass@0'; use total_reward, success, pass@2, pass\\^2"),
    ],
)
def test_a_k_that_a_run_cannot_give_is_refused(metric, message):
    with pytest.raises(InputError, match=message):
        rollbook.compare(run(["10" * 4] * 3), run(["10"] * 3, "new"), metric=metric)


def test_a_policy_that_lost_its_variety_is_better_on_one_and_worse_on_the_other():
    old, new = run(["1000"] * 40, "old"), run(["1111", "0000"] * 20, "new")
    result = rollbook.compare(old, new, metric="pass_at_4")
    assert result.headlines[0].startswith("new is worse than old on pass@4: -0.500 over 40 paired")
    [other] = result.as_dict()["other_comparisons"]
    assert (other["metric"], other["verdict"]) == ("pass^4", "better")


def test_one_value_a_task_is_no_certainty_on_a_closed_set():
    traits = EnvTraits(closed_tasks=["t0", "t1"])
    runs = (run([marks] * 2, env_traits=traits) for marks in ("1" + "0" * 19, "11" + "0" * 18))
    result = rollbook.compare(*runs, metric="pass@4")
    found = result.candidates[0].deciding
    assert (found.verdict, found.on_these_tasks) == ("not_distinguishable", None)
    assert "pass@4 has one value per task" in repr(result)


def test_a_training_does_not_mix_the_samples_of_different_steps():
    episodes = [{"task": "a", "train_step": step, "success": step == 1} for step in (0, 0, 1, 1)]
    metrics = record(episodes, kind="train").metrics
    assert (metrics["pass_at_2"], metrics["pass_hat_2"]) == (0.5, 0.5)
    assert "pass_at_3" not in metrics


@pytest.mark.slow
@pytest.mark.parametrize("rate", [PassRate(4, False), PassRate(4, True), PassRate(2, False)])
@pytest.mark.parametrize("shape", [(0.3, 0.7), (0.2, 5), (20, 20)])
@pytest.mark.parametrize(("tasks", "samples"), [(10, 4), (40, 16)])
def test_intervals_cover_and_equal_policies_are_not_told_apart(rate, shape, tasks, samples):
    """The limits are 92% and 6%, widened by this size's Monte Carlo error."""
    rng, (a, b) = np.random.default_rng(0), shape
    measure = Measure(rate.name, True, False, rate)

    def true_value(scale):
        chances = scale * stats.beta.ppf((np.arange(4000) + 0.5) / 4000, a, b)
        return np.mean(chances**rate.k if rate.needs_all else 1 - (1 - chances) ** rate.k)

    truth, loss, results = true_value(1), true_value(0.8) - true_value(1), []
    for _ in range(200):
        chances = rng.beta(a, b, (tasks, 1))
        old, same, worse = (
            side_of(rng.random((tasks, samples)) < scale * chances) for scale in (1, 1, 0.8)
        )
        _, low, high = old.estimate(measure, 0.0)
        gap = pair_on(old, worse, Extremes(measure), (0, 0)).test(True).interval or (-1, 1)
        p_value = pair_on(old, same, Extremes(measure), (0, 0)).test(True).p_value
        results.append((low <= truth <= high, gap[0] <= loss <= gap[1], p_value >= 0.05))
    assert np.mean(results, axis=0).min() >= 0.9
