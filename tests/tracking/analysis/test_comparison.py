import json

import numpy as np
import pytest

import rollbook
from rollbook.records.run import EnvTraits
from tests.toys import record

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
NOISE = np.random.default_rng(0).normal(size=(3, 30))
ERROR = {"error": "timed out"}


def run(values, label="run", first=0, key="total_reward", **fields):
    """For each task a value, an episode's fields, or a list of either."""
    episodes = [
        {"task": f"t{task}"} | (sample if isinstance(sample, dict) else {key: sample})
        for task, samples in enumerate(values, first)
        for sample in (samples if isinstance(samples, list) else [samples])
    ]
    return record(episodes, label, **fields)


def deciding(*runs, **options):
    return rollbook.compare(*runs, **options).candidates[0].deciding


def test_pairing_finds_a_small_gain_among_spread_rewards():
    before = np.linspace(0, 10, 30)
    after = before + 0.1 + 0.03 * NOISE[0]
    shuffled = [{"task": f"t{i}", "total_reward": after[i]} for i in NOISE[1].argsort()]
    old, new = run(before, "old"), record(shuffled, "new")
    result = rollbook.compare(old, new)
    assert result.headlines[0].startswith("new is better than old on total_reward: +0.09")
    assert (result.candidates[0].deciding.wins, result.warnings) == (30, ())
    assert result.baseline.estimate[1:] == old.summary.intervals["mean_total_reward"]
    assert deciding(new, old).verdict == "worse"
    assert deciding(old, new, lower_is_better=True).verdict == "worse"


@pytest.mark.slow
def test_one_policy_on_300_seeds_of_the_stellarator_is_three_tasks():
    pytest.importorskip("vmecpp")
    rng = np.random.default_rng(0)
    plans = [json.dumps([{"intent": intent}]) for intent in ("submit", "restore_best")]
    options = {"seeds": range(300), "mode": "plan", "workers": 1, "mlflow": False}
    for policy, method in [
        ("heuristic", "permutation"),
        (lambda _: plans[rng.integers(2)], "within_tasks"),
    ]:
        found = deciding(*(rollbook.evaluate("stellarator", policy, **options) for _ in range(2)))
        assert (found.tasks, found.verdict) == (3, "not_distinguishable")
        assert found.method == method


def test_a_closed_set_decides_only_when_both_runs_cover_it():
    before = NOISE.tolist()
    after = (NOISE[::-1] + np.array([[0], [0], [6]])).tolist()
    for size, verdict in [(3, "better"), (4, "not_distinguishable")]:
        traits = EnvTraits(closed_tasks=[f"t{task}" for task in range(size)])
        found = deciding(run(before, env_traits=traits), run(after))
        assert found.verdict == verdict
        assert found.across_tasks.low < 0 < found.on_these_tasks.low


def test_holm_can_overrule_an_interval_and_says_so():
    noise = (NOISE[0] - NOISE[0].mean()) / NOISE[0].std(ddof=1)
    old, lucky, other = run([0] * 30), run(noise + 0.4, "lucky"), run(noise, "other")
    assert deciding(old, lucky, lucky).verdict == "better"
    result = rollbook.compare(old, lucky, other)
    found = result.candidates[0].deciding
    assert (found.verdict, found.p_adjusted) == ("not_distinguishable", 2 * found.p_value)
    assert found.low > 0
    assert found.tasks_needed > 30
    assert "Holm's adjustment decides" in repr(result)


def test_terms_add_up_and_tasks_lead_to_their_episodes():
    old = run([{"terms": {"cost": -1}}] * 3 + [{"terms": {"cost": -50}}])
    gain = {"terms": {"cost": -2, "bonus": 4}}
    new = run([[gain, gain], {"terms": {"cost": -3}}, gain | {"total_reward": 5}])
    result = rollbook.compare(old, new)
    (found,) = result.candidates
    terms = {term.term: term.difference for term in found.terms}
    assert terms == pytest.approx({"bonus": 8 / 3, "cost": -4 / 3})
    assert (found.unexplained, found.deciding.difference) == pytest.approx((1, 7 / 3))
    assert [task.task for task in found.gained(5)] == ["t2", "t0"]
    assert found.lost(5) == (("t1", -1, -3, -2, (2,), (7,)),)
    assert found.tasks[1].candidate_episodes == (5, 6)
    assert found.deciding.unpaired_tasks == 1
    assert rollbook.compare(old, run([1, 2, 3])).candidates[0].terms == ()


def test_an_outcome_follows_its_declared_direction():
    traits = EnvTraits(lower_is_better=["crashed"])
    old, new = (
        run([{"outcomes": {"crashed": task < crashes}} for task in range(30)], env_traits=traits)
        for crashes in (12, 2)
    )
    found = deciding(old, new, metric="crashed")
    assert (found.verdict, found.method, found.wins, found.ties) == ("better", "mcnemar", 10, 20)


def test_a_warning_names_opposite_ways():
    old = run([{"total_reward": 0, "success": True}] * 8)
    new = run([{"total_reward": 1, "success": False}] * 8)
    [opposite] = rollbook.compare(old, new).warnings
    assert "opposite ways" in opposite


def test_a_parent_is_its_last_checkpoint_or_alone_the_whole_series():
    for step in (200, 0, 100):
        run(NOISE[0] + step, "sft", checkpoint_step=step)
    series = rollbook.compare("sft")
    assert [each.name for each in (series.baseline, *series.candidates)] == [
        f"sft@{step}" for step in (0, 100, 200)
    ]
    assert rollbook.compare(run(NOISE[0]), "sft").candidates[0].name == "sft@200"


def test_results_bring_their_own_home():
    assert deciding(run([1, 2], home="elsewhere"), run([2, 4], home="elsewhere")).wins == 2


@pytest.mark.parametrize(
    ("before", "after", "first", "sentence"),
    [
        ([1], [9], 0, "one task gives no interval"),
        ([[1, 2, 1]], [[8, 9, 9]], 0, "On these tasks only"),
        ([1] * 3, [2] * 3, 0, "about 6 tasks would detect it"),
        ([0.3] * 9, [0.1 + 0.2] * 9, 0, "0 won, 0 lost, 9 tied"),
        ([1, 2], [ERROR] * 2, 0, "new has no value"),
        ([ERROR], [ERROR], 0, "neither has a value"),
        ([], [1], 0, "old has no value"),
        ([1, 2], [np.nan, np.inf], 0, "new has no value"),
        ([1, 2, 4], [2, 3, 3], 10, "no task in common"),
        ([1, 1], [2, 2], 10, "never varies within a run"),
        ([1], [2], 10, "One task is too few"),
        ([1e200, -1e200], [-1e200, 3e200], 0, "+1.00e+200 over 2 paired tasks"),
        ([1.7e308] * 7, [-1.7e308] * 7, 0, "too large"),
    ],
)
@pytest.mark.slow
def test_thin_data_gives_a_true_sentence(before, after, first, sentence):
    result = rollbook.compare(run(before, "old"), run(after, "new", first))
    found = result.candidates[0].deciding
    assert found.verdict == ("inconclusive" if found.difference is None else "not_distinguishable")
    assert sentence in repr(result)
    json.dumps(result.as_dict(), allow_nan=False)


def test_a_run_against_itself():
    itself = run(NOISE.tolist())
    result = rollbook.compare(itself, itself)
    assert result.warnings == ("run is compared with itself.",)
    assert (result.candidates[0].deciding.ties, result.candidates[0].deciding.p_value) == (3, 1)


def test_the_rounding_of_step_rewards_is_not_called_unexplained():
    def run(gain):
        steps = [{"reward": round(gain, 4), "terms": {"gain": gain}}] * 3
        return record([{"task": task, "steps": steps} for task in "abc"])

    assert rollbook.compare(run(0.12344), run(0.56786)).candidates[0].unexplained == 0


@pytest.mark.parametrize("gained", [0, 2, 20])
def test_rewards_of_0_or_1_are_compared_as_flags(gained):
    def outcomes(hits):
        return run([{"terms": {"right": int(t < hits)}, "success": t < hits} for t in range(20)])

    [found] = rollbook.compare(outcomes(0), outcomes(gained)).candidates
    reward, success = found.metrics["total_reward"], found.metrics["success"]
    assert reward.interval == success.interval == found.terms[0][-2:]
    assert reward.low < reward.high
    assert reward.p_value == success.p_value


def test_an_unknown_term_is_left_out_as_in_the_summary():
    def scored(math):
        terms = [{"math": math + t if t % 2 else None, "format": 0.5} for t in range(6)]
        return run([{"terms": each} for each in terms])

    old, new = scored(1), scored(3)
    result = rollbook.compare(old, new)
    [found] = result.candidates
    means = old.metrics["term/math"], new.metrics["term/math"]
    assert found.terms[0][:4] == ("math", *means, 2) == ("math", 4, 6, 2)
    assert (found.deciding.difference, found.unexplained) == (pytest.approx(1), 0)
    assert "need not add up to the reward: math in 6 episodes." in repr(result)

    never = run([{"terms": {"math": None, "format": 0.5}}] * 6)
    terms = {term.term: term for term in rollbook.compare(old, never).candidates[0].terms}
    assert terms["math"][1:4] == (4, None, None)
