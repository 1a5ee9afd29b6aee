import math

import numpy as np
import pytest
from scipy import optimize, stats

from collider_lab import physics
from collider_lab.lab import Spectrum, record, spin_probabilities
from collider_lab.physics import Particle
from tests.collider_lab import experiments


def test_asimov_formula_by_hand():
    one_bin = math.sqrt(2 * (30 * math.log(1.5) - 10))
    both = physics.asimov_significance(np.array([10.0, 10.0]), np.array([20.0, 20.0]))
    assert both == pytest.approx(math.hypot(one_bin, one_bin))


def test_counts_are_poisson():
    counts = record(None, "dijet", 13, 10, np.random.default_rng(0))
    expected = physics.background("dijet", 13, 10)[:, None] / physics.ANGLE_BINS
    assert ((counts - expected) ** 2 / expected).mean() == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("channel", "mass"), [("dijet", 200), ("four_lepton", 900)])
def test_null_significance_follows_the_half_chi_square_law(channel, mass):
    sigmas = experiments.null_significances(range(400), channel, mass)
    assert (sigmas == 0).mean() == pytest.approx(0.5, abs=0.08)
    assert stats.kstest(sigmas[sigmas > 0] ** 2, stats.chi2(1).cdf).pvalue > 0.001
    assert sigmas.max() < 5


@pytest.mark.parametrize("scenario", ["light", "heavy"])
def test_significance_and_pulls_match_theory(scenario):
    ratios, pulls = experiments.signal_fits(range(150), scenario, "medium")
    assert np.median(ratios) == pytest.approx(1, abs=0.15)
    assert pulls.mean() == pytest.approx(0, abs=0.25)
    assert pulls.std() == pytest.approx(1, abs=0.2)


def test_the_fit_agrees_with_a_general_optimiser():
    particle = Particle(700, "dimuon", 0, 4)
    counts = record(particle, "dimuon", 13, 40, np.random.default_rng(1)).sum(axis=1)
    x = physics.LOG_MASSES

    def cost(point):
        level, slope, events, mass = [*point, 0, 700][:4]
        bump = stats.norm.pdf(x, math.log(mass), 0.025) * physics.BIN_WIDTH
        return -stats.poisson.logpmf(counts, np.exp(level + slope * (x - 5)) + events * bump).sum()

    null = optimize.minimize(cost, [7, -2], method="Nelder-Mead")
    best = optimize.minimize(cost, [*null.x, 80, 700], method="Nelder-Mead")
    fit = Spectrum(counts, 0.025).fit_near(690)
    assert fit.mass_gev == pytest.approx(best.x[3], abs=0.1)
    assert fit.significance == pytest.approx(math.sqrt(2 * (null.fun - best.fun)), abs=1e-3)


def test_the_sparsest_histograms_can_be_fitted_anywhere():
    for seed in range(100):
        data = experiments.spectrum(None, "four_lepton", 7, 1, np.random.default_rng(seed))
        for mass in [100, 1600, *(found.mass_gev for found in data.scan())]:
            fit = data.fit_near(mass)
            assert 0 <= fit.significance < 5
            assert fit.mass_error_gev is None or 0 < fit.mass_error_gev < math.inf


@pytest.mark.parametrize("spin", [0, 1, 2])
def test_spin_power_grows_with_the_signal(spin):
    particle = Particle(300, "dimuon", spin, 10)

    def chance(luminosity, seed):
        counts = record(particle, "dimuon", 13, luminosity, np.random.default_rng(seed))
        return spin_probabilities(counts, Spectrum(counts.sum(axis=1), 0.025).fit_at(300))[spin]

    few, many = (np.mean([chance(fb, seed) for seed in range(40)]) for fb in (5, 90))
    assert 1 / 3 < few < 0.8
    assert many > 0.9


def test_a_faint_excess_on_a_large_background_is_not_rounded_to_zero():
    background = physics.background("dijet", 13, 60)
    signal = physics.signal(200, "dijet", 13, 10)
    fit = Spectrum(background + signal, 0.035).fit_at(200)
    assert fit.significance == pytest.approx(physics.asimov_significance(signal, background), 0.15)
