"""An episode without a score never helps its run."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import rollbook
from rollbook.records.run import Metric
from rollbook.store.database import Store
from rollbook.store.runs import log_metrics
from tests.toys import record

ROWS = [{"id": n, "prompt": str(n), "answer": str(n)} for n in range(40)]
UNSCORED = {
    "E": {"error": "boom"},
    "N": {"terms": {"right": None}},
    "?": {"total_reward": math.nan},
}


def run(marks, label="run", **fields):
    """A mark for each task: 1 or 0, one of `UNSCORED`, or a number in a list."""
    episodes = [
        {"task": f"t{task}"}
        | UNSCORED.get(mark, {})
        | ({} if mark in UNSCORED else {"total_reward": float(mark), "success": float(mark) >= 1})
        for task, mark in enumerate(marks)
    ]
    return record(episodes, label, **{"env": "quiz", **fields})


def verdict(baseline, candidate, **options):
    result = rollbook.compare(run(baseline, "old"), run(candidate, "new"), **options)
    return result.candidates[0].deciding.verdict, bool(result.gate_failures)


def evaluate(policy, reward="exact", **options):
    return rollbook.evaluate(policy=policy, dataset=ROWS, reward=reward, mlflow=False, **options)


def test_every_kind_of_unscored_episode_counts_as_a_failure(home):
    metrics = run("11E0N?").metrics
    assert (metrics["success_rate"], metrics["mean_total_reward"]) == (2 / 6, 2 / 6)
    assert (metrics["success_rate_scored"], metrics["mean_scored_reward"]) == (2 / 3, 2 / 3)
    assert (metrics["unscored_episode_count"], metrics["error_episode_count"]) == (3, 1)


def test_the_list_of_runs_shows_unscored_episodes(call):
    run("10NN")
    header, _, row = call("runs").stdout.splitlines()
    assert "success  unscored  scored reward  scored success" in header
    assert row.split()[-7:-2] == ["0.250", "0.250", "2", "0.500", "0.500"]


def test_an_episode_that_was_never_graded_stays_out_of_the_means():
    episodes = [{"task": "a", "terms": {"x": 1, "y": None}}, {"task": "b", "steps": [{}]}]
    metrics = record(episodes).metrics
    assert (metrics["mean_total_reward"], metrics["unscored_episode_count"]) == (1, 0)
    assert "mean_scored_reward" not in metrics


@pytest.mark.parametrize("marks", [[2, -1, "E"], [2, 1, -math.inf]])
def test_the_mean_is_withheld_where_0_is_no_floor(marks):
    result = run(marks)
    assert result.metrics["mean_total_reward"] is None
    assert result.metrics["mean_scored_reward"] in (0.5, 1.5)
    assert "mean_total_reward is withheld" in repr(result)


def test_a_slice_withholds_its_mean_if_the_run_has_negative_rewards():
    episodes = [{"total_reward": -1}, {"total_reward": 1}, {"error": "boom"}]
    result = record([e | {"task": n, "scenario": "abb"[n]} for n, e in enumerate(episodes)])
    assert [one.as_dict()["mean"] for one in result.slices("scenario")] == [-1, None]


@pytest.mark.parametrize(
    ("baseline", "candidate", "expected"),
    [
        ("0" * 30, "1" * 20 + "E" * 10, ("better", False)),
        ("1" * 30, "0" * 20 + "N" * 10, ("worse", True)),
        ("10" * 15, "10" * 14 + "E0", ("not_distinguishable", False)),
        ("1" * 30, "1" * 20 + "E" * 10, ("inconclusive", True)),
        ("0" * 30, "0" * 20 + "E" * 10, ("inconclusive", False)),
        ("0" * 20 + "E" * 10, "0" * 20 + "1" * 10, ("inconclusive", False)),
        ("0" * 20 + "?" * 10, "0" * 30, ("inconclusive", True)),
        ("10" * 5 + "E" * 20, "10" * 5 + "E" * 20, ("not_distinguishable", False)),
        ("0" * 30, "E" * 30, ("inconclusive", True)),
    ],
)
def test_a_verdict_holds_whatever_the_unscored_would_have_got(baseline, candidate, expected):
    assert verdict(baseline, candidate) == expected


def test_the_extremes_of_a_number_are_those_seen_and_swap_where_lower_is_better():
    baseline = [5 + n % 3 for n in range(30)]
    candidate = [n - 2 for n in baseline[:22]] + ["E"] * 8
    result = rollbook.compare(run(baseline), run(candidate), lower_is_better=True)
    found = result.candidates[0].deciding
    assert (found.verdict, found.unscored.worst, found.unscored.best) == ("better", 7, 3)
    assert verdict([*baseline[:-1], 90], candidate, lower_is_better=True)[0] == "inconclusive"


def test_an_unfinished_candidate_does_not_pass_the_gate():
    old = run("10" * 10)
    with pytest.raises(KeyboardInterrupt), rollbook.start_run("new", mlflow=False) as active:  # noqa: PT012
        active.log_episode({"task": "t0", "total_reward": 1})
        raise KeyboardInterrupt
    assert "new did not finish" in rollbook.compare(old, "new").gate_failures[0]


@pytest.mark.parametrize("seed", range(12))
def test_unscoring_never_improves_the_headline_the_rank_or_the_gate(seed):
    rng = np.random.default_rng(seed)
    rivals = [run(rng.random(30) < rng.uniform(0.3, 0.9), f"rival {n}") for n in range(2)]
    marks = list(rng.random(30) < rng.uniform(0.3, 0.9))
    before = None
    for label in "abcd":
        result = run(marks, label)
        cells = {cell.label: cell for cell in rollbook.leaderboard(*rivals, result).cells}
        own = cells.pop(label)
        now = (
            result.metrics["success_rate"],
            result.metrics["mean_total_reward"],
            sum(own.estimate.value > cell.estimate.value for cell in cells.values()),
            own.is_best,
            not rollbook.compare(rivals[0], result).gate_failures,
        )
        assert before is None or all(new <= old for new, old in zip(now, before, strict=True))
        before = now
        for task in rng.choice(30, 5, replace=False):
            marks[task] = str(rng.choice(list(UNSCORED)))


def test_the_leaderboard_marks_unscored_cells_in_every_format(call):
    run("1" * 7 + "0" * 3, "steady"), run("1" * 5 + "E" * 5, "flaky")
    cells = json.loads(call("leaderboard", "--json").stdout)["cells"]
    found = [(cell["label"], cell["mean"], cell["unscored_episode_count"]) for cell in cells]
    assert found == [("steady", 0.7, 0), ("flaky", 0.5, 5)]
    for name, mark in {"txt": "‡", "md": "‡", "html": "‡", "tex": r"\ddag", "csv": ",5"}.items():
        call("leaderboard", "--output", f"board.{name}")
        assert any("0.5" in line and mark in line for line in Path(f"board.{name}").open())  # noqa: SIM115


def test_a_summary_that_left_errors_out_is_not_shown(call, home):
    stored = run("1E")
    with Store(home, write=True) as store:
        old = {"episode_count": 2, "success_rate": 1, "success_rate_with_errors": 0.5}
        log_metrics(store, stored.run_id, [Metric(*item) for item in old.items()])
    [listed] = json.loads(call("runs", "--json").stdout)
    assert listed["summary"]["success_rate"] == 0.5
    assert "success_rate_with_errors" not in listed["summary"]


def test_resume_completes_a_run_whose_rewards_were_none():
    Path("outage").touch()
    reward = {
        "right": lambda completion, id: None if id in (3, 4) and Path("outage").exists() else -1.0
    }
    first = evaluate(lambda: "x", reward)
    assert f"'rollbook resume {first.run_id} --retry-errors' completes the run" in repr(first)
    Path("outage").unlink()
    options = {"dataset": ROWS, "reward": reward, "retry_errors": True, "mlflow": False}
    done = rollbook.resume(first, lambda: "x", **options)
    assert (done.metrics["mean_total_reward"], done.metrics["episode_count"]) == (-1, 40)


def test_a_rescoring_that_fails_does_not_raise_the_mean():
    old = evaluate(lambda messages: messages[-1]["content"], label="old")
    new = evaluate(lambda messages: messages[-1]["content"].replace("1", "one"), label="new")
    reward = {"strict": lambda completion, answer: float(int(completion) == int(answer))}
    result = rollbook.rescore(old, new, reward=reward, mlflow=False)
    assert [one.mean_after.value for one in result.runs] == [1, 27 / 40]
    assert rollbook.compare(old, new, metric="strict").gate_failures


class TestOverflow:
    @staticmethod
    def overflow():
        raise RuntimeError("This model's maximum context length is 4096 tokens.")

    def test_it_is_truncated_and_graded_as_it_stands(self):
        def policy(messages, turn):
            if int(messages[0]["content"]) % 4:
                return messages[0]["content"]
            call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
            return (
                self.overflow()
                if turn
                else {"role": "assistant", "content": "So far", "tool_calls": [call]}
            )

        def look() -> str:
            """Look around."""
            return "nothing"

        result = evaluate(policy, lambda completion: float(len(completion)), tools=look)
        cut = [one for one in result.episodes() if one.status == "truncated"]
        assert {(one.error, one.total_reward) for one in cut} == {(None, len("So far"))}
        counts = [result.metrics[f"{n}_count"] for n in ("context_overflow", "unscored_episode")]
        assert counts == [10, 0]

    def test_a_run_stops_if_its_first_episodes_overflow_before_any_reply(self):
        result = evaluate(self.overflow, workers=1)
        assert (result.run.status, result.metrics["episode_count"]) == ("failed", 20)
        assert "maximum context length" in result.run.error

    @pytest.mark.parametrize("retry_errors", [False, True])
    def test_the_overflows_that_stopped_a_run_are_run_again(self, retry_errors):
        def policy(messages):
            return messages[0]["content"] if Path("fixed").exists() else self.overflow()

        stopped = evaluate(policy, workers=1)
        options = {"dataset": ROWS, "retry_errors": retry_errors, "mlflow": False}
        again = rollbook.resume(stopped, policy, **options)
        assert (again.run.status, again.metrics["episode_count"]) == ("failed", 20)
        Path("fixed").touch()
        metrics = rollbook.resume(stopped, policy, **options).metrics
        assert (metrics["episode_count"], metrics["success_rate"]) == (40, 1)


def test_a_run_stops_if_its_first_episodes_error_and_goes_on_when_resumed(call):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    Path("own.py").write_text("def reply(messages):\n    return open('up').read()\n")
    words = ["--dataset", "rows.jsonl", "--reward", "exact", "--policy", "own.py:reply"]
    done = call("evaluate", *words, "--workers", "1", "--no-mlflow", code=1)
    assert "the first 20 episodes all failed" in done.stderr
    assert "FileNotFoundError" in done.stderr
    Path("up").write_text("7")
    resumed = json.loads(call("resume", "latest", "--retry-errors", "--no-mlflow", "--json").stdout)
    assert (resumed["status"], resumed["summary"]["success_rate"]) == ("finished", 1 / 40)


def test_one_good_episode_among_the_first_keeps_a_run_going():
    result = evaluate(lambda messages: {"19": "19"}[messages[-1]["content"]])
    assert (result.run.status, result.metrics["episode_count"]) == ("finished", 40)


def test_only_server_faults_are_tried_once_more(home):
    calls = []

    def policy(messages):
        calls.append(task := int(messages[-1]["content"]))
        if task == 5 or (task in (6, 7) and calls.count(task) == 1):
            raise ConnectionRefusedError if task < 7 else ValueError
        return str(task)

    result = evaluate(policy)
    assert (sorted(calls[40:]), len(calls)) == ([5, 6], 42)
    assert [one.task for one in result.episodes() if one.error] == ["5", "7"]
    assert result.metrics["episode_count"] == 40


def test_resuming_a_whole_run_with_errors_says_how_to_retry_them(call):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[:3]))
    Path("own.py").write_text(
        "def reply(messages):\n    return {'0': '0'}[messages[-1]['content']]\n"
    )
    words = ["--dataset", "rows.jsonl", "--reward", "exact", "--policy", "own.py:reply"]
    call("evaluate", *words, "--no-mlflow", code=1)
    done = call("resume", "latest", "--no-mlflow", code=1)
    assert "add --retry-errors to run the 2 without a score again" in done.stderr
