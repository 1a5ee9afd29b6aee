import numpy as np
import pytest
from scipy import stats
from statsmodels.regression.linear_model import OLS

from rollbook.analysis import estimates


def test_a_mean_has_the_clustered_interval_of_statsmodels_longer_towards_its_tail():
    rng = np.random.default_rng(0)
    tasks = rng.integers(12, size=70)
    values = rng.normal(size=12)[tasks] + rng.normal(size=70)
    fit = OLS(values, np.ones(70)).fit(cov_type="cluster", cov_kwds={"groups": tasks}, use_t=True)
    with_a_gap = estimates.mean_estimate(np.append(values, np.nan), np.append(tasks, 99))
    assert with_a_gap[:2] == pytest.approx((fit.params[0], fit.conf_int()[0][0]))
    # At the upper end, Hall's transformation of the t statistic equals Student's quantile.
    residuals = np.bincount(tasks, values - values.mean())
    skew, t = stats.skew(residuals) / np.sqrt(12), (fit.params[0] - with_a_gap.high) / fit.bse[0]
    assert t + skew * t**2 / 3 + skew**2 * t**3 / 27 + skew / 6 == pytest.approx(
        stats.t.ppf(0.025, 11)
    )


@pytest.mark.parametrize(("draw", "truth"), [("lognormal", np.exp(0.5)), ("normal", 0.0)])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_mean_of_30_tasks_is_covered_whatever_the_skew(draw, truth, sign):
    samples = sign * getattr(np.random.default_rng(0), draw)(size=(2000, 30))
    found = [estimates.mean_estimate(values, np.arange(30)) for values in samples]
    assert 0.92 <= np.mean([low <= sign * truth <= high for _, low, high in found]) <= 0.97


def test_one_task_gives_no_interval_and_no_value_gives_no_mean():
    assert estimates.mean_estimate(np.array([1.0, 3.0]), np.zeros(2)) == (2, None, None)
    for estimate in (estimates.mean_estimate, estimates.rate_estimate):
        assert estimate(np.array([np.nan]), np.zeros(1)) == (None, None, None)


@pytest.mark.parametrize("hits", [0, 1, 7, 20])
@pytest.mark.parametrize("copies", [1, 5])
def test_a_rate_has_the_exact_interval_and_copies_add_nothing(hits, copies):
    flags = (np.arange(20) < hits).astype(float).repeat(copies)
    found = estimates.rate_estimate(flags, np.arange(20).repeat(copies))
    assert found == pytest.approx((hits / 20, *stats.binomtest(hits, 20).proportion_ci()))


def test_the_effective_size_lies_between_tasks_and_episodes():
    rng = np.random.default_rng(1)
    tasks = np.arange(30).repeat(8)
    flags = (rng.random(240) < rng.beta(1, 1, 30)[tasks]).astype(float)
    error = estimates.clustered_error(flags, tasks)
    assert 30 < estimates.effective_size(flags.mean(), *error, 240) < 120


def test_a_correlation_is_pearsons_or_missing():
    first, second = np.random.default_rng(2).normal(size=(2, 15))
    assert estimates.correlation(first, second) == pytest.approx(stats.pearsonr(first, second)[0])
    assert estimates.correlation(first, np.ones(15)) is None
    assert estimates.correlation(first[:1], second[:1]) is None
