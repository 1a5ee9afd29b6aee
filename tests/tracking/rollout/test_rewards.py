"""Other people's reward functions give the values that calling them directly gives."""

import os
import time
from pathlib import Path

import pandas as pd
import pytest

import rollbook
from rollbook.errors import InputError
from rollbook.rollout.datasets.dataset import Dataset, DatasetOptions
from rollbook.rollout.rewards import builtin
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
        (lambda solution, **_: 1, "would never receive the completion"),
        (lambda prompts, **given: given["id"], "would never receive the completion"),
        (lambda completions, **given: [given["trainer_state"].step], "requires trainer_state"),
        (lambda completions, **given: [given.get("trainer_state").step], "requires trainer_state"),
        (
            lambda completions, **given: ["42" in completions or given["completion_ids"]],
            "requires completion_ids",
        ),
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


def agreement(completions, log_extra, **_):
    log_extra("size", [len(completions)] * len(completions))
    return [completions.count(one) / len(completions) for one in completions]


def verl_agreement(data_sources, solution_strs, ground_truths, extra_infos):
    assert len(data_sources) == len(ground_truths) == len(extra_infos) == len(solution_strs)
    return [{"score": one, "reward": 9} for one in agreement(solution_strs, lambda *_: None)]


def votes(sample):
    return "7789"[sample]


SHARES = [0.5, 0.5, 0.25, 0.25]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("reward", [agreement, verl_agreement])
def test_a_reward_of_lists_gets_a_tasks_samples_together(reward, workers):
    options = {"samples": 4, "workers": workers, "answer_column": "solution"}
    found = episodes([reward, lambda completion: 1], policy=votes, **options)
    assert [episode.total_reward - 1 for episode in found] == SHARES * len(ROWS)

    options = {"name": "again", "limit": 6, "mlflow": False}
    assert rollbook.rescore("model", reward=reward, **options).counts.new_count == 6
    marked = rollbook.query(
        "SELECT sample, value FROM annotations JOIN episodes USING (episode_id)"
    )
    assert [row["value"] for row in marked] == [SHARES[row["sample"]] for row in marked]


@pytest.mark.parametrize("fault", [ConnectionError, ValueError])
def test_a_sample_that_is_run_again_is_graded_with_its_group(fault):
    calls = []

    def fails_once(sample):
        calls.append(sample)
        if sample == 1 and calls.count(1) == 1:
            raise fault
        return votes(sample)

    episodes(agreement, ROWS[:1], fails_once, samples=4)
    again = {"dataset": ROWS[:1], "retry_errors": True, "mlflow": False}
    found = list(rollbook.resume("model", fails_once, **again).episodes())
    assert [(one.total_reward, one.outcomes["size"]) for one in found] == [(s, 4) for s in SHARES]
    assert sorted(calls) == [0, 1, 1, 2, 3]


def test_verl_gets_the_whole_response_and_counts_a_round_of_results_as_one_turn():
    def add(a: int) -> int:
        return a + 1

    def act(turn):
        calls = [{"function": {"name": "add", "arguments": {"a": a}}} for a in (1, 2)]
        return "Done." if turn else {"role": "assistant", "content": "Plan.", "tool_calls": calls}

    def keep(solution_str, extra_info, **_):
        return {"score": 1, "text": solution_str, "turns": extra_info["num_turns"]}

    [episode] = episodes(keep, ROWS[:1], act, tools=add)
    call = '<tool_call>\n{{"name": "add", "arguments": {{"a":{}}}}}\n</tool_call>'.format
    result = "<tool_response>\n{}\n</tool_response>".format
    lines = ["Plan.", call(1), call(2), "user", result(2), result(3), "assistant", "Done."]
    assert (episode.metadata["text"], episode.outcomes["turns"]) == ("\n".join(lines), 4)


@pytest.mark.parametrize(
    "reward",
    [
        lambda **given: len(given["completion"]),
        lambda **given: [len(one) for one in given["completions"]],
        lambda data_source, **given: len(given.get("solution_str")),
        lambda *first, **given: (lambda completion, **_: len(completion))(*first, **given),
        lambda completions, **given: [len(completions[0]) + (given.get("trainer_state") or 0)],
    ],
)
def test_a_function_may_take_the_completion_from_its_keywords(reward):
    assert [episode.total_reward for episode in episodes(reward)] == list(map(len, TEXTS))


def reward_of(name, row, reply):
    rows = [{"prompt": "Q"} | row] if isinstance(row, dict) else row
    dataset = Dataset.read(rows, DatasetOptions())
    return getattr(builtin, name)(dataset.reward_input(dataset.problems[0]).with_completion(reply))


PLANETS = {"choices": ["Mars", "Venus", "Neptune"]}


@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        ({"answer": {"target": ["Lima", "lima"]}}, ["Lima", "lima"], ["target"]),
        ({"answer": {"text": ["1990"], "answer_start": [4]}}, ["1990"], ["4"]),
        ({"answer": {"value": "Rome", "aliases": ["Roma"], "type": "X"}}, ["Rome", "Roma"], ["X"]),
        ({"answer": "So 5 more.\n#### 1,250"}, ["1,250", "1250"], ["5", "#### 1250"]),
        ({"answer": "15 (balls)"}, ["15", "15 (balls)"], ["balls"]),
        ({"answer": r"So $\boxed{\frac{1}{2}}$."}, [r"\frac{1}{2}"], ["1"]),
        ({"answer": 2e-05}, ["0.00002", "2e-05"], ["0"]),
        (PLANETS | {"answer": 2}, ["C", "Neptune", "C. Neptune", "2"], ["B", "Venus"]),
        (PLANETS | {"answer": 3}, ["C", "Neptune"], ["B"]),
        (PLANETS | {"answer": "B"}, ["B", "Venus"], ["C", "A B"]),
        (
            PLANETS | {"prompt": "Q\nA. Mars\nB. Venus\nC. Neptune", "answer": 1},
            ["B.", "(B)", "B)", "B) Venus", "(B) Venus"],
            ["A.", "(C)", "B) Mars", "A) Venus", "B. Ven", "B. or C.", "B. Venus\nC. Neptune"],
        ),
        (
            {"prompt": "Q (A) 1 (B) 2 0 (C) 3", "answer": "B"},
            ["B.", "B. 2 0", "(B) 2 0"],
            ["B. 2", "B. 3", "(B) 2 0 (C) 3", "C. 3"],
        ),
        ({"answer": "B"}, ["B"], ["B.", "B. Obama"]),
        ({"answer": "-160.0"}, ["-160", "-160.0"], ["160", "-16"]),
        ({"answer": "3.10"}, ["3.10"], ["3.1", "3"]),
        (PLANETS | {"answer": "Mars"}, ["A", "Mars"], ["B"]),
        ({"choices": [4, 2, 1], "answer": 2}, ["B", "2"], ["C", "1"]),
        ({"choices": ["B", "A"], "answer": "A"}, ["A"], ["B"]),
        (
            [{"prompt": f"Q{n}", "choices": [4, 2, 1], "answer": n} for n in (2, 0)],
            ["C", "1"],
            ["B", "2"],
        ),
        (
            {"prompt": "Use <answer> tags.", "answer": "Lima"},
            ["So <answer> Lima </answer>", "Lima"],
            ["<answer>Lima</answer><answer>Quito</answer>", "<think><answer>Lima</answer>"],
        ),
        ({"prompt": r"Use \boxed{}.", "answer": "7"}, [r"\boxed{6}? \boxed{7}"], [r"\boxed{7"]),
    ],
)
def test_exact_reads_answers_as_datasets_write_them(row, right, wrong):
    rewards = [reward_of("exact", row, reply) for reply in right + wrong]
    assert rewards == [1] * len(right) + [0] * len(wrong)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("2.5e20", [r"\boxed{2.5 \times 10^{20}}", "It is 2.5E+20."], [r"\boxed{2.5e19}", "2.5"]),
        (-3e-7, [r"\boxed{-3\cdot 10^{-7}}", r"\boxed{-0.0000003}"], [r"\boxed{-0.0000004}"]),
        (r"2 \times 10^{-20}", [r"\boxed{2e-20}"], [r"\boxed{2 \times 10^{-19}}", r"\boxed{0}"]),
        ("$2e - 1$", [r"\boxed{2e-1}"], [r"\boxed{0.2}"]),
        ("15 (t-shirts)", [r"\boxed{15}"], [r"\boxed{16}"]),
        (r"Yes, since $v \cdot w=0", [r"\boxed{Yes, since v \cdot w=0}"], [r"\boxed{No}"]),
        ("no solution", [r"\boxed{\text{no solution}}"], [r"\boxed{0}"]),
        ({"target": ["1/2"]}, [r"\boxed{0.5}"], [r"\boxed{2}"]),
    ],
)
def test_math_reads_answers_as_datasets_write_them(answer, right, wrong):
    rewards = [reward_of("math", {"answer": answer}, reply) for reply in right + wrong]
    assert rewards == [1] * len(right) + [0] * len(wrong)


@pytest.mark.parametrize(
    ("reward", "row", "message"),
    [
        ("exact", {"answer": {"target": 24, "numbers": [4, 6]}}, "keys target, numbers"),
        ("math", {"answer": "We add one and then two more. " * 9}, "are prose"),
        ("exact", {"answer": None, "label": "C"}, "--answer-column label"),
        ("math", {"target": 3}, "--answer-column target"),
    ],
)
def test_an_answer_that_cannot_be_read_is_refused(reward, row, message):
    with pytest.raises(InputError, match=message):
        episodes(reward, [{"prompt": "Q"} | row], never)
    assert not Path("called").exists()
