"""`rollbook mcp`, called by the official client."""

import json
import os

import anyio
import pytest

import rollbook
from tests.conftest import ROLLBOOK
from tests.toys import record
from tests.trainings import drifting

pytestmark = pytest.mark.slow


def test_each_tool_answers_as_its_command_does_within_a_bound(call):
    from mcp import ClientSession, StdioServerParameters, stdio_client

    trained = record(drifting(), "drift", kind="train")
    long = [{"role": role, "content": "x" * 9000} for role in ("user", "assistant") * 30]
    for label in "ab":
        tried = [{"task": t, "success": t <= label, "total_reward": 1} for t in "abc"]
        record([*tried, {"task": "long", "success": True, "messages": long}], label)
    last = rollbook.episodes("b").ids[-1]
    query = "SELECT label, COUNT(*) AS n FROM episodes GROUP BY 1 ORDER BY 1"
    same_as_command = [
        ("runs", {}, ["runs"]),
        ("sql", {"query": query}, ["sql", query]),
        ("compare", {"baseline": "a", "candidate": "b"}, ["compare", "a", "b"]),
        ("diagnose", {"run": "drift"}, ["diagnose", "drift"]),
        ("tasks", {"run": "a"}, ["tasks", "a"]),
    ]
    others = [
        ("schema", {}),
        ("transcript", {"episode_id": last, "first_turn": 20}),
        ("sql", {"query": "SELECT * FROM turns"}),
        ("sql", {"query": "DELETE FROM rb_episodes"}),
    ]

    async def ask():
        server = StdioServerParameters(command=str(ROLLBOOK), args=["mcp"], env=dict(os.environ))
        with open(os.devnull, "w") as log:  # noqa: PTH123
            async with stdio_client(server, log) as pipes, ClientSession(*pipes) as session:
                await session.initialize()
                names = {tool.name for tool in (await session.list_tools()).tools}
                asked = [one[:2] for one in (*same_as_command, *others)]
                assert names == {name for name, _ in asked}
                return [(await session.call_tool(*one)).content[0].text for one in asked]

    *texts, refusal = anyio.run(ask)
    assert "bad SQL" in refusal
    assert max(map(len, texts)) < 41_000
    *answers, schema, transcript, rows = map(json.loads, texts)
    for answer, (*_, command) in zip(answers, same_as_command, strict=True):
        assert (answer["result"], answer["cut"]) == (
            json.loads(call(*command, "--json").stdout),
            {},
        )
    assert answers[3]["url"] == f"http://127.0.0.1:5000/rollbook/runs/{trained.run_id}"
    assert "total_reward" in schema["result"]["episodes"]
    assert (transcript["result"]["turn_count"], len(transcript["result"]["turns"])) == (30, 10)
    assert "result.turns[].completion" in transcript["cut"]
    assert rows["cut"]["result"] == f"only the first {len(rows['result'])} items"
