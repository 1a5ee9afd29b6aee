import json

import numpy as np
import pytest

import rollbook
from rollbook.analysis import estimates
from rollbook.errors import InputError
from tests.toys import record

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def episode(task, *turns, **fields):
    turns = [{"prompt": f"task {task}", "completion": "an answer"} | turn for turn in turns]
    return {"task": task, "total_reward": 1, "turns": turns, **fields}


def with_tools(task, *errors):
    """A call for each of `errors`, whose result says nothing where that is None."""
    messages = [{"role": "user", "content": f"task {task}"}]
    for is_error in errors:
        call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
        mark = {} if is_error is None else {"is_error": is_error}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": "1", "content": "2", **mark})
    return {"task": task, "messages": [*messages, {"role": "assistant", "content": "2"}]}


def priced(label, scale, **fields):
    turns = ({"output_tokens": scale * n, "cost": scale * n * 1e-6} for n in range(100, 130))
    return record((episode(task, turn, **fields) for task, turn in enumerate(turns)), label)


def test_usage_is_in_the_summary_and_in_sql(home, call):
    turn = {"input_tokens": 10, "output_tokens": 4, "cost": 0.25, "finish_reason": "stop"}
    result = record(
        [
            episode("a", turn, turn, turn | {"finish_reason": "length"}),
            episode("b", turn),
            episode("c", turn, error="the reward raised"),
            episode("d", {"completion": None}, error="the server was down"),
        ]
    )
    expected = {"mean_input_tokens": 20, "mean_output_tokens": 8}
    expected |= {"length_cutoff_rate": 0.25, "total_cost": 1.25}
    rows = json.loads(call("sql", "SELECT name, value FROM metrics", "--json").stdout)
    assert {row["name"]: row["value"] for row in rows}.items() >= expected.items()
    assert all(name in repr(result) for name in expected)
    assert "$1.25\n" in repr(result)
    assert not any("tool" in name for name in result.metrics)


def test_a_run_without_usage_has_none_of_its_metrics():
    metrics = record([episode("a", {}), episode("b", {"completion": None}, error="down")]).metrics
    assert not [n for n in metrics if any(w in n for w in ("token", "cost", "tool", "cutoff"))]


@pytest.mark.parametrize("fields", [{}, {"error": "the reward raised"}])
def test_part_of_the_cost_never_passes_for_the_total(fields):
    result = record([episode("a", {"cost": 0.5}), episode("b", {"cost": 0.5}, {}, **fields)])
    assert (result.metrics["total_cost"], result.summary.unknown["total_cost"]) == (None, 1)
    assert "no cost was recorded for 1 episode. The rest cost $0.500." in repr(result)


def test_a_free_model_costs_nothing_and_is_no_rate():
    runs = [record(episode(task, {"cost": 0}) for task in range(9)) for _ in range(2)]
    assert runs[0].metrics["total_cost"] == 0
    assert rollbook.compare(*runs, metric="cost").candidates[0].deciding.interval is None


def test_tool_errors_are_a_share_of_all_calls():
    result = record([with_tools("a", True, False, False), with_tools("b", None), with_tools("c")])
    assert result.metrics["mean_tool_calls"] == pytest.approx(4 / 3)
    assert result.metrics["tool_error_rate"] == 0.25
    assert "tool_error_rate" not in result.summary.unknown
    assert "tool_error_rate" not in record([with_tools("a", None)]).metrics


@pytest.mark.parametrize("seed", range(5))
def test_a_rate_from_shares_equals_the_rate_of_every_flag(seed):
    rng = np.random.default_rng(seed)
    tasks, trials = rng.integers(12, size=40), rng.integers(1, 9, 40)
    hits = rng.binomial(trials, rng.beta(1, 3, 12)[tasks])
    flags = np.concatenate([np.arange(n) < h for h, n in zip(hits, trials, strict=True)])
    expected = estimates.rate_estimate(flags.astype(float), tasks.repeat(trials))
    assert estimates.rate_estimate(hits / trials, tasks, trials) == pytest.approx(expected)


@pytest.mark.parametrize(("metric", "gain"), [("output_tokens", "-114.5 "), ("cost", "-0.00011")])
def test_fewer_tokens_and_a_lower_cost_are_better(metric, gain):
    result = rollbook.compare(priced("old", 2), priced("new", 1), metric=metric)
    assert result.headlines[0].startswith(
        f"new is better than old on {metric} (lower is better): {gain}"
    )
    assert rollbook.compare("new", "old", metric=metric).gate_failures


def test_usage_is_shown_beside_the_verdict_and_fails_no_gate():
    result = rollbook.compare(priced("old", 1), priced("new", 2))
    rows = [line for line in repr(result).splitlines() if line.endswith("higher")]
    assert [row.split()[0] for row in rows] == ["output_tokens", "cost"]
    assert [each["metric"] for each in result.as_dict()["comparisons"]] == ["total_reward"]
    assert not result.gate_failures


def test_an_unknown_cost_is_not_compared_as_zero():
    unpriced = record((episode(task, {}) for task in range(30)), "local")
    result = rollbook.compare(priced("old", 1), unpriced, metric="cost")
    assert "local has no value" in result.gate_failures[0]
    with pytest.raises(InputError, match="these runs have no 'cost'"):
        rollbook.compare(unpriced, unpriced, metric="cost")


def test_an_outcome_keeps_its_name():
    old = priced("old", 1, outcomes={"cost": 5.0, "output_tokens": 7.0})
    new = priced("new", 1, outcomes={"cost": 6.0})
    assert old.metrics["mean_output_tokens"] == 7
    assert repr(old).count("mean_output_tokens") == 1
    found = rollbook.compare(old, new, metric="cost").candidates[0]
    assert (found.deciding.difference, found.deciding.verdict) == (1, "better")
    assert not found.other_metrics
    assert rollbook.compare(old, new, metric="output_tokens").candidates[0].deciding.tasks == 0
