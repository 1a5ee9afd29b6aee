from fractions import Fraction
from itertools import product

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.power import TTestPower

from benchmarks import intervals
from rollbook.analysis.comparison import pairing, significance
from rollbook.analysis.comparison.pairing import task_means
from rollbook.analysis.comparison.significance import holm, size_needed

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def means(rows):
    """A row of samples, or one value, for each task."""
    rows = [np.atleast_1d(row).astype(float) for row in rows]
    return task_means(np.concatenate(rows), np.arange(len(rows)).repeat([len(r) for r in rows]))


def assert_same(found, reference):
    expected = (*reference.confidence_interval(), reference.pvalue)
    assert (found.low, found.high, found.p_value) == pytest.approx(expected)


def test_the_t_tests_are_scipys():
    before, after = np.random.default_rng(0).normal(size=(2, 12))
    paired = pairing.across_tasks(means(before), means(after), False)
    assert_same(paired, stats.ttest_rel(after, before))
    welch = stats.ttest_ind(3 * after[:7], before, equal_var=False)
    assert_same(pairing.unpaired(means(before), means(3 * after[:7]), False), welch)
    assert_same(pairing.on_these_tasks(means([before]), means([3 * after[:7]]), False), welch)


def test_mcnemar_is_exact_and_its_interval_agrees():
    for wins, losses in product(range(13), repeat=2):
        found = significance.mcnemar(np.repeat([1.0, -1.0, 0.0], [wins, losses, 20]))
        assert found.p_value == pytest.approx(mcnemar([[20, wins], [losses, 0]]).pvalue)
        assert (found.low <= 0 <= found.high) == (found.p_value >= 0.05)
        assert found.low < found.difference < found.high


@pytest.mark.parametrize(("win", "loss"), [(0.02, 0), (0.1, 0.02), (0.3, 0.3), (0.7, 0.1)])
def test_the_exact_coverage_of_flags_holds_when_few_pairs_differ(win, loss):
    chances = stats.multinomial(20, [win, loss, 1 - win - loss])
    covered = 0
    for counts in ([w, n, 20 - w - n] for w in range(21) for n in range(21 - w)):
        found = significance.mcnemar(np.repeat([1.0, -1.0, 0.0], counts))
        covered += chances.pmf(counts) * (found.low <= win - loss <= found.high)
    assert covered >= 0.95


@pytest.mark.parametrize("count", [2, 5, 6, 30])
def test_differences_alike_but_for_rounding_get_the_sign_test(count):
    before = np.random.default_rng(1).uniform(0, 10, count)
    found = pairing.across_tasks(means(before), means(before + 0.1), False)
    assert found.method == "sign"
    assert found.p_value == pytest.approx(stats.binomtest(count, count).pvalue)
    assert (found.difference, found.interval) == (pytest.approx(0.1), None)


def test_the_permutation_test_matches_an_enumeration():
    before, after = [[0] * 3, [1] * 2], [[2] * 3, [0.5] * 4]
    shuffles = [
        stats.permutation_test(
            (new, old), lambda a, b: np.mean(a) - np.mean(b), n_resamples=np.inf
        ).null_distribution
        for old, new in zip(before, after, strict=True)
    ]
    exact = np.mean(np.abs(np.add.outer(*shuffles)) >= 1.5 - 1e-9)
    found = pairing.on_these_tasks(means(before), means(after), False)
    assert found.method == "permutation"
    assert found.p_value == pytest.approx(exact, abs=0.01)


def test_holm_and_power_are_those_of_statsmodels():
    p_values = [0.04, 0.001, 0.03, 0.9, 0.012]
    assert holm([*p_values, None])[:-1] == pytest.approx(multipletests(p_values, method="holm")[1])
    for effect, alpha in product([0.05, 0.4, 1.5], [0.05, 0.005]):
        size = size_needed(effect, alpha)
        power = TTestPower().power
        assert power(effect, size - 1, alpha) < 0.8 <= power(effect, size, alpha)
    assert [size_needed(effect) for effect in (np.inf, 1e-9, 1e6)] == [6, None, 2]


def runs_of(values):
    """Two runs of the same tasks. A task's samples are often all equal, as are a run's tasks."""
    task = st.lists(values, min_size=2, max_size=4) | values.map(lambda value: [value] * 3)

    def two_runs(size):
        run = st.lists(task, min_size=size, max_size=size) | task.map(lambda one: [one] * size)
        return st.tuples(run, run)

    return st.integers(1, 10).flatmap(two_runs)


@st.composite
def noisy_runs(draw):
    """A gain of up to four standard errors, so that many p-values are close to 0.05."""
    rng = np.random.default_rng(draw(st.integers(0, 10_000)))
    shape = rng.integers(2, 12), rng.integers(2, 5)
    before, after = rng.normal(size=(2, *shape))
    after += rng.uniform(-4, 4) * np.sqrt(2 / before.size)
    if is_flag := draw(st.booleans()):
        return (before > 0, after > 0), is_flag
    scale = draw(st.sampled_from([1, 1e-200, 1e200]))
    return (before * scale, after * scale), is_flag


@pytest.mark.slow
@settings(max_examples=400)
@given(
    noisy_runs()
    | st.tuples(runs_of(st.booleans()), st.just(True))
    | st.tuples(runs_of(st.sampled_from([0.0, 0.1, 0.3, 0.1 + 0.2, 2.0])), st.just(False))
    | st.tuples(runs_of(st.floats(allow_nan=False, allow_infinity=False)), st.just(False))
)
@example((([[0, 1e-30], [0, 0]], [[0, 1e-30], [1e9, 1e9]]), False))  # an error lost to rounding
@example((([[0, 0]], [[1, 1]]), True))
@example((([[0, 0]] * 3, [[1, 1]] * 3), True))  # an exact test that contradicts the interval
def test_no_input_gives_a_nan_or_an_interval_against_its_p_value(case):
    runs, is_flag = case
    before, after = (np.array([mean(task) for task in run]) for run in runs)
    largest = max(abs(float(value)) for run in runs for task in run for value in task)
    for test in (pairing.across_tasks, pairing.on_these_tasks, pairing.unpaired):
        found, swapped = (test(*map(means, order), is_flag) for order in (runs, runs[::-1]))
        assert all(number is None or np.isfinite(number) for number in found[1:5])
        assert found.p_value is None or 0 <= found.p_value <= 1
        if found.interval:
            assert found.low < found.high
            assert found.low <= found.difference <= found.high
            assert (found.low <= 0 <= found.high) == (found.p_value >= 0.05)
            assert swapped.interval == pytest.approx(
                (-found.high, -found.low), 1e-9, 1e-9 * largest
            )
        if not 1e-250 < largest < 1e250:
            continue

        # Giving no answer must not be a way to pass, where the arithmetic cannot overflow.
        assert found.difference == pytest.approx(mean(after - before), abs=1e-9 * largest)
        is_testable = len(before) > 1 or test is pairing.on_these_tasks
        assert (found.p_value is not None) == is_testable
        if found.method == "mcnemar" or (is_testable and varies(test, runs, largest)):
            assert found.interval


def mean(values):
    return float(sum(Fraction(float(value)) for value in values) / len(values))


def varies(test, runs, largest):
    """Whether the values that a test takes its variance from differ by more than rounding."""
    before, after = (np.array([mean(task) for task in run]) for run in runs)
    samples = {
        pairing.across_tasks: [after - before],
        pairing.on_these_tasks: [np.array(task, dtype=float) for run in runs for task in run],
        pairing.unpaired: [before, after],
    }
    return any(np.ptp(values) > 1e-6 * largest for values in samples[test])


@pytest.mark.parametrize("world", [intervals.rewards(2), intervals.flags(0.1, 0.3)])
@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.slow
def test_small_simulations(world, closed):
    """The limits are the benchmark's, widened by this size's Monte Carlo error."""
    rng = np.random.default_rng(0)
    most = 1 if world.is_flag else 0.98
    assert 0.915 <= intervals.summary_coverage(world, rng, 30, 8, 400)[0] <= most
    assert 0.915 <= intervals.difference_coverage(world, 0.2, closed, rng, 30, 8, 400)[0] <= most
    assert max(intervals.false_differences(world, closed, rng, 30, 8, 150)) <= 0.09
