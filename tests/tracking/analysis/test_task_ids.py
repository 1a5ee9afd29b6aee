"""A task's id is checked against its first prompt."""

import random
from pathlib import Path

import pytest

import rollbook
from tests.toys import record

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def asked(task, user, reward=0.5, system=None, rendered=None, **fields):
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": user})
    turn = {"messages": messages, "prompt": rendered, "completion": "!"}
    return {"task": task, "total_reward": reward, "turns": [turn]} | fields


def quiz(numbers, template="What is {} squared?", ids=None, samples=1, **fields):
    """Each question always gets the same reward, so the right pairs are all ties."""
    return [
        asked(task, template.format(number), number / 7, **fields)
        for task, number in zip(ids or range(len(numbers)), numbers, strict=True)
        for _ in range(samples)
    ]


def compare(ours, theirs, **fields):
    return rollbook.compare(record(ours, "a", **fields), record(theirs, "b", **fields))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_shuffled_ids_are_paired_by_prompt(seed):
    rng = random.Random(seed)
    ours, theirs = (rng.sample(range(30), rng.randint(20, 30)) for _ in range(2))
    result = compare(quiz(ours), quiz(theirs, samples=rng.randint(1, 3)))
    found, common = result.candidates[0].deciding, set(ours) & set(theirs)
    assert (found.tasks, found.ties) == (len(common), len(common))
    assert found.unpaired_tasks == len(set(ours) ^ set(theirs))
    moved = sum(ours.index(number) != theirs.index(number) for number in common)
    [warning] = result.warnings
    assert f"{moved} tasks were paired by prompt" in warning


def test_pairs_by_prompt_lead_to_their_episodes():
    result = compare(quiz([1, 2, 3], ids="abc"), quiz([3, 1, 2], ids="xyz"))
    pairs = {t.task: t.baseline_episodes + t.candidate_episodes for t in result.candidates[0].tasks}
    assert pairs == {"a": (1, 5), "b": (2, 6), "c": (3, 4)}


def test_pairing_by_prompt_outlasts_a_new_system_prompt_and_a_repeated_question():
    numbers = [0, *range(12)]
    result = compare(quiz(numbers, system="Be brief."), quiz(numbers[::-1], system="Be bold."))
    assert (result.candidates[0].deciding.tasks, result.candidates[0].deciding.ties) == (11, 11)
    assert "different system prompts in 11 of their 11 paired tasks" in result.warnings[1]


def test_a_problem_may_be_in_the_system_prompt():
    def run(numbers):
        return [asked(task, "Begin.", n / 7, f"Square {n}.") for task, n in enumerate(numbers)]

    result = compare(run(range(6)), run(range(5, -1, -1)))
    assert (result.candidates[0].deciding.ties, len(result.warnings)) == (6, 1)


def test_the_same_prompt_is_recognised_in_any_form():
    def run(ids, turn):
        return [
            {"task": task, "total_reward": n / 7, "turns": [turn(f"Question {n}", task)]}
            for n, task in enumerate(ids)
        ]

    def parts(text, task):
        return {"messages": [{"id": task, "role": "user", "content": [{"text": text}]}]}

    result = compare(run("abcd", lambda text, _: {"prompt": text}), run("dcba", parts))
    assert result.candidates[0].deciding.ties == 4


def test_other_problems_under_the_same_ids_are_counted_and_quoted():
    theirs = quiz([0, 1, 2, *range(103, 111)])
    result = compare(quiz(range(11)), theirs)
    [warning] = [each for each in result.warnings if "prompt" in each]
    assert "different user prompts in 8 of their 11 paired tasks" in warning
    assert "11 has 'What is 10 squared?' and episode 22 has 'What is 110 squared?'" in warning
    assert result.candidates[0].deciding.verdict == "inconclusive"
    assert "their task ids name different problems" in result.headlines[0]


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ({}, {"system": "Think first."}, "system prompts in 5 of their 5 paired tasks"),
        ({"system": "x" * 500 + "old"}, {"system": "x" * 500 + "new"}, f"'…{'x' * 25}new'"),
        ({}, {"template": "What is {} squared? Be brief."}, "squared? Be brief.'"),
        ({"rendered": "<user>"}, {"rendered": "[INST]"}, "different chat templates"),
    ],
)
def test_the_warning_says_what_changed(ours, theirs, expected):
    result = compare(quiz(range(5), **ours), quiz(range(5), **theirs))
    [warning] = result.warnings
    assert expected in warning
    assert result.candidates[0].deciding.ties == 5


def test_a_servers_unknown_chat_template_is_no_change():
    flat = rollbook.flat_prompt([{"role": "user", "content": "?"}])
    assert compare(quiz(range(5), rendered=flat), quiz(range(5), rendered="[INST]")).warnings == ()


PROMPTS = {
    "the same for every task": lambda rng, task: "Guess my number.",
    "with a timestamp": lambda rng, task: f"Task {task}, at {rng.random()}",
    "reworded": lambda rng, task: f"{rng.choice(['Solve', 'Do'])} task {task}",
    "one of a few greetings": lambda rng, task: rng.choice(["Hi", "Hello", "Hey"]),
}


@pytest.mark.parametrize("prompt", PROMPTS.values(), ids=PROMPTS)
@pytest.mark.parametrize("has_seeds", [False, True])
@pytest.mark.slow
def test_prompts_that_do_not_identify_tasks_raise_no_alarm(prompt, has_seeds, caplog):
    rng = random.Random(0)

    def run():
        return [
            asked(task, prompt(rng, task), rng.random(), seed=task if has_seeds else None)
            for task in range(20)
            for _ in range(3)
        ]

    result = compare(run(), run())
    assert (result.warnings, result.candidates[0].deciding.tasks) == ((), 20)
    assert (rollbook.audit("a", "b").warnings, caplog.messages) == ((), [])


@pytest.mark.parametrize("samples", [1, 10])
def test_a_named_task_may_have_a_prompt_for_each_seed(samples, caplog):
    def run(first):
        seeds = range(first, first + 3 * samples)
        return [asked(seed % 3, f"Board {seed % 7}", seed, seed=seed) for seed in seeds]

    result = compare(run(0), run(300))
    assert (result.warnings, result.candidates[0].deciding.tasks, caplog.messages) == ((), 3, [])


@pytest.mark.parametrize("has_seeds", [False, True])
@pytest.mark.parametrize("boards", [1, 40, 400])
def test_prompts_that_coincide_by_chance_are_not_paired(boards, has_seeds):
    rng = random.Random(boards)

    def run(first):
        return [
            asked(n, f"Board {rng.randrange(boards)}", rng.random(), seed=n if has_seeds else None)
            for n in range(first, first + 50)
        ]

    assert compare(run(0), run(50)).candidates[0].deciding.scope == "unpaired"


@pytest.mark.parametrize("where", ["user", "system"])
def test_ids_that_do_not_follow_the_prompts_are_reported_everywhere(where, call):
    episodes = [
        asked(row // 3, **{"user": "Go.", where: f"Question {row % 5}"}, reward=row)
        for row in range(15)
    ]
    record(episodes, "mixed")
    record(episodes, "again")
    call("export", "mixed", "--output", "mixed.jsonl")
    for command in (
        "show mixed",
        "compare mixed again",
        "audit mixed",
        "import mixed.jsonl --home other --no-mlflow",
    ):
        warning = "Warning: mixed: 5 task ids have several first prompts (for example, episodes 1 a"
        assert call(*command.split()).stderr.count(warning) == 1


def test_prompts_that_merely_vary_are_a_note_in_the_summary():
    result = record([asked(row // 2, f"Question {row}", row) for row in range(6)])
    assert "3 task ids have several first prompts (for example, episodes 1 and 2)." in repr(result)


def test_an_audit_warns_when_it_pools_different_problems():
    record(quiz(range(6), samples=2), "easy")
    record(quiz([0, 1, *range(12, 16)], samples=2), "hard")
    [warning] = rollbook.audit("easy", "hard").warnings
    assert "different user prompts for 4 task ids (for example, episodes 5 and 17)" in warning


@pytest.mark.slow
def test_the_evidence_pairs_checkpoints_by_prompt():
    for step, numbers in ((0, range(6)), (10, range(5, -1, -1))):
        record(quiz(numbers), "sft", checkpoint_step=step)
    result = rollbook.evidence("sft")
    assert "6 tasks were paired by prompt" in result.warnings[0]
    assert "+0.000 over 6 paired tasks" in result.headline


def test_a_quoted_prompt_stays_text():
    result = compare(quiz([1, 2]), quiz([1, 2], "<script>\x1b[2J{}"))
    result.save_report("report.html")
    assert "&lt;script&gt;\\x1b" in Path("report.html").read_text()
    assert "\x1b" not in repr(result)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ({"env_args": {"level": 1}}, {"env_args": {"level": 2}}, "env_args.level is 1 and 2."),
        ({"task_args": {}}, {"task_args": {"hard": True}}, "task_args.hard is not set and True."),
        ({"dataset": {"name": "a"}}, {"dataset": {"name": "b"}}, "dataset.name is 'a' and 'b'."),
        ({"env_args": {"level": 1}, "top_p": 1}, {"env_args": {"level": 1}, "top_p": 0.5}, None),
        ({"env_args": {"level": 1}}, {}, None),
        ({"dataset_hash": "a1"}, {"dataset_hash": "b2"}, "dataset_hash is 'a1' and 'b2'."),
        ({"dataset": "a", "dataset_hash": "a1"}, {"dataset": "b", "dataset_hash": "a1"}, None),
        ({"rewards": "exact"}, {"rewards": "math"}, "rewards is 'exact' and 'math'."),
    ],
)
@pytest.mark.slow
def test_other_datasets_environment_arguments_and_scoring_are_named(ours, theirs, expected):
    runs = [record(quiz(range(3)), params=params) for params in (ours, theirs)]
    found = [warning.rpartition(": ")[2] for warning in rollbook.compare(*runs).warnings]
    assert found == ([expected] if expected else [])
