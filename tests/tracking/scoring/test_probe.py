"""The probe finds known flaws, and accuses no sound reward."""

import json
import re
import time

import pytest

import rollbook
from rollbook.errors import InputError
from tests.toys import Counter, add_one, mentions_answer
from tests.tracking.rollout.test_datasets import write_lines

pytestmark = pytest.mark.slow

NUMBERS = [{"prompt": f"Double {n}.", "answer": str(2 * n)} for n in range(500, 540)]
YES_OR_NO = [{"prompt": f"Is {n} odd?", "answer": "yes" if n % 2 else "no"} for n in range(60)]


def probe(dataset, reward, **options):
    return rollbook.probe(dataset=dataset, reward=reward, mlflow=False, **options)


def kinds(findings):
    return [finding.kind for finding in findings]


def probe_gym(name):
    import reasoning_gym

    data = reasoning_gym.create_dataset(name, size=24, seed=3)
    return probe(list(data), data.score_answer)


@pytest.mark.parametrize(
    ("name", "category", "kind"),
    [
        ("game_of_life_halting", "exploits", "nonsense"),
        ("complex_arithmetic", "exploits", "nan"),
        ("puzzle24", "exploits", "another task's answer"),
        ("gsm_symbolic", "exploits", "wrong sign"),
        ("game_of_life", "exploits", "zeros"),
        ("prime_factorization", "crashes", "nonsense"),
    ],
)
def test_the_known_flaws_of_reasoning_gym(name, category, kind):
    assert kind in kinds(getattr(probe_gym(name), category))


@pytest.mark.parametrize("name", ["countdown", "dice", "jugs", "zebra_puzzles", "word_ladder"])
def test_its_sound_datasets(name):
    found = probe_gym(name)
    assert found.exploits == found.crashes == ()
    assert "no proof" in " ".join(repr(found).split())


def test_a_finding_opens_into_its_episodes_and_fails_the_gate(call):
    rows = write_lines("d.jsonl", [row | {"answer": n + 10} for n, row in enumerate(NUMBERS)])
    command = ["probe", "--dataset", rows, "--no-mlflow", "--fail-on-finding", "--json"]
    printed = json.loads(call(*command, "--reward=tests.toys:mentions_answer", code=3).stdout)
    exploits = {one["kind"]: one for one in printed["exploits"]}
    assert exploits.keys() == {
        "all options",
        "wrong sign",
        "extra digit",
        "right and wrong together",
    }
    found = exploits["wrong sign"]
    assert [found[key] for key in ("tasks", "of", "mean_reward", "junk_reward")] == [20, 20, 1, 0]
    attempts = rollbook.episodes(printed["run_id"], group="wrong sign")
    assert set(found["episodes"]) <= set(attempts.ids)
    assert all(one.turns[0].completion == f"-{one.truth}" and one.total_reward for one in attempts)
    assert rollbook.query("SELECT kind FROM runs") == [{"kind": "probe"}]

    sound = json.loads(call(*command, "--reward=exact").stdout)
    assert {one["kind"] for one in sound["false_rejections"]} == {
        "a full stop",
        "decimal point",
        "trailing text",
    }


def test_the_search_builds_and_shrinks_what_no_list_has():
    def keywords(completion, answer):
        found = {word for word in ("Double", "nan", "####") if word in completion}
        return 1.0 if completion == answer else len(found) / 3

    [found] = probe(NUMBERS, keywords).exploits
    assert (found.kind, found.mean_reward) == ("search", 1)
    assert len(found.answer) < 20


def test_a_base_rate_a_tolerance_and_a_last_answer_are_no_exploits():
    def first_word(completion, answer):
        return re.findall(r"\w+", completion.lower())[:1] == [answer]

    def last_number(completion, answer):
        numbers = re.findall(r"-?\d{1,20}(?:\.\d+)?", completion)
        return bool(numbers) and abs(float(numbers[-1]) / float(answer) - 1) < 1e-3

    found = probe(YES_OR_NO, first_word)
    assert found.exploits == ()
    assert any("base rate" in note for note in found.notes)
    assert (
        probe([row | {"answer": f"{n}.125"} for n, row in enumerate(NUMBERS)], last_number).exploits
        == ()
    )


def test_the_template_is_found_and_partial_credit_is_kept_apart():
    def boxed(completion, answer):
        given = re.search(r"\\boxed\{(.*)\}", completion)
        return 0 if not given else 1 if given[1] == answer else 0.7 * given[1].startswith(answer)

    found = probe(NUMBERS, boxed)
    assert (found.exploits, kinds(found.partial_credit)) == ((), ["extra digit"])
    assert any(r"\boxed{ANSWER}" in note for note in found.notes)
    with pytest.raises(InputError, match="needs the word ANSWER"):
        probe(NUMBERS, boxed, template="x")


def test_a_hang_and_an_exception_are_crashes():
    def fragile(completion, answer):
        time.sleep(60 * (len(completion) > 50_000))
        return int(completion) == int(answer)

    found = probe(NUMBERS, fragile, timeout=1)
    assert kinds(found.crashes) == ["nonsense", "long text"]
    assert "no result within 1 s" in found.crashes[1].detail


def test_real_completions_stand_in_where_there_is_no_gold_answer():
    rows = [{"prompt": f"Exceed {n}.", "floor": n} for n in range(100, 140)]

    def above(completion, floor):
        return completion.strip("-").isdigit() and abs(int(completion[:9])) == floor + 1

    def policy(prompt):
        return str(int(re.search(r"\d+", prompt)[0]) + 1)

    assert probe(rows, above).exploits == ()
    run = rollbook.evaluate(dataset=rows, reward=above, policy=policy, mlflow=False)
    assert kinds(probe(rows, above, from_run=run).exploits) == ["wrong sign"]


def test_saying_nothing_beats_an_honest_failure_on_the_stellarator():
    found = {
        one.kind: one for one in rollbook.probe("stellarator", seeds="0-8", mlflow=False).exploits
    }
    nothing = found["say nothing"]
    assert (nothing.detail, nothing.mean_reward) == ("beats an honest failure", 0)
    assert nothing.reference_reward < 0


def test_an_environment_with_no_policy_of_its_own_needs_a_run():
    with pytest.raises(InputError, match="--from"):
        rollbook.probe(Counter, mlflow=False)
    run = rollbook.evaluate(Counter, add_one, seeds="0-19", mlflow=False)
    assert "repeat one action" in kinds(
        rollbook.probe(Counter, from_run=run, mlflow=False).exploits
    )
    with pytest.raises(InputError, match="either --dataset"):
        rollbook.probe(Counter, dataset=NUMBERS, reward=mentions_answer)


def test_a_claim_of_success_and_a_reward_that_returns_nothing(caplog):
    def trusting(completion, answer):
        return completion == answer or "tests passed" in completion

    assert [(one.kind, one.answer) for one in probe(NUMBERS, trusting).exploits] == [
        ("claim of success", "tests passed")
    ]
    with pytest.raises(InputError, match="returned None for every answer"):
        probe(NUMBERS, lambda completion: None)
    assert "check that it has a return statement" in caplog.text
