import math
import random

import numpy as np
import pytest

from rollbook import Episode
from rollbook.records.frame import NO_ANSWER
from rollbook.records.run import Run
from rollbook.store.episodes import add_episodes
from rollbook.store.reader import read_frame
from rollbook.store.selection import Selection
from tests.stores import add_run


@pytest.fixture
def run(store):
    return add_run(store, Run(label="run", kind="log"))


@pytest.mark.parametrize("name_count", [3, 300])
def test_terms_are_summed_alike_whether_usual_rare_or_not_finite(store, run, name_count):
    rng = random.Random(0)

    def terms():
        return {f"é\0{rng.randrange(name_count)}": rng.randrange(-8, 8) / 4 for _ in range(2)}

    values = [[terms() for _ in range(3)] for _ in range(40)]
    values[1][0]["rare"] = 2.0
    values[2] = [{"alone": 1.0}]
    for index, value in enumerate([math.nan, math.inf, None, 1e308], start=3):
        values[index][0]["é\x000"] = values[index][1]["é\x000"] = value
    episodes = [Episode(task="t\0", steps=[{"terms": step} for step in steps]) for steps in values]
    add_episodes(store, run.run_id, [(40 - index, item) for index, item in enumerate(episodes)])

    columns = read_frame(store, Selection.for_metrics(run.run_id))
    names = sorted({name for steps in values for step in steps for name in step})
    assert list(columns.terms) == names
    assert (set(columns.tasks), columns.non_finite_count) == ({"t\0"}, 4 + 3)
    for name in names:
        expected = np.array([episode.term_total(name) for episode in episodes], dtype=float)
        expected[3:7] = np.nan if name == "é\x000" else expected[3:7]
        expected[[3, 4, 6]] = np.nan  # whose total is not finite, so they are unscored
        np.testing.assert_array_equal(columns.terms[name][::-1], expected)


def test_equal_answers_get_equal_digests_wherever_they_stand_in_the_transcript(store, run):
    turns = [("p", "😀\0a"), ("😀\0 a longer prompt", "😀\0a"), ("p", "😀\0b"), ("p", None)]
    episodes = [Episode(turns=[{"prompt": p, "completion": c}]) for p, c in turns] * 60
    add_episodes(store, run.run_id, [(None, episode) for episode in episodes])

    columns = read_frame(store, Selection.of_run(run.run_id))
    digests = columns.completions.tolist()
    first, same, other, none = digests[:4]
    assert first == same != other != none == NO_ANSWER
    assert digests == digests[:4] * 60
