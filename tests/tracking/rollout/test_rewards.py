"""Other people's reward functions give the values that calling them directly gives."""

import os
import time
from pathlib import Path

import pandas as pd
import pytest

import rollbook
from rollbook.errors import InputError
from tests.tracking.rollout.test_datasets import never

TEXTS = [
    r"<think>Half of one.</think> \boxed{\frac{1}{2}}",
    r"\boxed{0.5}",
    r"<think>\boxed{\frac{1}{2}}? No.</think> \boxed{3}",
    "<think>never closed",
]
ROWS = [{"id": n, "prompt": f"Question {n}", "solution": r"$\frac{1}{2}$"} for n in range(4)]


def reply(prompt):
    return TEXTS[int(prompt.split("Question ")[1][0])]


def episodes(reward, dataset=ROWS, policy=reply, **options):
    result = rollbook.evaluate(
        dataset=dataset, reward=reward, policy=policy, mlflow=False, **options
    )
    return list(result.episodes())


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    is_right = solution_str.endswith(ground_truth)
    return {"score": extra_info["points"] * is_right, "acc": is_right, "source": data_source}


def slow_or_broken(completion):
    if "0.5" in completion:
        time.sleep(60)
    if "never" in completion:
        os._exit(3)
    return 1 / ("No." not in completion)


@pytest.mark.slow
@pytest.mark.parametrize("is_named", [True, False])
def test_trls_own_rewards(is_named):
    from trl.rewards import accuracy_reward, think_format_reward

    functions = [accuracy_reward, think_format_reward]
    given = [f"trl.rewards:{one.__name__}" for one in functions] if is_named else functions
    options = {"weight": {"think_format_reward": 0.5}, "success": "accuracy_reward>=1"}
    found = episodes(given, chat=True, workers=4, **options)

    completions = [[{"role": "assistant", "content": text}] for text in TEXTS]
    accuracy = accuracy_reward(completions, [row["solution"] for row in ROWS])
    formats = think_format_reward(completions)
    assert set(accuracy) == set(formats) == {0, 1}
    assert [episode.steps[0].terms for episode in found] == [
        {"accuracy_reward": a, "think_format_reward": f / 2}
        for a, f in zip(accuracy, formats, strict=True)
    ]
    assert [episode.success for episode in found] == list(map(bool, accuracy))
    if not is_named:
        with pytest.raises(InputError, match="add --chat"):
            episodes(given, policy=never)


def test_verls_function_on_verls_parquet_layout():
    rows = [
        {
            "data_source": "toy",
            "prompt": [{"role": "user", "content": f"Question {n}"}],
            "reward_model": {"style": "rule", "ground_truth": "{3}"},
            "extra_info": {"index": n, "points": 2},
        }
        for n in range(4)
    ]
    pd.DataFrame(rows).to_parquet("test.parquet")
    found = episodes(f"{__file__}:compute_score", "test.parquet")
    direct = [compute_score("toy", text, "{3}", {"points": 2}) for text in TEXTS]
    assert [episode.total_reward for episode in found] == [one["score"] for one in direct]
    assert [episode.outcomes["acc"] for episode in found] == [False, False, True, False]
    assert {episode.metadata["source"] for episode in found} == {"toy"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["leg_counting", "countdown", "word_sorting", "dice", "puzzle24"])
def test_reasoning_gyms_scorers(name):
    import reasoning_gym

    data = reasoning_gym.create_dataset(name, size=6, seed=1)
    answers = [[row["answer"], f"It is {row['answer']}", "7"][n % 3] for n, row in enumerate(data)]
    by_question = {row["question"]: text for row, text in zip(data, answers, strict=True)}
    found = episodes(data.score_answer, data, lambda messages: by_question[messages[0]["content"]])
    direct = [data.score_answer(by_question[row["question"]], row) for row in data]
    assert [episode.total_reward for episode in found] == direct
    assert min(direct) < max(direct) == 1


@pytest.mark.slow
def test_the_math_reward_ignores_reasoning():
    found = episodes("math", answer_column="solution", workers=4)
    assert [episode.total_reward for episode in found] == [1, 1, 0, 0]


def test_a_plain_function_gets_what_it_names_and_may_be_async():
    async def judge(completion, prompt, messages, id):
        assert messages == [
            {"role": "user", "content": prompt},
            {"role": "assistant", "content": TEXTS[id]},
        ]
        return None if id == 3 else {"reward": id / 10, "success": id == 1, "size": len(completion)}

    found = episodes(judge)
    assert [(episode.total_reward, episode.success) for episode in found] == [
        *[(0, False), (0.1, True), (0.2, False), (None, None)]
    ]
    assert found[1].outcomes == {"size": len(TEXTS[1])}


@pytest.mark.parametrize(
    ("rule", "successes"),
    [(None, [None] * 4), ("n>=2", [False, False, True, True]), ("none", [None] * 4)],
)
def test_success_follows_the_reward_before_weighting(rule, successes):
    found = episodes({"n": lambda completion, id: id}, weight={"n": 0.1}, success=rule)
    assert [episode.success for episode in found] == successes


@pytest.mark.slow
def test_a_reward_that_raises_hangs_or_crashes_costs_one_episode_and_keeps_its_text():
    found = episodes(f"{__name__}:slow_or_broken", timeout=3, workers=1)
    assert [episode.turns[0].completion for episode in found] == TEXTS
    assert found[0].total_reward == 1
    reasons = ["no result within 3 s", "ZeroDivisionError", "ended its process"]
    for episode, reason in zip(found[1:], reasons, strict=True):
        assert (episode.status, reason in episode.error) == ("error", True)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda text, gold: 1, "would never receive the completion"),
        (lambda completions, completion_ids: [1], "requires completion_ids"),
        (lambda completion, level: 1, "needs 'level'.*it has id, prompt, solution"),
        (lambda completions, **_: [1, 1], "one result for each"),
        (lambda completions, **_: 1.0, "one result for each"),
        (lambda completion: "good", "return a number"),
        (lambda completion: {"points": 1}, "needs the key reward or score"),
    ],
)
def test_a_reward_that_cannot_work_is_refused_before_any_call(reward, message):
    with pytest.raises(InputError, match=message):
        episodes(reward, policy=never)
    assert not Path("called").exists()
