"""Finding episodes, and reading their tool calls in every place that shows them."""

import json
import re
from pathlib import Path

import pytest

import rollbook
from rollbook.errors import InputError
from rollbook.publish.traces import episode_trace
from tests.toys import record


def tool_call(name, arguments):
    return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}


AGENT = [
    {
        "role": "user",
        "content": [
            {"type": "text", "text": "Fix it."},
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
        ],
    },
    {
        "role": "assistant",
        "content": "<think>Look first.</think>",
        "tool_calls": [tool_call("read", '{"path": "a.py"}'), tool_call("run", "{<b>oops")],
    },
    {"role": "tool", "tool_call_id": "run", "content": "bad \x1b[31mJSON", "is_error": True},
    {"role": "tool", "tool_call_id": "read", "content": "x = 100%"},
    {"role": "assistant", "content": "Done.", "tool_calls": [tool_call("quit", "")]},
    {"role": "tool", "tool_call_id": "quit", "content": "bye"},
    {"role": "user", "content": "Thanks."},
]
EPISODES = [
    {
        "task": "a",
        "messages": AGENT,
        "success": True,
        "total_reward": 1,
        "train_step": 1,
        "group": "g1",
    },
    {
        "task": "b",
        "turns": [{"prompt": "Why?", "completion": "So."}],
        "success": False,
        "train_step": 2,
    },
    {"task": "b", "error": "down", "success": False, "train_step": 3, "group": "g2"},
]


@pytest.mark.parametrize(
    ("options", "ids"),
    [
        ([], [1, 2, 3]),
        (["--task", "b"], [2, 3]),
        (["--failed"], [2]),
        (["--succeeded"], [1]),
        (["--errored"], [3]),
        (["--step", "2-3", "--group", "g1", "--group", "g2"], [3]),
        (["--step", "2"], [2]),
        (["--tool", "run"], [1]),
        (["--tool", "ru"], []),
        (["--limit", "2"], [1, 2]),
        *((["--contains", text], [1]) for text in ("Fix", "Look", "a.py", "100%", "Thanks")),
        (["--contains", "Why"], [2]),
        (["--contains", "_"], []),
    ],
)
def test_each_condition(options, ids, home, call):
    record(EPISODES)
    found = json.loads(call("episodes", "run", *options, "--json").stdout)
    assert [row["episode_id"] for row in found] == ids


@pytest.mark.parametrize("text", ['open("tests', "a\\b", "two\nlines", "café 😀", "a < b && é/c"])
def test_a_search_finds_text_that_a_tools_json_has_escaped(text, home):
    given = {"steps": [{"code": f"x {text} y"}]}
    as_go = json.dumps(given, ensure_ascii=False).replace("<", "\\u003c").replace("&", "\\u0026")
    as_php, cut_off = json.dumps(given).replace("/", "\\/"), json.dumps(given)[:-4]
    shapes = given, json.dumps(given, ensure_ascii=False), as_go, as_php, cut_off, {"code": "x"}
    calls = ({"function": {"name": "run", "arguments": one}} for one in shapes)
    record([{"task": "a", "turns": [{"completion": "", "tool_calls": [one]}]} for one in calls])
    found = rollbook.episodes("run", contains=text)
    assert len(found) == len(rollbook.query(found.sql)) == 5
    marked = rollbook.annotate("run", name="has", regex=f"^x {re.escape(text)}", mlflow=False)
    assert marked.summary.examples == (1, 2, 3, 4, 5)


def test_in_python_it_is_a_sequence_with_its_sql():
    first, second = record(EPISODES), record(EPISODES, "other")
    found = rollbook.episodes(first, "other", task="b", limit=3)
    assert (found.ids, found.total) == ([2, 3, 5], 4)
    assert found[0].turns[0].completion == "So."
    assert [episode.status for episode in found] == ["ok", "error", "ok"]
    assert [row["episode_id"] for row in rollbook.query(found.sql)] == [2, 3, 5, 6]
    assert "other" in repr(found)
    assert repr(found).endswith("The first 3 of 4 episodes.")
    with pytest.raises(InputError, match="such as 40 or 40-60"):
        rollbook.episodes(second, step="5-2")


def test_a_transcript_puts_each_result_by_its_call(call):
    record(EPISODES)
    assert call("show", "run", "--episode", 1).stdout == (
        "Episode 1 (task a, training step 1, group g1): ok, reward 1.0000, success yes\n\n"
        "Turn 0\n"
        "  user:\n    | Fix it.\n    | [image]\n"
        "  reasoning:\n    | Look first.\n"
        '  tool call read:\n    | {"path": "a.py"}\n  tool result:\n    | x = 100%\n'
        "  tool call run:\n    | {<b>oops\n  tool error:\n    | bad \\x1b[31mJSON\n\n"
        "Turn 1\n"
        "  completion:\n    | Done.\n"
        "  tool call quit:\n    | {}\n  tool result:\n    | bye\n\n"
        "After the last turn\n"
        "  user:\n    | Thanks.\n"
    )


def test_a_report_a_trace_and_an_artifact_have_the_calls():
    episode = rollbook.Episode(**EPISODES[0])
    names = [span["name"] for span in episode_trace(1, episode, "best")["spans"]]
    assert names[1:] == [
        *("turn 0", "tool read", "tool run (error)", "turn 1", "tool quit", "after the last turn")
    ]

    rollbook.compare(record(EPISODES), record(EPISODES, "other")).save_report("r.html")
    html = Path("r.html").read_text()
    assert "<code>run</code>" in html
    assert "{&lt;b&gt;oops" in html


@pytest.mark.parametrize(("cities", "findings"), [(30, []), (1, ["collapse"])])
def test_the_audit_tells_answers_apart_by_their_calls(cities, findings, home):
    def episode(task):
        calls = [tool_call("find", f'{{"city": {task % cities}}}')]
        messages = [AGENT[0], {"role": "assistant", "content": "", "tool_calls": calls}]
        return {"task": task, "messages": messages, "total_reward": 0, "success": False}

    found = rollbook.audit(record(map(episode, range(30)))).findings
    assert [finding.kind for finding in found] == findings
