"""Choosing which of a dataset's problems to train on, and which to hold out."""

import logging
from dataclasses import replace
from typing import NamedTuple

from rollbook.errors import InputError
from rollbook.rollout.datasets.dataset import Dataset, Problem
from rollbook.rollout.datasets.identity import content_hash, row_hash
from rollbook.text import plural

_MAX_HELD_OUT, _HELD_OUT_SHARE = 100, 0.2

log = logging.getLogger("rollbook")


class Split(NamedTuple):
    dataset: Dataset
    """With every problem, and the seeds of those to train on."""
    held_out: list[int]


def hold_out_sample(dataset: Dataset) -> Split:
    """A fifth of the prompts, up to 100, chosen by hash so that the rows' order does not matter."""
    prompts = {seed: _prompt_hash(dataset.problems[seed]) for seed in dataset.seeds}
    distinct = sorted(set(prompts.values()))
    chosen = set(distinct[: min(int(len(distinct) * _HELD_OUT_SHARE), _MAX_HELD_OUT)])
    if not chosen:
        raise InputError(
            f"{dataset.name} has {plural(len(distinct), 'prompt')}, too few to hold some out: "
            "give at least 5, or --eval-dataset"
        )
    held_out = [seed for seed, prompt in prompts.items() if prompt in chosen]
    log.info("Holding out %s of %s.", plural(len(held_out), "task"), dataset.name)
    trained = [seed for seed in dataset.seeds if prompts[seed] not in chosen]
    return Split(replace(dataset, seeds=trained), held_out)


def hold_out_dataset(training: Dataset, evaluation: Dataset) -> Split:
    """Both as one dataset. The prompts that they share are not trained on."""
    prompts = set(map(_prompt_hash, evaluation.problems))
    trained = [s for s in training.seeds if _prompt_hash(training.problems[s]) not in prompts]
    if not trained:
        raise InputError(
            f"every prompt of {training.name} is also in --eval-dataset: give other prompts, or "
            "leave it out to hold out a sample"
        )
    if shared := len(training.seeds) - len(trained):
        log.warning("not training on %s that --eval-dataset has too", plural(shared, "row"))
    # Each file may number its rows from 0. The held-out ids stay, to pair with other runs.
    taken = {problem.task for problem in evaluation.problems}
    problems = [
        problem._replace(task=f"train/{problem.task}") if problem.task in taken else problem
        for problem in training.problems
    ]
    both = replace(
        training,
        problems=problems + evaluation.problems,
        seeds=trained,
        content_hash=content_hash(training.content_hash + evaluation.content_hash),
    )
    return Split(both, list(range(len(problems), len(both.problems))))


def _prompt_hash(problem: Problem) -> str:
    return row_hash({"prompt": problem.prompt})
