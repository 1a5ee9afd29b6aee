"""The agent loop on a dataset."""

import pytest

import rollbook
from rollbook.errors import InputError
from rollbook.rollout.tools import load_tools


def search(query: str, limit: int = 3) -> list[str]:
    """Find pages.

    Args:
        query: What to look for.
    """
    return [query] * limit


def searcher(messages):
    call = {"function": {"name": "search", "arguments": {"query": "q", "limit": 1}}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def test_a_function_is_described_from_its_signature_and_docstring():
    [tool] = load_tools([f"{__name__}:search"])
    assert (tool.name, tool.description) == ("search", "Find pages.")
    assert tool.parameters["required"] == ["query"]
    assert tool.parameters["properties"] == {
        "query": {"type": "string", "description": "What to look for."},
        "limit": {"type": "integer", "default": 3},
    }


@pytest.mark.parametrize(
    ("tools", "message"),
    [(["search"], "module:name"), ([search, search], "two tools"), ([5], "not a function")],
)
def test_bad_tools_are_refused(tools, message):
    with pytest.raises(InputError, match=message):
        load_tools(tools)


@pytest.mark.parametrize(("max_turns", "turns"), [(3, 3), (None, 50)])
def test_an_agent_that_never_answers_is_cut_off_and_still_graded(max_turns, turns):
    def calls(messages):
        return -sum(message["content"] == '["q"]' for message in messages)

    options = {"tools": search, "max_turns": max_turns, "mlflow": False}
    result = rollbook.evaluate(dataset=[{"prompt": "?"}], reward=calls, policy=searcher, **options)
    [episode] = result.episodes()
    assert (episode.status, len(episode.turns)) == ("truncated", turns)
    assert result.metrics["mean_total_reward"] == -turns
    assert result.metrics["mean_tool_calls"] == turns
