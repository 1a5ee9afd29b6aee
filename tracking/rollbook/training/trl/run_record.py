"""The record of a `GRPOTrainer`'s run, and the stored run that a checkpoint goes on with."""

import logging
from pathlib import Path
from typing import Any

from rollbook.errors import InputError
from rollbook.records.run import TRAINING, Run, new_run
from rollbook.records.values import plain
from rollbook.redaction import redact_settings
from rollbook.rollout.seeds import format_seeds
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.runs import find_run
from rollbook.training.trl.batch import find_environment

# With other values of these, a reward means something else.
_REWARDING = ("reward_funcs", "reward_weights", "scenario", "difficulty", "mode")
_LEARNING = ("beta", "learning_rate", "loss_type", "num_generations", "temperature", "top_p")

log = logging.getLogger("rollbook")


def describe_trainer(trainer: Any, wished: Run) -> Run:
    """A new run, with the label, environment and further settings that were wished for."""
    run = new_run(wished.label, TRAINING)
    run.env, run.policy = wished.env, f"hf:{trainer.model.config.name_or_path}"
    run.params = trainer.args.to_dict() | {
        "max_steps": trainer.state.max_steps,
        "output_dir": str(Path(trainer.args.output_dir).resolve()),
        "reward_funcs": trainer.reward_func_names,
    }
    if adapter := getattr(trainer.model, "active_peft_config", None):
        run.params |= {f"peft/{name}": value for name, value in adapter.to_dict().items() if value}
    if environment := find_environment(trainer):
        run = run.model_copy(update=environment.facts)
        run.params |= environment.params() | {"seeds": format_seeds(environment.settings.seeds)}
    run.params = redact_settings(plain(run.params | wished.params))
    return run


def run_to_resume(run_id: str, now: Run, home: Home) -> Run | None:
    """The run that saved a checkpoint, with today's settings; None if this is a branch of it."""
    try:
        with Store(home) as store:
            run = find_run(store, run_id)
    except InputError:
        log.warning("run %s, which saved this checkpoint, is not here: starting anew", run_id)
        return None
    if run.label != now.label:
        return None
    if changes := _changes(run, now, _REWARDING):
        log.warning("this is a new run, as run %s was rewarded otherwise: %s", run_id, changes)
        return None
    if changes := _changes(run, now, _LEARNING):
        log.warning("run %s goes on with other settings: %s", run_id, changes)
    return run.model_copy(update={"params": now.params})


def _changes(before: Run, now: Run, names: tuple[str, ...]) -> str:
    values = ((name, before.params.get(name), now.params.get(name)) for name in names)
    return "; ".join(f"{name} was {old}, and is {new}" for name, old, new in values if old != new)
