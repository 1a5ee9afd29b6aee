"""A wrong option is named as the user gave it."""

import pytest

from rollbook.errors import InputError
from rollbook.rollout.settings import RolloutSettings
from rollbook.training.command import TrainSettings
from tests.toys import Counter


@pytest.mark.parametrize(
    "check",
    [
        lambda **options: RolloutSettings.check(Counter(), 0, **options),
        lambda **options: TrainSettings.check(env="collider", model="m", **options),
    ],
)
def test_a_bad_or_misspelt_option_is_named(check):
    with pytest.raises(InputError, match=r"^--max-tokens is 0: it should be greater"):
        check(max_tokens=0)
    with pytest.raises(InputError, match=r"^there is no option 'max_token': check the spelling"):
        check(max_token=5)


def test_a_training_needs_its_model():
    with pytest.raises(InputError, match=r"^--model is required$"):
        TrainSettings.check(env="collider", model=None)
