import math
import random

import numpy as np
import pytest

import rollbook
from rollbook import Episode
from rollbook.analysis.audit import audit_runs
from rollbook.records.run import Run
from rollbook.store import saved_columns
from rollbook.store.audit_columns import NO_ANSWER
from rollbook.store.episodes import add_episodes, supersede_episodes
from rollbook.store.reader import (
    read_audit_columns,
    read_columns,
    read_training_columns,
    save_columns,
)
from rollbook.store.selection import Selection
from tests.stores import add_run


@pytest.fixture
def run(store):
    return add_run(store, Run(label="run", kind="log"))


@pytest.mark.parametrize("name_count", [3, 300])
def test_terms_are_summed_alike_whether_usual_rare_or_not_finite(
    store, run, monkeypatch, name_count
):
    monkeypatch.setattr("rollbook.store.columns._SAMPLED_EPISODES", 4)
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

    columns = read_columns(store, Selection.for_metrics(run.run_id))
    names = sorted({name for steps in values for step in steps for name in step})
    assert list(columns.terms) == names
    assert (set(columns.tasks), columns.non_finite_count) == ({"t\0"}, 4 + 3)
    for name in names:
        expected = np.array([episode.paid_by(name) for episode in episodes], dtype=float)
        expected[3:7] = np.nan if name == "é\x000" else expected[3:7]
        expected[[3, 4, 6]] = np.nan  # whose total is not finite, so they are unscored
        np.testing.assert_array_equal(columns.terms[name][::-1], expected)


def test_equal_answers_get_equal_digests_wherever_they_stand_in_the_transcript(store, run):
    turns = [("p", "😀\0a"), ("😀\0 a longer prompt", "😀\0a"), ("p", "😀\0b"), ("p", None)]
    episodes = [Episode(turns=[{"prompt": p, "completion": c}]) for p, c in turns] * 60
    ids = add_episodes(store, run.run_id, [(None, episode) for episode in episodes])

    columns = read_audit_columns(store, Selection.of_run(run.run_id), np.array(ids[4:]))
    digests = columns.completions.tolist()
    first, same, other, none = digests[:4]
    assert first == same != other != none == NO_ANSWER
    assert digests == digests[:4] * 59


def test_an_audit_is_made_again_only_when_its_episodes_have_changed(store, run):
    def add(task):
        return add_episodes(store, run.run_id, [(None, Episode(task=task, total_reward=1))])

    add("a")
    replaced = add("b")
    first = audit_runs(store, [run])
    assert audit_runs(store, [run]) is first
    supersede_episodes(store, replaced)
    add("a")
    assert (first.task_count, audit_runs(store, [run]).task_count) == (2, 1)
    renamed = run.model_copy(update={"label": "other"})
    assert audit_runs(store, [renamed]).runs == (renamed,)


def all_columns(store, run):
    selection = Selection.for_metrics(run.run_id)
    own = read_columns(store, selection)
    more = (read(store, selection, own.ids) for read in (read_training_columns, read_audit_columns))
    return [vars(own), *(columns._asdict() for columns in more)]


def test_saved_columns_equal_the_rows_and_are_used_only_while_they_do(store, run, monkeypatch):
    monkeypatch.setattr("rollbook.store.reader._FEWEST_SAVED", 2)
    episodes = [
        Episode(
            task=f"é\0{index % 3}",
            train_step=index,
            outcomes={"solved": index > 2, "size": index or math.nan},
            turns=[{"prompt": "p", "completion": str(index % 2)}],
            steps=[{"terms": {"a": index / 3}}],
        )
        for index in range(6)
    ]
    ids = add_episodes(store, run.run_id, [(None, episode) for episode in episodes])
    from_rows, selection = all_columns(store, run), Selection.for_metrics(run.run_id)
    save_columns(store, run.run_id)
    assert saved_columns.load(store, selection, "audit")
    np.testing.assert_equal(all_columns(store, run), from_rows)

    rollbook.annotate(run.run_id, value=True, name="seen", episode=ids[0], mlflow=False)
    assert read_columns(store, selection).annotations == {"annotation/seen"}

    supersede_episodes(store, ids[:1])
    add_episodes(store, run.run_id, [(None, Episode(task="new"))])
    assert read_columns(store, selection).tasks[-1] == "new"

    save_columns(store, run.run_id)
    file = store.home.run_folder(run.run_id) / "columns.npz"
    file.write_bytes(file.read_bytes()[:-100])
    assert len(read_columns(store, selection).ids) == 6
