"""The experiment: its settings, its resources, and the data recorded so far."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from collider_lab import physics
from collider_lab.actions import Action
from collider_lab.fits import Fit, Spectrum, spin_probabilities
from collider_lab.physics import BEAMS, BUDGET_MUSD, CHANNELS, LUMINOSITY_FB, Array
from collider_lab.truth import Particle

Report = dict[str, Any]

TURNS = 24
MIN_RUN_FB = 1.0
"""Enough events for a background fit in the quietest channel."""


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
