"""The `GRPOTrainer` that `rollbook train` builds."""

import dataclasses
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from tqdm import tqdm
from transformers.trainer_utils import get_last_checkpoint
from trl import GRPOConfig, GRPOTrainer

from rollbook.errors import InputError, RollbookError, first_line
from rollbook.records.episode import Episode
from rollbook.records.run import new_run
from rollbook.rollout.loading import load_policy
from rollbook.rollout.policies.hf_model import Chat, load_checkpoint
from rollbook.runs.rollouts import record_rollouts
from rollbook.settings import Home
from rollbook.training.settings import SCRATCH, TrainingTasks, TrainSettings
from rollbook.training.trl.inputs import EnvironmentReward
from rollbook.training.trl.tracker import track
from rollbook.training.trl.warm_start import new_model, sft_trainer

_RATE, _SCRATCH_RATE = 1e-6, 3e-4
_SAVE_EVERY = 10
_PROGRESS_LINES = 20
# What `flat_prompt` writes, with the end of each answer marked.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:"
    "{{ '\n' + message.content if message.role != 'assistant' else message.content + eos_token }}"
    "{{ '\n\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


class GrpoJob:
    """One `rollbook train`. Its constructor validates the settings before any file is written."""

    def __init__(
        self, settings: TrainSettings, tasks: TrainingTasks, folder: Path, home: Home, mlflow: bool
    ) -> None:
        self._settings, self._folder, self._home, self._mlflow = settings, folder, home, mlflow
        self._use_cpu = _config(settings, folder).use_cpu
        options = settings.model_dump(include={"scenario", "difficulty", "mode", "max_steps"})
        self._environment = EnvironmentReward(tasks.env, tasks.seeds, **options)
        self._environment.params()  # which may refuse a reward
        self._eval_seeds = tasks.held_out

    def run(self, is_resumed: bool) -> str:
        """Train, and return the run's id."""
        settings, start = self._settings, self._settings.model
        checkpoint = get_last_checkpoint(self._folder) if is_resumed else None
        if is_resumed and not checkpoint:
            raise InputError("--resume: the run saved no checkpoint; start a new training")
        if not sys.stderr.isatty():
            transformers.utils.logging.disable_progress_bar()
        if settings.warm_start:
            start = str(self._folder / "warm-start")
            if not is_resumed:
                self._warm_start(settings.warm_start, start)
        trainer = self.trainer(start)
        tracker = track(
            trainer,
            settings.label,
            tags=settings.tags,
            held_out=self._eval_seeds,
            eval_every=settings.eval_every,
            eval_samples=settings.eval_samples,
            keep_weights=settings.keep_weights,
            params=settings.model_dump(include={"model", "warm_start"})
            | ({"warm_start_steps": settings.warm_start_steps} if settings.warm_start else {}),
            home=self._home.path,
            mlflow=self._mlflow,
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        return str(tracker.run_id)

    def trainer(self, start: str) -> Any:
        model, tokenizer = _load(start)
        # A new config resets Accelerate's global state, which the warm start has set.
        config, inputs = _config(self._settings, self._folder), self._environment.inputs()
        return _with_progress(GRPOTrainer(model, args=config, processing_class=tokenizer, **inputs))

    def _warm_start(self, teacher: str, path: str) -> None:
        settings, is_new = self._settings, self._settings.model == SCRATCH
        transformers.set_seed(settings.seed)
        loaded = None if is_new else _load(settings.model)
        episodes = self._demonstrations(teacher)
        model, tokenizer = loaded or new_model(episodes)
        chat = Chat(tokenizer, [tokenizer.eos_token_id], f"--model {settings.model}")
        config = {"output_dir": path, "max_steps": settings.warm_start_steps, "seed": settings.seed}
        trainer = sft_trainer(model, chat, episodes, is_new, use_cpu=self._use_cpu, **config)
        _with_progress(trainer, "warm start").train()
        model.save_pretrained(path)
        tokenizer.save_pretrained(path)

    def _demonstrations(self, teacher: str) -> list[Episode]:
        """One episode for each training seed, stored as a separate run."""
        source, options = self._environment.source, self._environment.settings
        with source.open() as env, _renaming_option("--policy", "--warm-start"):
            policy = load_policy(teacher, env, options)
        run = new_run(f"{self._settings.label}-teacher", "demonstrations")
        with closing(policy):
            result = record_rollouts(run, source, policy, options, self._home, mlflow=self._mlflow)
        if episodes := [episode for episode in result.episodes() if episode.status != "error"]:
            return episodes
        raise RollbookError(
            f"every episode of --warm-start {teacher} failed: see 'rollbook show {run.run_id}'"
        )


class _Progress(transformers.TrainerCallback):  # type: ignore[misc]
    """One bar on stderr or, if that is no terminal, a few lines with the reward."""

    def __init__(self, title: str) -> None:
        self._title = title

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        total, initial = state.max_steps, state.global_step
        self._bar = tqdm(desc=self._title, total=total, initial=initial, leave=False, disable=None)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if logs.get("reward") is None:
            return
        step, total, reward = state.global_step, state.max_steps, f"reward {logs['reward']:.3f}"
        self._bar.set_postfix_str(reward)
        if self._bar.disable and step % max(total // _PROGRESS_LINES, 1) == 0:
            print(f"step {step} of {total}: {reward}", file=sys.stderr)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.close()


def _with_progress(trainer: Any, title: str = "GRPO") -> Any:
    for printer in (transformers.ProgressCallback, transformers.PrinterCallback):
        trainer.remove_callback(printer)
    trainer.add_callback(_Progress(title))
    return trainer


@contextmanager
def _renaming_option(usual: str, actual: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(str(error).replace(usual, actual)) from None


def _load(name: str) -> tuple[Any, Any]:
    model, tokenizer = load_checkpoint(name, f"--model {name}")
    if hasattr(model, "peft_config"):
        raise InputError(f"--model {name} is an adapter: merge it, or use your own GRPOTrainer")
    tokenizer.chat_template = tokenizer.chat_template or _PLAIN_TEMPLATE
    return model.float(), tokenizer  # a small update is lost in half precision


def _config(settings: TrainSettings, folder: Path) -> Any:
    has_gpu = torch.accelerator.is_available()
    rate = settings.learning_rate or (_SCRATCH_RATE if settings.model == SCRATCH else _RATE)
    defaults = {
        "max_steps": settings.steps,
        "num_generations": settings.group_size,
        "per_device_train_batch_size": settings.group_size,
        "gradient_accumulation_steps": settings.groups,
        "per_device_eval_batch_size": settings.group_size * settings.groups,
        "learning_rate": rate,
        "temperature": settings.temperature,
        "max_completion_length": settings.max_tokens,
        "seed": settings.seed,
        "logging_steps": 1,
        "save_steps": _SAVE_EVERY,
        "save_total_limit": 2,
        "report_to": "none",
        "use_cpu": not has_gpu,
        "bf16": has_gpu and transformers.utils.is_torch_bf16_gpu_available(),
        "activation_checkpointing": has_gpu,
    }
    known = {field.name for field in dataclasses.fields(GRPOConfig)} - {"output_dir"}
    if unknown := sorted(settings.grpo.keys() - known):
        raise InputError(f"--grpo {unknown[0]} cannot be set: name a field of TRL's GRPOConfig")
    try:
        return GRPOConfig(output_dir=str(folder), **defaults | settings.grpo)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"TRL rejected these settings ({first_line(error)}): change --grpo"
        ) from None
