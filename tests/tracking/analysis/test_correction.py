"""A quick, seeded version of `benchmarks.judge_correction`, and the estimator's exact cases."""

import numpy as np
import pytest

from benchmarks.judge_correction import called_different, coverage, judged_run
from rollbook.analysis.correction import corrected_curve, corrected_rate, labels_to_halve
from rollbook.records.frame import NO_VERDICT, Review


@pytest.mark.parametrize("shape", [(500, 1), (50, 4)])
@pytest.mark.parametrize(("rate", "accuracy"), [(0.02, 0.8), (0.1, 0.9), (0.3, 0.97)])
def test_the_interval_covers_the_truth(rate, accuracy, shape):
    covered, _, worth = coverage(np.random.default_rng(0), 200, rate, accuracy, shape, 50)
    assert covered >= 0.93
    assert worth > (2 if (rate, shape) == (0.3, (500, 1)) else 0.9)


def test_equal_runs_are_seldom_called_different_and_unequal_ones_mostly_are():
    rng = np.random.default_rng(0)
    corrected, by_judge = called_different(rng, 150, 0.3, (300, 1), 50)
    assert (corrected <= 0.06, by_judge > 0.9) == (True, True)
    assert called_different(rng, 30, 0.1, (300, 1), 100, gain=0.3)[0] > 0.9


def test_each_answer_of_the_judge_is_weighted_by_its_share():
    answers = np.repeat([0, NO_VERDICT, 1, np.nan], [70, 10, 20, 50])
    labels = np.full(150, np.nan)
    labels[:10], labels[70:72], labels[80:84] = [1] + [0] * 9, [1, 1], [1, 0, 1, 1]
    found = corrected_rate(Review(answers, labels), np.arange(150))
    assert found.value == pytest.approx(0.7 * 0.1 + 0.1 * 1 + 0.2 * 0.75)


def test_the_interval_holds_whatever_was_skipped():
    rng = np.random.default_rng(0)
    for _ in range(30):
        review, tasks = judged_run(rng, np.full(300, 0.3), 1, (0.2, 0.2), 60)
        whole = corrected_rate(review, tasks)
        is_skipped = (review.labels == rng.integers(2)) & (rng.random(300) < rng.random())
        labels = np.where(is_skipped, NO_VERDICT, review.labels)
        _, low, high = corrected_rate(Review(review.answers, labels), tasks)
        assert low <= whole.low + 0.01
        assert high >= whole.high - 0.01


def test_a_curve_follows_a_judge_whose_errors_change_during_the_training():
    rng, steps = np.random.default_rng(0), np.repeat(np.arange(20.0), 100)
    covered = []
    for _ in range(20):
        truth = rng.random(2000) < np.where(steps < 10, 0.05, 0.5)
        answers = truth & (rng.random(2000) < np.where(steps < 10, 1, 0.5))  # it learns to hide
        labels = np.where(rng.permutation(2000) < 120, truth, np.nan)
        curve = corrected_curve(Review(1.0 * answers, labels), np.arange(2000), steps)
        for step in range(20):
            _, low, high = curve(np.flatnonzero(steps == step))
            covered.append(low <= (0.05 if step < 10 else 0.5) <= high)
    assert np.mean(covered) >= 0.93


def test_the_promised_number_of_labels_halves_the_interval():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(30):
        full, tasks = judged_run(rng, np.full(5000, 0.3), 1, (0.1, 0.1), 5000)

        def with_labels(count, full=full, tasks=tasks):
            labels = np.where(tasks < count, full.labels, np.nan)
            return corrected_rate(Review(full.answers, labels), tasks)

        before = with_labels(60)
        after = with_labels(60 + labels_to_halve(before, 60, full.answers, tasks))
        ratios.append((after.high - after.low) / (before.high - before.low))
    assert 0.45 < np.mean(ratios) < 0.55
    assert labels_to_halve(before, 60, full.answers[:150], tasks[:150]) is None
