"""Held-out evaluation by the trainer itself: its tasks, its random state, and the saved weights."""

import logging
import math
import random
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from datasets import Dataset

from rollbook.errors import InputError, RollbookError
from rollbook.rollout.datasets.rows import row_hash
from rollbook.rollout.settings import format_seeds, parse_seeds
from rollbook.text import plural
from rollbook.training.adapter import AdaptedTraining, find_id_column
from rollbook.training.command import KeepWeights
from rollbook.training.trl.inputs import find_environment
from rollbook.training.trl.internals import (
    discarding_logs,
    has_environments,
    one_rollout_each,
    save_without_pushing,
)

DEFAULT_TASK_COUNT = 100
_PROBLEM_COLUMNS = ("image", "images", "seed")
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")

log = logging.getLogger("rollbook")


@dataclass(frozen=True)
class HeldOut:
    rows: Any
    """A dataset with a row for each episode."""
    params: dict[str, Any]
    """Stored with each evaluation."""
    id_column: str | None
    every: int | None
    """The number of steps between evaluations, besides the first and the last."""
    keep_weights: KeepWeights


def choose_held_out(
    trainer: Any, given: Any, samples: int, every: int | None, keep_weights: KeepWeights
) -> HeldOut | None:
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
    columns = problem_columns(trainer, rows.column_names)
    trained = _trained_problems(trainer, columns)
    unseen = [index for index, key in enumerate(_problems(rows, columns)) if key not in trained]
    id_column = find_id_column(rows)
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
    return HeldOut(
        rows.select(np.repeat(range(len(rows)), samples)), params, id_column, every, keep_weights
    )


def _as_dataset(given: Any) -> Any:
    if given is None or isinstance(given, Dataset):
        return given or []
    rows = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(row, dict) for row in rows):
        raise InputError("held_out must be one dataset, with the columns of train_dataset")
    return Dataset.from_list(rows)


def problem_columns(trainer: Any, known: Iterable[str] = ()) -> list[str]:
    """The columns that define a row's problem, besides its prompt. `known` are the columns to
    assume for a stream that does not list its own."""
    names = getattr(trainer.train_dataset, "column_names", None) or known
    if has_environments(trainer):  # its `reset` gets every column
        return [name for name in names if name != "prompt"]
    return [name for name in _PROBLEM_COLUMNS if name in names]


def _trained_problems(trainer: Any, columns: list[str]) -> set[str]:
    """The problems that are known in advance. Any others are checked as they are trained on."""
    dataset = trainer.train_dataset
    if not isinstance(dataset, Dataset):  # a stream
        return set()
    problems = set(_problems(dataset, columns))
    is_drawn_by_environment = has_environments(trainer) and not columns and len(problems) == 1
    return set() if is_drawn_by_environment else problems


def _problems(dataset: Any, columns: list[str]) -> Iterator[str]:
    """A key for each row that is equal for equal problems, even if a row number differs."""
    if "task_id" in dataset.column_names and None not in dataset["task_id"]:
        return map(str, dataset["task_id"])  # images are slow to read
    names = [name for name in dataset.column_names if name in ("prompt", *columns)]
    return map(row_hash, dataset.select_columns(names))


def save_weights(trainer: Any, path: Path) -> None:
    """Every process must call it. The folder is removed again if it has got no weights."""
    has_saved = False
    try:
        save_without_pushing(trainer, path)
        has_saved = any(next(path.glob(pattern), None) for pattern in _WEIGHT_FILES)
    finally:
        if trainer.is_world_process_zero() and not has_saved:
            shutil.rmtree(path, ignore_errors=True)
    if trainer.is_world_process_zero() and not has_saved:
        raise RollbookError("the trainer's save_model wrote none, as under sharded FSDP")


def keep_best_weights(training: AdaptedTraining, folder: Path) -> None:
    """Delete the weights in `folder`, except the last ones and those with the best mean reward."""
    saved = training.saved_weights()
    current = [(run, mean) for run, mean in saved if run.checkpoint_step is not None]
    ranked = [(mean, run.checkpoint_step, run) for run, mean in current if _is_number(mean)]
    kept = [run for run, _ in current[-1:]]
    if ranked:
        kept.append(max(ranked, key=lambda entry: entry[:2])[2])
    kept_paths = {run.checkpoint_path for run in kept}
    for run, _ in saved:
        path = Path(str(run.checkpoint_path))
        if run not in kept and path.parent == folder:
            training.forget_weights(run)
            # A resumed training saves a step again where its abandoned evaluation had saved it.
            if run.checkpoint_path not in kept_paths:
                shutil.rmtree(path, ignore_errors=True)


def _is_number(mean: float | None) -> bool:
    return mean is not None and not math.isnan(mean)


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
