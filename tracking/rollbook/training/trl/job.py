"""The `GRPOTrainer` that `rollbook train` builds, and its supervised warm start."""

import dataclasses
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from tqdm import tqdm
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.trainer_utils import get_last_checkpoint
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from rollbook.errors import InputError, RollbookError, first_line
from rollbook.records.episode import Episode
from rollbook.records.run import new_run
from rollbook.rollout.loading import load_policy
from rollbook.rollout.policies.hf_model import Chat, load_checkpoint
from rollbook.runs.rollouts import record_rollouts
from rollbook.settings import Home
from rollbook.training.adapter import generated_spans
from rollbook.training.command import SCRATCH, TrainingTasks, TrainSettings
from rollbook.training.trl.generation import TokenSequence
from rollbook.training.trl.inputs import EnvironmentReward
from rollbook.training.trl.tracker import track

_RATE, _SCRATCH_RATE = 1e-6, 3e-4
_SAVE_EVERY = 10
_PROGRESS_LINES = 20
# What `flat_prompt` writes, with the end of each answer marked.
_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:"
    "{{ '\n' + message.content if message.role != 'assistant' else message.content + eos_token }}"
    "{{ '\n\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_IGNORED = -100
_RATE, _SCRATCH_RATE = 2e-5, 3e-3
_EPISODES_PER_STEP = 2
# An untrained model learns much faster from short excerpts that end in an answer. Longer ones then
# teach it to ignore irrelevant context. Each pair is a fraction of the training, and the excerpt
# lengths that are used up to that point. None stands for a whole episode.
_CURRICULUM = ((0.4, (64,)), (0.7, (64, 128, 256)), (0.9, (256, None)), (1.0, (None,)))
_TOKENS_PER_STEP = 1024
_MIN_CONTEXT_TOKENS = 24
_END = "<end>"
_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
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
            stop_on=settings.stop_on or None,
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


def sft_trainer(
    model: Any, chat: Chat, episodes: Sequence[Episode], is_new: bool, **config: Any
) -> Any:
    """A trainer that teaches the model these episodes' completions. `config` is for `SFTConfig`."""
    examples = [_tokenize(episode, chat) for episode in episodes]
    draw_excerpts, pad = _excerpt_sampler(examples), DataCollatorForLanguageModeling(0)
    args = SFTConfig(
        learning_rate=_SCRATCH_RATE if is_new else _RATE,
        lr_scheduler_type="cosine",
        warmup_steps=config["max_steps"] // 30,
        adam_beta2=0.98,
        save_strategy="no",
        report_to="none",
        bf16=False,
        activation_checkpointing=False,
        # The curriculum varies the batch size, so a row is a step and the collator draws its batch.
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        dataset_kwargs={"skip_prepare_dataset": True},
        **config,
    )

    def draw_batch(rows: list[dict[str, int]]) -> Any:
        progress = rows[0]["step"] / args.max_steps
        lengths = next(lengths for until, lengths in _CURRICULUM if progress < until)
        length = random.choice(lengths) if is_new else None
        batch = draw_excerpts(length) if length else random.choices(examples, k=_EPISODES_PER_STEP)
        return pad([{"input_ids": each.tokens, "labels": _labels(each)} for each in batch])

    steps = Dataset.from_dict({"step": range(args.max_steps)})
    return SFTTrainer(model, args, draw_batch, steps, processing_class=chat.tokenizer)


def _tokenize(episode: Episode, chat: Chat) -> TokenSequence:
    conversation = TokenSequence()
    for turn in episode.turns:
        context = conversation.context(chat, turn.messages)
        conversation.add_turn(context, chat.encode_answer(turn.completion or ""))
    return conversation


def _labels(example: TokenSequence) -> list[int]:
    pairs = zip(example.tokens, example.mask, strict=True)
    return [token if is_trained else _IGNORED for token, is_trained in pairs]


def _excerpt_sampler(examples: Sequence[TokenSequence]) -> Callable[[int], list[TokenSequence]]:
    """A function that draws a batch of excerpts. It favours rare answers, which are harder."""
    answers = [(whole, span) for whole in examples for span in generated_spans(whole.mask)]
    texts = [tuple(whole.tokens[span]) for whole, span in answers]
    counts = Counter(texts)
    weights = list(accumulate(counts[text] ** -0.5 for text in texts))

    def draw(length: int) -> list[TokenSequence]:
        batch = []
        for whole, span in random.choices(
            answers, cum_weights=weights, k=_TOKENS_PER_STEP // length
        ):
            start = max(0, min(span.stop - length, span.start - _MIN_CONTEXT_TOKENS))
            lead = min(start, _MIN_CONTEXT_TOKENS)  # an answer there would lack its question
            mask = [0] * lead + whole.mask[start + lead : span.stop]
            batch.append(TokenSequence(whole.tokens[start : span.stop], mask))
        return batch

    return draw


def new_model(episodes: Sequence[Episode]) -> tuple[Any, Any]:
    """A Llama small enough for a laptop, with a tokenizer trained on these episodes."""
    tokenizer = _train_tokenizer(
        text
        for last in (episode.turns[-1] for episode in episodes)
        for text in (*(message["content"] for message in last.messages), last.completion or "")
    )
    config = LlamaConfig(
        hidden_size=96,
        intermediate_size=192,
        num_hidden_layers=3,
        num_attention_heads=4,
        vocab_size=len(tokenizer),
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=None,
    )
    return LlamaForCausalLM(config), tokenizer


def _train_tokenizer(texts: Iterator[str]) -> Any:
    """Common phrases become one token each, which keeps episodes short. Digits stay separate, so
    that a number can be copied."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\d"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=[_END, "<system>", "<user>", "<assistant>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=_END, pad_token=_END, chat_template=_TEMPLATE
    )
