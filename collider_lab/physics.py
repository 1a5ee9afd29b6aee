"""The collider's constants, the expected event counts, and the hidden particle of an episode."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Choice = TypeVar("Choice")

MASS_RANGES_GEV = {"light": (150, 400), "heavy": (600, 1100)}
SCENARIOS = (*MASS_RANGES_GEV, "null")
EXPECTED_SIGMA = {"easy": 12.0, "medium": 8.0, "hard": 6.0}
WELL_SPENT_SHARE = 0.7
"""What is left for the right channel when each of the other three has had a tenth."""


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


@dataclass(frozen=True)
class Particle:
    mass_gev: float
    channel: str
    spin: int
    rate_per_fb: float
    """Events for each inverse femtobarn, from a beam whose reach is far above the mass."""

    def signal(self, energy_tev: int, luminosity_fb: float) -> Array:
        """Expected events by mass bin, in its own channel."""
        events = self.rate_per_fb * luminosity_fb
        return signal(self.mass_gev, self.channel, energy_tev, events)

    def expected_sigma(self, energy_tev: int, luminosity_fb: float) -> float:
        return asimov_significance(
            self.signal(energy_tev, luminosity_fb),
            background(self.channel, energy_tev, luminosity_fb),
        )


def pick(rng: random.Random, choices: Sequence[Choice]) -> Choice:
    # Of the generator's methods, only random() is reproducible across Python versions.
    return choices[int(rng.random() * len(choices))]


def pick_scenario(seed: int) -> str:
    """`null` is the rarest, so that always denying a particle is a poor strategy."""
    rng = random.Random(f"collider/scenario/{seed}")
    return pick(rng, ("light", "light", "heavy", "heavy", "null"))


def draw_particle(seed: int, scenario: str, difficulty: str) -> Particle | None:
    if scenario == "null":
        return None
    rng = random.Random(f"collider/truth/{seed}/{scenario}/{difficulty}")
    low, high = MASS_RANGES_GEV[scenario]
    mass = round(low + (high - low) * rng.random(), 1)
    channel = pick(rng, list(CHANNELS))
    # The Landau-Yang theorem: a spin-1 particle cannot decay to two photons.
    spin = pick(rng, [spin for spin in SPIN_SHAPES if (spin, channel) != (1, "diphoton")])
    return Particle(mass, channel, spin, _rate(mass, channel, spin, EXPECTED_SIGMA[difficulty]))


def well_spent_fb(energy_tev: int) -> float:
    return WELL_SPENT_SHARE * min(LUMINOSITY_FB, BUDGET_MUSD / BEAMS[energy_tev].musd_per_fb)


def _rate(mass_gev: float, channel: str, spin: int, sigma: float) -> float:
    """The rate at which a well-spent run with the best beam expects this significance."""
    rate = 1.0
    for _ in range(10):  # significance is nearly proportional to the rate, so this converges fast
        trial = Particle(mass_gev, channel, spin, rate)
        rate *= sigma / max(trial.expected_sigma(energy, well_spent_fb(energy)) for energy in BEAMS)
    return float(f"{rate:.3g}")  # the last digits of exp and log differ between platforms
