import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rollbook
from rollbook import audit
from rollbook.records.run import EnvTraits
from rollbook.reports.transcript import transcript
from tests.toys import record
from tests.tracking import strategies

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def episode(task, reward, **fields):
    return {"task": task, "total_reward": reward, **fields}


def test_the_metrics_follow_the_naming_rule(home):
    metrics = record(
        episode(task, reward, success=reward > 2, outcomes={"fast": reward > 1, "cost": -reward})
        for task, reward in zip("abcd", [1, 2, 4, 9], strict=True)
    ).metrics
    assert (metrics["episode_count"], metrics["task_count"]) == (4, 4)
    assert (metrics["mean_total_reward"], metrics["median_total_reward"]) == (4, 3)
    assert (metrics["success_rate"], metrics["fast_rate"]) == (0.5, 0.75)
    assert (metrics["fast_episode_count"], metrics["mean_cost"]) == (3, -4)
    assert metrics["reward_cost_correlation"] == pytest.approx(-1)
    assert metrics["reward_fast_correlation"] == pytest.approx(3 / math.sqrt(38 * 0.75))


def test_unscored_episodes_count_against_the_run_and_unknowns_are_left_out():
    summary = record(
        [
            episode("a", 2, success=True),
            episode("b", 4),
            episode("c", math.nan, success=False),
            episode("d", 100, success=True, error="boom"),
        ]
    ).summary
    metrics = summary.metrics
    assert (metrics["error_episode_count"], metrics["non_finite_count"]) == (1, 1)
    assert (metrics["mean_total_reward"], metrics["success_rate"]) == (1.5, 1 / 3)
    assert (metrics["mean_scored_reward"], metrics["success_rate_scored"]) == (3, 1)
    assert (metrics["unscored_episode_count"], summary.unknown["success_rate"]) == (2, 1)


def test_nothing_to_average_gives_no_value_rather_than_zero():
    traits = EnvTraits(outcomes={"solved": "flag", "cost": "number"})
    metrics = record([episode("a", 1, error="boom")], env_traits=traits).metrics
    for name in (
        "mean_scored_reward",
        "success_rate_scored",
        "solved_rate",
        "mean_cost",
        "parsed_rate",
    ):
        assert metrics[name] is None
    assert record([episode("a", 1), {"task": "b", "error": "x"}]).metrics["success_rate"] is None


def test_a_correlation_needs_variance_beyond_rounding():
    metrics = record([episode("a", 0.1 + 0.2, score=1), episode("b", 0.3, score=2)]).metrics
    assert metrics["reward_score_correlation"] is None


def test_more_samples_of_the_same_tasks_are_not_more_evidence():
    tasks = [episode("a", 1), episode("b", 3), episode("c", 5)]
    few, many = (record(tasks * n).summary.intervals["mean_total_reward"] for n in (1, 100))
    assert many == pytest.approx(few)
    assert few == pytest.approx((3 - 4.9683, 3 + 4.9683), abs=1e-4)
    assert "mean_total_reward" not in record(tasks[:1] * 9).summary.intervals


def test_an_absent_term_is_zero_but_an_unknown_one_is_left_out(home):
    summary = record(
        [
            {"task": "a", "steps": [{"terms": {"cost": -1}}, {"terms": {"cost": -1, "win": 6}}]},
            {"task": "b", "steps": [{"terms": {"cost": -1}}], "terms": {"judge": 3}},
            {"task": "c", "terms": {"judge": None, "cost": 0}},
            episode("no terms at all", 5),
        ]
    ).summary
    assert summary.terms == {"cost": -1, "judge": 1.5, "win": 2}


def test_rewards_near_the_largest_float_do_not_break_a_run(home):
    steps = [{"terms": {"doom": -1.7e308}}] * 2
    result = record([{"task": "a", "steps": steps}, {"task": "b", "terms": {"doom": 0}}])
    assert (result.run.status, result.metrics["term/doom"]) == ("finished", 0)
    assert audit(result).left_out_count == 1


def test_an_outcome_never_takes_another_metrics_name():
    outcomes = {"error": True, "total_reward": 7.0, "success": False, "term/x": True}
    metrics = record([episode("a", 1, success=True, outcomes=outcomes)]).metrics
    assert (metrics["error_episode_count"], metrics["outcome/error_episode_count"]) == (0, 1)
    assert (metrics["mean_total_reward"], metrics["outcome/mean_total_reward"]) == (1, 7)
    assert (metrics["success_rate"], metrics["outcome/success_rate"]) == (1, 0)
    assert metrics["outcome/term/x_rate"] == 1


@pytest.mark.slow
@settings(max_examples=40)
@given(episodes=st.lists(strategies.episodes, max_size=4))
def test_any_run_has_a_finite_summary_that_is_safe_to_print(home, episodes):
    result = record(episodes)
    assert all(value is None or math.isfinite(value) for value in result.metrics.values())
    printed = repr(result) + "".join(transcript(*pair) for pair in result.numbered_episodes())
    assert b"\0" not in printed.encode()


def test_a_run_that_mostly_does_not_parse_says_so():
    turns = [{"parsed_ok": flag} for flag in (False, False, False, True)]
    assert "75% could not be parsed" in repr(record([episode("a", 1, turns=turns)]))


@pytest.mark.parametrize("hits", [0, 3, 20])
def test_a_number_that_is_only_ever_0_or_1_gets_the_interval_of_a_rate(hits):
    values = [float(task < hits) for task in range(20)]
    intervals = record(
        {"task": task, "score": x, "terms": {"right": x}, "outcomes": {"exact": x}}
        for task, x in enumerate(values)
    ).summary.intervals
    flags = record({"task": task, "success": bool(x)} for task, x in enumerate(values))
    expected = flags.summary.intervals["success_rate"]
    for name in ("mean_total_reward", "mean_score", "term/right", "mean_exact"):
        assert intervals[name] == expected
    if not hits:
        assert expected == pytest.approx((0, 1 - 0.025 ** (1 / 20)))


@pytest.mark.parametrize("rewards", [[-1], [0.1], [0.1, 0.7, 2]])
def test_tasks_that_all_agree_give_no_interval_rather_than_one_of_zero_width(rewards):
    result = record(episode(task, reward) for task in range(7) for reward in rewards)
    assert "mean_total_reward" not in result.summary.intervals
    assert "mean_total_reward has no interval" in repr(result)


def test_the_summary_and_the_report_say_what_success_means(tmp_path):
    episodes = [{"task": task, "total_reward": 1, "success": True} for task in "ab"]
    result = record(episodes, params={"success": "accuracy >= 1"})
    assert "Success means: accuracy >= 1" in repr(result)
    rollbook.audit(result).save_report(tmp_path / "report.html")
    assert "Success means: accuracy &gt;= 1" in (tmp_path / "report.html").read_text()
    assert "Success means" not in repr(record(episodes))
