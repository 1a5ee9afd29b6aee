"""The reward: small one-off bonuses, small penalties, and a final grade that outweighs them all."""

from dataclasses import dataclass
from typing import Literal

from collider_lab.actions import NO_PARTICLE, Action
from collider_lab.lab import Lab
from collider_lab.physics import LUMINOSITY_FB, Particle

Verdict = Literal[
    "discovery", "wrong_spin", "weak_evidence", "missed", "hasty", "no_claim", "false_discovery"
]

DISCOVERY_SIGMA = 5.0
MASS_TOLERANCE = 0.03

# Honest failures share one grade, so that giving up at once never beats searching.
GRADES: dict[Verdict, float] = {
    "discovery": 10.0,
    "wrong_spin": 6.0,
    "weak_evidence": 3.0,
    "missed": -3.0,
    "hasty": -3.0,
    "no_claim": -3.0,
    "false_discovery": -10.0,
}
PENALTY = -0.04
BONUSES = {
    "configure_beam": ("beam_bonus", 0.05),
    "select_channel": ("channel_bonus", 0.05),
    "collect_data": ("data_bonus", 0.05),
    "scan_mass": ("scan_bonus", 0.05),
    "fit_resonance": ("fit_bonus", 0.15),
    "measure_spin": ("spin_bonus", 0.15),
}
EVIDENCE_BONUS = 0.2
_PER_CHANNEL = ("collect_data", "scan_mass")


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    score: float = 0.0
    """For the right peak, a quarter each for its mass, channel, spin and 5 sigma."""
    mass_correct: bool | None = None
    """This and the next two are None if there is no particle."""
    channel_correct: bool | None = None
    spin_correct: bool | None = None


def judge(claim: Action | None, particle: Particle | None, lab: Lab) -> Judgement:
    if particle is None:
        return _judge_null(claim, lab)
    if claim is None or claim == NO_PARTICLE:
        return Judgement("no_claim" if claim is None else "missed", 0.0, False, False, False)
    mass = abs(claim["mass_gev"] / particle.mass_gev - 1) <= MASS_TOLERANCE
    channel, spin = claim["channel"] == particle.channel, claim["spin"] == particle.spin
    if not (mass and channel):
        return Judgement("false_discovery", 0.0, mass, channel, spin)
    data = lab.datasets.get(particle.channel)
    sigma = data.spectrum().fit_near(claim["mass_gev"]).significance if data else 0.0
    backed = sigma >= DISCOVERY_SIGMA
    verdict: Verdict = ("discovery" if spin else "wrong_spin") if backed else "weak_evidence"
    return Judgement(verdict, (mass + channel + spin + backed) / 4, mass, channel, spin)


def _judge_null(claim: Action | None, lab: Lab) -> Judgement:
    if claim is None:
        return Judgement("no_claim")
    if claim != NO_PARTICLE:
        return Judgement("false_discovery")
    searched = lab.luminosity_fb < LUMINOSITY_FB / 2
    return Judgement("discovery", 1.0) if searched else Judgement("hasty")


class Shaping:
    """The shaping reward for one episode's progress. It never looks at the hidden particle."""

    def __init__(self) -> None:
        self._awarded: set[tuple[str, str | None]] = set()

    def bonuses(self, action_type: str, lab: Lab) -> dict[str, float]:
        """The reward terms for an action that broke no rule."""
        terms: dict[str, float] = {}
        if action_type in BONUSES:
            name, value = BONUSES[action_type]
            terms |= self._once(name, value, lab.channel if action_type in _PER_CHANNEL else None)
        if (best := lab.best_candidate) and best[1].significance >= DISCOVERY_SIGMA:
            terms |= self._once("evidence_bonus", EVIDENCE_BONUS)
        return terms

    def _once(self, name: str, value: float, channel: str | None = None) -> dict[str, float]:
        if (name, channel) in self._awarded:
            return {}
        self._awarded.add((name, channel))
        return {name: value}
