"""Chat lines: Rollbook's own export, and other tools' conversations."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import rollbook
from rollbook import Episode, InputError, flat_prompt
from rollbook.api.export import export_run
from rollbook.files import json_files
from rollbook.formats import jsonl
from rollbook.formats.packing import pack
from tests.toys import record
from tests.tracking import strategies
from tests.tracking.formats.common import AGENTS, Read, bring, episodes_of, lines, write

ASKED = {"role": "user", "content": "Weather in Oslo?"}
CALL = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": '{"at":1}'}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "c", "content": "rain"}
ANSWER = {"role": "assistant", "content": "Rain."}
CHAT = [ASKED, CALLING, RESULT, ANSWER]
ANY_EPISODE = strategies.episodes | strategies.long_episodes


def as_json(episode):
    """As text, in which NaN equals itself and the halves of a surrogate pair are one character."""
    return json.dumps(episode.model_dump())


def closed_loop(turn_count, window=None, keeps_replies=True):
    said, turns = [], []
    for n in range(turn_count):
        said.append({"role": "user", "content": f"line {n} of the log. " * 20})
        messages = [{"role": "system", "content": "Read."}, *said[-(window or len(said)) :]]
        turns.append({"messages": messages, "prompt": flat_prompt(messages), "completion": f"r{n}"})
        said += [{"role": "assistant", "content": f"r{n}"}] * keeps_replies
    return Episode(task="t", total_reward=1, turns=turns)


def read_lines(*records):
    return Read(write("file", lines(*records)))


def calls_in_sql():
    query = "select turn, name, arguments, result from tool_calls order by episode_id, position"
    with closing(sqlite3.connect(".rollbook/rollbook.db")) as database:
        return database.execute(query).fetchall()


@settings(max_examples=150)
@given(ANY_EPISODE)
def test_any_episode_is_whole_after_packing(episode):
    line = json.loads(json.dumps(pack(episode)))
    assert as_json(jsonl.episode(line)) == as_json(episode)
    assert json.dumps(line["messages"]) == json.dumps(episode.messages)


@pytest.mark.slow
@settings(max_examples=12, phases=[Phase.generate])
@given(st.lists(ANY_EPISODE, min_size=2, max_size=5))
def test_any_run_is_whole_in_another_home(episodes):
    run = record(episodes).run
    export_run(run.run_id, "out.jsonl", format="chat")
    [again] = bring("out.jsonl", home="other")
    assert (again.format, again.run) == ("chat", run)
    assert list(map(as_json, episodes_of(again, "other"))) == list(map(as_json, episodes))


def test_a_series_keeps_its_checkpoints_and_its_images_and_every_line_has_messages():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 999}}
    messages = [ASKED | {"content": [image]}, *CHAT[1:3]]
    for step in (1, 2):
        record([{"task": "t", "messages": messages}], "sft", checkpoint_step=step)
    export_run("sft", "out.jsonl", format="chat")
    text = Path("out.jsonl").read_text()
    assert [json.loads(line)["messages"] for line in text.splitlines()] == [[], messages, messages]
    assert text.count("QUJD" * 999) == 2
    assert not any(one.is_new for one in bring("out.jsonl"))
    _, *checkpoints = bring("out.jsonl", home="other")
    assert [one.run.name for one in checkpoints] == ["sft@1", "sft@2"]
    assert [one.messages for one in episodes_of(checkpoints[1], "other")] == [messages]


@pytest.mark.parametrize("keeps_replies", [True, False])
@pytest.mark.parametrize("window", [None, 0.5])
def test_the_size_is_linear_in_the_turns(window, keeps_replies):
    sizes = []
    for count in (40, 160):
        episode = closed_loop(count, window and int(window * count), keeps_replies)
        export_run(record([episode]).run_id, "out", format="chat")
        sizes.append(Path("out").stat().st_size)
    assert sizes[1] < 4.5 * sizes[0]
    assert sizes[1] < 3 * len(json.dumps(episode.messages))
    assert Read("out").episodes[0].model_dump() == episode.model_dump()


def test_a_jsonl_line_that_cannot_be_imported_again_points_to_chat(monkeypatch, caplog):
    episodes = [closed_loop(70), closed_loop(2)]
    record(episodes)
    export_run("run", "out")
    assert [one.model_dump() for one in Read("out").episodes] == [e.model_dump() for e in episodes]
    assert not caplog.text
    monkeypatch.setattr(json_files, "MAX_LINE", 2**20)
    export_run("run", "out")
    assert "1 line over 1 MB" in caplog.text
    assert "--format chat" in caplog.text
    with pytest.raises(InputError, match="line 1 is over the limit"):
        Read("out")
    export_run("run", "out", format="chat")
    assert len(Read("out").episodes) == 2


def test_an_export_whose_messages_were_edited_is_not_misread():
    line = pack(Episode(task="t", total_reward=1, messages=CHAT)) | {"messages": CHAT[:1] + CHAT}
    with pytest.raises(InputError, match=r"line 1 .*messages were added or removed"):
        read_lines(line)
    del line["rollbook"]
    assert read_lines(line).episodes[0].messages == line["messages"]


@pytest.mark.parametrize("spans", [[[0, 9]], [[-1, 1]], [[2, 1]], [[0.0, 1]], [[0]], None, "ab"])
def test_a_span_outside_the_messages_is_refused(spans):
    line = pack(Episode(task="t", messages=CHAT))
    line["rollbook"]["turns"][0]["messages"] = spans
    with pytest.raises(InputError, match="line 1 is not valid"):
        read_lines(line)


@pytest.mark.parametrize("field", ["label", "kind"])
def test_a_field_that_the_run_lacks_is_named(field):
    run = {"run_id": "71dfa48082db", "label": "sft", "kind": "evaluate"}
    del run[field]
    header = {"format": jsonl.CHAT_VERSION, "run": run, "metrics": []}
    with pytest.raises(InputError, match=rf"line 1 is not valid \(Run lacks the field '{field}'\)"):
        read_lines({"run": header} | pack(Episode(task="t", messages=CHAT)))


def test_a_fine_tuning_file_has_turns_and_calls_but_no_rewards():
    other = [ASKED | {"content": "And Bern?"}, CALLING]
    examples = ({"messages": said, "tools": [{"name": "weather"}]} for said in (CHAT, CHAT, other))
    [run] = bring(write("file", lines(*examples)))
    episodes = episodes_of(run)
    assert (run.format, run.metrics["task_count"]) == ("chat", 2)
    assert [(one.messages, one.sample) for one in episodes] == [(CHAT, 0), (CHAT, 1), (other, 0)]
    assert {one.total_reward for one in episodes} == {None}
    assert episodes[0].metadata == {"tools": [{"name": "weather"}]}
    assert [row[:3] for row in calls_in_sql()] == [(0, "weather", '{"at":1}')] * 3
    assert "the first prompt, and there are no rewards" in run.warnings[0]
    assert not bring("file")[0].is_new


@pytest.mark.parametrize("names", [("task_id", "score"), ("task", "reward")])
def test_anthropics_shape(names):
    use = {"type": "tool_use", "id": "c", "name": "weather", "input": {"at": 1}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": "down", "is_error": True}
    thought = {"type": "thinking", "thinking": "hm"}
    messages = [ASKED, ANSWER | {"content": [thought, use]}, ASKED | {"content": [result]}]
    usage = {"input_tokens": 5, "cache_read_input_tokens": 20, "output_tokens": 3}
    line = {"system": "Be brief.", "messages": messages, "usage": usage, "stop_reason": "tool_use"}
    [run] = bring(write("file", lines(line | dict.fromkeys(names, 7))))
    [episode] = episodes_of(run)
    [turn] = episode.turns
    assert (episode.task, episode.total_reward) == ("7", 7)
    assert episode.messages == [{"role": "system", "content": "Be brief."}, *messages]
    assert (turn.reasoning, turn.input_tokens, turn.finish_reason) == ("hm", 25, "tool_calls")
    assert calls_in_sql() == [(0, "weather", '{"at":1}', "down")]


def test_one_key_gives_the_reward_of_the_whole_file():
    read = read_lines(
        {"messages": CHAT, "score": 90, "metadata": {"instance_id": 3.0}, "epoch": 0.5},
        {"messages": json.dumps(CHAT), "score": 10, "reward": 0, "error": "boom", "epoch": 1},
    )
    first, second = read.episodes
    assert (first.task, first.total_reward, first.metadata["score"]) == ("3", None, 90)
    assert (second.total_reward, second.status, second.sample) == (0, "error", 0)
    assert "'metadata.instance_id', and the reward is 'reward'" in read.warnings[0]


def test_a_greeting_and_a_sampling_seed_do_not_make_all_conversations_one_task():
    system = {"role": "system", "content": "Help."}
    questions = [ASKED | {"content": text} for text in "aab"]
    read = read_lines(*({"seed": 1, "messages": [system, ANSWER, one]} for one in questions))
    assert [one.sample for one in read.episodes] == [0, 1, 0]


def test_the_model_is_the_policy_unless_there_are_several():
    assert read_lines({"messages": CHAT, "model": "a"}).run.policy == "a"
    read = read_lines(*({"messages": [ASKED], "model": name} for name in "ab"))
    assert [run.policy for run in read.runs] == ["a", "b"]
    assert "no assistant" in read.warnings[1]


@pytest.mark.parametrize("task", ["task", "task_id"], ids=["jsonl", "chat"])
def test_each_model_is_a_run_unless_they_are_one_training(task):
    def rewards(name, rows, **columns):
        found = bring(write(name, lines(*rows)), columns=columns)
        return {one.run.label: one.metrics["mean_total_reward"] for one in found}

    rows = [
        {task: n // 2, "messages": CHAT, "model": f"co/{n % 2}", "reward": n, "arm": n // 3}
        for n in range(6)
    ]
    for _ in range(2):
        assert rewards("two", rows) == {"two--co--0": 2, "two--co--1": 3}
    assert len(rollbook.query("SELECT run_id FROM runs")) == 2
    assert rewards("two", rows, model="arm") == {"two--0": 1, "two--1": 4}
    assert rewards("steps", [row | {"step": row["reward"] % 2} for row in rows]) == {"steps": 2.5}
    assert len(rewards("both", [row | {"step": row["arm"]} for row in rows])) == 2
    rows.append({task: 9, "messages": CHAT, "reward": 6})
    with pytest.raises(InputError, match=r"some that name none.*--column model=none"):
        rewards("unnamed", rows)
    assert rewards("unnamed", rows, model="none") == {"unnamed": 3}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"messages": []}, "'messages' is empty"),
        ({"messages": "hello"}, "give a list of messages"),
        ({"messages": [ASKED, {"from": "gpt"}], "system": "x"}, r"messages\[1\] .* with a role"),
        ({"reward": "lots"}, "total_reward is 'lots'"),
    ],
)
def test_an_invalid_line_is_named(changes, cause):
    with pytest.raises(InputError, match=f"file, line 2 .*{cause}.*--skip-bad"):
        read_lines({"messages": CHAT}, {"messages": CHAT} | changes)


def test_lines_with_a_task_and_a_reward_have_their_messages_once():
    read = read_lines(
        {"task": "a", "messages": CHAT},
        {"task": "b", "reward": 1, "messages": ["not", "messages"]},
        {"prompt": "Oslo?", "score": 1, "messages": CHAT},
    )
    assert (read.format, read.warnings) == ("jsonl", [])
    assert [one.metadata for one in read.episodes] == [
        {},
        {"messages": ["not", "messages"]},
        {"prompt": "Oslo?"},
    ]
    assert read.episodes[0].messages == CHAT
    assert [len(one.turns) for one in read.episodes] == [2, 0, 2]
    assert read.episodes[2].task == Episode(turns=[{"prompt": "Oslo?"}]).task


def test_the_last_calls_and_results_of_other_tools_are_in_the_view():
    row = {"prompt": [ASKED], "completion": [CALLING, RESULT] * 2, "reward": 1.0}
    pq.write_table(pa.Table.from_pylist([row | {"step": 1}]), "trl.parquet")
    bring("trl.parquet", write("results.jsonl", lines(row | {"example_id": 0})), AGENTS)
    weather = [(turn, "weather", '{"at":1}', "rain") for turn in (0, 1)]
    sums = [(0, "add", '{"a": 1, "b": 2}', "3"), (1, "add", '{"a": 3, "b": 2}', "5")]
    assert calls_in_sql() == [*weather, *weather, *sums]


def said(text):
    return {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": text}],
    }


def gym(asked, output, **keys):
    return {"responses_create_params": {"input": asked}, "response": {"output": output}} | keys


def test_only_a_responses_output_is_the_models_own():
    history = [ASKED, said("Scripted."), ASKED]
    first, other, unanswered = read_lines(
        gym(history, [said("Rain."), ASKED, said("Snow.")], reward=1),
        gym([*history, ASKED], [[said("Sun.")], [said("Sun."), ASKED, said("Fog.")]], reward=0),
        gym(history, [], reward=0),
    ).episodes
    assert [turn.completion for turn in first.turns] == ["Rain.", "Snow."]
    assert [turn.completion for turn in other.turns] == ["Sun.", "Fog."]
    assert (len(first.messages), unanswered.turns, first.task == other.task) == (6, [], False)


@pytest.mark.parametrize(
    "extras", [{"task": {"id": 7}, "seed": 3}, {"prompt": "?", "trajectory": [], "task_id": 7}]
)
def test_nemo_gym_lines_are_not_taken_for_rollbooks_own(extras):
    line = gym([ASKED], [said("Rain.")], reward=1, reward_components={"polite": 0.5}) | extras
    line["responses_create_params"]["tools"] = [{"name": "weather"}]
    unstarted = gym([], [], reward=0, _ng_failure_class="timeout") | extras
    read = read_lines(line, unstarted)
    episode, failed = read.episodes
    assert (read.format, episode.task, episode.turns[0].completion) == ("chat", "7", "Rain.")
    assert episode.metadata["responses_create_params"] == {"tools": [{"name": "weather"}]}
    assert (episode.outcomes, failed.error) == ({"polite": 0.5}, "timeout")
