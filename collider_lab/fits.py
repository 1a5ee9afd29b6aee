"""Binned Poisson likelihood fits of a power-law background and a Gaussian peak."""

import math
from typing import NamedTuple

import numpy as np

from collider_lab.physics import BIN_WIDTH, LOG_MASSES, SPIN_SHAPES, Array, by_angle, peak

MAX_CANDIDATES = 3
CANDIDATE_SIGMA = 2.0
# The scan's first look understates an excess that has pulled the background fit up.
_PROMISING_SIGMA = 1.7
_LOCATABLE_SIGMA = 1.0
_MAX_DRIFT_WIDTHS = 3
_MAX_ITERATIONS = 50
_STEP_SHARES = tuple(0.5**halvings for halvings in range(12))
_TOLERANCE = 1e-6
_OFFSETS = LOG_MASSES - LOG_MASSES[0]
# The parameters are level, slope, events and log mass. A fit frees the first two, three or four.
_EVENTS, _LOG_MASS = 2, 3


class Fit(NamedTuple):
    mass_gev: float
    mass_error_gev: float | None
    """None if the mass was held fixed."""
    significance: float
    """Local, by Wilks' theorem: the root of twice the log-likelihood ratio, 0 for a deficit."""
    signal: Array
    background: Array


class _Model(NamedTuple):
    parameters: Array
    shape: Array
    background: Array
    expected: Array
    log_likelihood: float


class Spectrum:
    """A mass histogram, with the background-only fit that any peak is compared with."""

    def __init__(self, counts: Array, resolution: float) -> None:
        self._counts, self._resolution = counts, resolution
        slope = -counts.sum() / (counts @ _OFFSETS)  # exact for an untruncated exponential
        level = math.log(counts.sum() / np.exp(slope * _OFFSETS).sum())
        self._null = self._maximise(self._model(np.array([level, slope, 0, 0])), free=2)

    def scan(self) -> list[Fit]:
        """The strongest excesses, best first: found by Rao's score test, then fitted."""
        half = math.ceil(4 * self._resolution / BIN_WIDTH)
        kernel = np.exp(-0.5 * (np.arange(-half, half + 1) * BIN_WIDTH / self._resolution) ** 2)
        background = self._null.background
        scores = np.convolve(self._counts / background - 1, kernel, "same") / np.sqrt(
            np.convolve(1 / background, kernel**2, "same")
        )
        inner = scores[1:-1]
        is_top = (inner > scores[:-2]) & (inner >= scores[2:]) & (inner > _PROMISING_SIGMA)
        tops = sorted(np.flatnonzero(is_top) + 1, key=lambda index: -scores[index])
        fits = [self.fit_at(math.exp(LOG_MASSES[index])) for index in tops[:MAX_CANDIDATES]]
        excesses = [fit for fit in fits if fit.significance >= CANDIDATE_SIGMA]
        return sorted(excesses, key=lambda fit: -fit.significance)

    def fit_at(self, mass_gev: float) -> Fit:
        """Fit a peak at exactly this mass."""
        return self._summary(self._peak_at(mass_gev))

    def fit_near(self, mass_gev: float) -> Fit:
        """Fit the mass too, unless the excess is too faint to locate."""
        model = self._peak_at(mass_gev)
        if (fixed := self._summary(model)).significance < _LOCATABLE_SIGMA:
            return fixed
        model = self._maximise(model, free=4)
        _, information = self._derivatives(model, free=4)
        return self._summary(model, math.sqrt(np.linalg.inv(information)[_LOG_MASS, _LOG_MASS]))

    def _peak_at(self, mass_gev: float) -> _Model:
        model = self._model(np.array([*self._null.parameters[:_EVENTS], 0, math.log(mass_gev)]))
        is_excess = model.shape @ (self._counts / model.expected - 1) > 0
        return self._maximise(model, free=3) if is_excess else model

    def _maximise(self, model: _Model, free: int) -> _Model:
        """Fisher scoring, with each step halved until it is in bounds and improves the fit."""
        anchor, drift = model.parameters[_LOG_MASS], _MAX_DRIFT_WIDTHS * self._resolution
        step = np.zeros(4)
        for _ in range(_MAX_ITERATIONS):
            gradient, information = self._derivatives(model, free)
            step[:free] = np.linalg.solve(information, gradient)
            if gradient @ step[:free] < _TOLERANCE:
                break
            for share in _STEP_SHARES:
                moved = model.parameters + share * step
                if moved[_EVENTS] < 0 or abs(moved[_LOG_MASS] - anchor) > drift:
                    continue
                if (trial := self._model(moved)).log_likelihood > model.log_likelihood:
                    model = trial
                    break
            else:
                break
        return model

    def _model(self, parameters: Array) -> _Model:
        level, slope, events, log_mass = parameters.tolist()
        shape, background = peak(log_mass, self._resolution), np.exp(level + slope * _OFFSETS)
        expected = background + events * shape
        log_likelihood = float(self._counts @ np.log(expected) - expected.sum())
        return _Model(parameters, shape, background, expected, log_likelihood)

    def _derivatives(self, model: _Model, free: int) -> tuple[Array, Array]:
        """The log-likelihood's gradient, and the Fisher information."""
        rows = [model.background, model.background * _OFFSETS, model.shape]
        if free > _LOG_MASS:
            pull = (LOG_MASSES - model.parameters[_LOG_MASS]) / self._resolution**2
            rows.append(model.parameters[_EVENTS] * model.shape * pull)
        jacobian = np.array(rows[:free])
        weighted = jacobian / model.expected
        return weighted @ (self._counts - model.expected), weighted @ jacobian.T

    def _summary(self, model: _Model, relative_error: float | None = None) -> Fit:
        mass = math.exp(model.parameters[_LOG_MASS])
        return Fit(
            mass_gev=mass,
            mass_error_gev=None if relative_error is None else mass * relative_error,
            significance=math.sqrt(2 * max(model.log_likelihood - self._null.log_likelihood, 0)),
            signal=model.parameters[_EVENTS] * model.shape,
            background=model.background,
        )


def spin_probabilities(counts: Array, fit: Fit) -> dict[int, float]:
    """Bayes' rule with equal priors, on counts by mass and angle. Every spin expects the same
    total, so the Poisson likelihoods differ only in the sum of n ln(expected)."""
    logs = np.array(
        [(counts * np.log(by_angle(fit.signal, fit.background, s))).sum() for s in SPIN_SHAPES]
    )
    weights = np.exp(logs - logs.max())
    return dict(zip(SPIN_SHAPES, (weights / weights.sum()).tolist(), strict=True))
