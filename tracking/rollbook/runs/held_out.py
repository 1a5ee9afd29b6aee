"""Finding evaluations whose tasks their model was trained on."""

import logging
import re
from pathlib import Path

from rollbook.records.run import CHECKPOINT, Run
from rollbook.store import runs
from rollbook.store.database import Store
from rollbook.store.training import count_trained_tasks, list_trainings
from rollbook.text import plural

# A checkpoint's folder, as Transformers, verl, Megatron and `track` name it.
_CHECKPOINT_FOLDER = re.compile(
    r"(?:checkpoint-|global_step_|iter_|(?P<run_id>[0-9a-f]+)-step-)(?P<step>[0-9]{1,18})"
)

log = logging.getLogger("rollbook")


def check_held_out(store: Store, training: Run) -> None:
    """Mark each of a training's evaluations as not held out once the training has reached one of
    its tasks. Only the first of them gets a warning."""
    checkpoints = runs.list_checkpoints(store, training)
    held_out = [child for child in checkpoints if child.params.get("held_out")]
    has_warned = len(held_out) < len(checkpoints)
    for child in held_out:
        if count := count_trained_tasks(store, training, child):
            runs.update_run(store, child, params=child.params | {"held_out": False})
            if not has_warned:
                has_warned, tasks = True, plural(count, "task")
                log.warning("the evaluations are not held out: training shares %s", tasks)


def check_evaluated_tasks(store: Store, evaluation: Run) -> Run:
    """Mark an evaluation as not held out if its model comes from a stored training that had some
    of its tasks."""
    if evaluation.kind == CHECKPOINT or not (origin := _training_of(store, evaluation)):
        return evaluation
    training, step = origin
    if not (count := count_trained_tasks(store, training, evaluation, step)):
        return evaluation
    log.warning(
        "this evaluation is not held out: run %s (%s) trained the model on %s of these",
        training.run_id,
        training.label,
        plural(count, "task"),
    )
    return runs.update_run(store, evaluation, params=evaluation.params | {"held_out": False})


def _training_of(store: Store, evaluation: Run) -> tuple[Run, int | None] | None:
    """The training and its step: by the folder of the weights, or else by the label and step."""
    policy = evaluation.policy or ""
    if policy.startswith("hf:"):
        weights = Path(policy.removeprefix("hf:")).expanduser().resolve()
        for training in list_trainings(store):
            folder = training.params.get("output_dir")
            if not (isinstance(folder, str) and weights.is_relative_to(folder)):
                continue
            names = weights.relative_to(folder).parts
            named = next(filter(None, map(_CHECKPOINT_FOLDER.fullmatch, names)), None)
            if named is None:
                return training, None
            if named["run_id"] in (None, training.run_id):
                # Megatron numbers a checkpoint after its rollout, which counts from 0.
                return training, int(named["step"]) + named[0].startswith("iter_")
    if evaluation.checkpoint_step is not None:
        for training in list_trainings(store):
            if training.label == evaluation.label:
                return training, evaluation.checkpoint_step
    return None
