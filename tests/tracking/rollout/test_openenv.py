"""`openenv:URL`, against a real OpenEnv server."""

import json
import socket
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

import rollbook
from rollbook.rollout.adapters import openenv as adapter
from rollbook.rollout.adapters.openenv import OpenEnvEnvironment
from tests.tracking.rollout.test_openenv_server import (
    BY_TOOLS,
    CRASHES,
    ENDS_SESSION,
    REFUSED,
    WITH_TOOLS,
    serving,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def url():
    with serving() as (address, _):
        yield address


def count_up(turn):
    return json.dumps({"number": turn})


def evaluate(url, policy=count_up, **options):
    return rollbook.evaluate(f"openenv:{url}", policy, mlflow=False, **options)


def test_an_episode_is_run_and_recorded(url):
    result = evaluate(url, seeds=2)
    (episode,) = result.episodes()

    assert [step.reward for step in episode.steps] == [-1, -1, 5]
    assert [step.observation for step in episode.steps[:2]] == [
        {"hint": "guess"},
        {"hint": "higher"},
    ]
    assert (episode.status, episode.success, result.run.env_version) == ("ok", True, "2.1")
    instructions = episode.turns[0].messages[0]["content"]
    assert instructions.startswith("Find the secret number.")
    assert '"description": "Your guess", "maximum": 9' in instructions


def test_workers_take_turns_on_a_server_with_one_session(url, monkeypatch):
    monkeypatch.setattr(adapter, "FULL_SERVER_WAIT_S", 0.5)

    def slow(seed, turn):
        time.sleep(1.5 if (seed, turn) == (0, 0) else 0)  # longer than that wait
        return count_up(turn)

    episodes = evaluate(url, slow, seeds="0-7").episodes()
    assert [episode.total_reward for episode in episodes] == [5, 4, 3, 2] * 2


def test_workers_run_in_parallel_where_there_is_room():
    all_running = threading.Barrier(3, timeout=20)

    def in_step(seed):
        all_running.wait()
        return str(seed)

    with serving(sessions=3) as (url, _):
        assert evaluate(url, in_step, seeds="0-2").metrics["success_rate"] == 1


def test_a_server_that_someone_else_fills_stops_the_run(url, monkeypatch):
    with closing(adapter.Session(url.replace("http", "ws"))) as other:
        other.reset({"seed": 0})
        monkeypatch.setattr(adapter, "FULL_SERVER_WAIT_S", 0.3)
        with pytest.raises(rollbook.InputError, match=r"no free session for 0\.3 s: close its"):
            evaluate(url, seeds=0)


def test_an_invalid_action_costs_a_step(url):
    script = ["no idea", '{"number": 10}', '{"number": 1, "why": 0}', str(REFUSED), "1"]
    (episode,) = evaluate(url, lambda turn: script[turn], seeds=1).episodes()

    assert [turn.parsed_ok for turn in episode.turns] == [False, False, False, True, True]
    assert [step.reward for step in episode.steps] == [0, 0, 0, 0, 5]
    assert episode.steps[3].info == {"note": "the action was refused"}
    assert "refused, so nothing happened" in episode.turns[4].messages[-1]["content"]


def test_a_server_that_does_not_describe_itself_can_still_be_run():
    script = ['{"word": "one"}', 'I say {"number": 0}']
    with serving(without=["/schema", "/metadata"]) as (url, _):
        result = evaluate(url, lambda turn: script[turn], seeds=0)
    (episode,) = result.episodes()
    assert [step.reward for step in episode.steps] == [0, 5]
    assert result.run.env_version == "unknown"


@pytest.mark.parametrize(
    ("number", "said"), [(CRASHES, "the game broke"), (ENDS_SESSION, "SESSION_ERROR")]
)
def test_a_server_that_raises_costs_one_episode_which_keeps_its_steps(url, number, said):
    failed, passed = evaluate(url, lambda turn: str([0, number][turn]), seeds="3,0").episodes()
    assert said in failed.error
    assert len(failed.steps) == 1
    assert passed.success


def test_a_lost_session_is_not_replaced_in_mid_episode():
    with serving(sessions=2) as (url, server), closing(OpenEnvEnvironment(url)) as env:
        env.reset(1)
        for connection in list(server.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.close)
        time.sleep(0.5)
        with pytest.raises(rollbook.RollbookError, match="closed the session in mid-episode"):
            env.step({"number": 0})


def test_a_password_in_the_address_is_not_recorded(url):
    result = evaluate(url.replace("//", "//me:hunter2@"), seeds=0, output_dir="out")
    assert result.metrics["success_rate"] == 1
    assert not any(b"hunter2" in path.read_bytes() for path in Path().rglob("*") if path.is_file())
    assert "hunter2" not in repr(result)


def test_a_dead_address_is_one_line_without_its_password():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(
            rollbook.InputError, match=r"^--env openenv:http://me:\*\*\*@.*address\Z"
        ):
            evaluate(f"http://me:hunter2@127.0.0.1:{unused.getsockname()[1]}")
    assert not Path(".rollbook").exists()


def test_a_wrong_path_is_one_line(url):
    with pytest.raises(rollbook.InputError, match=r"^--env .*reaches no OpenEnv server.*\Z"):
        evaluate(f"{url}/elsewhere")


@pytest.mark.parametrize("address", ["", "127.0.0.1:1", "http://127.0.0.1:port", "http://"])
def test_an_invalid_address_is_refused(address):
    with pytest.raises(rollbook.InputError, match="needs a server's address"):
        evaluate(address)


def test_arguments_go_to_the_servers_reset(url):
    result = rollbook.evaluate(
        lambda: OpenEnvEnvironment(url, offset=3), count_up, seeds=1, mlflow=False
    )
    assert [len(episode.steps) for episode in result.episodes()] == [5]


def calling(tool, **arguments):
    call = {"function": {"name": tool, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def run_script(classes, *script):
    """The episode, the tools that it offered, and each result with its flag."""
    offered = {}

    def act(turn, tools):
        offered.update({tool["function"]["name"]: tool["function"] for tool in tools})
        return script[turn]

    with serving(classes=classes) as (url, _):
        (episode,) = evaluate(url, act, seeds=2).episodes()
    results = [message for message in episode.messages if message["role"] == "tool"]
    return episode, offered, [(result["content"], result["is_error"]) for result in results]


def test_each_call_of_an_mcp_tool_is_a_step_with_the_servers_reward():
    episode, offered, results = run_script(
        BY_TOOLS,
        calling("compare", name=0),
        calling("compare", name=CRASHES),
        calling("compare", wrong=1),
        calling("submit", number=1),
        calling("submit", number=2),
    )
    assert offered["compare"]["description"] == "Say where the secret lies."
    assert offered["submit"]["parameters"]["required"] == ["number"]
    assert [is_error for _, is_error in results] == [False, True, True, False, False]
    assert (results[0][0], results[-1][0]) == ("higher", "received")
    assert "too large" in results[1][0]
    assert [step.reward for step in episode.steps] == [None, None, None, -1, 5]
    assert (episode.status, episode.total_reward, episode.success) == ("ok", 4, True)


def test_a_call_may_be_written_as_an_action_and_an_answer_ends_the_episode():
    action = {"type": "call_tool", "tool_name": "submit", "arguments": {"number": 0}}
    episode, _, _ = run_script(BY_TOOLS, json.dumps(action), "I give up.")
    assert [(step.reward, step.done) for step in episode.steps] == [(-1, False), (0, True)]


def test_tools_beside_a_servers_own_actions_take_no_step():
    script = calling("compare", name=0), calling("compare", name=CRASHES), '{"number": 2}'
    episode, _, results = run_script(WITH_TOOLS, *script)
    assert (results[0], results[1][1]) == (("higher", False), True)
    assert [step.reward for step in episode.steps] == [5]
