import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollbook import InputError
from rollbook.rollout.settings import format_seeds, number_samples, parse_seeds


@pytest.mark.parametrize(
    ("given_seeds", "expected"),
    [
        ("0,1,2", [0, 1, 2]),
        (" 3 ,, 3,1, ", [3, 3, 1]),
        ("0-3,200", [0, 1, 2, 3, 200]),
        ("7 - 7", [7]),
        (5, [5]),
        (range(2), [0, 1]),
        (np.array([4, 2]), [4, 2]),
    ],
)
def test_good_seeds(given_seeds, expected):
    assert parse_seeds(given_seeds) == expected


@pytest.mark.parametrize(
    "seeds", ["", ",", "a", "1.5", "-1", "5-2", "1 2", "1-2-3", "9" * 25, [1.5]]
)
def test_bad_seeds_name_the_option(seeds):
    with pytest.raises(InputError, match="--seeds"):
        parse_seeds(seeds)


def test_an_endless_range_is_refused():
    with pytest.raises(InputError, match="split the run"):
        parse_seeds("0-99999999999999")


@given(st.lists(st.integers(0, 8), min_size=1) | st.just([*range(100), 200]))
def test_the_notation_reads_back(seeds):
    assert parse_seeds(format_seeds(seeds)) == seeds


def test_a_repeat_is_a_further_sample():
    assert list(number_samples([5, 6, 5], 2)) == [(5, 0), (5, 1), (6, 0), (6, 1), (5, 2), (5, 3)]
