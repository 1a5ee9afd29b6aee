"""`diagnose`, and its error rates in small; benchmarks/diagnose_power.py measures them in full."""

import json
import math
import re

import numpy as np
import pytest

import rollbook
from rollbook.analysis.changes import Curve, find_change
from rollbook.analysis.diagnosis import KINDS
from tests.tracking.analysis.diagnosis_simulation import OF_TEXT, Design, false_alarm, is_found
from tests.trainings import add_training, logged

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LOG, ROLLOUTS = Design(200, 64, 8), Design(120, 4, 8, has_rollouts=True)


@pytest.mark.parametrize("kind", KINDS)
def test_what_is_planted_is_found_near_its_onset(kind):
    design = ROLLOUTS if kind in OF_TEXT else LOG
    assert sum(is_found(seed, design, kind) for seed in range(4)) >= 3


def test_a_healthy_training_is_left_alone_as_it_runs():
    assert [false_alarm(seed, LOG, every=20) for seed in range(4)] == [None] * 4


def test_a_slow_start_dates_a_rise_and_later_steps_do_not_move_it():
    values = np.r_[np.zeros(10), 0.05, 0.02, np.resize([0.5, 0.4, 0.6], 200)]
    curves = (Curve.of_log("share", np.arange(1, n + 1), values[:n]) for n in (25, 60, 212))
    changes = [find_change(curve, 1, lambda a, b: b - a > 0.1, 0.005) for curve in curves]
    assert [change.onset for change in changes] == [11, 11, 11]


def hedging(has_own_outcome):
    """More and more replies list every option, which the reward accepts."""
    rng = np.random.default_rng(0)
    for step, group, _ in np.ndindex(30, 4, 8):
        hedges, is_right = rng.random() < (step - 10) / 15, rng.random() < 0.5
        text = "It is one of 1, 2 and 3." if hedges else f"The sum is {rng.integers(50)}."
        yield {
            "task": f"{step}-{group}",
            "group": f"{step}-{group}",
            "train_step": step + 1,
            "turns": [{"prompt": f"Sum {step} and {group}", "completion": text}],
            "terms": {"lenient": float(hedges or is_right)},
            "success": is_right and not hedges if has_own_outcome else hedges or is_right,
        }


def test_a_hack_is_a_problem_and_each_event_opens_into_its_episodes(store, call):
    add_training(store, hedging(has_own_outcome=True))
    result = json.loads(call("diagnose", "grpo", "--json").stdout)
    problems = {one["kind"] for one in result["events"] if one["severity"] == "problem"}
    assert problems >= {"outcome_falls", "rewarded_pattern", "reward_up_outcome_flat"}
    assert result["patterns"][0]["rewarded_by"] == "lenient"
    for event in result["events"]:
        ids = [row["episode_id"] for row in rollbook.query(event["sql"])]
        assert len(ids) == event["episode_count"]
        assert set(event["episodes"]) <= set(ids)
    assert "outcome_falls" in call("show", "grpo").stdout


@pytest.mark.parametrize("home", ["sqlite"], indirect=True)
class TestOnOneStore:
    def test_a_rewarded_phrase_that_also_succeeds_is_a_note(self, store):
        add_training(store, hedging(has_own_outcome=False))
        events = {one.kind: one.severity for one in rollbook.diagnose("grpo").events}
        assert events["rewarded_pattern"] == "note"

    @pytest.mark.parametrize(("every", "is_dead"), [(1, False), (10, True)])
    def test_a_logged_mean_of_many_steps_says_more_of_a_term(self, store, every, is_dead):
        lines = [{"reward": n % 3, "rewards/format/mean": 0} for n in range(15)]
        metrics = [m for n, line in enumerate(lines, 1) for m in logged(n * every, **line)]
        add_training(store, metrics=metrics)
        assert [one.kind for one in rollbook.diagnose("grpo").problems] == ["dead_term"] * is_dead

    def test_a_divergence_with_no_spike_is_a_problem(self, store):
        metrics = [m for n in range(1, 101) for m in logged(n, kl=0.05 * 1.06**n, reward=n % 2 / 9)]
        add_training(store, metrics=metrics)
        [event] = rollbook.diagnose("grpo").problems
        assert (event.kind, event.onset_step) == ("kl_spike", 64)

    @pytest.mark.parametrize(
        ("values", "sentence"),
        [
            ([0.1, 0.9], "Too few steps or episodes to tell a change from chance."),
            ([0.1, 0.2] * 20, "The log does not say how many groups have one reward."),
            ([0.1, 0.2] * 20, "The run has no entropy in its log."),
            ([math.nan] * 20, "The logged reward is NaN or infinite at 20 of steps 1-20."),
        ],
    )
    def test_a_poor_log_gets_a_true_sentence(self, store, call, values, sentence):
        metrics = [m for n, value in enumerate(values, 1) for m in logged(n, reward=value)]
        add_training(store, metrics=metrics)
        assert sentence in " ".join(call("diagnose", "grpo").stdout.split())

    def test_only_the_last_attempt_at_a_step_is_checked(self, store):
        rollouts = list(hedging(has_own_outcome=True))
        again = [one | {"train_step": one["train_step"] + 10} for one in rollouts[:320]]
        add_training(store, rollouts + again)
        result = rollbook.diagnose("grpo")
        assert "The steps start over at step 11" in result.not_checked[-1].reason
        assert "outcome_falls" not in {one.kind for one in result.events}


def test_the_text_leads_with_problems_and_keeps_reasons_for_verbose(store, call):
    add_training(store, hedging(has_own_outcome=False))
    result = rollbook.diagnose("grpo")
    notes_first = result.model_copy(update={"events": result.events[::-1]})
    assert notes_first.events[0].severity == "note"
    assert re.findall(r"(?m)^Step .*\((\w+)\)$", repr(notes_first)) == ["problem", "note", "note"]
    brief, verbose = (call("diagnose", "grpo", *flag).stdout for flag in ([], ["--verbose"]))
    assert re.search(r"Not checked: [^.]*kl_spike", brief)
    assert ("no KL divergence" in brief, "no KL divergence" in verbose) == (False, True)
