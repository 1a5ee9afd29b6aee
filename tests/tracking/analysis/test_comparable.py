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
    for across_runs in (False, True):
        best = rollbook.leaderboard(across_runs=across_runs).cells[0]
        assert ([run.run_id for run in best.runs], best.is_best) == ([full.run_id], True)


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
