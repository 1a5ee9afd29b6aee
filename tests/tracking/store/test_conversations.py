"""Conversations in the store: what they cost, and what the views show of them."""

import json
import random
import tracemalloc
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from sqlalchemy import select

from rollbook import Episode, flat_prompt, query
from rollbook.records.conversation import tool_uses
from rollbook.records.episode import FirstPrompt, Turn
from rollbook.records.prompts import PromptLog
from rollbook.records.run import Run
from rollbook.records.values import unescape
from rollbook.runs.active import checked_episode
from rollbook.store import tables
from rollbook.store.deletion import delete_run
from rollbook.store.encoding import dump_json
from rollbook.store.episodes import add_episodes, load_episodes, supersede_episodes
from rollbook.store.search import read_first_prompts
from rollbook.store.transcript import add_texts, remove_unused_texts
from tests.stores import add_run
from tests.toys import record
from tests.tracking import strategies

NEW_VIEWS = {
    "messages": "episode_id run_id label position turn role content",
    "tool_calls": "episode_id run_id label turn position name arguments result is_error",
    "episode_stats": "episode_id run_id label env turn_count tool_call_count input_tokens "
    "output_tokens cost advantage",
    "annotations": "episode_id run_id label name value text explanation source scorer created_at",
    "run_tags": "run_id label key value",
}
sqlite_only = pytest.mark.parametrize("home", ["sqlite"], indirect=True)


@pytest.fixture
def run_id(store):
    return add_run(store, Run(label="run", kind="log")).run_id


def rows(sql):
    return [tuple(row.values()) for row in query(sql)]


def round_trip(store, run_id, episode):
    return next(load_episodes(store, add_episodes(store, run_id, [(None, episode)])))


def stored_characters(store):
    with store.reading() as connection:
        of_text = (tables.texts, tables.details, tables.turns, tables.steps, tables.tool_calls)
        found = (row for table in of_text for row in connection.exec_driver_sql(str(select(table))))
        return sum(len(str(value)) for row in found for value in row if value is not None)


def words(length, rng=random.Random(0)):  # noqa: B008
    return " ".join(f"{rng.getrandbits(32):09x}" for _ in range(length // 10))


def chat(turns, length=2000):
    said = [{"role": "system", "content": words(1000)}]
    for _ in range(turns):
        said.append({"role": "user", "content": words(length)})
        said.append({"role": "assistant", "content": words(200)})
    return said


def template(messages):
    return "".join(f"<|{one['role']}|>{one['content']}</s>" for one in messages) + "<think>"


@pytest.mark.slow
@settings(max_examples=120)
@given(episode=strategies.long_episodes | strategies.episodes)
def test_any_conversation_comes_back_and_the_views_agree_with_it(store, run_id, episode):
    def view(columns, name, order):
        with store.reading() as connection:
            sql = f"SELECT {columns} FROM {name} WHERE episode_id = {number} ORDER BY {order}"
            return [tuple(row) for row in connection.exec_driver_sql(sql)]

    def texts(found):
        return [tuple(unescape(v) if isinstance(v, str) else v for v in row) for row in found]

    number, stored = round_trip(store, run_id, episode)
    assert strategies.exactly(stored) == strategies.exactly(episode)
    assert texts(view("prompt, completion, reasoning", "turns", "turn")) == [
        (turn.prompt, turn.completion, turn.reasoning) for turn in episode.turns
    ]
    assert view("observation", "steps", "step") == [
        (None if step.observation is None else dump_json(step.observation),)
        for step in episode.steps
    ]
    entries = episode.entries()
    assert texts(view("position, turn, role, content", "messages", "position")) == [
        (position, turn, message.role, message.text)
        for position, (turn, message, _) in enumerate(entries)
    ]
    assert texts(view("turn, name, result", "tool_calls", "position")) == [
        (turn, call and call.name, result and result.text)
        for turn, call, result in tool_uses(entries)
    ]
    first = [(number, FirstPrompt.of(episode))] if episode.turns else []
    assert list(read_first_prompts(store, [number]).items()) == first


@sqlite_only
@pytest.mark.parametrize("window", [999, 9, 1], ids=["whole", "sliding", "no history"])
@pytest.mark.parametrize("render", [flat_prompt, template, lambda _: None])
def test_a_rollout_is_stored_once(store, run_id, render, window):
    said = chat(40)
    asked = [[said[0], *said[1:stop][-window:]] for stop in range(2, len(said), 2)]
    turns = [
        {"messages": messages, "prompt": render(messages), "completion": reply["content"]}
        for messages, reply in zip(asked, said[2::2], strict=True)
    ]
    steps = [{"observation": {"screen": message["content"]}} for message in said[1::2]]
    episode = Episode(task="t", turns=json.loads(json.dumps(turns)), steps=steps)
    _, stored = round_trip(store, run_id, episode)
    assert (stored == episode, stored.messages == said) == (True, True)
    assert stored_characters(store) < 1.2 * sum(len(message["content"]) for message in said)


@sqlite_only
def test_a_history_without_its_replies_is_stored_once(store, run_id):
    said = chat(200, 100)
    turns = [{"messages": said[1:stop:2], "completion": "ok"} for stop in range(2, len(said), 2)]
    episode = Episode(task="t", turns=turns)
    assert round_trip(store, run_id, episode)[1] == episode
    assert stored_characters(store) < 200 * 300


@sqlite_only
@pytest.mark.parametrize("as_given", [json.dumps, dict])
def test_arguments_results_and_reasoning_are_stored_once(store, run_id, as_given):
    said = [{"role": "user", "content": "Go."}]
    for _ in range(20):
        call = {"id": "a", "function": {"name": "f", "arguments": as_given({"a": words(2000)})}}
        said.append({"role": "assistant", "reasoning_content": words(2000), "tool_calls": [call]})
        said.append({"role": "tool", "content": [{"type": "text", "text": words(2000)}]})
    assert round_trip(store, run_id, Episode(messages=said))[1].messages == said
    assert stored_characters(store) < 1.2 * 20 * 6000


@sqlite_only
def test_an_observation_that_is_shown_as_json_is_stored_once(store, run_id):
    seen = {"grid": list(range(1000, 2000))}
    turn = {"messages": [{"role": "user", "content": json.dumps(seen)}]}
    episode = Episode(task="t", turns=[turn], steps=[{"observation": seen}])
    assert round_trip(store, run_id, episode)[1] == episode
    assert stored_characters(store) < 1.2 * len(json.dumps(seen))


@sqlite_only
def test_a_long_episode_is_logged_and_read_without_building_its_prompts(store, run_id):
    said, log = chat(200), PromptLog()
    asked = [said[:stop] for stop in range(2, len(said), 2)]
    tracemalloc.start()
    try:
        turns = [Turn(messages=one, prompt=log.add(template(one), one)) for one in asked]
        _, rolled_out = round_trip(store, run_id, Episode(task="t", turns=turns))
        _, logged = round_trip(store, run_id, checked_episode(Episode(messages=said)))
        _, again = round_trip(store, run_id, checked_episode(logged))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < sum(len(template(one)) for one in asked) / 4
    assert [turn.prompt for turn in rolled_out.turns] == list(map(template, asked))
    assert [turn.prompt for turn in again.turns] == list(map(flat_prompt, asked))


@sqlite_only
@pytest.mark.parametrize("odd", ["", "\0"])
def test_text_that_was_removed_from_an_episode_is_not_stored_again(store, run_id, odd):
    said = chat(40)
    said[1]["content"] += odd
    _, episode = round_trip(store, run_id, Episode(messages=said))
    episode.turns, episode.last_messages = episode.turns[:2], []
    number, stored = round_trip(store, run_id, episode)
    assert stored == episode
    [(text,)] = rows(f"SELECT transcript FROM rb_details WHERE episode_id = {number}")
    assert (said[3]["content"] in text, said[5]["content"] in text) == (True, False)


def test_a_long_prompt_is_shared_until_its_last_episode_is_deleted(store):
    def delete(run):
        delete_run(store, run.run_id)
        return rows("SELECT count(*) FROM rb_texts")[0][0]

    system, *said = chat(2)
    first, second = ({"messages": [system, *said[at : at + 2]]} for at in (0, 2))
    both, one = record([first, second] * 10), record([first] * 10)
    assert stored_characters(store) < 5000 + 30 * 700
    assert rows("SELECT count(*) FROM rb_texts") == [(3,)]
    assert delete(both) == 2
    assert [episode.messages for episode in one.episodes()] == [first["messages"]] * 10
    assert delete(one) == 0


def test_an_image_is_stored_once_and_goes_with_its_last_episode(store):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 5000}}
    said = [{"role": "user", "content": [image]}, {"role": "assistant", "content": "A cat."}]
    first, second = (record([{"messages": said}] * 10) for _ in range(2))
    assert stored_characters(store) < 2 * 20_000
    delete_run(store, first.run_id)
    assert [episode.messages for episode in second.episodes()] == [said] * 10
    delete_run(store, second.run_id)
    assert rows("SELECT * FROM rb_texts") == []


def test_a_trainers_own_advantage_is_preferred(home):
    group = {"task": "t", "group": "g", "train_step": 1}
    run = record([group | {"total_reward": 3, "advantage": 0.25}, group | {"total_reward": 0}])
    assert rows("SELECT advantage FROM episode_stats ORDER BY episode_id") == [(0.25,), (-1.5,)]
    assert [episode.advantage for episode in run.episodes()] == [0.25, None]


@pytest.mark.slow
@pytest.mark.parametrize("home", ["postgresql"], indirect=True)
def test_a_text_that_a_writer_is_about_to_use_is_not_removed(store):
    with store.writing() as connection:
        add_texts(connection, {"wanted": "a", "unused": "b"})
    with store.writing() as writer:
        add_texts(writer, {"wanted": "a"})
        with store.writing() as deleter:
            remove_unused_texts(deleter)
    assert rows("SELECT hash FROM rb_texts") == [("wanted",)]


def test_the_stats_are_null_where_they_are_unknown(home):
    known = {"completion": "a", "input_tokens": 5, "output_tokens": 2, "cost": 0.25}
    group = {"task": "t", "group": "g", "train_step": 1}
    calling = known | {"tool_calls": [{"name": "f"}]}
    episodes = [
        group | {"total_reward": 3, "turns": [known, calling]},
        group | {"total_reward": 0, "turns": [known, {"completion": "b", "input_tokens": 1}]},
        group | {"total_reward": 9, "turns": [known, {"prompt": "?"}], "error": "timed out"},
        group | {"total_reward": 7, "train_step": 2},
        {"task": "t", "total_reward": 1},
    ]
    record(episodes, env="e")
    assert [row[3:] for row in rows("SELECT * FROM episode_stats ORDER BY episode_id")] == [
        ("e", 2, 1, 10, 4, 0.5, 1.5),
        ("e", 2, 0, 6, None, None, -1.5),
        ("e", 2, 0, 5, 2, 0.25, None),
        ("e", None, None, None, None, None, 0),
        ("e", None, None, None, None, None, None),
    ]


def test_the_new_views_have_their_columns_and_follow_their_episodes(store, run_id):
    reply = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"a": 1}}]}
    [number] = add_episodes(store, run_id, [(0, Episode(task="t", messages=[reply]))])
    marks = [
        {"episode_id": number, "name": "odd", "source": source, "value": day}
        | {"created_at": datetime(2030, 1, day, tzinfo=UTC)}
        for source, day in [("judge", 2), ("judge", 1), ("person", 1)]
    ]
    with store.writing() as connection:
        connection.execute(tables.annotations.insert(), marks)
        connection.execute(tables.run_tags.insert(), {"run_id": run_id, "key": "k", "value": "v"})
    for view, columns in NEW_VIEWS.items():
        assert list(query(f"SELECT * FROM {view}")[0]) == columns.split()
    assert rows("SELECT source, value FROM annotations ORDER BY 1") == [("judge", 2), ("person", 1)]
    assert rows("SELECT arguments, result, is_error FROM tool_calls") == [('{"a":1}', None, None)]
    supersede_episodes(store, [number])
    assert [view for view in NEW_VIEWS if rows(f"SELECT * FROM {view}")] == ["run_tags"]
    delete_run(store, run_id)
    for table in (tables.annotations, tables.run_tags, tables.tool_calls):
        assert rows(f"SELECT * FROM {table.name}") == []
