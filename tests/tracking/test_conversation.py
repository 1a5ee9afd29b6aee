import copy
import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion
from pydantic import ValidationError

from rollbook import Episode, flat_prompt
from rollbook.records.conversation import tool_uses
from rollbook.records.episode import Turn
from rollbook.records.message import ChatMessage, ToolCall, normalize
from rollbook.records.prompts import PromptLog
from rollbook.records.reasoning import split_reasoning
from tests.tracking import strategies


def user(text):
    return {"role": "user", "content": text}


def assistant(text, *calls):
    listed = [{"id": key, "function": {"name": name, "arguments": "{}"}} for key, name in calls]
    return {"role": "assistant", "content": text} | ({"tool_calls": listed} if calls else {})


def tool(call_id, text):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def said(**fields):
    entries = Episode(task="t", **fields).entries()
    return [(turn, message.role[0], message.text) for turn, message, _ in entries]


@pytest.mark.parametrize(
    ("text", "answer", "reasoning"),
    [
        ("yes", "yes", None),
        ("<think>\nhm\n</think>\n\nyes", "yes", "hm"),
        ("hm</think>yes", "yes", "hm"),
        ("<think>a<think>b</think>c</think>yes", "yes", "a\nb\nc"),
        ("<think>cut off", "", "cut off"),
        ("<think></think>yes", "yes", None),
        ('{"say": "</think>"}', '{"say": "</think>"}', None),
    ],
)
def test_reasoning_is_kept_apart(text, answer, reasoning):
    assert split_reasoning(text) == (answer, reasoning)
    assert normalize(assistant(text)) == [ChatMessage("assistant", answer, reasoning)]
    assert normalize(user(text)) == [ChatMessage("user", text)]


def test_an_image_or_a_sound_is_a_mark_and_a_tools_data_is_json():
    parts = [
        {"type": "text", "text": "What is it?"},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        {"type": "input_audio", "input_audio": {"data": "AAAA"}},
        {"type": "document", "source": {"type": "base64", "data": "AAAA"}},
    ]
    assert normalize(user(parts))[0].text == "What is it?\n[image]\n[audio]\n[document]"
    for data in ([{"type": "file", "name": "a"}], {"type": "user_profile", "age": 3}, [1, 2], 7):
        assert normalize(tool("a", data))[0].text == json.dumps(data)


def test_anthropics_blocks_read_as_openais_messages():
    thinking = {"type": "thinking", "thinking": "hm", "signature": "x"}
    call = {"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}}
    assert normalize(assistant([thinking, {"type": "text", "text": "Wait."}, call])) == [
        ChatMessage("assistant", "Wait.", "hm", (ToolCall("a", "f", {"x": 1}),))
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image", "source": {}}]},
        {"type": "tool_result", "tool_use_id": "b", "content": "no", "is_error": True},
    ]
    assert normalize(user([*results, {"type": "text", "text": "Go on."}])) == [
        ChatMessage("tool", "[image]", call_id="a", is_error=False),
        ChatMessage("tool", "no", call_id="b", is_error=True),
        ChatMessage("user", "Go on."),
    ]


@pytest.mark.parametrize(
    ("given", "text", "parsed"),
    [
        ('{"a": 1}', '{"a": 1}', {"a": 1}),
        ({"a": 1}, '{"a":1}', {"a": 1}),
        ('{"a": ', '{"a": ', None),
        ("[1]", "[1]", None),
        ("", "", {}),
    ],
)
def test_arguments_are_text_or_an_object(given, text, parsed):
    call = ToolCall(None, "f", given)
    assert (call.arguments_text, call.parsed_arguments) == (text, parsed)


def test_a_result_answers_the_nearest_unanswered_call():
    messages = [
        *(tool("x", "stray"), assistant("", ("0", "ignored"))),
        *(assistant("", ("0", "a"), ("1", "b")), tool("1", "B"), tool("0", "A")),
        *(assistant("", (None, "c"), (None, "d")), tool(None, "C"), tool("new", "D")),
        *(assistant("", ("2", "e"), ("2", "f")), tool("2", "E"), tool(None, "F")),
    ]
    uses = tool_uses(Episode(messages=messages).entries())
    assert [(turn, call and call.name, result and result.text) for turn, call, result in uses] == [
        *[(0, None, "stray"), (0, "ignored", None), (1, "a", "A"), (1, "b", "B")],
        *[(2, "c", "C"), (2, "d", "D"), (3, "e", "E"), (3, "f", "F")],
    ]


@settings(max_examples=40)
@given(strategies.conversations)
def test_a_conversation_can_be_had_back_exactly(messages):
    episode = Episode(task="t", messages=messages)
    assert len(episode.turns) == [message["role"] for message in messages].count("assistant")
    for version in (episode, Episode(**episode.model_dump()), Episode(**episode.given_fields())):
        assert repr(version.messages) == repr(messages)
    expected = [one for message in messages for one in normalize(message)]
    assert repr([entry.message for entry in episode.entries()]) == repr(expected)


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("xy")), min_size=1, max_size=7),
    st.sampled_from([1, 2, 3, 5, 99]),
)
def test_a_sliding_window_gives_each_message_once_though_many_are_equal(exchanges, window):
    system, history, turns = {"role": "system", "content": "s"}, [], []
    for question, answer in exchanges:
        history.append(user(question))
        turns.append({"messages": [system, *history[-window:]], "completion": answer})
        history.append(assistant(answer))
    assert Episode(turns=json.loads(json.dumps(turns))).messages == [system, *history]


def test_histories_that_do_not_simply_grow():
    example = [user("1?"), assistant("1")]
    few_shot = [{"messages": [*example, user(text)], "completion": "n"} for text in "ab"]
    assert said(turns=few_shot) == [
        *[(0, "u", "1?"), (0, "a", "1"), (0, "u", "a"), (0, "a", "n"), (1, "u", "b"), (1, "a", "n")]
    ]
    shortened = [user("a"), assistant("left"), user("b")]
    turns = [{"messages": shortened[:1], "completion": "I go left"}, {"messages": shortened}]
    assert said(turns=turns) == [(0, "u", "a"), (0, "a", "I go left"), (1, "u", "b")]
    agents = [[user("A")], [user("B")], [user("A"), assistant("0"), user("A2")]]
    turns = [{"messages": one, "completion": str(n)} for n, one in enumerate(agents)]
    assert [text for _, _, text in said(turns=turns)] == ["A", "0", "B", "1", "A2", "2"]
    prompts = [{"prompt": "Q1", "completion": "A1"}, {"prompt": "Q1\nA1\nQ2", "completion": "A2"}]
    assert [text for _, _, text in said(turns=prompts)] == ["Q1", "A1", "Q2", "A2"]


def test_the_clients_own_objects_give_their_usage():
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    reply = {"role": "assistant", "content": None, "tool_calls": [call]}
    response = ChatCompletion(
        id="r",
        created=0,
        model="m",
        object="chat.completion",
        choices=[{"index": 0, "finish_reason": "tool_calls", "message": reply}],
        usage={"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 9, "cost": 0.5},
    )
    usage = {"input_tokens": 1, "cache_read_input_tokens": 4, "output_tokens": 3}
    anthropic = assistant("a") | {"usage": usage, "stop_reason": "max_tokens"}
    episode = Episode(messages=[user("?"), response, response.choices[0].message, anthropic])
    assert episode.messages == [user("?"), reply, reply, anthropic]
    assert [
        (turn.input_tokens, turn.output_tokens, turn.cost, turn.finish_reason, turn.tool_calls)
        for turn in episode.turns
    ] == [(7, 2, 0.5, "tool_calls", [call]), (*[None] * 4, [call]), (5, 3, None, "length", [])]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": "hello"}, "give a list of messages"),
        ({"messages": [user("a"), {"content": "b"}]}, r"messages\[1\].*with a role"),
        ({"messages": [user("a")], "turns": [{}]}, "only one of them"),
        ({"turns": [{}, {"messages": ["a"]}]}, r"turns\.1\.messages has"),
    ],
)
def test_a_bad_conversation_is_refused(fields, message):
    with pytest.raises(ValidationError, match=message):
        Episode(task="t", **fields)


def test_an_episode_without_the_newer_fields_dumps_as_it_did():
    episode = Episode(task="t", turns=[{"prompt": "?", "completion": "!"}])
    dumped = json.loads(episode.model_dump_json())
    assert (list(dumped)[-2:], list(dumped["turns"][0])[-1]) == (
        ["turns", "steps"],
        "output_tokens",
    )


def test_turns_share_one_copy_of_each_message():
    history = [user("a"), assistant("b"), user("c")]
    episode = Episode(turns=[{"messages": history[:1]}, {"messages": history}])
    assert episode.turns[0].messages[0] is episode.turns[1].messages[0] is not history[0]


def test_a_lazy_prompt_behaves_as_its_string():
    [turn] = Episode(messages=[user("a"), assistant("b")]).turns
    eager = Turn(**turn.model_dump())
    assert (type(turn.prompt), turn.prompt) == (str, flat_prompt([user("a")]))
    for version in (turn, copy.deepcopy(turn), pickle.loads(pickle.dumps(turn))):
        assert (version, repr(version)) == (eager, repr(eager))
        assert (json.dumps(dict(version)), version.model_dump_json()) == (
            json.dumps(dict(eager)),
            eager.model_dump_json(),
        )
    turn.prompt = "edited"
    assert turn.model_dump()["prompt"] == "edited"


@settings(max_examples=50)
@given(st.lists(st.lists(strategies.passages, max_size=3).map("".join), max_size=5))
def test_a_log_gives_back_any_prompts(prompts):
    log = PromptLog()
    assert [str(one) for one in [log.add(prompt) for prompt in prompts]] == prompts
