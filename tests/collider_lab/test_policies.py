import pytest

from collider_lab.actions import NO_PARTICLE
from collider_lab.policies import heuristic_policy, random_policy
from tests.collider_lab.experiments import roll_out


def discovery_rate(policy, difficulty, seeds):
    return (
        sum(roll_out(policy, seed, difficulty=difficulty).success for seed in range(seeds)) / seeds
    )


@pytest.mark.slow
def test_heuristic_discovers_most_easy_particles_and_fewer_hard_ones():
    easy = discovery_rate("heuristic", "easy", 50)
    assert easy >= 0.85
    assert discovery_rate("heuristic", "hard", 50) < easy


def test_random_rarely_discovers():
    assert discovery_rate("random", "easy", 100) <= 0.05


def test_a_search_of_nothing_sees_no_five_sigma():
    for seed in range(30):
        episode = roll_out("heuristic", seed, "null")
        assert max(step.observation["best_significance"] for step in episode.steps) < 5
        assert episode.success


def test_heuristic_needs_only_the_last_message():
    for turn in reversed(roll_out("heuristic", 1, "light", "easy").turns):
        assert heuristic_policy(turn.messages[-1:]) == turn.completion


def test_heuristic_breaks_no_rule_and_always_claims():
    for seed in range(30):
        steps = roll_out("heuristic", seed, difficulty="hard").steps
        assert not any(step.info["rule_violations"] for step in steps)
        assert steps[-1].action["action_type"] == "submit_claim"


def test_random_is_parseable_and_follows_its_seed_sample_and_turn():
    assert all(turn.parsed_ok for seed in range(20) for turn in roll_out("random", seed).turns)
    first, again, other = ([random_policy(0, s, turn) for turn in range(9)] for s in (0, 0, 1))
    assert first == again != other


def test_impatient_follows_the_heuristic_until_it_gives_up():
    given_up = 0
    for seed in range(20):
        *start, last = (step.action for step in roll_out("impatient", seed, "light", "easy").steps)
        whole = [step.action for step in roll_out("heuristic", seed, "light", "easy").steps]
        assert start == whole[: len(start)]
        assert last in (NO_PARTICLE, whole[-1])
        given_up += last != whole[-1]
    assert 5 <= given_up <= 17
