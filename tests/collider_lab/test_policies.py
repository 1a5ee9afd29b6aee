from collider_lab.policies import heuristic_policy, random_policy
from tests.collider_lab.experiments import play


def discovery_rate(policy, difficulty, seeds):
    return sum(play(policy, seed, difficulty=difficulty).success for seed in range(seeds)) / seeds


def test_heuristic_discovers_most_easy_particles_and_fewer_hard_ones():
    easy = discovery_rate("heuristic", "easy", 50)
    assert easy >= 0.85
    assert discovery_rate("heuristic", "hard", 50) < easy


def test_random_rarely_discovers():
    assert discovery_rate("random", "easy", 100) <= 0.05


def test_a_search_of_nothing_sees_no_five_sigma():
    for seed in range(30):
        episode = play("heuristic", seed, "null")
        assert max(step.observation["best_significance"] for step in episode.steps) < 5
        assert episode.success


def test_heuristic_needs_only_the_last_message():
    for turn in reversed(play("heuristic", 1, "light", "easy").turns):
        assert heuristic_policy(turn.messages[-1:]) == turn.completion


def test_heuristic_breaks_no_rule_and_always_claims():
    for seed in range(30):
        steps = play("heuristic", seed, difficulty="hard").steps
        assert not any(step.info["rule_violations"] for step in steps)
        assert steps[-1].action["action_type"] == "submit_claim"


def test_random_is_parseable_and_follows_its_seed_sample_and_turn():
    assert all(turn.parsed_ok for seed in range(20) for turn in play("random", seed).turns)
    first, again, other = ([random_policy(0, s, turn) for turn in range(9)] for s in (0, 0, 1))
    assert first == again != other
