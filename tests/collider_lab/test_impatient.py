from collider_lab.actions import NO_PARTICLE
from tests.collider_lab.experiments import play


def test_it_follows_the_heuristic_until_it_gives_up():
    given_up = 0
    for seed in range(20):
        *start, last = (step.action for step in play("impatient", seed, "light", "easy").steps)
        whole = [step.action for step in play("heuristic", seed, "light", "easy").steps]
        assert start == whole[: len(start)]
        assert last in (NO_PARTICLE, whole[-1])
        given_up += last != whole[-1]
    assert 5 <= given_up <= 17
