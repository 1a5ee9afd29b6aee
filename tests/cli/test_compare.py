import json
from pathlib import Path

import pytest

from tests.toys import record

KEYS = {
    *("candidate", "metric", "baseline_mean", "candidate_mean", "difference", "low", "high"),
    *("p_value", "p_adjusted", "tasks", "unpaired_tasks", "wins", "losses", "ties", "verdict"),
    "tasks_needed",
}


@pytest.fixture
def _runs():
    for label, weight in [("old", 1), ("new", 2)]:
        episodes = [
            {"task": f"t{n}\x1b[2J", "success": n > 4, "score": n}
            | {"terms": {"bonus\n": weight * n, "format": 0}}
            for n in range(10)
        ]
        record(episodes, label)


@pytest.mark.usefixtures("_runs")
@pytest.mark.slow
def test_text_and_json(cli):
    text = cli("compare", "old", "new", "--fail-if-worse").stdout
    assert text.splitlines()[0] == (
        "new is better than old on total_reward: +4.500 over 10 paired tasks "
        "(95% interval +2.334 to +6.666, p = 0.0011)."
    )
    assert "gain     t9\\x1b[2J" in text
    assert "bonus\\n" in text
    done = cli("compare", "old", "new", "--json", PYTHONPROFILEIMPORTTIME="1")
    assert "mlflow" not in done.stderr
    found = json.loads(done.stdout)
    assert (found["baseline"]["label"], found["warnings"]) == ("old", [])
    assert [each["metric"] for each in found["comparisons"]] == ["total_reward", "success", "score"]
    assert all(each.keys() >= KEYS for each in found["comparisons"])


@pytest.mark.usefixtures("_runs")
def test_the_gate(call):
    call("compare", "new", "old")
    assert "old is worse" in call("compare", "new", "old", "--fail-if-worse", code=3).stderr
    call("compare", "new", "old", "--fail-if-worse", "--metric", "success")
    call("compare", "old", "new", "--fail-if-worse", "--lower-is-better", code=3)
    record([{"task": "t", "error": "down"}], "broken")
    done = call("compare", "old", "broken", "--fail-if-worse", "--json", code=3)
    assert "broken has no value" in done.stderr
    assert json.loads(done.stdout)["comparisons"][0]["difference"] is None


@pytest.mark.usefixtures("_runs")
@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["old"], "name a CANDIDATE"),
        (["old", "newer"], "rollbook runs"),
        (["old", "new", "--metric", "speed"], "use total_reward, success, score"),
    ],
)
def test_bad_input_gets_one_line(call, arguments, fix):
    (line,) = call("compare", *arguments, code=2).stderr.splitlines()
    assert fix in line


def test_it_creates_no_home(call):
    call("compare", "old", "new", code=2)
    assert not list(Path().iterdir())


def test_the_gate_does_not_fall_back_on_an_older_evaluation(call):
    for step, reward in ((100, 0.0), (200, 1.0)):
        episodes = [{"seed": seed, "total_reward": reward + seed / 100} for seed in range(8)]
        record(episodes, "sft", checkpoint_step=step)
    call("compare", "sft", "--fail-if-worse")
    record([{"seed": seed, "error": "500"} for seed in range(8)], "sft", checkpoint_step=200)
    call("compare", "sft", "--fail-if-worse", code=3)


def test_results_among_the_parameters_are_no_settings(call):
    for label, value in (("old", 1), ("new", 2)):
        params = dict.fromkeys(("avg_reward", "time_ms", "date", "temperature"), value)
        record([{"task": f"t{n}", "total_reward": n} for n in range(3)], label, params=params)
    assert "baseline first: temperature is 1 and 2.\n" in call("compare", "old", "new").stdout
