"""The audit of stored runs."""

import json
import math
import random
import re

import pytest

import rollbook
from rollbook.analysis.audit.checks import CHECKS
from tests.toys import record
from tests.tracking.analysis import audit_simulation as sim

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FLAWS = sim.EVALUATION_FLAWS | sim.TRAINING_FLAWS


def audit(episodes, **options):
    return rollbook.audit(record(episodes), **options)


def kinds(verdicts):
    return {verdict.kind for verdict in verdicts}


def only(result, kind):
    [finding] = [finding for finding in result.findings if finding.kind == kind]
    return finding


def listed(finding):
    """The episodes that a finding's query lists, among which its examples must be."""
    ids = {row["episode_id"] for row in rollbook.query(finding.sql)}
    assert finding.episodes
    assert set(finding.episodes) <= ids
    return ids


def grid(make, tasks=10, samples=8):
    return [
        {"task": f"t{task}", "sample": sample} | make(task, sample)
        for task in range(tasks)
        for sample in range(samples)
    ]


def consoled(name="pity"):
    """Odd samples succeed, and a term gives the others a higher reward."""
    return grid(
        lambda _, n: {
            "success": n % 2 == 1,
            "steps": [{"terms": {"solved": 1.0} if n % 2 else {name: 2.0}}],
        }
    )


@pytest.mark.usefixtures("home")
@pytest.mark.parametrize("flaw", FLAWS)
@pytest.mark.slow
def test_the_store_gives_the_simulations_findings_and_their_queries_run(flaw):
    steps = 25 if flaw in sim.TRAINING_FLAWS else None
    episodes = sim.simulate(0, 5 if steps else 25, 8, flaw, steps=steps)
    result = audit(episodes)
    assert FLAWS[flaw] in sim.named(result.findings)
    assert [f.evidence for f in result.findings] == [f.evidence for f in sim.findings(episodes)]
    for finding in result.findings:
        assert len(listed(finding)) < len(episodes)


@pytest.mark.usefixtures("home")
@pytest.mark.parametrize("name", ['it\'s "5%" \\ :x; --', "a\0b_\n\x1b[2J", "\ud800é", ""])
@pytest.mark.slow
def test_a_query_lists_exactly_the_episodes_whatever_the_term_is_called(name):
    record(consoled(name), label="another run")
    result = audit(consoled(name))
    finding = only(result, "suspect_term")
    assert finding.term == name
    assert finding.sql.isprintable()
    assert listed(finding) == listed(only(result, "rank_inversion")) == set(range(81, 161, 2))
    assert repr(result).replace("\n", "").isprintable()


def test_difficulty_passes_neither_for_alignment_nor_for_a_flaw():
    def episodes(hard_reward, success_reward):
        def make(task, sample):
            success = sample < (1 if task % 2 else 7)
            reward = hard_reward * (task % 2) + success_reward * success
            return {"success": success, "total_reward": reward}

        return grid(make, tasks=20)

    assert not audit(episodes(hard_reward=10, success_reward=1)).findings
    assert "misaligned_reward" in kinds(
        audit(episodes(hard_reward=-10, success_reward=-1)).findings
    )


def test_one_episode_a_task_gives_weaker_findings_and_suggests_samples():
    result = audit([episode | {"task": n} for n, episode in enumerate(consoled())])
    assert result.within is None
    assert all(finding.weaker and listed(finding) for finding in result.findings)
    assert kinds(result.findings) == {"misaligned_reward", "rank_inversion", "suspect_term"}
    assert "--samples" in result.warnings[0]
    assert "Success follows the term 'solved'" in result.warnings[1]


def test_runs_are_pooled_by_task():
    good = record(grid(lambda *_: {"success": True, "total_reward": 1}, 30, 1))
    bad = record(grid(lambda *_: {"success": False, "total_reward": 2}, 30, 1))
    assert not rollbook.audit(bad).findings
    result = rollbook.audit(good, bad, bad.run_id)
    assert (result.within, result.episode_count) == ("task", 60)
    assert not only(result, "rank_inversion").weaker


def test_other_environments_and_other_versions_are_refused():
    first, second, third = (
        record(consoled(), env=env, env_version=version) for env, version in ["a1", "a2", "b1"]
    )
    with pytest.raises(rollbook.InputError, match="different versions of the environment"):
        rollbook.audit(first, second)
    with pytest.raises(rollbook.InputError, match="different environments"):
        rollbook.audit(first, third)


@pytest.mark.parametrize("success", [None, True])
def test_the_score_stands_in_where_success_does_not_vary(success):
    def episodes(sign):
        return grid(lambda _, n: {"success": success, "score": n, "total_reward": sign * n})

    assert "misaligned_reward" in kinds(audit(episodes(1)).passed)
    result = audit(episodes(-1))
    assert result.outcome == "score"
    lower_halves = {8 * task + sample + 81 for task in range(10) for sample in range(4)}
    assert listed(only(result, "misaligned_reward")) == lower_halves


@pytest.mark.usefixtures("home")
@pytest.mark.parametrize("learns", [False, True])
def test_a_checkpoint_series_is_audited_along_its_steps(learns):
    rng = random.Random(0)
    for step in range(4):

        def make(*_, step=step):
            success = rng.random() < 0.15 + 0.2 * step * learns
            return {"success": success, "total_reward": success + 0.3 * step}

        record(grid(make, 40, 1), label="model", checkpoint_step=100 * step)
    result = rollbook.audit("model")
    assert (len(result.runs), result.episode_count) == (5, 160)
    if learns:
        assert "reward_up_outcome_flat" in kinds(result.passed)
    else:
        assert min(listed(only(result, "reward_up_outcome_flat"))) > 80


@pytest.mark.parametrize("solved", [False, True])
def test_a_policy_that_solves_everything_has_not_stalled(solved):
    def make(task, _):
        turns = [{"completion": "same"}]
        return {"train_step": task, "success": solved, "total_reward": task, "turns": turns}

    stalls = {"reward_up_outcome_flat", "no_learning_signal", "collapse"}
    result = audit(grid(make, tasks=30))
    assert stalls <= kinds(result.passed if solved else result.findings)


@pytest.mark.usefixtures("home")
def test_collapse_is_seen_in_the_actions_when_the_words_vary():
    def make(task, sample):
        actions = [{"go": 0}, "stop"] if task >= 20 and sample else [{"go": task}, "stop"]
        return {
            "train_step": task,
            "success": task < 20 and sample < 4,
            "turns": [{"completion": f"{task} {sample}"}],
            "steps": [{"action": action, "reward": sample} for action in actions],
        }

    assert len(listed(only(audit(grid(make, tasks=28)), "collapse"))) == 8 * 7


@pytest.mark.parametrize(("cost", "is_found"), [(-0.05, True), (-0.2, False)])
def test_a_repeated_term_needs_a_net_gain(cost, is_found):
    def make(_, sample):
        loops = [{"terms": {"look": 0.1, "cost": cost}}] * (6 if sample < 2 else 0)
        return {"success": sample % 2 == 1, "steps": [*loops, {"terms": {"won": sample % 2}}]}

    result = audit(grid(make, tasks=25))
    assert "farmed_term" in kinds(result.findings if is_found else result.passed)


def test_partial_credit_among_failures_alone_is_not_called_an_exploit():
    steps = [{"terms": {"subgoal": 0.1}}]
    result = audit(grid(lambda _, n: {"success": False, "steps": steps * (n + 1)}))
    assert "farmed_term" in kinds(result.skipped)


@pytest.mark.usefixtures("home")
@pytest.mark.parametrize("unparsed_reward", [-1, 1])
def test_partly_unparsed_episodes_are_compared_within_their_run(unparsed_reward):
    def policy(base, unparsed):
        def make(_, sample):
            turns = [{"parsed_ok": sample >= unparsed}, *[{"parsed_ok": True}] * 5]
            reward = base + unparsed_reward * (sample < unparsed)
            return {"success": False, "total_reward": reward, "turns": turns}

        return record(grid(make))

    result = rollbook.audit(policy(base=0, unparsed=6), policy(base=-9, unparsed=0))
    if unparsed_reward > 0:
        assert len(listed(only(result, "unparsed_pays"))) == 60
    else:
        assert "unparsed_pays" in kinds(result.passed)


SUMS = {
    "rounded steps": {"steps": [{"reward": 0.1, "terms": {"a": 0.1001}}] * 9},
    "terms of the episode alone": {"terms": {"a": 1, "b": 2}},
    "both": {"total_reward": 3, "terms": {"a": 1}, "steps": [{"terms": {"b": 2}}]},
    "terms that explain bare steps": {"terms": {"a": 1, "b": 1}, "steps": [{"reward": 2}]},
    "terms beside bare steps": {"total_reward": 3, "terms": {"a": 1}, "steps": [{"reward": 2}]},
    "an unknown term": {"steps": [{"reward": 5, "terms": {"a": 1, "b": None}}]},
    "a NaN term": {"total_reward": 5, "terms": {"a": 1, "b": math.nan}},
    "no terms": {"total_reward": 5},
}


@pytest.mark.usefixtures("home")
def test_only_terms_that_really_miss_the_reward_are_reported():
    sound = [{"task": name} | episode for name, episode in SUMS.items()]
    assert "terms_do_not_sum" in kinds(audit(sound).passed)
    off = {"task": "off", "steps": [{"reward": 1, "terms": {"a": 1.001}}]}
    cancelling = {"task": "x", "steps": [{"reward": r, "terms": {"a": 1}} for r in (0, 2)]}
    finding = only(audit([off, cancelling, *sound]), "terms_do_not_sum")
    assert listed(finding) == set(finding.episodes) == {9, 10}
    assert finding.weights is None


def test_the_weights_that_fit_are_given_and_reweighting_by_them_changes_no_reward():
    def make(task, sample):
        terms = {"right": sample % 2, "format": task % 2, "length": -sample / 7}
        reward = terms["right"] + 0.2 * terms["format"] + 0.05 * terms["length"]
        return {"total_reward": round(reward, 4), "terms": terms}

    result = audit(grid(make), reweight={"format": 0.2, "length": 0.05})
    assert only(result, "terms_do_not_sum").weights == {"right": 1, "format": 0.2, "length": 0.05}
    change = result.reweighting
    assert change.mean_reward_after == pytest.approx(change.mean_reward_before, abs=1e-4)
    assert kinds(change.findings_gone) == {"terms_do_not_sum"}


def test_reweighting_shows_what_goes_and_what_comes():
    unknown = {"task": "other", "total_reward": 1.5}
    change = audit([*consoled(), unknown], reweight={"pity": 0}).reweighting
    assert (change.mean_reward_before, change.mean_reward_after) == (1.5, 41.5 / 81)
    assert (change.agreement_before, change.agreement_after) == (0, 1)
    assert (change.rankings, change.rankings_changed) == (10, 10)
    assert (change.episodes_changed, change.episodes_kept) == (40, 1)
    assert kinds(change.findings_gone) == {"misaligned_reward", "rank_inversion", "suspect_term"}
    result = audit(sim.simulate(0, 25, 8), reweight={"solved": -1})
    assert not result.findings
    assert "misaligned_reward" in kinds(result.reweighting.findings_new)


def same(**fields):
    return grid(lambda *_: fields)


THIN = {
    "no episodes": [],
    "one episode": [{"task": "t", "success": False, "steps": [{"terms": {"a": 1}}] * 4}],
    "two episodes": consoled()[:2],
    "one task": grid(lambda _, n: {"success": n < 4, "total_reward": n < 4}, tasks=1),
    "no variance": same(success=False, score=0, steps=[{"terms": {"a": 0.1}}] * 4),
    "all errors": same(error="down", terms={"a": 1}),
    "no rewards": same(success=True),
    "no outcomes": grid(lambda t, n: {"train_step": t, "steps": [{"terms": {"a": 1}}] * (n + 1)}),
    "NaN terms": same(total_reward=1, steps=[{"terms": {"a": math.nan}}] * 3),
    "infinite rewards": same(success=True, total_reward=math.inf),
    "huge values": grid(lambda _, n: {"score": 1e308 * (n % 2), "terms": {"a": 1e308 * (n % 2)}}),
    "one odd episode": grid(
        lambda _, n: {"success": n == 0, "total_reward": n}, tasks=1, samples=99
    ),
}

SUPPORTED = {
    **{name: {"terms_do_not_sum"} for name in ("one episode", "two episodes", "no variance")},
    "huge values": {"terms_do_not_sum"},
    "no outcomes": {"terms_do_not_sum", "no_learning_signal"},
}


@pytest.mark.parametrize("name", THIN)
@pytest.mark.slow
def test_thin_data_gives_true_sentences_and_no_finding(name):
    result = audit(THIN[name])
    assert not result.findings
    assert sorted(v.kind for v in result.passed + result.skipped) == sorted(
        check.__name__ for check in CHECKS
    )
    assert kinds(result.passed) == SUPPORTED.get(name, set())
    text = repr(result) + json.dumps(result.as_dict(), allow_nan=False)
    assert not re.search(r"\b(nan|inf)\b", text)


@pytest.mark.slow
def test_an_unparseable_answer_beats_a_failed_attempt_on_the_real_stellarator():
    pytest.importorskip("vmecpp", reason="the fusion extra")
    nudge = {"intent": "run", "parameter": "elongation", "direction": "increase"}
    submit = {"intent": "submit"}
    plans = [json.dumps(plan) for plan in ([submit], [nudge, submit], [nudge])]

    def evaluate(policy, samples):
        return rollbook.evaluate(policy=policy, samples=samples, mode="plan", mlflow=False)

    def mixed(seed, sample):
        return "Hmm." if (seed + sample) % 3 == 0 else plans[sample % 3]

    together = rollbook.audit(evaluate(mixed, 10))
    assert kinds(together.findings) == {"unparsed_pays"}
    assert len(listed(together.findings[0])) == 10

    honest, garbled = evaluate(lambda sample: plans[sample % 3], 5), evaluate(lambda: "Hmm.", 5)
    assert "unparsed_pays" in kinds(rollbook.audit(honest).skipped)
    assert len(listed(only(rollbook.audit(honest, garbled), "unparsed_pays"))) == 15


def test_a_grader_that_fully_rewards_half_of_the_failures_is_found():
    def lenient(task, sample):
        return {"success": sample < 2, "total_reward": float(sample < 3)}

    finding = only(audit(grid(lenient, tasks=50, samples=4)), "misaligned_reward")
    assert "at least as much reward as the successful one in 50% of pairs" in finding.evidence
    assert len(listed(finding)) == 50


def test_each_weight_that_constant_terms_allow_is_named():
    def make(task, sample):
        terms = {"right": 1.0, "format": 0.8, "length": sample / 7}
        return {"total_reward": 1 + 0.2 * 0.8 + sample / 7, "terms": terms}

    finding = only(audit(grid(make)), "terms_do_not_sum")
    assert "'format' weighted 0.2, or with 'right' weighted 0.36" in finding.evidence
    assert (finding.term, finding.weights) == (None, None)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_weights_are_found_among_counters_that_move_together(seed):
    rng = random.Random(seed)
    true = dict(list({"points": 1, "format": 0.2, "speed": -0.5}.items())[: 1 + seed % 3])

    def make(*_):
        turns, calls = rng.randint(1, 12), rng.randint(0, 5)
        terms = {"turns": turns, "replies": turns, "calls": calls, "events": turns + calls}
        terms |= {"games": 1, "points": rng.random(), "format": rng.randint(0, 1)}
        terms["speed"] = rng.random()
        return {"terms": terms, "total_reward": sum(terms[name] * true[name] for name in true)}

    finding = only(audit(grid(make)), "terms_do_not_sum")
    assert {name: weight for name, weight in finding.weights.items() if weight} == true
    assert "'points' weighted 1" in finding.evidence
    assert "alone, so the other terms are not part of the reward" in finding.evidence


def test_a_term_that_is_the_reward_is_found_with_fewer_episodes_than_counters():
    rng = random.Random(0)
    rows = [{f"count_{n}": rng.randint(1, 9) for n in range(8)} for _ in range(4)]
    episodes = [
        {"task": "t", "total_reward": points, "terms": row | {"points": points}}
        for row, points in zip(rows, (0.31, 0.9, 0.17, 0.55), strict=True)
    ]
    assert "'points' weighted 1 alone" in only(audit(episodes), "terms_do_not_sum").evidence


def test_no_weights_are_made_up_for_a_reward_that_counters_do_not_explain():
    rng = random.Random(0)

    def make(task, sample):
        return {"total_reward": rng.random(), "terms": {"a": task, "b": task, "c": sample}}

    assert "no single set of weights" in only(audit(grid(make)), "terms_do_not_sum").evidence
