from collections import Counter

import pytest

from collider_lab.physics import (
    BEAMS,
    CHANNELS,
    Particle,
    draw_particle,
    pick_scenario,
    well_spent_fb,
)


def test_truth_is_pinned():
    """A change here makes stored runs incomparable, and needs a new `version`."""
    assert [pick_scenario(seed) for seed in range(5)] == [
        "null",
        "heavy",
        "light",
        "heavy",
        "light",
    ]
    assert draw_particle(0, "light", "easy") == Particle(
        mass_gev=176.4, channel="dimuon", spin=0, rate_per_fb=16.5
    )
    assert draw_particle(1, "heavy", "hard") == Particle(
        mass_gev=694.7, channel="dijet", spin=1, rate_per_fb=19.3
    )


def test_a_fifth_of_seeds_have_no_particle():
    picked = Counter(map(pick_scenario, range(2000)))
    assert picked == pytest.approx({"light": 800, "heavy": 800, "null": 400}, abs=70)
    assert draw_particle(0, "null", "easy") is None


def test_every_decay_occurs_but_spin_one_to_photons():
    particles = [draw_particle(seed, "light", "easy") for seed in range(150)]
    possible = {(channel, spin) for channel in CHANNELS for spin in range(3)} - {("diphoton", 1)}
    assert {(particle.channel, particle.spin) for particle in particles} == possible


@pytest.mark.parametrize("scenario", ["light", "heavy"])
@pytest.mark.parametrize(("difficulty", "sigma"), [("easy", 12), ("medium", 8), ("hard", 6)])
def test_difficulty_sets_the_expected_significance(scenario, difficulty, sigma):
    for seed in range(10):
        particle = draw_particle(seed, scenario, difficulty)
        best = max(particle.expected_sigma(energy, well_spent_fb(energy)) for energy in BEAMS)
        assert best == pytest.approx(sigma, rel=0.01)


def test_a_higher_beam_reaches_heavier_particles():
    particle = Particle(800, "dimuon", 0, 10)
    assert [particle.signal(energy, 1).sum() for energy in BEAMS] == pytest.approx([0, 2, 5])
