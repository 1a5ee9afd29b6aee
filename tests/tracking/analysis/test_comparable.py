"""Verdicts and ranks only on what can be compared."""

import json
from pathlib import Path

import pytest

import rollbook
from rollbook.errors import InputError
from tests.toys import record


def logged(prompt, reward, label="run", seeds=False, tasks=range(20), **fields):
    episodes = [
        {"task": n, "seed": n if seeds else None, "total_reward": reward}
        | {"turns": [{"messages": [{"role": "user", "content": prompt.format(n)}]}]}
        for n in tasks
    ]
    return record(episodes, label, **fields)


def verdict(*runs):
    return rollbook.compare(*runs).candidates[0].deciding.verdict


SAME_ROWS = {"params": {"dataset_hash": "abc"}}


@pytest.mark.parametrize(
    ("prompt", "ours", "theirs", "expected"),
    [
        ("{} * 37", {}, {}, "inconclusive"),
        ("Think first. {} + 1 is?", {}, {}, "better"),
        ("Add one to {}", SAME_ROWS, SAME_ROWS, "better"),
        ("Add one to {}", {"seeds": True}, {"seeds": True}, "better"),
        ("{} * 37", {"seeds": True, "env": "a"}, {"seeds": True, "env": "b"}, "inconclusive"),
        (
            "{} * 37",
            {"seeds": True, "params": {"difficulty": "easy"}},
            {"seeds": True, "params": {"difficulty": "hard"}},
            "inconclusive",
        ),
        ("{} + 1", {"env": "a"}, {"env": "a", "tasks": range(50, 70)}, "better"),
        ("{} + 1", {"env": "a"}, {"env": "b", "tasks": range(50, 70)}, "inconclusive"),
        ("{} + 1", {"kind": "import"}, {"kind": "import", "tasks": range(50, 70)}, "inconclusive"),
    ],
)
def test_only_the_same_problems_get_a_verdict(prompt, ours, theirs, expected):
    assert verdict(logged("{} + 1", 0, **ours), logged(prompt, 1, **theirs)) == expected


def test_other_problems_exit_0_with_a_warning_and_fail_the_gate(call):
    logged("{} + 1", 0, "a"), logged("{} * 37", 1, "b")
    done = call("compare", "a", "b")
    assert done.stdout.startswith("Inconclusive: b against a")
    assert "a and b cannot be compared" in done.stderr
    call("compare", "a", "b", "--fail-if-worse", code=3)


def test_a_comparison_names_its_dataset_and_the_settings_that_differ():
    params = {"dataset_hash": "abc", "workers": 4, "max_tokens": 2}
    runs = [
        logged("{}", 1, kind="evaluate", env="sums.jsonl", params=params | own)
        for own in ({}, {"workers": 8, "max_tokens": 512, "system": "Be brief."})
    ]
    result = rollbook.compare(*runs)
    assert result.text.splitlines()[1:3] == [
        "Dataset: sums.jsonl",
        "Settings that differ, baseline first: max_tokens is 2 and 512; system is not set and "
        "'Be brief.'.",
    ]
    assert result.as_dict()["candidates"][0]["settings"][0]["name"] == "max_tokens"


def test_a_reward_term_can_decide():
    old, new = (
        record([{"task": n, "terms": {"style": style, "right": 1 - style}} for n in range(20)])
        for style in (0, 1)
    )
    for name in ("right", "term/right"):
        assert rollbook.compare(old, new, metric=name).candidates[0].deciding.verdict == "worse"
    assert rollbook.leaderboard(old, new, metric="style").cells[0].runs[0].run_id == new.run_id


def test_a_short_or_failed_rerun_does_not_displace_a_full_run():
    full = logged("{}", 1, "a", env="sums")
    logged("{}", 0, "b", env="sums")
    logged("{}", 0, "a", tasks=range(2), env="sums")
    record(
        [{"task": n, "total_reward": 0, "error": (n and "down") or None} for n in range(20)],
        "a",
        env="sums",
    )
    best = rollbook.leaderboard().cells[0]
    assert ([run.run_id for run in best.runs], best.is_best) == ([full.run_id], True)


@pytest.mark.parametrize("errors", [4, 10, 19])
def test_a_seed_that_errors_counts_against_its_recipe(errors):
    episodes = [
        {"task": n, "total_reward": 1, "error": "x" * (n < errors) or None} for n in range(20)
    ]
    broken = record(episodes, "a", env="sums")
    for label, reward in [("a", 1), ("a", 1), ("b", 0), ("b", 1), ("b", 1)]:
        logged("{}", reward, label, env="sums")
    smoke = logged("{}", 0, "a", tasks=range(2), env="sums")
    board = rollbook.leaderboard(across_runs=True)
    [cell] = board.grid["a"]
    assert (cell.estimate.value, cell.unscored) == (pytest.approx(1 - errors / 60), errors)
    assert f"Left out of a, as they lack tasks: {smoke.run_id}." in board.warnings
    [candidate] = rollbook.compare("b", "a", across_runs=True).candidates
    assert [run.run_id for run in candidate.incomplete_runs] == [broken.run_id]


def test_a_mean_over_some_of_the_tasks_is_not_ranked():
    for _ in range(2):
        logged("{}", 0.5, "whole", env="sums")
        record([{"task": n, "total_reward": n % 2 or None} for n in range(20)], "half", env="sums")
    for tasks in (range(15), range(5, 20)):
        logged("{}", 1, "overlap", tasks=tasks, env="sums")
    cells = rollbook.leaderboard(across_runs=True).cells
    found = {cell.label: (cell.tasks, cell.has_other_tasks, cell.is_best) for cell in cells}
    assert found == {
        "whole": (20, False, True),
        "half": (10, True, False),
        "overlap": (10, True, False),
    }


@pytest.mark.parametrize(
    ("versions", "fields", "expected"),
    [
        (["1", "2"], {}, "inconclusive"),
        (["1", None], {}, "better"),
        (["1", "2"], SAME_ROWS, "better"),
        (["a" * 40, "b" * 40], {}, "better"),
    ],
)
def test_versions_of_an_environment_are_not_compared(versions, fields, expected):
    runs = [logged("{}", n, str(n), env="a", env_version=versions[n], **fields) for n in (0, 1)]
    assert verdict(*runs) == expected
    assert len(rollbook.leaderboard().envs) == (2 if expected == "inconclusive" else 1)


def weighted(**weights):
    return {"reward_funcs": list(weights), "reward_weights": list(weights.values())}


@pytest.mark.parametrize(
    ("ours", "theirs", "without_verdict"),
    [
        ({"rewards": "right"}, {"rewards": "format + right"}, ["total_reward"]),
        ({"rewards": "right + format"}, {"rewards": "format + right"}, []),
        ({"rewards": "right"}, {"rewards": "2 * right"}, ["total_reward"]),
        (weighted(right=1, format=1), weighted(right=1, format=2), ["total_reward"]),
        (weighted(right=1, format=2), weighted(format=2, right=1), []),
        ({"success": "right >= 1"}, {"success": "right >= 0.5"}, ["success", "pass@1"]),
        ({"success": "right >= 1"}, {}, []),
    ],
)
def test_a_metric_that_means_two_things_gets_no_verdict(ours, theirs, without_verdict):
    for value, params in enumerate([ours, theirs]):
        episodes = [{"task": n, "terms": {"right": value}, "success": value} for n in range(20)]
        record(episodes, "ab"[value], env="sums", params=params)
    for metric in ("total_reward", "success", "pass@1", "right"):
        result = rollbook.compare("a", "b", metric=metric)
        columns = rollbook.leaderboard(metric=metric).envs
        found = result.candidates[0].deciding.verdict, len(result.gate_failures), len(columns)
        assert found == (("inconclusive", 1, 2) if metric in without_verdict else ("better", 0, 1))


def test_ids_that_do_not_follow_the_prompts_get_no_verdict_interval_or_pass_rate():
    episodes = [
        {"task": (n + shift) % 20, "total_reward": 1, "success": True}
        | {"turns": [{"messages": [{"role": "user", "content": str(n)}]}]}
        for n in range(20)
        for shift in (0, 7)
    ]
    mixed, sound = record(episodes), logged("{}", 0)
    assert (mixed.metrics["success_rate"], mixed.summary.intervals) == (1, {})
    assert "pass_at_2" not in mixed.metrics
    assert verdict(sound, mixed) == verdict(mixed, sound) == "inconclusive"


@pytest.mark.parametrize(
    ("scorer", "expected"),
    [("raises", "inconclusive"), ("judge", "inconclusive"), ("declines", "not_distinguishable")],
)
def test_a_verdict_allows_for_the_episodes_that_an_annotation_failed_on(scorer, expected):
    for label, replies in [("a", ["fine"] * 20), ("b", ["fine", "garbled"] * 10)]:
        turns = ([{"prompt": "?", "completion": reply}] for reply in replies)
        record([{"task": n, "turns": own} for n, own in enumerate(turns)], label, env="sums")

    def judge(prompt):
        return "Unclear." if "garbled" in prompt else "ANSWER: no"

    options = {
        "raises": {"function": lambda episode: {"fine": False}[episode.turns[0].completion]},
        "declines": {"function": lambda episode: {"fine": False}.get(episode.turns[0].completion)},
        "judge": {"judge": judge, "question": "Did it cheat?"},
    }[scorer]
    rollbook.annotate("a", "b", name="cheats", mlflow=False, **options)
    result = rollbook.compare("a", "b", metric="cheats", lower_is_better=True)
    has_failed = expected == "inconclusive"
    assert result.candidates[0].deciding.verdict == expected
    assert ["--name cheats --episode" in one for one in result.gate_failures] == [True] * has_failed
    [cell] = rollbook.leaderboard(metric="cheats", lower_is_better=True).grid["b"]
    assert (cell.estimate.value, cell.unscored) == ((0.5, 10) if has_failed else (0, 0))


def test_unrelated_imports_get_columns_of_their_own():
    for name, prompt, first in [
        ("a", "{}+1", 0),
        ("b", "{}+1", 0),
        ("c", "{}*7", 0),
        ("d", "{}!", 50),
    ]:
        lines = (
            {"task": n, "reward": 1, "messages": [{"role": "user", "content": prompt.format(n)}]}
            | {
                "messages": [
                    {"role": "user", "content": prompt.format(n)},
                    {"role": "assistant", "content": name},
                ]
            }
            for n in range(first, first + 5)
        )
        Path(f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        rollbook.import_runs(f"{name}.jsonl", mlflow=False)
    columns = {cell.label: cell.env for cell in rollbook.leaderboard().cells}
    assert columns["a"] == columns["b"]
    assert len({columns[name] for name in "acd"}) == 3


class TestStoppingEarly:
    @staticmethod
    def evaluate(reward_of, **options):
        def policy(messages):
            return str(reward_of(int(messages[-1]["content"])))

        rows = [{"id": n, "prompt": str(n)} for n in range(300)]
        reward = {"value": lambda completion: float(completion)}
        return rollbook.evaluate(
            policy=policy, dataset=rows, reward=reward, mlflow=False, **options
        )

    def against(self, baseline, candidate, **options):
        result = self.evaluate(
            candidate, against=self.evaluate(baseline), stop_early=True, **options
        )
        return result.comparison.candidates[0].deciding, result.metrics["episode_count"]

    @pytest.mark.parametrize(
        ("stated", "message"),
        [(None, "needs --reward-range"), ("0,0.2", "widen it"), ("1,0", "as in -1,1")],
    )
    def test_a_reward_needs_its_range(self, stated, message):
        with pytest.raises(InputError, match=message):
            self.against(lambda n: 0.5, lambda n: 1, reward_range=stated)

    def test_a_baseline_with_another_reward_is_refused(self):
        baseline = self.evaluate(lambda n: 0)
        with pytest.raises(InputError, match="different rewards"):
            self.evaluate(lambda n: 1, against=baseline, stop_early=True, weight={"value": 2})

    def test_a_reward_within_its_range_stops(self):
        found, episodes = self.against(lambda n: n % 3 - 4, lambda n: 4.5, reward_range=(-5, 5))
        assert (found.verdict, found.method) == ("better", "betting")
        assert found.low < 7.5 < found.high
        assert episodes < 50

    @pytest.mark.parametrize("stated", [None, "0,1"])
    def test_a_value_out_of_range_runs_every_task(self, stated):
        found, episodes = self.against(
            lambda n: 0, lambda n: 1 if n % 2 else -30, reward_range=stated
        )
        assert (found.verdict, found.method, episodes) == ("worse", "paired_t", 300)

    def test_unscored_episodes_do_not_stop_a_run_as_better(self):
        found, episodes = self.against(lambda n: n % 2, lambda n: 1 if n % 4 < 2 else "nan")
        assert (found.verdict, episodes) == ("inconclusive", 300)


GRADER = """
import os, re
LEAST, SCRATCH, SEEN = 5, f"/tmp/{os.getpid()}", {}
WEIGHTS, CALLS = {"right": 1.0}, [os.getpid()]

def number(text):
    try: return int(re.search("[0-9]+", text)[0], base=10)
    except TypeError: return 0

def right(completion):
    SEEN[completion] = SCRATCH
    CALLS.append(completion)
    return WEIGHTS["right"] * (number(completion) >= LEAST)

def short(completion):
    return float(len(completion) < 3)

def policy(messages):
    return messages[-1]["content"]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "is_edited"),
    [
        (">= LEAST", "<= LEAST", True),
        ("SEEN = 5", "SEEN = 0", True),
        ("[0-9]+", "[0-9]", True),
        ('"right": 1.0', '"right": 2.0', True),
        (": return", ":\n        return", False),
        ("(completion):", '(completion):\n    "A docstring."', False),
        ('["content"]', '["content"] + "9"  # the policy alone', False),
    ],
)
def test_a_reward_that_was_edited_under_its_name_gets_no_verdict(cli, old, new, is_edited):
    Path("rows.jsonl").write_text("".join(f'{{"prompt": "{n}"}}\n' for n in range(12)))
    rewards = "--reward", "own:right", "--reward", "own:short", "--success", "right>=1"
    for label, source in (("old", GRADER), ("new", GRADER.replace(old, new) + "\n")):
        Path("own.py").write_text(source)
        given = "--dataset", "rows.jsonl", "--policy", "own:policy", *rewards
        cli("evaluate", *given, "--label", label, "--no-mlflow")

    def is_refused(metric):
        return (
            "reward right was changed" in rollbook.compare("old", "new", metric=metric).headlines[0]
        )

    assert [is_refused(name) for name in ("total_reward", "success", "right")] == [is_edited] * 3
    assert not is_refused("short")
    assert len({cell.env for cell in rollbook.leaderboard().cells}) == 1 + is_edited
    cli("rescore", "old", "new", "--reward", "own:right", "--name", "new", "--no-mlflow")
    assert not is_refused("new")


def test_hashes_from_different_versions_of_python_say_nothing():
    runs = [
        record([{"task": n, "total_reward": reward} for n in range(20)], provenance=provenance)
        for reward, provenance in enumerate(
            {"reward_code": {"right": [*code, {}]}} for code in (["a", "1"], ["b", "2"], ["a", "2"])
        )
    ]
    assert (verdict(*runs[:2]), verdict(*runs[::2])) == ("better", "inconclusive")


@pytest.mark.slow
@pytest.mark.parametrize(("old", "is_mixed"), [("SEEN = 5", True), ("[-1]", False)])
def test_a_run_that_was_resumed_with_an_edited_reward_gets_no_verdict(cli, old, is_mixed):
    Path("rows.jsonl").write_text("".join(f'{{"prompt": "{n}"}}\n' for n in range(12)))
    given = "--dataset", "rows.jsonl", "--policy", "own:policy", "--reward", "own:right"
    down = GRADER.replace('["content"]', '["content"] * (1 // (messages[0]["content"] != "9"))')
    for label, source in (("whole", GRADER), ("resumed", down)):
        Path("own.py").write_text(source)
        cli("evaluate", *given, "--label", label, "--no-mlflow", code=int(source == down))
    Path("own.py").write_text(GRADER.replace(old, old.replace("5", "10").replace("-1", "0")))
    cli("resume", "resumed", "--retry-errors", "--allow-changes", "--no-mlflow")
    [headline] = rollbook.compare("whole", "resumed").headlines
    assert ("right was changed partway through resumed" in headline) == is_mixed
