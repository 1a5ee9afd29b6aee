"""The hidden particle of an episode."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from collider_lab import physics
from collider_lab.physics import BEAMS, BUDGET_MUSD, CHANNELS, LUMINOSITY_FB, SPIN_SHAPES, Array

Choice = TypeVar("Choice")

MASS_RANGES_GEV = {"light": (150, 400), "heavy": (600, 1100)}
SCENARIOS = (*MASS_RANGES_GEV, "null")
EXPECTED_SIGMA = {"easy": 12.0, "medium": 8.0, "hard": 6.0}
WELL_SPENT_SHARE = 0.7
"""What is left for the right channel when each of the other three has had a tenth."""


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
        return physics.signal(self.mass_gev, self.channel, energy_tev, events)

    def expected_sigma(self, energy_tev: int, luminosity_fb: float) -> float:
        return physics.asimov_significance(
            self.signal(energy_tev, luminosity_fb),
            physics.background(self.channel, energy_tev, luminosity_fb),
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
