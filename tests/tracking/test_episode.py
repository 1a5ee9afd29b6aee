import dataclasses
import enum
import math
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

from rollbook import Episode
from tracking.values import plain


def test_a_task_is_named_after_what_is_known():
    assert Episode(seed=3).task == "seed-3"
    assert Episode(seed=3, scenario="light", difficulty="easy").task == "light/easy/seed-3"
    assert Episode(task=np.int64(17), seed=3).task == "17"
    same, again, other = (Episode(turns=[{"prompt": text}]).task for text in "aab")
    assert same == again != other
    with pytest.raises(ValidationError, match="needs a task"):
        Episode(total_reward=1)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"steps": [{"reward": 0.1}] * 10}, 1),
        ({"steps": [{"reward": 1}], "total_reward": 5}, 5),
        ({"steps": [{"reward": 1}, {"reward": None}]}, 1),
        ({"steps": [{"terms": {"a": 1, "b": 2}}]}, 3),
        ({"steps": [{"reward": None, "terms": {"a": 1}}]}, None),
        ({"terms": {"a": 1, "b": None}}, 1),
        ({}, None),
    ],
)
def test_the_total_is_the_sum_of_what_is_known(fields, expected):
    assert Episode(task="t", **fields).total_reward == expected


def test_opposite_infinities_sum_to_nan():
    steps = [{"reward": math.inf}, {"reward": -math.inf}]
    assert math.isnan(Episode(task="t", steps=steps).total_reward)


def test_a_misspelt_field_is_refused():
    with pytest.raises(ValidationError, match="sucess"):
        Episode(task="t", sucess=True)


def test_common_objects_have_a_plain_form():
    point = dataclasses.make_dataclass("Point", ["x"])(np.float32(0.5))
    colour = enum.Enum("Colour", {"RED": "red"}).RED
    value = {(1, 2): {3, 1}, colour: [point, Path("a/b"), np.str_("s"), np.longdouble(2), b"\xff"]}
    assert plain(value) == {"[1, 2]": [1, 3], "red": [{"x": 0.5}, "a/b", "s", 2.0, r"b'\xff'"]}


def test_a_value_that_contains_itself_is_cut_short():
    loop = []
    loop += [loop, loop]
    assert plain(loop) == ["[[...], [...]]"] * 2
