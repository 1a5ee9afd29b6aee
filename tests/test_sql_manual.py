"""Every query and snippet of docs/sql.md, on runs small enough to work out by hand."""

import re
import shlex
from unittest.mock import ANY

import pytest

from rollbook import query
from rollbook.records.run import TRAINING
from tests.conftest import ROOT
from tests.toys import record

PAGE = (ROOT / "docs" / "sql.md").read_text()
ANSWERS = {
    "What did each run score?": [
        *[("first", 5, 4, 0.5, 0.75), ("grpo", 2, 2, 0, 0), ("grpo", 2, 2, 0.5, 0.5)],
        *[("grpo", 9, 9, 1, 5 / 9), ("second", 4, 4, 1.25, 0.25)],
    ],
    "Which terms make up the reward?": [("solved", 0.75), ("cost", -0.25)],
    "Which terms favour failures?": [("length", 0, 4 / 3), ("solved", 1, 0)],
    "Which failures got the highest reward?": [(6, "a", 3), (7, "a", 1), (9, "b", 0)],
    "On which tasks did one run fall furthest behind another?": [
        *[("b", 0.5), ("a", 1), *[(ANY, None)] * 5]
    ],
    "Which tasks were always solved, and now never are?": [("a",)],
    "How many tasks are solved at least once, and how many every time?": [
        *[("first", 2 / 3, 1 / 3), ("second", 0.5, 0)]
    ],
    "How many tokens did a run use, and how often was an answer cut off?": [
        *[("first", 40, 8, 0), ("second", 40, 8, 0.25)]
    ],
    "Which completions could not be parsed?": [("second", 6, 0, "blah bl")],
    "What was the last action of each failed episode?": [
        *[(4, "b", "answer", -1), (6, "a", "answer", 3), (7, "a", "answer", 1)],
        (9, "b", "answer", 0),
    ],
    "Is success rising with the reward, on both splits?": [
        *[(1, "train", 0.25, 0.25), (2, "eval", 1, 1), (2, "train", 1.75, 0.75)]
    ],
    "What share of each update's groups teaches nothing?": [(1, 0.5), (2, 0.5)],
    "In which groups did a failure outscore a success?": [(2, "g2", 4, 1)],
    "Which checkpoint did best, and where are its weights?": [(2, "/w/2", 0.5), (0, "/w/0", 0)],
    "Which evaluation tasks were also trained on?": [("t2", 1)],
}


def played(task, success, **terms):
    turn = {"completion": "42", "parsed_ok": True, "finish_reason": "stop"}
    return {
        "task": task,
        "success": success,
        "turns": [turn | {"input_tokens": 10, "output_tokens": 2}],
        "steps": [{"action_label": "think"}, {"action_label": "answer", "terms": terms}],
    }


def rollouts(step, group, task, *results, split="train"):
    place = {"train_step": step, "group": group, "task": task, "split": split}
    return [place | {"success": success, "total_reward": reward} for success, reward in results]


@pytest.fixture
def _runs(home):
    solved, errored = played("a", True, solved=1), {"task": "c", "error": "no answer"}
    unsure = [played("b", True, solved=1), played("b", False, cost=-1)]
    record([solved, solved, *unsure, errored], "first")
    rambling = played("a", False, length=3)
    rambling["turns"][0] |= {"completion": "blah bl", "parsed_ok": False, "finish_reason": "length"}
    rest = [played("a", False, length=1), played("b", True, solved=1), played("b", False, length=0)]
    record([rambling, *rest], "second")
    training = record(
        [
            *rollouts(1, "g1", "t1", (False, 0), (False, 0)),
            *rollouts(1, "g2", "t2", (False, 0), (True, 1)),
            *rollouts(2, "g1", "t1", (True, 1), (True, 1)),
            *rollouts(2, "g2", "t2", (False, 4), (True, 1)),
            *rollouts(2, "g3", "e1", (True, 1), split="eval"),
        ],
        "grpo",
        kind=TRAINING,
    )
    for step in (0, 2):
        held_out = [{"task": "h1", "success": step > 0}, {"task": "t2", "success": False}]
        place = {"checkpoint_step": step, "checkpoint_path": f"/w/{step}"}
        paid = [episode | {"total_reward": float(episode["success"])} for episode in held_out]
        record(paid, "grpo", parent_run_id=training.run_id, **place)


@pytest.mark.usefixtures("_runs")
def test_every_query_gives_its_answer():
    queries = dict(re.findall(r"^### (.*?)\n.*?```sql\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE))
    assert (list(queries), len(queries)) == (list(ANSWERS), PAGE.count("```sql"))
    for question, sql in queries.items():
        rows = [tuple(row.values()) for row in query(sql)]
        assert rows == [pytest.approx(row) for row in ANSWERS[question]], question


@pytest.mark.usefixtures("_runs")
def test_the_store_opens_from_pandas_and_duckdb(home, cli):
    clients = PAGE[PAGE.index("## From pandas") :]
    if home.database_url:
        url = home.database_url.replace("postgresql:", "postgresql+psycopg:")
        clients = re.sub(r'(?m)^url = ".*"', f'url = "{url}"', clients)
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", clients, re.DOTALL):
        cli(*shlex.split(code)[1:]) if language == "sh" else exec(code, names)
    assert (names["episodes"]["total_reward"].mean(), len(names["steps"])) == (0.5, 8)
    assert names["median_terms"] == [("cost", -1), ("solved", 1)]
