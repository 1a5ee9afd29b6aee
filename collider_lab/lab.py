"""The experiment: its settings, resources and data, and binned Poisson likelihood fits to them."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from collider_lab import physics
from collider_lab.actions import Action
from collider_lab.physics import (
    BEAMS,
    BIN_WIDTH,
    BUDGET_MUSD,
    CHANNELS,
    LOG_MASSES,
    LUMINOSITY_FB,
    SPIN_SHAPES,
    Array,
    Particle,
    by_angle,
    peak,
)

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
Report = dict[str, Any]

TURNS = 24
MIN_RUN_FB = 1.0
"""Enough events for a background fit in the quietest channel."""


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


class RuleViolationError(Exception):
    """An action is out of order, and has changed nothing. The argument names the rule."""


@dataclass
class Dataset:
    """One channel's counts, and the results of its last scan and fit."""

    counts: Array
    """By mass bin and angle bin."""
    resolution: float
    candidates: list[Fit] = field(default_factory=list)
    fit: Fit | None = None

    def spectrum(self) -> Spectrum:
        return Spectrum(self.counts.sum(axis=1), self.resolution)


class Lab:
    """The hidden particle shapes the counts; everything reported comes from the counts alone."""

    def __init__(self, particle: Particle | None, rng: np.random.Generator) -> None:
        self._particle, self._rng = particle, rng
        self.energy_tev: int | None = None
        self.channel: str | None = None
        self.budget_musd, self.luminosity_fb = BUDGET_MUSD, LUMINOSITY_FB
        self.datasets: dict[str, Dataset] = {}

    @property
    def is_exhausted(self) -> bool:
        return self.budget_musd <= 0 or self.luminosity_fb <= 0

    @property
    def candidates(self) -> list[Fit]:
        """The candidates in the selected channel."""
        return self.datasets[self.channel].candidates if self.channel in self.datasets else []

    @property
    def best_candidate(self) -> tuple[str, Fit] | None:
        """The strongest candidate in any channel, as last scanned or fitted."""
        found = [(name, fit) for name, data in self.datasets.items() for fit in data.candidates]
        return max(found, key=lambda pair: pair[1].significance, default=None)

    def perform(self, action: Action) -> Report:
        """Perform a validated action, or raise `RuleViolationError`."""
        match action["action_type"]:
            case "configure_beam":
                self.energy_tev = action["energy_tev"]
            case "select_channel":
                self.channel = action["channel"]
            case "collect_data":
                return self._collect(action["luminosity_fb"])
            case "scan_mass":
                return self._scan()
            case "fit_resonance":
                return self._fit(action.get("mass_gev"))
            case "measure_spin":
                return self._measure_spin()
        return {}

    def _collect(self, luminosity_fb: float) -> Report:
        if self.energy_tev is None:
            raise RuleViolationError("no_beam")
        if self.channel is None:
            raise RuleViolationError("no_channel")
        if luminosity_fb < MIN_RUN_FB:
            raise RuleViolationError("run_too_short")
        # Rounded, so that spending exactly what is shown leaves exactly nothing.
        luminosity_fb = round(luminosity_fb, 1)
        cost = round(luminosity_fb * BEAMS[self.energy_tev].musd_per_fb, 2)
        if luminosity_fb > self.luminosity_fb:
            raise RuleViolationError("not_enough_luminosity")
        if cost > self.budget_musd:
            raise RuleViolationError("not_enough_money")
        self.luminosity_fb = round(self.luminosity_fb - luminosity_fb, 1)
        self.budget_musd = round(self.budget_musd - cost, 2)

        counts = record(self._particle, self.channel, self.energy_tev, luminosity_fb, self._rng)
        empty = Dataset(np.zeros_like(counts), CHANNELS[self.channel].resolution)
        data = self.datasets.setdefault(self.channel, empty)
        data.counts += counts
        data.fit = None
        return {"events": int(counts.sum())}

    def _scan(self) -> Report:
        data = self._dataset()
        data.candidates = data.spectrum().scan()
        return {"candidates": [_excess(fit) for fit in data.candidates]}

    def _fit(self, near_gev: float | None) -> Report:
        data = self._dataset()
        if not data.candidates:
            raise RuleViolationError("no_candidate")
        data.candidates.sort(
            key=lambda fit: -fit.significance if near_gev is None else abs(fit.mass_gev - near_gev)
        )
        fit = data.fit = data.candidates[0] = data.spectrum().fit_near(data.candidates[0].mass_gev)
        error = fit.mass_error_gev
        return {"fit": _excess(fit) | {"mass_error_gev": error and round(error, 1)}}

    def _measure_spin(self) -> Report:
        data = self._dataset()
        if data.fit is None:
            raise RuleViolationError("no_fit")
        probabilities = spin_probabilities(data.counts, data.fit)
        return {"spin_probabilities": [round(p, 2) for p in probabilities.values()]}

    def _dataset(self) -> Dataset:
        if self.channel not in self.datasets:
            raise RuleViolationError("no_data")
        return self.datasets[self.channel]


def record(
    particle: Particle | None,
    channel: str,
    energy_tev: int,
    luminosity_fb: float,
    rng: np.random.Generator,
) -> Array:
    """One run's Poisson counts, by mass bin and angle bin."""
    background = physics.background(channel, energy_tev, luminosity_fb)
    signal, spin = np.zeros_like(background), 0
    if particle and particle.channel == channel:
        signal, spin = particle.signal(energy_tev, luminosity_fb), particle.spin
    return rng.poisson(physics.by_angle(signal, background, spin)).astype(float)


def shown_sigma(fit: Fit) -> float:
    """Rounded down, so that what reads as 5.0 sigma is enough for a discovery."""
    return int(fit.significance * 10) / 10


def _excess(fit: Fit) -> Report:
    return {"mass_gev": round(fit.mass_gev, 1), "significance": shown_sigma(fit)}
