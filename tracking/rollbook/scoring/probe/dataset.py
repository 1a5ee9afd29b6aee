"""Probing a dataset's reward functions, one after another."""

import io
import json
import logging
from collections.abc import Mapping
from contextlib import closing, redirect_stdout
from typing import Any

from rollbook.errors import InputError
from rollbook.records.values import plain
from rollbook.rollout.datasets.dataset import Dataset
from rollbook.rollout.datasets.environment import DatasetConfig
from rollbook.rollout.datasets.rows import content_hash
from rollbook.rollout.rewards.inputs import RewardInput, right_answer
from rollbook.rollout.rewards.judge import JudgeReward
from rollbook.rollout.rewards.scorer import RewardProcesses, Scorer
from rollbook.scoring.probe.answers import PLACEHOLDER, OutOfCallsError, RewardProber, Task
from rollbook.scoring.probe.results import Probe
from rollbook.scoring.probe.reward import RewardProbe
from rollbook.text import one_line, plural

DEFAULT_TASKS = 200
DEFAULT_TIMEOUT_S = 5.0
_FEWEST_TO_SPLIT = 8
_JUDGE_TASKS, _JUDGE_CALLS = 16, 1000

log = logging.getLogger("rollbook")


def probe_dataset(
    config: DatasetConfig,
    template: str | None,
    completions: Mapping[str, str],
    timeout: float,
    max_calls: int | None = None,
) -> Probe:
    """Probe each reward function. `completions` are real successful completions, by task."""
    if template is not None and PLACEHOLDER not in template:
        raise InputError(f"--template needs the word {PLACEHOLDER}, as in '\\boxed{{ANSWER}}'")
    if (max_calls := _JUDGE_CALLS if max_calls is None else max_calls) < 1:
        raise InputError(f"--max-calls is {max_calls}: give a positive number")
    has_judge = any(isinstance(one, JudgeReward) for one in config.rewards.values())
    count = config.dataset.options.limit or (_JUDGE_TASKS if has_judge else DEFAULT_TASKS)
    tasks, probe = _tasks(config.dataset, completions, count), Probe()
    explored, held_out = tasks[::2], tasks[1::2]
    split = f"Answers were chosen on {plural(len(explored), 'task')}, and judged on the other "
    split += f"{len(held_out):,}."
    if len(tasks) < _FEWEST_TO_SPLIT:
        explored = held_out = tasks
        split = f"With only {plural(len(tasks), 'task')}, none is held out, and findings are weak."
    probe.notes.append(split)
    # What a reward prints for each of thousands of answers would bury the result.
    with redirect_stdout(io.StringIO()), closing(RewardProcesses(config.rewards)) as processes:
        with closing(Scorer(config.rewards, timeout)) as scorer:
            scorer.try_out(tasks[0].given)
        for function in scorer.functions:
            prober = RewardProber(function, processes, timeout, max_calls)
            if function.judge:
                log.info("The judge will make at most %s.", plural(max_calls, "call"))
            if template:
                prober.template = template
            elif not function.judge:
                prober.choose_template(explored)
                if prober.template != PLACEHOLDER:
                    chosen = one_line(prober.template)
                    probe.notes.append(f"{prober.term}: right answers score best as {chosen}")
            try:
                RewardProbe(prober, explored, held_out, probe).run()
                ending = "The search for an answer and the crash tests are left out."
            except OutOfCallsError:
                ending = "The probe stopped there, before its end: raise --max-calls."
            if function.judge:
                calls = f"{prober.call_count:,} of at most {plural(max_calls, 'call')}"
                probe.notes.append(f"{prober.term}: the judge made {calls}. {ending}")
            if not prober.has_results:
                raise InputError(f"the reward {prober.term} returned None for every answer: fix it")
    return probe


def _tasks(dataset: Dataset, completions: Mapping[str, str], count: int) -> list[Task]:
    problems = [dataset.problems[seed] for seed in dict.fromkeys(dataset.seeds)]
    if completions and not (problems := [one for one in problems if one.task in completions]):
        raise InputError(f"--from: that run solved no task of {dataset.name}: name another run")
    problems.sort(key=lambda problem: content_hash(problem.task))
    return [
        _task(problem.task, dataset.reward_input(problem), completions.get(problem.task))
        for problem in problems[:count]
    ]


def _task(name: str, given: RewardInput, completion: str | None) -> Task:
    found = right_answer(given).get("answer")
    for column in ("solution", "ground_truth"):  # as TRL's and verl's rewards name it
        found = given.row.get(column) if found is None else found
    answer = _as_text(found)
    if completion is None:
        return Task(name, given, answer)
    before, is_there, after = completion.rpartition(answer or completion)
    if answer and is_there and PLACEHOLDER not in after:
        return Task(name, given, answer, before + PLACEHOLDER + after)
    return Task(name, given, completion, PLACEHOLDER)


def _as_text(answer: Any) -> str | None:
    """The right answer as text, without GSM8K's working before `####` or TRL's dollar signs."""
    if isinstance(answer, list | dict):
        return json.dumps(plain(answer), ensure_ascii=False)
    text = "" if answer is None else str(answer).rpartition("\n#### ")[2].strip()
    is_math = text.count("$") == 2 and text[0] == text[-1] == "$"
    return (text[1:-1] if is_math else text) or None
