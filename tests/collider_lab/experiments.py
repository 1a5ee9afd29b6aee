"""Episodes and pseudo-experiments: the tests run a few, and the benchmark many."""

import json

import numpy as np

from collider_lab import ColliderEnvironment
from collider_lab.lab import Spectrum, record
from collider_lab.physics import BEAMS, CHANNELS, draw_particle, well_spent_fb
from rollbook.rollout.loop import EpisodeSpec, run_episode
from rollbook.rollout.policies.function import FunctionPolicy

SCAN = {"action_type": "scan_mass"}
FIT = {"action_type": "fit_resonance"}
SPIN = {"action_type": "measure_spin"}
NO_PARTICLE = {"action_type": "submit_claim", "no_particle": True}


def beam(energy=13):
    return {"action_type": "configure_beam", "energy_tev": energy}


def select(channel):
    return {"action_type": "select_channel", "channel": channel}


def collect(luminosity):
    return {"action_type": "collect_data", "luminosity_fb": luminosity}


def claim(truth, **changes):
    fields = {name: truth[name] for name in ("mass_gev", "channel", "spin")}
    return {"action_type": "submit_claim", **fields, **changes}


def script(*moves):
    """A policy that takes these actions or texts, and then repeats the last."""
    texts = [move if isinstance(move, str) else json.dumps(move) for move in moves]
    return lambda turn: texts[min(turn, len(texts) - 1)]


def roll_out(policy, seed=0, scenario=None, difficulty=None, **options):
    env = ColliderEnvironment()
    spec = EpisodeSpec(seed, "turns", scenario=scenario, difficulty=difficulty, **options)
    episode = run_episode(env, FunctionPolicy(env.policies.get(policy, policy), "policy"), spec)
    assert episode.error is None, episode.error
    return episode


def spectrum(particle, channel, energy, luminosity, rng):
    counts = record(particle, channel, energy, luminosity, rng)
    return Spectrum(counts.sum(axis=1), CHANNELS[channel].resolution)


def null_significances(seeds, channel, mass):
    rngs = (np.random.default_rng([seed, mass, *channel.encode()]) for seed in seeds)
    return np.array([spectrum(None, channel, 13, 60, r).fit_at(mass).significance for r in rngs])


def signal_fits(seeds, scenario, difficulty):
    """Significance over its Asimov value, and the mass pull, of a well-spent run for each seed."""
    ratios, pulls = [], []
    for seed in seeds:
        particle = draw_particle(seed, scenario, difficulty)
        asimov, energy = max((particle.expected_sigma(e, well_spent_fb(e)), e) for e in BEAMS)
        rng = np.random.default_rng([seed, *f"{scenario}/{difficulty}".encode()])
        data = spectrum(particle, particle.channel, energy, well_spent_fb(energy), rng)
        # Started from the scan, as a policy would, since starting at the truth biases the pulls.
        start = min(data.scan(), key=lambda found: abs(found.mass_gev - particle.mass_gev))
        fit = data.fit_near(start.mass_gev)
        ratios.append(fit.significance / asimov)
        pulls.append((fit.mass_gev - particle.mass_gev) / fit.mass_error_gev)
    return np.array(ratios), np.array(pulls)
