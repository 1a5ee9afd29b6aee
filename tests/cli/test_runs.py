import csv
import io
import json
import re
from pathlib import Path

import pyarrow.parquet
import pytest

from rollbook import evaluate
from rollbook.text import number
from tests.conftest import modules_loaded_by
from tests.toys import Counter, add_one, record

HOSTILE = "=1+1\x1b]0;owned\x07\x9b2J\r\0\ud800"


@pytest.fixture
def run():
    return evaluate(Counter, add_one, label="first", workers=1, mlflow=False)


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_runs_lists_the_newest_first(call, run):
    record([{"task": "a", "total_reward": 2}], "second")
    _, _, newer, older = call("runs").stdout.splitlines()
    assert "second" in newer
    assert older.split()[:8] == [
        *(run.run_id, "first", "evaluate", "tests.toys:Counter", "finished"),
        *("3", "1.250", "1.000"),
    ]
    listed = json.loads(call("runs", "--json").stdout)
    assert [entry["summary"]["mean_total_reward"] for entry in listed] == [2, 1.25]


def test_show_gives_the_summary_and_the_episodes(call, run):
    shown = call("show", "first").stdout
    assert "3 episodes of 3 tasks\n" in shown
    assert re.search(r"mean_total_reward +1.250 +0.629 to 1.871", shown)
    assert "seed-2" in shown
    assert json.loads(call("show", "latest", "--json").stdout)["summary"] == run.metrics


def metric_names(shown):
    return re.findall(r"(?m)^(\w+) +[-$\d]", shown.split("\n\n")[1])


def test_a_summary_leaves_out_what_says_nothing_and_json_keeps_it(call):
    turns = [{"completion": "4", "parsed_ok": True, "finish_reason": "stop"}]
    passes = [n % 3 > 0 for n in range(30)]
    record(
        {"task": f"t{n}", "turns": turns, "terms": {"right": passed}, "success": passed}
        for n, passed in enumerate(passes)
    )
    shown = call("show", "latest").stdout
    assert metric_names(shown) == ["mean_total_reward", "success_rate"]
    assert not re.search("correlation|reward term|errored|status|sample", shown)
    assert re.findall(r"(?m)^ +\d+  (t\d+) +0.000", shown) == ["t0", "t3", "t6"]
    kept = json.loads(call("show", "latest", "--json").stdout)["summary"]
    assert (kept["mean_n_steps"], kept["parsed_rate"], kept["term/right"]) == (0, 1, 2 / 3)


def test_a_summary_shows_the_same_metrics_when_they_say_something(call):
    record(
        {
            "task": f"t{n}",
            "turns": [{"completion": "4", "parsed_ok": n > 0, "output_tokens": 90_000 * (n == 0)}],
            "steps": [{"terms": {"right": n > 1, "long": n**2}}, {}],
            "success": n > 1,
        }
        for n in range(4)
    )
    shown = call("show", "latest").stdout
    assert metric_names(shown) == [
        *("mean_total_reward", "success_rate", "median_total_reward"),
        *("parsed_rate", "mean_n_steps", "mean_output_tokens"),
    ]
    assert "correlation with reward" in shown
    assert "reward term" in shown
    assert re.search(r"mean_output_tokens +22,500 +0 to \d+,\d{3}\n", shown)


def test_equal_rewards_have_no_lowest(call):
    record({"task": f"t{n}", "total_reward": 0.1} for n in range(30))
    assert "lowest" not in call("show", "latest").stdout


@pytest.mark.parametrize(
    ("value", "text"),
    [
        *[
            (0.0, "0.000"),
            (-0.0, "0.000"),
            (0.38, "0.380"),
            (-37.6667, "-37.67"),
            (9.9996, "10.00"),
        ],
        *[(297.449, "297.4"), (999.96, "1,000"), (362299.0, "362,299"), (3e12, "3.00e+12")],
        *[(0.0012, "0.0012"), (3.71e-6, "3.71e-06"), (0.9998, "0.9998"), (1 - 1e-12, "1.000")],
    ],
)
def test_a_number_has_sensible_digits(value, text):
    assert number(value) == text


def test_an_episode_reads_like_a_transcript(call, run):
    lines = call("show", "first", "--episode", 1).stdout.splitlines()
    assert [line.partition(" (0.")[0] for line in lines] == [
        "Episode 1 (task seed-0, seed 0, sample 0): ok, reward 1.5000, success yes",
        "",
        "Turn 0",
        "  system:",
        '    | Reach the target. Answer {"add": N}.',
        "  user:",
        '    | {"count": 0, "target": 2}',
        "  completion:",
        '    | {"add": 1}',
        '  step 0: {"add": 1}: reward -0.2500, total -0.2500',
        "      cost -0.2500",
        "",
        "Turn 1",
        "  user:",
        '    | {"count": 1, "target": 2}',
        "  completion:",
        '    | {"add": 1}',
        '  step 1: {"add": 1}: reward +1.7500, total +1.5000',
        "      cost -0.2500, reached +2.0000",
        "",
        "Outcomes: gap 0.0000",
    ]


def test_sql_in_each_format(call, run):
    sql = "SELECT task, total_reward, score FROM episodes WHERE seed < 2 ORDER BY seed"
    rows = [
        {"task": "seed-0", "total_reward": 1.5, "score": None},
        {"task": "seed-1", "total_reward": 1.25, "score": None},
    ]
    assert call("sql", sql).stdout == (
        "task    total_reward  score\n"
        "------  ------------  -----\n"
        "seed-0           1.5   NULL\n"
        "seed-1          1.25   NULL\n"
    )
    assert call("sql", sql, "--format", "csv").stdout.split()[1:] == ["seed-0,1.5,", "seed-1,1.25,"]
    assert json.loads(call("sql", sql, "--format", "json").stdout) == rows
    assert json.loads(call("sql", sql, "--json", "--output", "-").stdout) == rows
    assert json.loads(call("sql", "SELECT 1 WHERE 0", "--json").stdout) == []
    call("sql", sql, "--output", "rows.parquet")
    assert pyarrow.parquet.read_table("rows.parquet").to_pylist() == rows


@pytest.mark.slow
def test_a_models_text_stays_text(cli):
    turn, step = {"completion": HOSTILE}, {"action_label": HOSTILE, "terms": {HOSTILE: 1}}
    record([{"task": HOSTILE, "turns": [turn], "steps": [step]}], label=HOSTILE)
    sql = ("sql", "SELECT completion, -1.5 FROM turns")
    for command in (["runs"], ["show", "latest"], ["show", "latest", "--episode", 1], sql):
        printed = cli(*command).stdout
        assert r"\x1b]0;owned\x07" in printed
        assert printed.replace("\n", "").isprintable()
    cli(*sql, "--output", "rows.csv")
    _, (text, number) = csv.reader(io.StringIO(Path("rows.csv").read_bytes().decode(), newline=""))
    assert (text[:5], number) == ("'=1+1", "-1.5")
    assert json.loads(cli(*sql, "--json").stdout)[0]["completion"] == HOSTILE
    cli(*sql, "--output", "rows.parquet")
    assert pyarrow.parquet.read_table("rows.parquet").num_rows == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["show", "nobody"], "there is no run 'nobody'"),
        (["show", "first", "--episode", "99"], "there is no episode 99"),
        (["sql", "SELEC 1"], "syntax error"),
        (["sql", "DELETE FROM rb_runs", "--output", "kept.csv"], "only reads"),
        (["sql", "SELECT 1", "--format", "parquet"], "--output"),
        (["sql", "SELECT 1", "--output", ".rollbook/rollbook.db"], "database"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(call, run, arguments, words):
    Path("kept.csv").write_text("mine")
    before = snapshot()
    done = call(*arguments, code=2)
    assert words in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert snapshot() == before


@pytest.mark.slow
def test_reading_writes_nothing_and_loads_only_what_it_needs(run):
    before, loaded = snapshot(), {}
    for command in (
        ["runs"],
        ["show", "first"],
        ["sql", "SELECT 1"],
        ["compare", "first", "first"],
        ["audit", "first"],
    ):
        modules = loaded[command[0]] = modules_loaded_by(*command)
        assert "sqlalchemy" in modules
        assert not any(name.startswith("mlflow") for name in modules)
    assert "scipy.special" not in loaded["runs"]
    assert "scipy.special" in loaded["show"]
    assert snapshot() == before


def test_reading_creates_no_home(call):
    assert call("runs", "--json").stdout == "[]\n"
    assert "no runs" in call("show", "latest", code=2).stderr
    assert "no runs" in call("sql", "SELECT 1", code=2).stderr
    assert "Published 0 runs" in call("sync").stdout
    assert list(Path().iterdir()) == []


@pytest.mark.slow
def test_the_home_can_be_named_in_three_ways(cli):
    record([{"task": "a"}], "elsewhere", home="there")
    assert "elsewhere" in cli("--home", "there", "runs").stdout
    assert "elsewhere" in cli("runs", "--home", "there").stdout
    assert "elsewhere" in cli("runs", ROLLBOOK_HOME="there").stdout
