"""Tracking TRL's `GRPOTrainer`, `RLOOTrainer` and `AsyncGRPOTrainer`."""

import functools
import logging
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, get_args

from accelerate.utils import broadcast_object_list, gather_object
from transformers import TrainerCallback

from rollbook.errors import InputError, RollbookError
from rollbook.records.episode import Episode
from rollbook.records.run import (
    EVAL_SPLIT,
    REWARD_CODE,
    TRAIN_SPLIT,
    TRAINING,
    Run,
    SuccessRule,
    checked_tags,
    new_run,
)
from rollbook.records.values import plain
from rollbook.rollout.fingerprint import reward_version
from rollbook.rollout.settings import format_seeds
from rollbook.runs.alerts import Alert
from rollbook.runs.success import SuccessInference
from rollbook.settings import Home, StrPath
from rollbook.training.active import pausing_gc
from rollbook.training.adapter import (
    EVALUATIONS,
    METRICS,
    ROLLOUTS,
    AdaptedTraining,
    Faults,
    find_id_column,
    float32_values,
    run_to_resume,
)
from rollbook.training.command import KeepWeights
from rollbook.training.trl import internals
from rollbook.training.trl.episodes import (
    AsyncRollouts,
    Converter,
    ScoredRollout,
    following_worker,
    model_calls,
    task_of,
)
from rollbook.training.trl.held_out import (
    HeldOut,
    choose_held_out,
    evaluating,
    keep_best_weights,
    problem_columns,
    save_weights,
)
from rollbook.training.trl.inputs import find_environment
from rollbook.training.watcher import AlertRules

_WEIGHTS = "evaluated weights"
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
    label: str | None = None,
    *,
    env: str | None = None,
    held_out: Any = None,
    eval_every: int | None = None,
    eval_samples: int = 1,
    keep_weights: KeepWeights = "best",
    success: str | None = None,
    on_alert: Callable[[Alert], object] | None = None,
    stop_on: Collection[str] | None = None,
    params: Mapping[str, Any] | None = None,
    tags: Mapping[str, object] | None = None,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> "GrpoTracker":
    """Record what a `GRPOTrainer`, `RLOOTrainer` or `AsyncGRPOTrainer` does in each `train` call.

    `held_out` is evaluated before training, every `eval_every` steps and at the end, with
    `eval_samples` episodes per task. It is a dataset or, with `grpo_inputs`, seeds: by default the
    100 after the training's, and none if `[]`. `keep_weights` says which evaluated weights stay on
    disk: `best` (and the last), `all` or `none`. `env` is a name to store for the dataset.
    `success` is a rule such as `accuracy>=1`, as for `evaluate`.

    `on_alert` is called with each problem that `diagnose` finds meanwhile. At one of a kind in
    `stop_on`, the trainer saves a checkpoint and `train` returns.
    """
    internals.check_trainer(trainer)
    rules = AlertRules.check(on_alert, stop_on)
    if any(isinstance(each, GrpoTracker) for each in trainer.callback_handler.callbacks):
        raise InputError("this trainer is tracked already: call track once for each trainer")
    for name, value in (("eval_every", eval_every), ("eval_samples", eval_samples)):
        if value is not None and not (isinstance(value, int) and value > 0):
            raise InputError(f"{name} is {value!r}: give a positive integer")
    if keep_weights not in get_args(KeepWeights):
        raise InputError(f"keep_weights is {keep_weights!r}: give 'best', 'all' or 'none'")
    if not (isinstance(env, str | None) and isinstance(params, Mapping | None)):
        raise InputError("give env as a name, and params as a dictionary")
    if held_out is not None and internals.is_async(trainer):
        raise InputError(
            "an AsyncGRPOTrainer cannot evaluate: leave out held_out, and run 'rollbook evaluate' "
            "on its checkpoints"
        )
    if trainer.state.global_step:
        log.warning(
            "this trainer has already trained, and only later calls of train() are tracked: "
            "use 'rollbook import' on its checkpoints for the earlier metrics"
        )
    tasks = choose_held_out(trainer, held_out, eval_samples, eval_every, keep_weights)
    if eval_every and tasks is None:
        raise InputError("eval_every needs tasks to evaluate: give held_out")
    if label is None:
        label = "rloo" if "RLOO" in type(trainer.args).__name__ else "grpo"
    run = new_run(label, TRAINING)
    run.env, run.params = env, {"eval_every": eval_every, "eval_samples": eval_samples}
    run.params |= params or {}
    if rule := _checked_rule(trainer, success):
        run.params["success"] = str(rule)
    run.tags = checked_tags(tags)
    return GrpoTracker(trainer, run, tasks, Home.locate(home), mlflow, rule, rules)


class GrpoTracker(TrainerCallback):  # type: ignore[misc]
    """The callback that `track` adds. Every process converts its rollouts, and the first stores
    them all."""

    run_id: str | None = None
    """The id of the latest training run, once it has started."""

    def __init__(
        self,
        trainer: Any,
        template: Run,
        held_out: HeldOut | None,
        home: Home,
        mlflow: bool,
        rule: SuccessRule | None,
        rules: AlertRules,
    ) -> None:
        self._trainer, self._template, self._home, self._mlflow = trainer, template, home, mlflow
        self._held_out, self._rule, self._alert_rules = held_out, rule, rules
        self._training: AdaptedTraining | None = None
        self._async_rollouts: AsyncRollouts | None = None
        self._evaluated: list[Episode] | None = None
        """Collects the episodes of a held-out batch while that is generated."""
        # Transformers' own MLflow callback would make a second run, and fail with its server.
        for callback in list(trainer.callback_handler.callbacks):
            if mlflow and type(callback).__name__ == "MLflowCallback":
                trainer.remove_callback(callback)
        trainer.add_callback(self)
        # No callback event is fired when training raises.
        trainer.train = functools.partial(self._train, trainer.train)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        earlier, self.run_id = None, None
        if state.is_world_process_zero:
            run = self._describe_run()
            if saved := state.stateful_callbacks.get(_STATE_KEY):
                compared = _REWARD_PARAMS, _HYPERPARAMETERS
                earlier = run_to_resume(run, self._home, *compared, run_id=saved["run_id"])
            training = AdaptedTraining(
                run,
                self._home,
                self._faults,
                first_step=state.global_step,
                earlier=earlier,
                inference=_success_inference(self._trainer),
                evidence_dir=Path(args.output_dir, "evidence"),
                mlflow=self._mlflow,
                rules=self._alert_rules,
            )
            self._training, self.run_id = self._session.enter_context(training), training.run_id
            if self._async_rollouts:  # however it ends, some groups have not been consumed
                self._session.callback(self._log_async_rollouts, is_last=True)
        self.run_id, is_resumed = broadcast_object_list([self.run_id, earlier is not None])
        # Saved with every checkpoint, so that a resumed training finds its run.
        state.stateful_callbacks[_STATE_KEY] = {"run_id": self.run_id}
        if not is_resumed:
            self._evaluate(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._training:
            self._training.wait()
        self._log_async_rollouts()
        stops = bool(self._training and self._training.should_stop)
        if self._alert_rules.stop_on and broadcast_object_list([stops])[0]:
            control.should_training_stop = control.should_save = True
        # Before the trainer saves, so that a checkpoint never lacks its evaluation. The last is
        # here too, since load_best_model_at_end changes the weights before on_train_end.
        every = self._held_out and self._held_out.every
        if control.should_training_stop or (every and state.global_step % every == 0):
            self._evaluate(state.global_step)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop or state.global_step >= state.max_steps:
            self._evaluate(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if self._training:
            self._training.wait()
            with self._faults.catching(METRICS):
                self._training.add_metrics(state.global_step, logs)

    def _train(self, train: Any, *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        self._faults, self._groups = Faults(), Counter[tuple[str, int]]()
        self._evaluated_step: int | None = None
        self._id_column = find_id_column(trainer.train_dataset)
        self._converter = Converter(
            internals.reward_weights(trainer),
            internals.eos_token_ids(trainer),
            internals.has_tools(trainer),
            self._rule,
        )
        try:
            with ExitStack() as self._session:
                if not internals.is_async(trainer):
                    hooks = internals.reporting_batches(trainer, self._on_scored_batch)
                    self._session.enter_context(hooks)
                elif trainer.rollout_worker:
                    worker = following_worker(trainer, self._converter, self._id_column)
                    self._async_rollouts = self._session.enter_context(worker)
                return train(*arguments, **options)
        finally:
            self._training = self._async_rollouts = None

    def _describe_run(self) -> Run:
        """A new run with the trainer's settings, and with what was passed to `track`."""
        trainer, template = self._trainer, self._template
        run = new_run(template.label, TRAINING)
        run.env, run.policy = template.env, f"hf:{trainer.model.config.name_or_path}"
        run.tags = template.tags
        run.params = trainer.args.to_dict() | {
            "max_steps": trainer.state.max_steps,
            "output_dir": str(Path(trainer.args.output_dir).resolve()),
            "reward_funcs": getattr(trainer, "reward_func_names", [*self._converter.weights]),
        }
        if adapter := getattr(trainer.model, "active_peft_config", None):
            run.params |= {f"peft/{k}": value for k, value in adapter.to_dict().items() if value}
        rewards = internals.reward_functions(trainer)
        if environment := find_environment(trainer):
            rewards |= environment.source.rewards
            run = run.model_copy(update=environment.run_fields)
            run.params |= environment.params() | {"seeds": format_seeds(environment.settings.seeds)}
        else:
            known = self._held_out.rows.column_names if self._held_out else ()
            columns = problem_columns(trainer, known)
            naming = {"id_column": self._id_column, "problem_columns": columns}
            run.params |= {name: value for name, value in naming.items() if value}
        run.params = plain(run.params | template.params)
        with self._faults.catching("reward hashes"):
            run.provenance[REWARD_CODE] = {name: reward_version(f) for name, f in rewards.items()}
        return run

    def _log_async_rollouts(self, is_last: bool = False) -> None:
        if self._training and self._async_rollouts:
            step = max(self._trainer.state.global_step, 1)
            with self._faults.catching(ROLLOUTS):
                episodes = self._async_rollouts.take(step, self._faults, is_last=is_last)
                self._training.add_rollouts(step, episodes)

    def _on_scored_batch(self, read_batch: Callable[[], internals.ScoredBatch]) -> None:
        what = ROLLOUTS if self._evaluated is None else EVALUATIONS
        own: list[Episode | None] = [None]  # every process must take part in the gathering
        with self._faults.catching(what), pausing_gc():
            own = [*self._convert(read_batch())]
        episodes = gather_object(own)
        if any(each is None for each in episodes):  # the rest would be put in the wrong groups
            with self._faults.catching(what):
                raise RollbookError("another process could not convert its share")
        elif self._evaluated is not None:
            self._evaluated += episodes
        elif self._training:
            with self._faults.catching(ROLLOUTS):
                self._log_rollouts(self._training, episodes)

    def _group_size(self) -> int:
        trainer = self._trainer
        size: int = trainer.num_generations
        return size if trainer.model.training else internals.eval_group_size(trainer)

    def _convert(self, batch: internals.ScoredBatch) -> Iterator[Episode]:
        trainer, converter, names = self._trainer, self._converter, list(self._converter.weights)
        environment, has_environments = (
            find_environment(trainer),
            internals.has_environments(trainer),
        )
        held_out = self._held_out if self._evaluated is not None else None
        id_column = held_out.id_column if held_out else self._id_column
        first, size = trainer.accelerator.process_index * len(batch.rows), self._group_size()
        has_advantages = batch.advantages is not None and not held_out
        advantages = float32_values(batch.advantages) if has_advantages else None
        task = None
        for index, row in enumerate(batch.original_rows):
            if index == 0 or (first + index) % size == 0:  # a group repeats one row
                task = task_of(row, id_column, has_environments)
            rollout = ScoredRollout(
                task=task,
                row=batch.rows[index],
                prompt=batch.prompts[index],
                completion=batch.completions[index],
                calls=model_calls(
                    len(batch.prompt_ids[index]),
                    batch.completion_ids[index],
                    batch.masks[index] if batch.masks else None,
                ),
                scores=dict(zip(names, float32_values(batch.rewards[index]), strict=True)),
                extras={name: values[index] for name, values in batch.extras.items()},
                advantage=advantages[index] if advantages else None,
            )
            if environment:
                term = names[trainer.reward_funcs.index(environment)]
                yield converter.with_scores(environment.episodes[index], rollout, in_steps=term)
            else:
                yield converter.episode(rollout)

    def _log_rollouts(self, training: AdaptedTraining, episodes: list[Episode]) -> None:
        split, step, size = EVAL_SPLIT, self._trainer.state.global_step, self._group_size()
        if self._trainer.model.training:  # the update that they feed is not counted yet
            split, step = TRAIN_SPLIT, step + 1
        is_none_zero = internals.trains_on_unscored()
        for index, episode in enumerate(episodes):
            episode.sample = index % size
            self._groups[split, step] += episode.sample == 0
            episode.group = f"{split}-{step}-{self._groups[split, step]}"
            if is_none_zero and episode.total_reward is None:
                episode.total_reward = 0.0
        training.in_background(functools.partial(training.add_rollouts, step, episodes, split))

    def _evaluate(self, step: int) -> None:
        held_out, faults = self._held_out, self._faults
        if held_out is None or step == self._evaluated_step:
            return
        self._evaluated_step = step
        # Separate from the trainer's own checkpoints, which save_total_limit deletes.
        folder, saved = Path(self._trainer.args.output_dir, "evaluated").resolve(), None
        with faults.catching(EVALUATIONS), evaluating(self._trainer):
            if held_out.keep_weights != "none":
                with faults.catching(_WEIGHTS):
                    save_weights(self._trainer, path := folder / f"{self.run_id}-step-{step}")
                    saved = path
            episodes = self._predict(held_out.rows)
            if self._training:
                with faults.catching(EVALUATIONS):
                    self._training.log_checkpoint(step, saved, episodes, held_out.params)
                    if held_out.keep_weights == "best":
                        keep_best_weights(self._training, folder)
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
            if len(episodes) < len(part):
                raise RollbookError("a batch of held-out episodes is missing")
            for episode in episodes[: len(part)]:  # the rest is padding across processes
                episode.sample = samples[episode.task, episode.seed]
                samples[episode.task, episode.seed] += 1
                yield episode


def _checked_rule(trainer: Any, success: str | None) -> SuccessRule | None:
    if success is None:
        return None
    names = list(internals.reward_weights(trainer))
    # Only the worker of an asynchronous trainer knows the rewards of its environments.
    if internals.is_async(trainer) and (not names or internals.has_environments(trainer)):
        return SuccessRule.parse(success) or SuccessRule.check(success, names)
    return SuccessRule.check(success, names)


def _success_inference(trainer: Any) -> SuccessInference | None:
    """None for an environment, which reports success itself."""
    if environment := find_environment(trainer):
        dataset = environment.source.dataset
        return SuccessInference(dataset.grader) if dataset else None
    weights = list(internals.reward_weights(trainer).items())
    may_have_more = internals.is_async(trainer) and internals.has_environments(trainer)
    return SuccessInference(weights[0] if len(weights) == 1 and not may_have_more else None)
