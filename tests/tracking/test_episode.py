import dataclasses
import enum
import math
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError

import rollbook
from rollbook import Episode
from rollbook.records.values import plain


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


def test_a_term_is_unknown_if_any_part_of_it_is():
    steps = [{"terms": {"a": 1, "b": 1}}, {"terms": {"b": None}}]
    episode = Episode(task="t", steps=steps, terms={"c": None})
    assert [episode.term_total(name) for name in "abcd"] == [1, None, None, 0]


def stored(episode):
    with rollbook.start_run(mlflow=False) as run:
        run.log_episode(episode)
    return next(run.finish().episodes())


@pytest.mark.parametrize("was_read_back", [False, True])
def test_what_was_derived_follows_an_edit(was_read_back):
    episode = Episode(seed=1, steps=[{"terms": {"a": 1}}])
    episode = stored(episode) if was_read_back else episode
    episode.steps[0].terms["b"] = 2
    episode.steps.append({"reward": 4})
    episode.error = "boom"
    after = stored(episode)
    assert (after.steps[0].reward, after.total_reward, after.status) == (3, 7, "error")
    after.error = None
    assert stored(after).status == "ok"


def test_a_derived_task_and_a_total_of_terms_follow_an_edit():
    episode = Episode(seed=1, terms={"a": 1})
    episode.seed, episode.terms["b"] = 2, 2
    assert (stored(episode).task, stored(episode).total_reward) == ("seed-2", 3)


def test_what_was_given_outlasts_an_edit():
    steps = [{"reward": 1, "terms": {"a": 1}}]
    episode = Episode(task="t", steps=steps, total_reward=1, status="truncated")
    episode.seed, episode.steps[0].terms["b"] = 2, 2
    episode.steps.append({"reward": 4})
    after = stored(episode)
    assert (after.task, after.status) == ("t", "truncated")
    assert (after.steps[0].reward, after.total_reward) == (1, 1)
    assigned = Episode(task="t", terms={"a": 1})
    assigned.total_reward = 5
    assert stored(assigned).total_reward == 5
