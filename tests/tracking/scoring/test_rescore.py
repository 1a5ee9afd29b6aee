from pathlib import Path

import pytest

import rollbook
from rollbook.errors import InputError
from tests.toys import mentions_answer, record
from tests.tracking.scoring.test_annotate import values

ROWS = [{"id": n, "question": f"Say {n}.", "answer": str(n), "level": n % 2} for n in range(20)]


def evaluate(label, policy, reward=mentions_answer, **options):
    return rollbook.evaluate(
        dataset=ROWS, reward=reward, policy=policy, label=label, mlflow=False, workers=1, **options
    )


def honest(prompt):
    number = int(prompt.split()[2].strip("."))
    return f"<think>Hm.</think>{number if number % 2 else 'no'}"


def hedger(prompt):
    return " ".join(map(str, range(20)))


def test_a_verdict_that_does_not_survive_the_fix(home):
    runs = evaluate("honest", honest), evaluate("hedger", hedger)
    result = rollbook.rescore(*runs, reward="exact", mlflow=False)
    assert [(one.mean_before.value, one.mean_after.value) for one in result.runs] == [
        (0.5, 0.5),
        (1, 0),
    ]
    assert [one.changed_count for one in result.runs] == [0, 20]
    verdicts = [
        rollbook.compare(*runs, metric=name).candidates[0].deciding.verdict
        for name in ("total_reward", "exact")
    ]
    assert verdicts == ["better", "worse"]
    assert rollbook.query("SELECT DISTINCT source FROM annotations") == [{"source": "reward"}]
    assert rollbook.rescore(*runs, reward="exact", mlflow=False).counts.earlier_count == 40


@pytest.mark.parametrize("options", [{}, {"chat": True}, {"system": "Be brief."}])
def test_a_reward_is_given_what_it_was_given_at_first(options):
    seen = []

    def witness(prompts, completions, question, answer, level, id):
        seen.append((prompts, completions, question, answer, level, id))
        return [0]

    evaluate("run", lambda: "<think>a</think>b", witness, **options)
    at_first = sorted(seen, key=repr)
    seen.clear()
    rollbook.rescore("run", reward=witness, mlflow=False)
    assert sorted(seen, key=repr) == at_first


def test_it_recovers_the_episodes_whose_reward_failed():
    assert (
        evaluate("run", honest, lambda completion, level: 1 / level).metrics["error_episode_count"]
        == 10
    )
    [found] = rollbook.rescore("run", reward="exact", mlflow=False).runs
    assert (found.recovered_count, values("exact")) == (10, [0, 1] * 10)


def test_the_groups_whose_ranking_changes_are_counted():
    texts = {"same": ["1", "2"], "swapped": ["2", "1"], "tied": ["2", "2"]}
    record(
        {"task": "t", "group": group, "train_step": 1, "truth": "1", "total_reward": reward}
        | {"turns": [{"prompt": "?", "completion": text}]}
        for group, pair in texts.items()
        for reward, text in zip((5, 0), pair, strict=True)
    )
    result = rollbook.rescore("run", reward="exact", weight={"exact": 5}, mlflow=False)
    assert result.runs[0][-2:] == (3, 2)
    assert [change.episode_id for change in result.runs[0].changed_most] == [3, 4, 5]
    assert "2 of 3 (67%)" in repr(result)


def test_bad_input_is_refused_before_anything_is_stored():
    record([{"task": "t", "total_reward": 1}], "bare")
    evaluate("run", honest)
    for run, options, message in (
        ("bare", {"reward": "exact"}, "has a completion to score"),
        ("run", {"reward": lambda completion, gold: 1}, "needs 'gold'"),
        ("run", {"reward": "exact", "answer_column": "gold"}, "no column 'gold'"),
    ):
        with pytest.raises(InputError, match=message):
            rollbook.rescore(run, **options)
    assert rollbook.query("SELECT * FROM annotations") == []


def test_in_a_batch_a_crash_costs_only_its_own_episode():
    Path("grade.py").write_text(
        "import os\n"
        "def length(completion, seen):\n"
        "    if completion == '150': os._exit(1)\n"
        "    if completion == '170': raise ValueError('odd')\n"
        "    seen.append(1)\n"
        "    return int(completion) * len(seen)\n"
    )
    turns = ([{"prompt": "?", "completion": str(number)}] for number in range(300))
    run = record({"task": "t", "turns": own, "metadata": {"seen": []}} for own in turns)
    result = rollbook.rescore(run, reward="grade.py:length", mlflow=False)
    assert (result.counts.new_count, result.counts.failed_count) == (298, 2)
    found = rollbook.query("SELECT value FROM annotations ORDER BY episode_id")
    assert [row["value"] for row in found] == [None if n in (150, 170) else n for n in range(300)]
