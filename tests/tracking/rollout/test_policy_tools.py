"""An agent with tools behind a real HTTP server, a function and a command."""

import asyncio
import json
import sys
import threading
from pathlib import Path

import openai
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import rollbook
from rollbook.records.message import ToolCall, read_tool_call
from rollbook.rollout.policies.base import as_text_messages, split_calls
from tests.toys import Counter
from tests.tracking.rollout.test_openai import answer, failure, server  # noqa: F401

PRICES = {"tea": 3, "cake": 4}


class Shop(rollbook.Environment):
    goal = 'Answer {"total": N}.'

    def reset(self, seed, scenario=None, difficulty=None):
        return rollbook.Start("What do tea and cake cost?")

    def model_tools(self):
        return [self.price, self.add]

    def price(self, item: str) -> int:
        """Look up a price."""
        return PRICES[item]

    def add(self, a: int, b: int) -> int:
        return a + b

    def step(self, action):
        return rollbook.Transition("", float(action == {"total": 7}), done=True)


def call(name, arguments, **fields):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def shop(policy="openai:small", **options):
    (episode,) = rollbook.evaluate(Shop, policy, seeds=0, mlflow=False, **options).episodes()
    return episode


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


@pytest.fixture
def agent(server):  # noqa: F811
    """Parallel calls, one that fails, bad arguments of three kinds, and then the answer."""
    signed = {"id": "a", "extra_content": {"signature": "s"}}
    prices = [
        call("price", '{"item": "tea"}', **signed),
        call("price", {"item": "cake"}),
        call("price", '{"item": "gin"}', id=""),
    ]
    mistakes = [call("add", '{"a": 3, "b"', id="b"), call("add", '{"a": "x"}'), call("sum", "")]
    server.script = [
        answer(None, "tool_calls", tool_calls=prices),
        answer("Adding.", "stop", tool_calls=mistakes),
        answer(None, "stop", tool_calls=[call("add", '{"a": 3, "b": 4}', id="a")]),
        answer('{"total": 7}', tool_calls=None),
    ]
    return server


@pytest.mark.slow
def test_an_agent_runs_over_http_and_sql_counts_its_calls(agent, cli):
    env = f"--env={__name__}:Shop"
    cli("evaluate", env, "--policy=openai:small", "--seeds=0", "--no-mlflow")

    counts = "COUNT(*) AS calls, SUM(CASE WHEN is_error THEN 1 ELSE 0 END) AS errors"
    assert rollbook.query(f"SELECT name, {counts} FROM tool_calls GROUP BY name ORDER BY name") == [
        {"name": "add", "calls": 3, "errors": 2},
        {"name": "price", "calls": 3, "errors": 1},
        {"name": "sum", "calls": 1, "errors": 1},
    ]
    assert rollbook.query("SELECT total_reward FROM episodes") == [{"total_reward": 1}]
    reasons = rollbook.query("SELECT finish_reason FROM turns ORDER BY turn")
    assert [row["finish_reason"] for row in reasons] == ["tool_calls"] * 3 + ["stop"]
    broken = "SELECT arguments FROM tool_calls WHERE turn = 1 AND result LIKE '%not a JSON%'"
    assert rollbook.query(broken) == [{"arguments": '{"a": 3, "b"'}]


def test_what_is_sent_back_suits_a_strict_server(agent):
    assert results(shop())[:3] == ["3", "4", "Error: KeyError: 'gin'"]

    for request in agent.requests:
        assert [tool["function"]["name"] for tool in request["tools"]] == ["price", "add"]
    messages = agent.requests[-1]["messages"]
    calls = [call for message in messages for call in message.get("tool_calls", [])]
    answers = [message for message in messages if message["role"] == "tool"]
    assert [call["id"] for call in calls] == [message["tool_call_id"] for message in answers]
    assert all(call["id"] for call in calls)
    assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in calls)
    assert {key for each in answers for key in each} == {"role", "tool_call_id", "name", "content"}
    assert (messages[2]["content"], calls[0]["extra_content"]) == (None, {"signature": "s"})


@pytest.mark.parametrize(
    ("usage", "cost"),
    [
        ({"cost": 0.002}, 0.002),
        ({"cost": 0}, 0),
        ({"estimated_cost": 0.5}, 0.5),
        ({"cost": {"total_cost": 0.25}}, 0.25),
        ({"cost": "free"}, None),
        ({}, None),
    ],
)
@pytest.mark.slow
def test_the_cost_is_what_the_server_reports(usage, cost, server):  # noqa: F811
    server.script = [answer('{"total": 7}')]
    server.script[0][1]["usage"] |= usage
    assert shop().turns[0].cost == cost


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "library/gemma3:latest does not support tools"),
        (400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser'),
        (404, "No endpoints found that support tool use."),
        (500, "tools param requires --jinja flag"),
    ],
)
def test_a_server_without_tool_calling_stops_the_run(status, message, server):  # noqa: F811
    server.script = [failure(status, message)]
    with pytest.raises(rollbook.InputError, match=r"takes no tools for 'small'.*enable tool"):
        shop()


def test_a_call_that_the_server_leaves_as_text_is_a_warning(server, caplog):  # noqa: F811
    server.script = [answer('<tool_call>{"name": "price", "arguments": {}}</tool_call>')]
    assert not results(shop())
    assert "start the server with a tool call parser" in caplog.text


def test_an_async_function_may_return_the_clients_own_response(agent):
    client = openai.AsyncOpenAI(base_url=agent.url, api_key="none")

    async def act(messages, tools):
        return await client.chat.completions.create(model="m", messages=messages, tools=tools)

    episode = shop(act)
    assert (episode.total_reward, len(results(episode))) == (1, 7)
    assert {(turn.input_tokens, turn.output_tokens) for turn in episode.turns} == {(11, 5)}
    assert "is_error" not in json.dumps(agent.requests)


def test_a_function_may_return_a_message_in_either_shape():
    use = {"type": "tool_use", "id": "u", "name": "price", "input": {"item": "tea"}}
    replies = [
        {"content": [use], "stop_reason": "tool_use", "usage": {"input_tokens": 9}},
        {"content": None, "tool_calls": [call("add", {"a": 3, "b": 4})], "usage": {"cost": 0.5}},
        {"content": '{"total": 7}', "reasoning_content": "Done.", "finish_reason": "length"},
    ]
    episode = shop(lambda turn: {"role": "assistant"} | replies[turn])

    first, second, last = episode.turns
    assert first.tool_calls == [call("price", '{"item":"tea"}', id="u")]
    assert results(episode) == ["3", "7"]
    assert (first.input_tokens, second.cost, last.reasoning) == (9, 0.5, "Done.")
    assert [turn.finish_reason for turn in episode.turns] == ["tool_calls"] * 2 + ["length"]


@pytest.mark.parametrize("returned", [{"total": 7}, {"role": "user", "content": "7"}, None, ["7"]])
def test_anything_else_that_a_function_returns_is_an_error(returned):
    assert "not the completion's text, a message" in shop(lambda: returned).error


def test_a_function_keeps_its_default_for_tools_when_none_is_offered():
    seen = []

    def act(messages, tools="mine"):
        seen.append(tools)
        return "{}"

    rollbook.evaluate(Counter, act, seeds=0, max_steps=1, mlflow=False)
    shop(act)
    assert (seen[0], seen[1][0]["function"]["description"]) == ("mine", "Look up a price.")


def test_an_async_function_is_cancelled_at_the_time_limit():
    cancelled = threading.Event()

    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    assert "timed out after 0.2 s" in shop(hang, timeout=0.2).error
    assert cancelled.wait(30)


def test_a_command_reads_of_the_tools_and_calls_them_in_text():
    Path("agent.py").write_text(
        "import sys\n"
        "print('{\"total\": 7}' if '<tool_response>' in sys.stdin.read() else\n"
        '  \'Hm. <tool_call>{"name": "price", "arguments": {"item": "tea"}}</tool_call>\')'
    )
    episode = shop(None, completion_command=f"{sys.executable} agent.py")

    assert (episode.total_reward, episode.turns[0].completion) == (1, "Hm.")
    assert '"description": "Look up a price."' in episode.turns[0].prompt
    assert episode.turns[1].prompt.endswith(
        '{"name": "price", "arguments": {"item":"tea"}}\n</tool_call>\n\n'
        "User:\n<tool_response>\n3\n</tool_response>\n\nAssistant:"
    )


F = '{"name": "f", "arguments": {"x": 1}}'


@pytest.mark.parametrize(
    ("completion", "text", "calls"),
    [
        (" No call. ", " No call. ", []),
        (f"A <tool_call>{F}</tool_call><tool_call>\n{F}", "A", [("f", {"x": 1})] * 2),
        ('<tool_call>{"name": "f", "parameters": {"x": 1}}</tool_call>', "", [("f", {"x": 1})]),
        ('<tool_call>{"name": "f", "arguments": "{}"}</tool_call>', "", [("f", {})]),
        ('<tool_call>{"name": "f"}</tool_call>', "", [("f", {})]),
        ('<tool_call>{"name": "f", "arguments": {"x</tool_call>', "", [("f", None)]),
        ("<tool_call>[1]</tool_call>", "", [(None, None)]),
        (f"<think><tool_call>{F}</tool_call>? No.</think>7", None, []),
        (f"<think>So.</think>\n<tool_call>{F}", "<think>So.</think>\n", [("f", {"x": 1})]),
    ],
)
def test_calls_are_read_from_text(completion, text, calls):
    rest, found = split_calls(completion)
    assert rest == (completion if text is None else text)
    assert [(each.name, each.parsed_arguments) for each in map(read_tool_call, found)] == calls


@given(st.lists(st.tuples(st.text(min_size=1), st.dictionaries(st.text(), st.text())), min_size=1))
@example([("<think>", {"a": "</think> </tool_call> <tool_call>"})])
def test_calls_that_are_written_as_text_read_back(written):
    calls = [ToolCall(None, name, arguments).as_dict() for name, arguments in written]
    _, message = as_text_messages([{"role": "assistant", "content": "Hi", "tool_calls": calls}], [])
    assert split_calls(message["content"]) == ("Hi", calls)


def own_loop(prompt):
    call = {"id": "c", "function": {"name": "look", "arguments": "{}"}}
    usage = {"prompt_tokens": 10, "completion_tokens": 2, "total_tokens": 15}
    return [
        *prompt,
        {"choices": [{"message": {"role": "assistant", "tool_calls": [call]}}], "usage": usage},
        {"role": "tool", "tool_call_id": "c", "content": "7"},
        {"role": "assistant", "content": "7", "usage": {"input_tokens": 20, "output_tokens": 1}},
    ]


@pytest.mark.parametrize("system", [None, [], [{"role": "system", "content": "Mine."}]])
def test_a_function_may_run_its_own_loop_and_return_the_conversation(system):
    asked = [{"role": role, "content": role} for role in ("user", "assistant", "user")]

    def agent(messages):
        return own_loop([] if system is None else system + messages)

    rows = [{"prompt": asked, "answer": "7"}]
    options = {"reward": "exact", "price": (1e6, 1e6), "mlflow": False}
    result = rollbook.evaluate(dataset=rows, policy=agent, **options)
    [episode] = result.episodes()
    assert episode.success
    assert episode.turns[0].messages == (system or []) + asked
    assert [message["role"] for message in episode.messages[-3:]] == [
        "assistant",
        "tool",
        "assistant",
    ]
    [stats] = rollbook.query("SELECT * FROM episode_stats")
    assert (stats["input_tokens"], stats["output_tokens"], stats["cost"]) == (30, 6, 36)
    assert rollbook.query("SELECT name, result FROM tool_calls") == [
        {"name": "look", "result": "7"}
    ]


def test_an_own_loop_takes_one_step_of_an_environment_for_each_call():
    def agent(messages):
        return [*own_loop(messages)[:-1], {"role": "assistant", "content": '{"add": 1}'}]

    [episode] = rollbook.evaluate(Counter, agent, seeds=1, mlflow=False).episodes()
    assert episode.success
    assert [step.turn for step in episode.steps] == list(range(1, len(episode.turns), 2))
    assert "no reply of the model" in shop(lambda messages: messages).error
