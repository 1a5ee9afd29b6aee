"""Judging how an episode ended."""

from dataclasses import dataclass
from typing import Literal

from collider_lab.actions import NO_PARTICLE, Action
from collider_lab.lab import Lab
from collider_lab.physics import LUMINOSITY_FB
from collider_lab.truth import Particle

Verdict = Literal[
    "discovery", "wrong_spin", "weak_evidence", "missed", "hasty", "no_claim", "false_discovery"
]

DISCOVERY_SIGMA = 5.0
MASS_TOLERANCE = 0.03


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    score: float = 0.0
    """For the right peak, a quarter each for its mass, channel, spin and 5 sigma."""
    mass_correct: bool | None = None
    """Like the next two, None if there is no particle."""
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
