"""What the explorer's pages say, without a browser, on both databases."""

import html
import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.testclient import TestClient

import rollbook
from rollbook.analysis.estimates import Estimate
from rollbook.explorer.app import create_app
from rollbook.reports.pages import charts
from rollbook.reports.pages.markup import TextStyle
from rollbook.reports.pages.request import PageRequest, url
from tests.toys import record


@pytest.fixture
def client(home):
    return TestClient(create_app(home), base_url="http://127.0.0.1")


@pytest.fixture
def get(client):
    def read(path, code=200, **query):
        answer = client.get(url(path, **query))
        assert answer.status_code == code, words(answer.text)
        return answer.text

    return read


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def ids(page):
    return list(map(int, re.findall(r'class="episode" href="[^"]*">(\d+)', page)))


def with_result(task, result, arguments="{}", **flags):
    call = {"id": "c", "function": {"name": "lookup", "arguments": arguments}}
    messages = [
        {"role": "user", "content": f"You are careful.\nAnswer briefly.\nWhere is {task}?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": result, **flags},
        {"role": "assistant", "content": "Let me see. " * 40 + f"It is in {task}land."},
    ]
    return {"task": task, "messages": messages, "total_reward": float(len(task))}


TOOLS = [
    with_result("a", '{"status":"failed","error":"Traceback\\n  line 1","rate":1.10}'),
    with_result("bb", "fine", json.dumps({"city": "München", "name": "東京"}), is_error=False),
    with_result("ccc", "no such city", is_error=True),
    with_result("dddd", '{"status":"done"}') | {"truth": "Zürich"},
]


def test_what_can_be_seen_can_be_found_and_is_highlighted(get):
    record(TOOLS, "a")
    for text, found in {
        '"status": "failed"': [1],
        "status failed": [1],
        "Traceback line 1": [1],
        "München": [2],
        "MÜNCHEN": [2],
        "東京": [2],
        "Zürich": [4],
        "lookup": [1, 2, 3, 4],
        "Where is ccc": [3],
        "100%_": [],
    }.items():
        assert ids(get("/episodes", run="a", text=text)) == found, text
        for episode_id in found:
            marked = re.search(
                "<mark>(.*?)</mark>", get(f"/episodes/{episode_id}", text=text), re.S
            )
            assert words(marked[1]).lower() == text.lower()
    assert ids(get("/episodes", text="MÜNCHEN", case=1)) == []
    assert ids(get("/episodes", **{"text": "Where is", "in": "model"})) == []


def test_a_call_is_green_only_if_it_is_known_to_have_succeeded(get):
    record(TOOLS, "a")
    pages = [get(f"/episodes/{number}") for number in (1, 2, 3, 4)]
    looks = [re.search('class="tool ?(.*?)"', page)[1] for page in pages]
    assert looks == ["failed", "succeeded", "failed", ""]
    assert "Traceback\n  line 1" in pages[0]
    assert "rate 1.10" in words(pages[0])
    assert ids(get("/episodes", run="a", failed_call=1)) == [1, 3]


def test_a_list_has_questions_and_answers_and_agrees_with_its_sql_and_its_download(get):
    record(TOOLS, "a"), record(TOOLS, "b")
    text = words(get("/episodes", run="a"))
    assert re.search(r"Where is bb\? ….* It is in bbland\.", text)
    assert "You are careful" not in text
    for query, found in [
        ({"task": "bb"}, [2]),
        ({"tool": "lookup", "from": 2, "below": 4}, [2, 3]),
        ({"text": "status"}, [1, 4]),
    ]:
        page = get("/episodes", run="a", **query)
        sql = html.unescape(re.search('id="selection-sql">(.*?)</pre>', page)[1])
        Path("sent.jsonl").write_text(get("/episodes/download", run="a", **query))
        lines = map(json.loads, Path("sent.jsonl").read_text().splitlines())
        for rows in (rollbook.query(sql), lines):
            assert [row["episode_id"] for row in rows] == ids(page) == found
    rollbook.import_runs("sent.jsonl", label="sent", mlflow=False)
    assert [episode.task for episode in rollbook.episodes("sent")] == ["a", "dddd"]


def test_two_groups_of_one_step_have_their_own_advantages(get):
    rewards = {"low": (0, 1), "high": (8, 10)}
    rollouts = (
        {"task": "t", "train_step": 5, "group": group, "total_reward": reward}
        for group, own in rewards.items()
        for reward in own
    )
    record(rollouts, "a", kind="train")
    page = get("/group", run="a", task="t", step=5)
    advantages = map(float, re.findall(r"advantage ([-+]\S+)", words(page)))
    assert dict(zip(ids(page), advantages, strict=True)) == {1: -0.5, 2: 0.5, 3: -1, 4: 1}
    points = re.findall('aria-label="step 5, group (.*?)"', get("/task", run="a", task="t"))
    assert points == ["low, 2 rollouts: 0.500", "high, 2 rollouts: 9.000"]


def test_a_comparison_lists_a_slices_own_figures_its_terms_and_the_unpaired(get):
    def samples(short, long, tasks):
        return [
            {"task": task, "terms": {"pay": reward}, "outcomes": {"time": reward}}
            | {"metadata": {"style": style}}
            for task in tasks
            for style, reward in (("short", short), ("long", long))
        ]

    record(samples(1, 9, "abcx"), "a"), record(samples(2, 1, "abc"), "b")
    text = words(get("/compare", run=["a", "b"], by="style"))
    assert all(part in text for part in ("3 lost", "pay 5.000 1.500 -3.500", "1 unpaired"))
    assert "x 2 episodes no value" in text
    short = words(get("/compare", run=["a", "b"], by="style", slice=1))
    assert "3 won task baseline candidate difference question a 1.000 2.000 +1.000" in short
    assert "3 won" in words(get("/compare", run=["a", "b"], metric="time", lower=1))
    assert "“Split by”: no episode" in words(get("/compare", 400, run=["a", "b"], by="x"))


def test_no_metric_or_term_is_left_out_and_caveats_stand_by_the_numbers(get):
    terms = {f"term{n}": n - 5.0 for n in range(12)}
    with rollbook.start_training("t", mlflow=False) as training:
        for step in (1, 2):
            training.log_rollouts(
                step, [{"task": "a", "terms": terms}, {"task": "b", "error": "x"}]
            )
            training.log_metrics(step, {"loss": 1.0, "odd/name": step})
    page = get("/runs/t/findings")
    assert all(f"term/{name} " in words(page) and f"{name}: " in page for name in terms)
    assert all(text in words(page) for text in ("No score: 2", "logged: loss", "odd/name"))
    assert "logged: odd/name" in get("/runs/t", metrics="odd/name")
    record(TOOLS, "c", checkpoint_step=1, params={"held_out": False})
    assert all("not held out" in get(path) for path in ("/", "/runs/c@1", "/runs/c/findings"))


def test_the_table_of_tasks_and_a_probes_exploits(get):
    for step, won in ((0, "ab"), (10, "ac")):
        tried = [{"task": task, "success": task in won, "total_reward": 0} for task in "abcd"]
        record(tried, "s", checkpoint_step=step)
    assert "1 always 1 never 1 learned 1 forgotten" in words(get("/tasks", run="s"))
    assert re.findall(r'task=(\w)"', get("/tasks", run="s", status="learned")) == ["c"]
    assert "The best checkpoint is step" in get("/runs/s/findings")
    rows = [{"prompt": f"{n} + 1?", "answer": str(n + 1)} for n in range(12, 20)]
    Path("lax.py").write_text("def lax(completion, answer): return float(answer in completion)")
    found = rollbook.probe(dataset=rows, reward="lax.py:lax", mlflow=False)
    assert found.exploits
    for exploit in found.exploits:
        address = url("/episodes", run=found.run.run_id, group=exploit.kind)
        assert html.escape(address) in get("/runs/probe")


def test_findings_are_computed_once_for_all_readers(get, monkeypatch):
    record(TOOLS, "a")
    calls, audit = [], PageRequest.audit
    monkeypatch.setattr(
        PageRequest, "audit", lambda *given: calls.append(time.sleep(0.1)) or audit(*given)
    )
    with ThreadPoolExecutor(4) as readers:
        assert len(set(readers.map(get, ["/runs/a/findings"] * 4))) == len(calls) == 1
    rollbook.annotate("a", name="marked", episode=1, value=True, mlflow=False)
    get("/runs/a/findings")
    assert len(calls) == 2


def test_a_query_only_reads_within_its_limits_and_links_only_ids(get, monkeypatch):
    monkeypatch.setattr("rollbook.explorer.pages.MAX_SECONDS", 0.5)
    record(TOOLS * 10, "a")
    page = get("/sql", query="SELECT a.episode_id FROM episodes a, episodes b; -- all")
    assert "1,000 rows : the first only" in words(page)
    assert len(ids(page)) == 1000
    page = get("/sql", query="SELECT COUNT(episode_id), AVG(turn) FROM turns")
    assert (ids(page), words(page).endswith(" 80 0.5")) == ([], True)
    counting = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT COUNT(*) FROM n"
    assert "stopped after 0.5 s" in get("/sql", query=counting)
    assert "bad SQL" in get("/sql", query="DELETE FROM rb_episodes")
    if "ROLLBOOK_DATABASE_URL" not in os.environ:
        assert "too much memory" in get("/sql", query="SELECT hex(zeroblob(400000000))")
    else:
        assert "x… (cut)" in get("/sql", query="SELECT repeat('x', 20000000)")
    assert len(rollbook.episodes("a")) == 40


def test_other_sites_and_bad_addresses_are_refused(client, get):
    record(TOOLS, "a")
    assert client.get(url("/"), headers={"Host": "elsewhere.example"}).status_code == 403
    origins = ({}, {"Origin": "http://localhost:1"}, {"Origin": "http://127.0.0.1"})
    answers = [client.post(url("/episodes/1/mark"), headers=origin) for origin in origins]
    assert [answer.status_code for answer in answers] == [403, 403, 204]
    bad = {"sort": "x", "page": -1, "from": "nan", "step": "x", "result": "x", "finding": "x"}
    for name, value in (bad | {"outcome": "a=b", "id": "x"}).items():
        assert "--" not in words(get("/episodes", 400, run="a", **{name: value}))
    for path in ("/episodes/999", f"/episodes/{10**30}", "/group", "/compare", "/tasks", "/runs/x"):
        get(path, 400)
    get("/x", 404)
    assert rollbook.query("SELECT episode_id FROM annotations") == [{"episode_id": 1}]


@pytest.mark.parametrize(
    "text",
    [
        *("$x$", r"\(2^10\)", r"\(50% of 8\)", r"\({1, 2}\)", r"\(\unknown{x}\)"),
        *(r"sed 's/\(a\)/\1/'", "echo $$ and $$", r"`\(x\)`", r"\(1 2\)", r"\(\phantom{5}\)"),
    ],
)
def test_a_formula_that_would_be_misread_stays_as_written(text):
    assert html.unescape(TextStyle().prose(text)) == text


@given(st.lists(st.tuples(st.integers(0, 10**12), st.floats(allow_nan=False)), max_size=6))
def test_any_values_give_a_chart_with_a_mark_for_each_that_can_be_drawn(points):
    marks = [charts.Mark("m", Estimate(y, y - 1, y + 1), "/a", x) for x, y in points]
    count = sum(abs(y) < 1e100 for _, y in points)
    for chart in (charts.curve("c", {"c": marks}), charts.intervals("i", marks, "q")):
        assert (chart.svg.count("<circle") if chart else 0) == count
        assert not (chart and "nan" in chart.svg)
