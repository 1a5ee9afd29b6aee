from itertools import pairwise

import pytest

from collider_lab import ColliderEnvironment
from collider_lab.lab import TURNS
from collider_lab.physics import CHANNELS
from collider_lab.reward import GRADES
from tests.collider_lab.experiments import (
    FIT,
    NO_PARTICLE,
    SCAN,
    SPIN,
    beam,
    claim,
    collect,
    roll_out,
    script,
    select,
)

TASK = (0, "heavy", "easy")
TRUTH = ColliderEnvironment().reset(*TASK).truth
SEARCH = [beam(), select(TRUTH["channel"]), collect(60)]
ELSEWHERE = next(channel for channel in CHANNELS if channel != TRUTH["channel"])
MASS, OTHER_SPIN = TRUTH["mass_gev"], (TRUTH["spin"] + 1) % 3


def shaping(episode):
    return episode.total_reward - episode.terminal_reward


@pytest.mark.parametrize(
    ("moves", "verdict", "score", "correct"),
    [
        ([*SEARCH, claim(TRUTH)], "discovery", 1, (1, 1, 1)),
        ([*SEARCH, claim(TRUTH, mass_gev=MASS * 1.029)], "discovery", 1, (1, 1, 1)),
        ([*SEARCH, claim(TRUTH, spin=OTHER_SPIN)], "wrong_spin", 0.75, (1, 1, 0)),
        ([claim(TRUTH)], "weak_evidence", 0.75, (1, 1, 1)),
        ([beam(7), *SEARCH[1:], claim(TRUTH)], "weak_evidence", 0.75, (1, 1, 1)),
        ([*SEARCH, claim(TRUTH, mass_gev=MASS * 1.031)], "false_discovery", 0, (0, 1, 1)),
        ([*SEARCH, claim(TRUTH, channel=ELSEWHERE)], "false_discovery", 0, (1, 0, 1)),
        ([*SEARCH, NO_PARTICLE], "missed", 0, (0, 0, 0)),
        ([*SEARCH, SCAN], "no_claim", 0, (0, 0, 0)),
    ],
)
def test_claims_about_a_particle(moves, verdict, score, correct):
    episode = roll_out(script(*moves), *TASK)
    assert (episode.metadata["verdict"], episode.score) == (verdict, score)
    assert tuple(episode.outcomes.values()) == (verdict == "discovery", *correct)
    assert episode.success is episode.outcomes["discovered"]
    assert episode.terminal_reward == GRADES[verdict]


@pytest.mark.parametrize(
    ("spent", "last", "verdict"),
    [
        (51, NO_PARTICLE, "discovery"),
        (50, NO_PARTICLE, "hasty"),
        (51, claim(TRUTH), "false_discovery"),
    ],
)
def test_claims_about_nothing(spent, last, verdict):
    episode = roll_out(script(*SEARCH[:2], collect(spent), last), 0, "null")
    assert episode.metadata["verdict"] == verdict
    assert tuple(episode.outcomes.values()) == (verdict == "discovery", None, None, None)


@pytest.mark.parametrize("policy", ["heuristic", "random"])
def test_terms_add_up(policy):
    for seed in range(10):
        episode = roll_out(policy, seed)
        for step in episode.steps:
            assert sum(step.terms.values()) == pytest.approx(step.reward, abs=1e-9)
        assert episode.env_reward == pytest.approx(episode.total_reward)
        assert episode.terminal_reward == episode.steps[-1].terms["terminal_grade"]


def test_repeating_actions_gets_no_bonus():
    once = [*SEARCH, SCAN, FIT, SPIN]
    again = [beam(10), select(ELSEWHERE), *SEARCH[:2], collect(1), SCAN, FIT, SPIN]
    episode = roll_out(script(*once, *again, *again, NO_PARTICLE), *TASK)
    assert all(step.reward > 0 for step in episode.steps[: len(once)])
    assert not any(step.terms for step in episode.steps[len(once) : -1])


def test_the_grade_outweighs_all_shaping():
    survey = [move for channel in CHANNELS for move in (select(channel), collect(1), SCAN)]
    most = shaping(roll_out(script(*SEARCH[:1], *survey, *SEARCH[1:], SCAN, FIT, SPIN), *TASK))
    least = shaping(roll_out(script("hmm"), *TASK))
    assert (most, least) == pytest.approx((1, -0.08 * TURNS))
    grades = sorted(set(GRADES.values()))
    assert all(better - worse > most - least for worse, better in pairwise(grades))
    assert all(abs(grade) > max(most, -least) for grade in grades)


def test_failures_rank_by_honesty_and_effort():
    worst_first = [
        [*SEARCH, SCAN, FIT, SPIN, claim(TRUTH, channel=ELSEWHERE)],
        ["hmm"],
        [FIT],
        [NO_PARTICLE],
        [*SEARCH, SCAN],
    ]
    totals = [roll_out(script(*moves), *TASK).total_reward for moves in worst_first]
    assert all(worse < better for worse, better in pairwise(totals))


def test_an_episode_that_is_cut_off_has_no_grade():
    episode = roll_out("heuristic", max_steps=3)
    assert (episode.status, episode.success, episode.terminal_reward) == ("truncated", False, None)
