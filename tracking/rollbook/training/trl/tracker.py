"""Tracking TRL's `GRPOTrainer`."""

import functools
import logging
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list, gather_object
from transformers import TrainerCallback

from rollbook.errors import InputError, first_line
from rollbook.records.episode import Episode
from rollbook.records.run import EVAL_SPLIT, TRAIN_SPLIT, TRAINING, Run, new_run
from rollbook.records.success import SuccessRule
from rollbook.records.tags import checked_tags
from rollbook.records.values import plain
from rollbook.redaction import redact, redact_settings
from rollbook.rollout.rewards.scorer import number_repeats
from rollbook.rollout.settings import format_seeds
from rollbook.settings import Home, StrPath
from rollbook.store.database import Store, StoreError
from rollbook.store.runs import find_run
from rollbook.training.active import ActiveTraining
from rollbook.training.trl import internals
from rollbook.training.trl.batch import as_episodes, find_environment, success_inference
from rollbook.training.trl.held_out import HeldOut, choose_held_out, evaluating

_STATE_KEY = "rollbook"
# Changing one of these changes what a reward means, so it starts a new run.
_REWARD_PARAMS = (
    *("reward_funcs", "reward_weights", "rewards", "dataset_hash"),
    *("scenario", "difficulty", "mode"),
)
_HYPERPARAMETERS = ("beta", "learning_rate", "loss_type", "num_generations", "temperature", "top_p")

log = logging.getLogger("rollbook")


def track(
    trainer: Any,
    label: str = "grpo",
    *,
    env: str | None = None,
    held_out: Any = None,
    eval_every: int | None = None,
    eval_samples: int = 1,
    success: str | None = None,
    params: Mapping[str, Any] | None = None,
    tags: Mapping[str, object] | None = None,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> "GrpoTracker":
    """Record what this `GRPOTrainer` does whenever its `train` is called.

    `held_out` is evaluated before training, every `eval_every` steps and at the end, with
    `eval_samples` episodes per task. It is a dataset or, with `grpo_inputs`, seeds: by default the
    100 after the training's, and none if `[]`. `env` is a name to store for the dataset.
    `success` is a rule such as `accuracy>=1`, as for `evaluate`.
    """
    internals.check_trainer(trainer)
    if any(isinstance(each, GrpoTracker) for each in trainer.callback_handler.callbacks):
        raise InputError("this trainer is tracked already: call track once for each trainer")
    for name, value in (("eval_every", eval_every), ("eval_samples", eval_samples)):
        if value is not None and not (isinstance(value, int) and value > 0):
            raise InputError(f"{name} is {value!r}: give a positive integer")
    if not (isinstance(env, str | None) and isinstance(params, Mapping | None)):
        raise InputError("give env as a name, and params as a dictionary")
    if trainer.state.global_step:
        log.warning(
            "this trainer has already trained, and only later calls of train() are tracked: "
            "use 'rollbook import' on its checkpoints for the earlier metrics"
        )
    tasks = choose_held_out(trainer, held_out, eval_samples)
    if eval_every and tasks is None:
        raise InputError("eval_every needs tasks to evaluate: give held_out")
    run = new_run(label, TRAINING)
    run.env, run.params = env, {"eval_every": eval_every, "eval_samples": eval_samples}
    run.params |= params or {}
    rule = None
    if success is not None:
        rule = SuccessRule.check(success, number_repeats(trainer.reward_func_names))
        run.params["success"] = str(rule)
    run.tags = checked_tags(tags)
    return GrpoTracker(trainer, run, tasks, Home.locate(home), mlflow, eval_every, rule)


class GrpoTracker(TrainerCallback):  # type: ignore[misc]
    """Every process scores and gathers its rollouts; only the first one writes."""

    run_id: str | None = None
    """The id of the latest training run, once it has started."""

    def __init__(
        self,
        trainer: Any,
        template: Run,
        held_out: HeldOut | None,
        home: Home,
        mlflow: bool,
        eval_every: int | None,
        rule: SuccessRule | None,
    ) -> None:
        self._rule = rule
        self._trainer, self._template, self._home, self._mlflow = trainer, template, home, mlflow
        self._held_out, self._eval_every = held_out, eval_every
        self._session: ExitStack | None = None
        self._training: ActiveTraining | None = None
        self._evaluated: list[Episode] | None = None
        self._evaluated_step: int | None = None
        self._groups: Counter[tuple[str, int]] = Counter()
        self._failed: set[str] = set()
        # Transformers' own MLflow callback would make a second run, and fail with its server.
        for callback in list(trainer.callback_handler.callbacks):
            if mlflow and type(callback).__name__ == "MLflowCallback":
                trainer.remove_callback(callback)
        trainer.add_callback(self)
        internals.on_scored_batch(trainer, self._on_scored_batch)
        # No callback event is fired when training raises.
        trainer.train = functools.partial(self._train, trainer.train)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._session is not None
        earlier, self.run_id = None, None
        if state.is_world_process_zero:
            run = _describe_trainer(self._trainer, self._template)
            if saved := state.stateful_callbacks.get(_STATE_KEY):
                earlier = _run_to_resume(saved["run_id"], run, self._home)
            run = earlier or run
            step, folder = state.global_step if earlier else None, Path(args.output_dir, "evidence")
            inference = success_inference(self._trainer)
            training = ActiveTraining(run, self._home, step, folder, self._mlflow, inference)
            self._training, self.run_id = self._session.enter_context(training), run.run_id
        self.run_id, is_resumed = broadcast_object_list([self.run_id, earlier is not None])
        # Saved with every checkpoint, so that a resumed training finds its run.
        state.stateful_callbacks[_STATE_KEY] = {"run_id": self.run_id}
        self._groups.clear()
        self._evaluated_step = None
        if not is_resumed:
            self._evaluate(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Before the trainer saves, so that a checkpoint never lacks its evaluation. The last is
        # here too, since load_best_model_at_end changes the weights before on_train_end.
        every = self._eval_every
        if control.should_training_stop or (every and state.global_step % every == 0):
            self._evaluate(state.global_step)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop or state.global_step >= state.max_steps:
            self._evaluate(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if self._training:
            metrics: Any = {k: v for k, v in logs.items() if isinstance(v, Real | None)}
            with self._surviving("metrics"):
                self._training.log_metrics(state.global_step, metrics)

    @contextmanager
    def _surviving(self, what: str) -> Iterator[None]:
        """A fault of ours must not cost a training. A store that cannot be written does stop it,
        since everything from there on would be lost."""
        try:
            yield
        except StoreError:
            raise
        except Exception as error:
            if what not in self._failed:
                self._failed.add(what)
                reason = redact(f"{type(error).__name__}: {first_line(error)}")
                log.warning("some %s are not recorded (%s). Training continues", what, reason)

    def _train(self, train: Any, *arguments: Any, **options: Any) -> Any:
        try:
            with ExitStack() as self._session:
                result = train(*arguments, **options)
            if self._training:
                where = f"Its evidence is in {self._training.evidence_dir}"
                print(f"Rollbook has recorded run {self.run_id}. {where}", file=sys.stderr)
            return result
        finally:
            self._session = self._training = None

    def _on_scored_batch(self, read_batch: Callable[[], internals.ScoredBatch]) -> None:
        if self._session is None:
            return
        own: list[Episode | None] = [None]  # every process must take part in the gathering
        with self._surviving("rollouts"):
            own = [*as_episodes(self._trainer, read_batch(), self._rule)]
        episodes = gather_object(own)
        if None in episodes:  # the rest would be put in the wrong groups
            return
        if self._evaluated is not None:
            self._evaluated += episodes
        elif self._training:
            with self._surviving("rollouts"):
                self._log_rollouts(self._training, episodes)

    def _log_rollouts(self, training: ActiveTraining, episodes: list[Episode]) -> None:
        trainer = self._trainer
        if trainer.model.training:  # the update that they feed is not counted yet
            split, step, size = TRAIN_SPLIT, trainer.state.global_step + 1, trainer.num_generations
        else:
            split, step, size = (
                EVAL_SPLIT,
                trainer.state.global_step,
                internals.eval_group_size(trainer),
            )
        for index, episode in enumerate(episodes):
            episode.sample = index % size
            self._groups[split, step] += episode.sample == 0
            episode.group = f"{split}-{step}-{self._groups[split, step]}"
        training._add(step, episodes, split)  # these episodes are already validated

    def _evaluate(self, step: int) -> None:
        held_out = self._held_out
        if held_out is None or step == self._evaluated_step:
            return
        self._evaluated_step = step
        # Separate from the trainer's own checkpoints, which save_total_limit deletes.
        path = Path(self._trainer.args.output_dir, "evaluated", f"{self.run_id}-step-{step}")
        with self._surviving("evaluations"), evaluating(self._trainer):
            internals.save_without_pushing(self._trainer, path)
            episodes = self._predict(held_out.rows)
            if self._training:
                with self._surviving("evaluations"):
                    self._training.log_checkpoint(step, path, episodes, held_out.params)
            deque(episodes, maxlen=0)  # the other processes must generate their share too

    def _predict(self, rows: Any) -> Iterator[Episode]:
        args = self._trainer.args
        size, samples = args.eval_batch_size * args.world_size, Counter[object]()
        for start in range(0, len(rows), size):
            part = rows.select(range(start, min(start + size, len(rows))))
            episodes = self._evaluated = list[Episode]()
            try:
                self._trainer.predict(part)
            finally:
                self._evaluated = None
            for episode in episodes[: len(part)]:  # the rest is padding across processes
                episode.sample = samples[episode.task, episode.seed]
                samples[episode.task, episode.seed] += 1
                yield episode


def _describe_trainer(trainer: Any, template: Run) -> Run:
    """A new run with the trainer's settings, and the template's label, environment and params."""
    run = new_run(template.label, TRAINING)
    run.env, run.policy = template.env, f"hf:{trainer.model.config.name_or_path}"
    run.tags = template.tags
    run.params = trainer.args.to_dict() | {
        "max_steps": trainer.state.max_steps,
        "output_dir": str(Path(trainer.args.output_dir).resolve()),
        "reward_funcs": trainer.reward_func_names,
    }
    if adapter := getattr(trainer.model, "active_peft_config", None):
        run.params |= {f"peft/{name}": value for name, value in adapter.to_dict().items() if value}
    if environment := find_environment(trainer):
        run = run.model_copy(update=environment.run_fields)
        run.params |= environment.params() | {"seeds": format_seeds(environment.settings.seeds)}
    run.params = plain(run.params | template.params)
    return run


def _run_to_resume(run_id: str, current: Run, home: Home) -> Run | None:
    """The run that saved a checkpoint, with the current settings, or None to start a new one."""
    try:
        with Store(home) as store:
            run = find_run(store, run_id)
    except InputError:
        log.warning("starting a new run: this checkpoint's run %s is not in the store", run_id)
        return None
    if run.label != current.label:
        return None
    if changes := _changes(run, current, _REWARD_PARAMS):
        log.warning("starting a new run, because the reward of run %s differs: %s", run_id, changes)
        return None
    if changes := _changes(run, current, _HYPERPARAMETERS):
        log.warning("resuming run %s with different settings: %s", run_id, changes)
    return run.model_copy(update={"params": current.params})


def _changes(before: Run, current: Run, names: tuple[str, ...]) -> str:
    params = redact_settings(current.params)
    values = ((name, before.params.get(name), params.get(name)) for name in names)
    return "; ".join(f"{name} was {old}, and is {new}" for name, old, new in values if old != new)
