"""Held-out evaluation by the `GRPOTrainer` itself, without any effect on its training."""

import logging
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from datasets import Dataset

from rollbook.errors import InputError
from rollbook.rollout.settings import format_seeds, parse_seeds
from rollbook.text import plural
from rollbook.training.trl.batch import find_environment, problem_columns, task_of
from rollbook.training.trl.internals import discarding_logs, has_environments, one_rollout_each

DEFAULT_TASK_COUNT = 100

log = logging.getLogger("rollbook")


@dataclass(frozen=True)
class HeldOut:
    rows: Any
    """A dataset with a row for each episode."""
    params: dict[str, Any]
    """Stored with each evaluation."""


def choose_held_out(trainer: Any, given: Any, samples: int) -> HeldOut | None:
    """The given seeds or rows, minus the training's tasks unless that would leave none."""
    environment = find_environment(trainer)
    rows: Any
    if environment and not isinstance(given, Dataset):
        first = max(environment.settings.seeds) + 1
        seeds = range(first, first + DEFAULT_TASK_COUNT) if given is None else given
        is_off = isinstance(seeds, list | tuple) and not seeds
        rows = [] if is_off else environment.dataset(parse_seeds(seeds))
    else:
        rows = _as_dataset(given)
    if not len(rows):
        return None
    needed = getattr(trainer.train_dataset, "column_names", None) or []
    if missing := sorted(set(needed) - set(rows.column_names)):
        raise InputError(f"held_out has no {missing[0]!r}: give it the columns of train_dataset")
    columns = problem_columns(trainer, rows[0])
    trained = _trained_tasks(trainer, columns)
    unseen = [index for index, task in enumerate(_tasks(rows, columns)) if task not in trained]
    if not unseen:
        log.warning("the evaluations are not held out: each of their tasks is also trained on")
    elif dropped := len(rows) - len(unseen):
        log.warning("the evaluations skip %s found in the training set", plural(dropped, "task"))
    rows = rows.select(unseen) if unseen else rows
    params: dict[str, Any] = {"held_out": bool(unseen), "samples": samples}
    if environment:
        params |= environment.params() | {"seeds": format_seeds(list(rows["seed"]))}
        if limit := environment.settings.max_steps:
            params["max_steps"] = limit
    args = trainer.args
    params |= {"temperature": args.temperature, "top_p": args.top_p}
    params["max_tokens"] = args.max_completion_length
    return HeldOut(rows.select(np.repeat(range(len(rows)), samples)), params)


def _as_dataset(given: Any) -> Any:
    if given is None or isinstance(given, Dataset):
        return given or []
    rows = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(row, dict) for row in rows):
        raise InputError("held_out must be one dataset, with the columns of train_dataset")
    return Dataset.from_list(rows)


def _trained_tasks(trainer: Any, columns: list[str]) -> set[str | None]:
    """Those known in advance. Any others are checked as they are trained on."""
    dataset = trainer.train_dataset
    if not isinstance(dataset, Dataset):  # a stream
        return set()
    tasks = set(_tasks(dataset, columns)) - {None}
    is_drawn_by_environment = has_environments(trainer) and not columns and len(tasks) == 1
    return set() if is_drawn_by_environment else tasks


def _tasks(dataset: Any, columns: list[str]) -> Iterator[str | None]:
    has_ids = "task_id" in dataset.column_names and None not in dataset["task_id"]
    naming = {"task_id"} if has_ids else {"task_id", "prompt", *columns}  # images are slow to read
    for row in dataset.select_columns([name for name in dataset.column_names if name in naming]):
        yield task_of(row, columns, row.get("prompt"))


@contextmanager
def evaluating(trainer: Any) -> Iterator[None]:
    """One rollout for each row, from the same random state at every checkpoint. Afterwards the
    trainer's random state, mode and pending logs are restored."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    was_training = trainer.model.training
    device = trainer.accelerator.device
    devices = [] if device.type == "cpu" else [device]
    try:
        with discarding_logs(trainer), torch.random.fork_rng(devices, device_type=device.type):
            transformers.set_seed(trainer.args.seed + trainer.accelerator.process_index)
            with one_rollout_each(trainer):
                yield
    finally:
        trainer.model.train(was_training)
        random.setstate(python_state)
        np.random.set_state(numpy_state)
