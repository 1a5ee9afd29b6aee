"""A training's checkpoints: the runs that evaluate them, and going back to one."""

import logging
from pathlib import Path

from rollbook.records.run import CHECKPOINT, INFERRED_SUCCESS, TRAIN_SPLIT, Run
from rollbook.settings import StrPath
from rollbook.store import runs
from rollbook.store.database import Store
from rollbook.store.training import abandon_after, count_trained_tasks
from rollbook.text import plural

_SCORING = ("success", "rewards", "reward_funcs", "reward_weights")

log = logging.getLogger("rollbook")


def evaluation_of(training: Run, step: int, path: StrPath) -> Run:
    saved = str(path) if "://" in str(path) else str(Path(path).resolve())
    return Run(
        **training.model_dump(include={"label", "env", "env_version", "env_traits"}),
        kind=CHECKPOINT,
        policy=f"hf:{saved}",
        parent_run_id=training.run_id,
        checkpoint_step=step,
        checkpoint_path=saved,
        provenance={k: v for k, v in training.provenance.items() if k == INFERRED_SUCCESS},
        params={"held_out": True} | {k: v for k, v in training.params.items() if k in _SCORING},
    )


def check_held_out(store: Store, training: Run) -> None:
    """An evaluation stops being held out when the training reaches one of its tasks."""
    checkpoints = runs.list_checkpoints(store, training)
    trusted = [child for child in checkpoints if child.params.get("held_out")]
    is_known = len(trusted) < len(checkpoints)
    for child in trusted:
        if count := count_trained_tasks(store, training.run_id, child.run_id, TRAIN_SPLIT):
            runs.update_run(store, child, params=child.params | {"held_out": False})
            if not is_known:
                is_known, tasks = True, plural(count, "task")
                log.warning("the evaluations are not held out: training shares %s", tasks)


def go_back(store: Store, training: Run, step: int) -> Run:
    """Supersede what came after `step`, and note which steps will be done twice."""
    reached = abandon_after(store, training.run_id, step)
    if reached is None:
        return training
    undone = f"what it did from step {step + 1} to {reached} is superseded"
    log.warning("run %s resumes from step %d: %s", training.run_id, step, undone)
    replayed = [*training.provenance.get("replayed_steps", []), [step + 1, reached]]
    provenance = training.provenance | {"replayed_steps": replayed}
    return runs.update_run(store, training, provenance=provenance)
