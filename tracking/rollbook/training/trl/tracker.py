"""Tracking TRL's `GRPOTrainer`."""

import functools
import logging
import sys
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list, gather_object
from transformers import TrainerCallback

from rollbook.errors import InputError
from rollbook.records.episode import Episode
from rollbook.records.run import EVAL_SPLIT, TRAIN_SPLIT, TRAINING, Run, new_run
from rollbook.settings import Home, StrPath
from rollbook.training.active import ActiveTraining
from rollbook.training.trl.batch import ScoredBatch, as_episodes
from rollbook.training.trl.held_out import HeldOut, choose_held_out, evaluating
from rollbook.training.trl.run_record import describe_trainer, run_to_resume

_STATE_KEY = "rollbook"

log = logging.getLogger("rollbook")


def track(
    trainer: Any,
    label: str = "grpo",
    *,
    env: str | None = None,
    held_out: Any = None,
    eval_every: int | None = None,
    eval_samples: int = 1,
    params: Mapping[str, Any] | None = None,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> "GrpoTracker":
    """Record what this `GRPOTrainer` does whenever its `train` is called.

    `held_out` is evaluated before training, every `eval_every` steps and at the end, with
    `eval_samples` episodes a task. It is a dataset or, with `grpo_inputs`, seeds: by default the
    hundred after the training's, and none if `[]`. `env` names a dataset for the record.
    """
    if isinstance(trainer, type) or not hasattr(trainer, "_calculate_rewards"):
        raise InputError(f"a {type(trainer).__name__} cannot be tracked: give a GRPOTrainer")
    if any(isinstance(each, GrpoTracker) for each in trainer.callback_handler.callbacks):
        raise InputError("this trainer is tracked already: call track once for each trainer")
    for name, value in (("eval_every", eval_every), ("eval_samples", eval_samples)):
        if value is not None and not (isinstance(value, int) and value > 0):
            raise InputError(f"{name} is {value!r}: give a whole number, from 1")
    if not (isinstance(env, str | None) and isinstance(params, Mapping | None)):
        raise InputError("give env as a name, and params as a dictionary")
    if trainer.state.global_step:
        log.warning(
            "this trainer has trained already, and only a later train() is tracked: "
            "'rollbook import' reads its checkpoints' trainer_state.json"
        )
    tasks = choose_held_out(trainer, held_out, eval_samples)
    if eval_every and tasks is None:
        raise InputError("eval_every needs tasks to evaluate: give held_out")
    run = new_run(label, TRAINING)
    run.env, run.params = env, {"eval_every": eval_every, "eval_samples": eval_samples}
    run.params |= params or {}
    return GrpoTracker(trainer, _Wishes(run, tasks, eval_every, Home.locate(home), mlflow))


@dataclass(frozen=True)
class _Wishes:
    run: Run
    held_out: HeldOut | None
    eval_every: int | None
    home: Home
    mlflow: bool


class GrpoTracker(TrainerCallback):  # type: ignore[misc]
    """Every process scores and gathers its rollouts; only the first one writes."""

    run_id: str | None = None
    """Of the latest training, once it has begun."""

    def __init__(self, trainer: Any, wishes: _Wishes) -> None:
        self._trainer, self._wishes = trainer, wishes
        self._session: ExitStack | None = None
        self._training: ActiveTraining | None = None
        self._evaluated: list[Episode] | None = None
        self._evaluated_step: int | None = None
        self._groups: Counter[tuple[str, int]] = Counter()
        # Transformers' own MLflow callback would make a second run, and fail with its server.
        for callback in list(trainer.callback_handler.callbacks):
            if wishes.mlflow and type(callback).__name__ == "MLflowCallback":
                trainer.remove_callback(callback)
        trainer.add_callback(self)
        # No callback sees a rollout's rewards, or hears of a training that raises.
        trainer._calculate_rewards = functools.partial(self._score, trainer._calculate_rewards)
        trainer.train = functools.partial(self._train, trainer.train)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        assert self._session is not None
        earlier, self.run_id = None, None
        if state.is_world_process_zero:
            run = describe_trainer(self._trainer, self._wishes.run)
            if saved := state.stateful_callbacks.get(_STATE_KEY):
                earlier = run_to_resume(saved["run_id"], run, self._wishes.home)
            run = earlier or run
            step, folder = state.global_step if earlier else None, Path(args.output_dir, "evidence")
            training = ActiveTraining(run, self._wishes.home, step, folder, self._wishes.mlflow)
            self._training, self.run_id = self._session.enter_context(training), run.run_id
        self.run_id, is_resumed = broadcast_object_list([self.run_id, earlier is not None])
        # Saved with every checkpoint, by which a resumed training finds its run.
        state.stateful_callbacks[_STATE_KEY] = {"run_id": self.run_id}
        self._groups.clear()
        self._evaluated_step = None
        if not is_resumed:
            self._evaluate(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Before the trainer saves, so that a checkpoint never lacks its evaluation. The last is
        # here too, since load_best_model_at_end changes the weights before on_train_end.
        every = self._wishes.eval_every
        if control.should_training_stop or (every and state.global_step % every == 0):
            self._evaluate(state.global_step)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_training_stop or state.global_step >= state.max_steps:
            self._evaluate(state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if self._training:
            figures = {
                name: value for name, value in logs.items() if isinstance(value, Real | None)
            }
            self._training.log_metrics(state.global_step, figures)  # type: ignore[arg-type]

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

    def _score(self, calculate: Any, rows: Any, prompts: Any, said: Any, tokens: Any) -> Any:
        rewards, trainer = calculate(rows, prompts, said, tokens), self._trainer
        if self._session is None:
            return rewards
        first = trainer.accelerator.process_index * len(prompts)
        own = rewards[first : first + len(prompts)].cpu().numpy()
        batch = ScoredBatch(rows, prompts, said, tokens, own, trainer._pending_extra_logs)
        episodes = gather_object(as_episodes(trainer, batch))
        if self._evaluated is not None:
            self._evaluated += episodes
        elif self._training:
            self._log_rollouts(self._training, episodes)
        return rewards

    def _log_rollouts(self, training: ActiveTraining, episodes: list[Episode]) -> None:
        trainer = self._trainer
        if trainer.model.training:  # the update that they feed is not counted yet
            split, step, size = TRAIN_SPLIT, trainer.state.global_step + 1, trainer.num_generations
        else:
            split, step, size = EVAL_SPLIT, trainer.state.global_step, trainer.num_generations_eval
        for index, episode in enumerate(episodes):
            episode.sample = index % size
            self._groups[split, step] += episode.sample == 0
            episode.group = f"{split}-{step}-{self._groups[split, step]}"
        training._add(step, episodes, split)  # our own records need no second check

    def _evaluate(self, step: int) -> None:
        held_out = self._wishes.held_out
        if held_out is None or step == self._evaluated_step:
            return
        self._evaluated_step = step
        # Apart from the trainer's own checkpoints, which save_total_limit deletes.
        path = Path(self._trainer.args.output_dir, "evaluated", f"{self.run_id}-step-{step}")
        with evaluating(self._trainer):
            self._trainer.save_model(str(path), _internal_call=True)  # or it is pushed to the hub
            episodes = self._play(held_out.rows)
            if self._training:
                self._training.log_checkpoint(step, path, episodes, held_out.params)
            deque(episodes, maxlen=0)  # the other processes play their share

    def _play(self, rows: Any) -> Iterator[Episode]:
        args = self._trainer.args
        size, samples = args.eval_batch_size * args.world_size, Counter[object]()
        for start in range(0, len(rows), size):
            part = rows.select(range(start, min(start + size, len(rows))))
            played = self._evaluated = list[Episode]()
            try:
                self._trainer.predict(part)
            finally:
                self._evaluated = None
            for episode in played[: len(part)]:  # the rest only filled the processes' batches
                episode.sample = samples[episode.task, episode.seed]
                samples[episode.task, episode.seed] += 1
                yield episode
