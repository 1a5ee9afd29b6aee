"""Slices, recipes, the leaderboard and early stopping, from the formulas to the commands."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import rollbook
from benchmarks import decisions
from rollbook.analysis.comparison.significance import ConfidenceSequence, across_runs, sequence_test
from tests.toys import record

HOSTILE = """<script>alert('x')</script> "a"|b"""


def rated(label, rate, tasks=100, env="sums", **fields):
    episodes = [{"task": task, "total_reward": float(task < rate)} for task in range(tasks)]
    return record(episodes, label, env=env, **fields)


def by_topic(label, rates):
    """200 tasks a topic, of which the first so many succeed."""
    episodes = [
        {
            "task": f"{topic}-{n}",
            "total_reward": float(n < rate),
            "metadata": {"topic": topic, "n": n, "info": {"even": n % 2 == 0}},
            "turns": [{"prompt": f"Question {n} on {topic}", "completion": "x"}],
        }
        for topic, rate in rates.items()
        for n in range(200)
    ]
    return record(episodes, label)


def answer(call, *words, code=0):
    return json.loads(call(*words, "--json", code=code).stdout)


def test_opposite_slices_get_both_verdicts_and_plain_compare_points_to_them(call, home):
    by_topic("a", {"algebra": 110, HOSTILE: 40})
    by_topic("b", {"algebra": 60, HOSTILE: 90})
    plain = answer(call, "compare", "a", "b")
    assert plain["comparisons"][0]["verdict"] == "not_distinguishable"
    assert [w for w in plain["warnings"] if "--by topic" in w]
    assert not [w for w in plain["warnings"] if "--by info" in w]
    slices = answer(call, "compare", "a", "b", "--by", "topic", "--output", "r.html")["slices"]
    found = {one["value"]: (one["verdict"], one["difference"], one["tasks"]) for one in slices}
    assert found == {
        "algebra": ("worse", pytest.approx(-0.25), 200),
        HOSTILE: ("better", pytest.approx(0.25), 200),
    }
    assert slices[0]["p_adjusted"] == pytest.approx(2 * slices[0]["p_value"])
    assert "<script>alert" not in Path("r.html").read_text()
    shown = answer(call, "show", "a", "--by", "info.even")["slices"]
    assert [(one["value"], one["mean"]) for one in shown] == [("false", 0.375), ("true", 0.375)]


def test_every_lost_task_can_be_had_with_its_prompt(call):
    by_topic("a", {"algebra": 110})
    by_topic("b", {"algebra": 60})
    assert call("compare", "a", "b").stdout.count(" on algebra") == 3
    lost = answer(call, "compare", "a", "b", "--all-tasks")["candidates"][0]["lost"]
    assert {task["prompt"] for task in lost} == {f"Question {n} on algebra" for n in range(60, 110)}


def test_slices_that_cannot_support_a_verdict_get_none(call):
    for label, reward in (("a", 0), ("b", 1)):
        rows = [
            {"task": n, "total_reward": reward, "metadata": {"id": n, "first": n == 0}}
            for n in range(1000)
        ]
        record(rows, label)
    slices = answer(call, "compare", "a", "b", "--by", "first")["slices"]
    assert [(one["tasks"], one["verdict"]) for one in slices] == [(999, "better"), (1, None)]
    assert "1,000 different values" in call("compare", "a", "b", "--by", "id", code=2).stderr
    assert "use first" in call("show", "a", "--by", "frist", code=2).stderr


def test_an_annotation_of_one_run_slices_both_and_one_of_behaviour_is_flagged():
    by_topic("a", {"algebra": 110, "logic": 40})
    by_topic("b", {"algebra": 60, "logic": 90})
    rollbook.annotate(
        "a", name="logic", function=lambda episode: "logic" in episode.task, mlflow=False
    )
    result = rollbook.compare("a", "b", by="logic")
    assert [one.verdict for one in result.candidates[0].slices] == ["worse", "better"]
    assert not result.warnings
    for label in "ab":
        rollbook.annotate(
            label, name="won", function=lambda episode: episode.total_reward > 0, mlflow=False
        )
    assert "selection" in rollbook.compare("a", "b", by="won").warnings[0]


def test_recipes_with_the_same_spread_of_seeds_cannot_be_told_apart(call, home):
    for label, rates in {"A": (70, 50, 30), "B": (30, 50, 70)}.items():
        for rate in rates:
            rated(label, rate)
    assert answer(call, "compare", "A", "B")["comparisons"][0]["verdict"] == "better"
    result = answer(call, "compare", "A", "B", "--across-runs", "--output", "r.html")
    [entry] = result["comparisons"]
    assert (entry["verdict"], entry["baseline_runs"], entry["candidate_runs"]) == (
        "not_distinguishable",
        3,
        3,
    )
    assert entry["low"] < -0.4 < 0.4 < entry["high"]
    assert [run["value"] for run in result["baseline"]["runs"]] == [0.3, 0.5, 0.7]
    assert "Each label&#39;s runs" in Path("r.html").read_text()


def test_recipes_that_cannot_be_compared_are_refused(call):
    rated("A", 30), rated("A", 35), rated("B", 80)
    assert "B has 1 complete run" in call("compare", "A", "B", "--across-runs", code=2).stderr
    rated("B", 85, env="other")
    assert "other, sums" in call("compare", "A", "B", "--across-runs", code=2).stderr
    rated("B", 82, tasks=90)
    result = answer(call, "compare", "A", "B", "--across-runs", "--env", "sums")
    assert result["comparisons"][0]["tasks"] == 90
    assert "10 tasks left out" in result["warnings"][0]


@pytest.mark.slow
def test_a_training_stands_for_its_last_checkpoint_and_has_bands():
    for label, gain in (("plain", 0), ("better", 30)):
        for seed in range(3):
            with rollbook.start_training(label, params={"seed": seed}, mlflow=False) as training:
                for step in (0, 2):
                    rate = 30 + seed + gain * step // 2
                    episodes = [{"task": n, "total_reward": n < rate} for n in range(100)]
                    training.log_checkpoint(step, "weights", episodes)
                    training.log_metrics(step + 1, {"reward": rate / 100})
    result = rollbook.compare("plain", "better", across_runs=True)
    assert result.candidates[0].deciding.difference == pytest.approx(0.3)
    assert result.candidates[0].deciding.verdict == "better"
    assert "Training curves" in result._repr_html_()


def test_across_runs_is_welch_where_only_runs_vary_and_paired_t_where_only_tasks_do():
    rng = np.random.default_rng(0)
    first, second, level = rng.normal(size=(3, 1)), rng.normal(size=(4, 1)), rng.normal(size=20)
    expected = stats.ttest_ind(second[:, 0], first[:, 0], equal_var=False).pvalue
    assert across_runs(second + level, first + level).p_value == pytest.approx(expected)
    other = rng.normal(size=20)
    found = across_runs(np.tile(other, (3, 1)), np.tile(level, (2, 1))).p_value
    assert found == pytest.approx(stats.ttest_rel(other, level).pvalue)
    assert across_runs(np.ones((3, 5)), np.zeros((3, 5))).p_value is None


@pytest.mark.parametrize("case", decisions.ERRORS[:9], ids=lambda case: case[0])
def test_simulated_error_rates(case):
    name, simulate, _, (least, most) = case
    rng, repeats = np.random.default_rng(1), 150
    options = {"tasks": 400} if "stopping" in name else {}
    share = np.mean([simulate(rng, **options) for _ in range(repeats)])
    assert least <= share <= most + 2 * math.sqrt(most * (1 - most) / repeats)


@pytest.mark.parametrize("width", [1.0, 30.0])
def test_a_sequence_decides_just_when_its_interval_excludes_zero(width):
    sequence, decided = ConfidenceSequence(width), []
    gaps = width * decisions.flag_gaps(np.random.default_rng(3), 0.2, 300)
    for count, gap in enumerate(gaps.tolist(), 1):
        sequence.add(gap)
        found = sequence_test(gaps[:count], width)
        decided.append(sequence.sign == 1)
        assert decided[-1] == (not found.low <= 0 <= found.high) == (found.p_value < 0.05)
    assert decided[-1]
    assert not decided[0]


def test_early_stopping_counts_tasks_as_drawn_whatever_the_workers():
    found = [
        decisions.evaluated_until_decided(np.random.default_rng(5), 0.2, workers, delay, 600)
        for workers, delay in ((1, 0), (16, 0.01))
    ]
    assert [verdict for _, verdict in found] == ["better", "better"]
    assert found[0][0] <= found[1][0] < found[0][0] + 100 < 400


@pytest.fixture
def sums():
    Path("sums.jsonl").write_text(
        "".join(f'{{"prompt": "{n}", "answer": {n}}}\n' for n in range(400))
    )
    Path("pol.py").write_text(
        "def right(messages): return messages[-1]['content']\n"
        "def sloppy(messages): return right(messages) if int(right(messages)) % 4 else 'no'\n"
    )
    return ["evaluate", "--dataset", "sums.jsonl", "--reward", "exact", "--no-mlflow", "--policy"]


def test_a_gate_stops_early_compare_agrees_and_resume_finishes(call, sums, home):
    call(*sums, "pol.py:right", "--label", "base")
    gate = ["--label", "new", "--against", "base", "--stop-early", "--fail-if-worse"]
    result = answer(call, *sums, "pol.py:sloppy", *gate, code=3)
    [entry, _] = result["comparisons"]
    assert result["stopped_early"]
    assert (entry["verdict"], entry["method"]) == ("worse", "betting")
    assert entry["tasks"] <= result["summary"]["episode_count"] < 100
    assert answer(call, "compare", "base", "new")["comparisons"][0] == entry
    assert "stopped early" in call("runs").stdout
    resumed = answer(call, "resume", "new", "--no-mlflow")
    assert (resumed["stopped_early"], resumed["summary"]["episode_count"]) == (False, 400)
    assert answer(call, "compare", "base", "new")["comparisons"][0]["method"] == "mcnemar"


def test_a_margin_ends_a_run_that_changes_nothing(call, sums):
    call(*sums, "pol.py:right", "--label", "base", "--limit", "300")
    done = call(*sums, "pol.py:right", "--against", "base", "--stop-early", "--margin", "0.1")
    assert "within the margin of 0.1" in done.stdout
    assert "only the 300 tasks" in done.stderr
    assert "--stop-early" in call(*sums, "pol.py:right", "--margin", "0.1", code=2).stderr
    rated("other", 5)
    refusal = call(*sums, "pol.py:right", "--against", "other", "--stop-early", code=2)
    assert "none of these tasks" in refusal.stderr


def test_the_leaderboard_marks_ties_and_does_not_rank_other_tasks(call, home):
    for label, rate in {"best": 80, "close": 78, HOSTILE: 40}.items():
        rated(label, rate, tags={"paper": "yes"})
    rated("easy half", 50, tasks=50, tags={"paper": "yes"})
    rated("close", 10, env="other", tags={"paper": "yes"})
    rated("untagged", 99)
    cells = answer(call, "leaderboard", "--tag", "paper=yes")["cells"]
    assert {(c["label"], c["env"]): (c["mean"], c["tied_with_best"]) for c in cells} == {
        ("best", "sums"): (0.8, True),
        ("close", "sums"): (0.78, True),
        (HOSTILE, "sums"): (0.4, False),
        ("easy half", "sums"): (1.0, None),
        ("close", "other"): (0.1, True),
    }
    for name in ("b.md", "b.tex", "b.html"):
        call("leaderboard", "--output", name)
        assert "<script>alert" not in Path(name).read_text()
    assert {line.count("|") for line in Path("b.md").read_text().split("\n")[:7]} == {4}
    rows = csv.DictReader(call("leaderboard", "best", "--format", "csv").stdout.splitlines())
    assert [(row["label"], row["mean"]) for row in rows] == [("best", "0.8")]


def test_a_leaderboard_across_runs_averages_the_seeds():
    for label, rates in {"A": (70, 50, 30), "B": (30, 50, 76)}.items():
        for rate in rates:
            rated(label, rate)
    assert "only the newest" in rollbook.leaderboard().warnings[0]
    cells = rollbook.leaderboard(across_runs=True).cells
    assert [(c.label, round(c.estimate.value, 2), c.tied_with_best) for c in cells] == [
        ("B", 0.52, True),
        ("A", 0.5, True),
    ]


def test_a_run_with_only_errors_is_left_out_of_its_recipe(call):
    for label, rate in [("a", 20), ("a", 30), ("b", 60), ("b", 90)]:
        rated(label, rate)
    failed = [{"task": task, "status": "error", "error": "killed"} for task in range(100)]
    Path("b.jsonl").write_text("".join(json.dumps(one) + "\n" for one in failed))
    [broken] = rollbook.import_runs("b.jsonl", label="b", env="sums", mlflow=False).runs
    board = answer(call, "leaderboard", "--across-runs")
    assert {cell["label"]: cell["mean"] for cell in board["cells"]} == {"a": 0.25, "b": 0.75}
    compared = answer(call, "compare", "a", "b", "--across-runs")
    for warnings in (board["warnings"], compared["warnings"]):
        assert f"Left out, as every episode errored: b ({broken.run.run_id})." in warnings


def test_a_difference_of_rates_across_runs_stays_within_its_range():
    rates = [np.arange(100) < count for count in (60, 90, 30, 31)]
    candidate, baseline = np.array(rates, dtype=float).reshape(2, 2, 100)
    assert across_runs(candidate, baseline).high > 1
    assert across_runs(candidate, baseline, is_flag=True).high == 1


def test_renaming_into_a_label_in_use_is_said(call):
    rated("a", 20), rated("b", 30)
    assert "1 other run had the label 'a'" in call("rename", "b", "a").stderr
    assert "had the label" not in call("rename", "a", "c").stderr


def test_a_markdown_table_keeps_a_datasets_name():
    rated("a", 20, env="sums:rows"), rated("b", 20, env="http://x.example")
    text = rollbook.leaderboard().to_markdown()
    assert "sums:rows" in text
    assert "http://" not in text
