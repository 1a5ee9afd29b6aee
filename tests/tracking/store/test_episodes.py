import json
import math

import pytest
from hypothesis import given, settings
from sqlalchemy import func, select

from rollbook import Episode, RollbookError, collect_episode, query
from rollbook.records.run import Metric, Run
from rollbook.store import tables
from rollbook.store.episodes import add_episodes, supersede_episodes
from rollbook.store.reader import read_episodes
from rollbook.store.runs import log_metrics
from rollbook.store.selection import Selection
from tests.stores import add_run
from tests.toys import Counter, record
from tests.tracking import strategies

VIEWS = {
    "runs": "run_id label kind env env_version policy status parent_run_id checkpoint_step "
    "mlflow_run_id created_at params",
    "episodes": "episode_id run_id label task seed sample scenario difficulty status error "
    "total_reward env_reward terminal_reward success score step_count train_step group_id split",
    "turns": "episode_id run_id label turn prompt completion parsed_ok latency_s input_tokens "
    "output_tokens",
    "steps": "episode_id run_id label step turn action action_label reward done observation",
    "reward_terms": "episode_id run_id label step term value",
    "outcomes": "episode_id run_id label name value",
    "metrics": "run_id label name step value",
}


@pytest.fixture
def run_id(store):
    return add_run(store, Run(label="run", kind="log")).run_id


def counting(seed=1, **options):
    return collect_episode(env=Counter, seed=seed, generate_fn=lambda *_: '{"add": 1}', **options)


def column(sql):
    return [next(iter(row.values())) for row in query(sql)]


@pytest.mark.slow
@settings(max_examples=100)
@given(episode=strategies.episodes)
def test_any_episode_comes_back_exactly(store, run_id, episode):
    ids = add_episodes(store, run_id, [(None, episode)])
    [(_, stored)] = read_episodes(store, Selection.of_ids(ids))
    assert strategies.exactly(stored) == strategies.exactly(episode)


@pytest.mark.slow
@settings(max_examples=40)
@given(episode=strategies.episodes)
def test_the_view_puts_any_prompt_together_again(store, run_id, episode):
    [episode_id] = add_episodes(store, run_id, [(None, episode)])
    rows = query(
        f"SELECT prompt, completion FROM turns WHERE episode_id = {episode_id} ORDER BY turn"
    )
    assert rows == [turn.model_dump(include={"prompt", "completion"}) for turn in episode.turns]


@pytest.mark.parametrize("view", VIEWS)
def test_each_view_has_its_public_columns(home, view):
    record([counting()])
    assert list(query(f"SELECT {VIEWS[view].replace(' ', ', ')} FROM {view}")[0]) == (
        VIEWS[view].split()
    )


@pytest.mark.parametrize("ending", ["", "<think>"])
def test_a_repeated_history_is_stored_once(store, run_id, monkeypatch, ending):
    monkeypatch.setattr(Counter, "goal", "The rules. " * 200)

    def template(messages):
        return "".join(f"<{m['role']}>{m['content']}</s>" for m in messages) + ending

    episode = counting(seed=2, prompt_fn=template)
    add_episodes(store, run_id, [(0, episode)])
    with store.reading() as connection:
        own = connection.scalar(select(func.length(tables.details.c.transcript)))
        stored = own + connection.scalar(select(func.sum(func.length(tables.texts.c.text))))
    assert stored < len(episode.turns[-1].prompt) + 50
    assert column("SELECT prompt FROM turns ORDER BY turn") == [t.prompt for t in episode.turns]


@pytest.mark.parametrize("odd", ["", "\0"], ids=["plain", "escaped"])
def test_a_history_that_slides_shrinks_or_is_edited_comes_back(store, run_id, odd):
    said = [{"role": "user", "content": f"{odd}{letter * 3}"} for letter in "abcdef"]
    views = [[0], [0, 1, 2], [0, 5, 2, 3], [0, 5, 2, 3, 4], [2, 3], [], [1], [1, 0]]
    histories = [[said[index] for index in view] for view in views]
    turns = [
        {"messages": messages, "prompt": "".join(m["content"] for m in messages), "completion": "a"}
        for messages in histories
    ]
    episode = Episode(task="a", turns=turns)
    [(_, stored)] = read_episodes(
        store, Selection.of_ids(add_episodes(store, run_id, [(0, episode)]))
    )
    assert stored == episode
    assert column("SELECT prompt FROM turns ORDER BY turn") == [t["prompt"] for t in turns]


def test_the_id_of_a_deleted_episode_never_names_another(store, run_id):
    pair = [(None, Episode(seed=0)), (None, Episode(seed=1))]
    first = add_episodes(store, run_id, pair)
    with store.writing() as connection:
        connection.execute(tables.episodes.delete())
    assert first + add_episodes(store, run_id, pair) == [1, 2, 3, 4]


def test_the_views_hide_what_the_summary_leaves_out(home):
    good = {"task": "a", "success": True, "outcomes": {"x": 2}, "steps": [{"terms": {"t": 1}}]}
    odd = {"task": "b", "score": math.inf, "steps": [{"terms": {"t": math.nan}}]}
    result = record([good, good | {"error": "boom"}, odd])
    assert query("SELECT total_reward, success, score FROM episodes ORDER BY episode_id") == [
        {"total_reward": 1, "success": 1, "score": None},
        *[{"total_reward": None, "success": None, "score": None}] * 2,
    ]
    assert column("SELECT value FROM outcomes ORDER BY episode_id") == [2, None]
    assert column("SELECT value FROM reward_terms ORDER BY episode_id") == [1, None, None]
    assert column("SELECT AVG(success) FROM episodes") == [result.metrics["success_rate_scored"]]


def test_json_columns_suit_the_databases_own_functions(home):
    seen = {"n": 3, "nan": math.nan, "text": "a\0\ud800"}
    record([{"task": "a", "steps": [{"observation": seen}]}])
    cast = "::jsonb" if home.database_url else ""
    assert column(f"SELECT CAST(observation{cast} ->> 'n' AS INTEGER) FROM steps") == [3]
    assert json.loads(column("SELECT params FROM runs")[0]) == {}


def test_a_batch_is_stored_whole_or_not_at_all(store, run_id):
    add_episodes(store, run_id, [(0, counting())])
    with pytest.raises(RollbookError, match="cannot use the store"):
        add_episodes(store, run_id, [(1, counting()), (0, counting())])
    assert column("SELECT count(*) FROM episodes") == [1]
    assert column("SELECT count(*) FROM rb_steps") == [3]


def test_a_superseded_episode_is_kept_but_counts_nowhere(store, run_id):
    first = add_episodes(store, run_id, [(0, counting(seed=0))])
    supersede_episodes(store, first)
    second = add_episodes(store, run_id, [(0, counting(seed=1))])
    for view in ("episodes", "episode_details", "turns", "steps", "reward_terms", "outcomes"):
        assert column(f"SELECT DISTINCT episode_id FROM {view}") == second
    assert [episode.seed for _, episode in read_episodes(store, Selection.of_run(run_id))] == [1]
    assert [episode.seed for _, episode in read_episodes(store, Selection.of_ids(first))] == [0]


def test_episodes_are_read_in_the_order_of_the_plan(store, run_id):
    add_episodes(store, run_id, [(seed, Episode(seed=seed)) for seed in reversed(range(450))])
    assert [episode.seed for _, episode in read_episodes(store, Selection.of_run(run_id))] == list(
        range(450)
    )


def test_a_metric_has_one_value_a_step(store, run_id):
    log_metrics(store, run_id, [Metric("loss", 3, 1), Metric("loss", 2, 2), Metric("final", 1)])
    log_metrics(store, run_id, [Metric("loss", math.inf, 2), Metric("final", 5)])
    assert query("SELECT name, step, value FROM metrics ORDER BY name, step") == [
        {"name": "final", "step": None, "value": 5},
        {"name": "loss", "step": 1, "value": 3},
        {"name": "loss", "step": 2, "value": None},
    ]
