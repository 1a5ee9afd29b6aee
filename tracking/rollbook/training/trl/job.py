"""The `GRPOTrainer` that `rollbook train` builds."""

import dataclasses
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint
from trl import GRPOConfig, GRPOTrainer

from rollbook.errors import InputError, RollbookError, first_line
from rollbook.records.episode import Episode
from rollbook.records.run import new_run
from rollbook.rollout.loading import load_policy
from rollbook.rollout.policies.hf_chat import Chat
from rollbook.rollout.policies.hf_checkpoint import load_checkpoint
from rollbook.rollout.seeds import parse_seeds
from rollbook.runs.rollouts import record_rollouts
from rollbook.settings import Home
from rollbook.training.settings import SCRATCH, TrainSettings
from rollbook.training.trl.inputs import EnvironmentReward
from rollbook.training.trl.progress_bar import ProgressBar
from rollbook.training.trl.scratch import new_model
from rollbook.training.trl.tracker import track
from rollbook.training.trl.warm_start import as_conversation, imitate

_RATE, _SCRATCH_RATE = 1e-6, 3e-4
_SAVE_EVERY = 10
# What `flat_prompt` writes, with the end of each answer marked.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:"
    "{{ '\n' + message.content if message.role != 'assistant' else message.content + eos_token }}"
    "{{ '\n\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)


class GrpoJob:
    """Whatever can be refused is refused as this is made, before anything is written."""

    def __init__(self, settings: TrainSettings, folder: Path, home: Home, mlflow: bool) -> None:
        self._settings, self._folder, self._home, self._mlflow = settings, folder, home, mlflow
        self._config = _config(settings, folder)
        playing = settings.model_dump(include={"scenario", "difficulty", "mode", "max_steps"})
        self._environment = EnvironmentReward(settings.env, settings.seeds, **playing)
        try:
            self._eval_seeds = settings.eval_seeds and parse_seeds(settings.eval_seeds)
        except InputError as error:
            raise InputError(str(error).replace("--seeds", "--eval-seeds")) from None

    def run(self, is_resumed: bool) -> str:
        """Train, and return the run's id."""
        settings, start = self._settings, self._settings.model
        checkpoint = get_last_checkpoint(self._folder) if is_resumed else None
        if is_resumed and not checkpoint:
            raise InputError("--resume: it stopped before it saved a checkpoint, so train anew")
        if not sys.stderr.isatty():
            transformers.utils.logging.disable_progress_bar()
        if settings.warm_start:
            start = str(self._folder / "warm-start")
            if not is_resumed:
                self._warm_up(settings.warm_start, start)
        trainer = self.trainer(start)
        tracker = track(
            trainer,
            settings.label,
            held_out=self._eval_seeds,
            eval_every=settings.eval_every,
            eval_samples=settings.eval_samples,
            params=settings.model_dump(include={"model", "warm_start"})
            | ({"warm_start_steps": settings.warm_start_steps} if settings.warm_start else {}),
            home=self._home.path,
            mlflow=self._mlflow,
        )
        trainer.train(resume_from_checkpoint=checkpoint)
        return str(tracker.run_id)

    def trainer(self, start: str) -> Any:
        model, tokenizer = _load(start)
        trainer = GRPOTrainer(
            model, args=self._config, processing_class=tokenizer, **self._environment.inputs()
        )
        for printer in (transformers.ProgressCallback, transformers.PrinterCallback):
            trainer.remove_callback(printer)
        trainer.add_callback(ProgressBar)
        return trainer

    def _warm_up(self, teacher: str, path: str) -> None:
        settings, is_new = self._settings, self._settings.model == SCRATCH
        transformers.set_seed(settings.seed)
        loaded = None if is_new else _load(settings.model)
        episodes = self._demonstrations(teacher)
        model, tokenizer = loaded or new_model(episodes)
        chat = Chat(tokenizer, [tokenizer.eos_token_id], f"--model {settings.model}")
        examples = [as_conversation(episode, chat) for episode in episodes]
        imitate(model.to(self._config.device), examples, settings.warm_start_steps, is_new)
        model.save_pretrained(path)
        tokenizer.save_pretrained(path)

    def _demonstrations(self, teacher: str) -> list[Episode]:
        """One on each training seed, kept as a run of their own."""
        source, playing = self._environment.source, self._environment.settings
        with source.open() as env:
            try:
                policy = load_policy(teacher, env, playing)
            except InputError as error:
                raise InputError(str(error).replace("--policy", "--warm-start")) from None
        run = new_run(f"{self._settings.label}-teacher", "demonstrations")
        with closing(policy):
            result = record_rollouts(run, source, policy, playing, self._home, mlflow=self._mlflow)
        if episodes := [episode for episode in result.episodes() if episode.status != "error"]:
            return episodes
        raise RollbookError(
            f"every episode of --warm-start {teacher} errored: see 'rollbook show {run.run_id}'"
        )


def _load(name: str) -> tuple[Any, Any]:
    model, tokenizer = load_checkpoint(name, f"--model {name}")
    if hasattr(model, "peft_config"):
        raise InputError(f"--model {name} is an adapter: merge it, or use your own GRPOTrainer")
    tokenizer.chat_template = tokenizer.chat_template or _PLAIN_TEMPLATE
    return model.float(), tokenizer  # a small update is lost in half precision


def _config(settings: TrainSettings, folder: Path) -> Any:
    has_gpu = torch.accelerator.is_available()
    rate = settings.learning_rate or (_SCRATCH_RATE if settings.model == SCRATCH else _RATE)
    chosen = {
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
        return GRPOConfig(output_dir=str(folder), **chosen | settings.grpo)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"TRL refuses these settings ({first_line(error)}): change --grpo"
        ) from None
