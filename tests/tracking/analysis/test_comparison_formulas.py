from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.power import TTestPower

from benchmarks import intervals
from rollbook.analysis.comparison import evidence, formulas
from rollbook.analysis.comparison.power import holm, size_needed
from rollbook.analysis.comparison.tasks import task_means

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
    paired = evidence.across_tasks(means(before), means(after), False)
    assert_same(paired, stats.ttest_rel(after, before))
    welch = stats.ttest_ind(3 * after[:7], before, equal_var=False)
    assert_same(evidence.unpaired(means(before), means(3 * after[:7]), False), welch)
    assert_same(evidence.on_these_tasks(means([before]), means([3 * after[:7]]), False), welch)


def test_mcnemar_is_exact_and_its_interval_agrees():
    for wins, losses in product(range(13), repeat=2):
        found = formulas.mcnemar(np.repeat([1.0, -1.0, 0.0], [wins, losses, 20]))
        assert found.p_value == pytest.approx(mcnemar([[20, wins], [losses, 0]]).pvalue)
        assert (found.low <= 0 <= found.high) == (found.p_value >= 0.05)
        assert found.low < found.difference < found.high


@pytest.mark.parametrize(("win", "loss"), [(0.02, 0), (0.1, 0.02), (0.3, 0.3), (0.7, 0.1)])
def test_the_exact_coverage_of_flags_holds_when_few_pairs_differ(win, loss):
    chances = stats.multinomial(20, [win, loss, 1 - win - loss])
    covered = 0
    for counts in ([w, n, 20 - w - n] for w in range(21) for n in range(21 - w)):
        found = formulas.mcnemar(np.repeat([1.0, -1.0, 0.0], counts))
        covered += chances.pmf(counts) * (found.low <= win - loss <= found.high)
    assert covered >= 0.95


@pytest.mark.parametrize("count", [2, 5, 6, 30])
def test_differences_alike_but_for_rounding_get_the_sign_test(count):
    before = np.random.default_rng(1).uniform(0, 10, count)
    found = evidence.across_tasks(means(before), means(before + 0.1), False)
    assert found.method == "sign"
    assert found.p_value == pytest.approx(stats.binomtest(count, count).pvalue)
    assert (found.interval is None) == (count < 6)


def test_the_permutation_test_matches_an_enumeration():
    before, after = [[0] * 3, [1] * 2], [[2] * 3, [0.5] * 4]
    shuffles = [
        stats.permutation_test(
            (new, old), lambda a, b: np.mean(a) - np.mean(b), n_resamples=np.inf
        ).null_distribution
        for old, new in zip(before, after, strict=True)
    ]
    exact = np.mean(np.abs(np.add.outer(*shuffles)) >= 1.5 - 1e-9)
    found = evidence.on_these_tasks(means(before), means(after), False)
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


@given(st.data(), st.booleans(), st.integers(1, 8))
def test_no_input_gives_a_nan_or_an_interval_against_its_p_value(data, is_flag, tasks):
    number = st.floats(allow_nan=False, allow_infinity=False) | st.sampled_from([0.0, 0.1, 0.3])
    samples = st.lists(st.booleans() if is_flag else number, min_size=2, max_size=3)
    sides = [means([data.draw(samples) for _ in range(tasks)]) for _ in range(2)]
    for weigh in (evidence.across_tasks, evidence.on_these_tasks, evidence.unpaired):
        found = weigh(*sides, is_flag)
        assert all(figure is None or np.isfinite(figure) for figure in found[1:5])
        if found.interval:
            assert (found.low <= 0 <= found.high) == (found.p_value >= 0.05)


@pytest.mark.parametrize("world", [intervals.rewards(2), intervals.flags(0.1, 0.3)])
@pytest.mark.parametrize("closed", [False, True])
def test_small_simulations(world, closed):
    """The limits are the benchmark's, widened by this size's Monte Carlo error."""
    rng = np.random.default_rng(0)
    most = 1 if world.is_flag else 0.98
    assert 0.915 <= intervals.summary_coverage(world, rng, 30, 8, 400)[0] <= most
    assert 0.915 <= intervals.difference_coverage(world, 0.2, closed, rng, 30, 8, 400)[0] <= most
    assert max(intervals.false_differences(world, closed, rng, 30, 8, 150)) <= 0.09
