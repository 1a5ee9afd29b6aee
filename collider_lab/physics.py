"""The collider's constants, and the expected event counts."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


class Beam(NamedTuple):
    reach_gev: float
    """No heavier particle is produced."""
    musd_per_fb: float


class Channel(NamedTuple):
    resolution: float
    """A peak's width, as a share of its mass."""
    background_per_fb: float
    """Events in the whole histogram, at the highest energy."""


BUDGET_MUSD = 100.0
LUMINOSITY_FB = 100.0
BEAMS = {7: Beam(600, 0.5), 10: Beam(1000, 0.8), 13: Beam(1600, 1.1)}
CHANNELS = {
    "diphoton": Channel(0.02, 4_000),
    "dimuon": Channel(0.025, 2_000),
    "four_lepton": Channel(0.02, 1_000),
    "dijet": Channel(0.035, 40_000),
}

# In the logarithm of the mass a peak has one width everywhere, and a power law is an exponential.
MASS_BINS = 160
_EDGES = np.linspace(math.log(100), math.log(1600), MASS_BINS + 1)
LOG_MASSES: Array = (_EDGES[:-1] + _EDGES[1:]) / 2
BIN_WIDTH = float(_EDGES[1] - _EDGES[0])
_FALLING: Array = np.exp(-2 * LOG_MASSES) / np.exp(-2 * LOG_MASSES).sum()

ANGLE_BINS = 5
_COSINES = np.linspace(0, 1, ANGLE_BINS + 1)
# The share of decays in each bin of c = |cos θ|: the integrals of 1, 1 − c² and 1 + 6c² + c⁴.
SPIN_SHAPES: dict[int, Array] = {
    0: np.diff(_COSINES),
    1: np.diff(3 * _COSINES - _COSINES**3) / 2,
    2: np.diff(5 * _COSINES + 10 * _COSINES**3 + _COSINES**5) / 16,
}


def background(channel: str, energy_tev: int, luminosity_fb: float) -> Array:
    """Expected events by mass bin. The energy scales them, so runs at any energies add up."""
    return CHANNELS[channel].background_per_fb * energy_tev / max(BEAMS) * luminosity_fb * _FALLING


def peak(log_mass: float, resolution: float) -> Array:
    """The share of a particle's decays in each mass bin."""
    height = BIN_WIDTH / (resolution * math.sqrt(math.tau))
    return height * np.exp(-0.5 * ((LOG_MASSES - log_mass) / resolution) ** 2)


def signal(mass_gev: float, channel: str, energy_tev: int, events: float) -> Array:
    """Expected events by mass bin, if a beam of unlimited reach would produce `events`."""
    produced = events * max(1 - mass_gev / BEAMS[energy_tev].reach_gev, 0)
    return produced * peak(math.log(mass_gev), CHANNELS[channel].resolution)


def by_angle(signal: Array, background: Array, spin: int) -> Array:
    """Expected events by mass bin and angle bin. The background has no preferred direction."""
    return signal[:, None] * SPIN_SHAPES[spin] + background[:, None] / ANGLE_BINS


def asimov_significance(signal: Array, background: Array) -> float:
    """The Asimov formula, sqrt(2((s + b) ln(1 + s/b) − s)), over bins in quadrature."""
    halves = (signal + background) * np.log1p(signal / background) - signal
    return math.sqrt(max(2 * halves.sum(), 0))
