"""A Rollbook environment as the dataset and the reward of TRL's `GRPOTrainer`."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from datasets import Dataset
from trl.models import unwrap_model_for_generation

from rollbook.errors import InputError, RollbookError
from rollbook.records.episode import Episode, Message
from rollbook.rollout.environment import Mode
from rollbook.rollout.global_random import IsolatedEnvs
from rollbook.rollout.loading import EnvLike, load_env
from rollbook.rollout.loop import EpisodeSpec, opening_messages, run_episode
from rollbook.rollout.policies.base import Policy, Reply, Request
from rollbook.rollout.policies.hf_chat import Chat
from rollbook.rollout.reasoning import strip_reasoning
from rollbook.rollout.settings import RolloutSettings
from rollbook.training.trl.generation import Speaker
from rollbook.training.trl.lockstep import Conversation, play_together


def grpo_inputs(
    env: EnvLike,
    seeds: str | Iterable[int] = "0-999",
    *,
    scenario: str | None = None,
    difficulty: str | None = None,
    mode: Mode | None = None,
    max_steps: int | None = None,
) -> dict[str, Any]:
    """The arguments with which a `GRPOTrainer` trains on an environment's seeds.

    They are `train_dataset`, `reward_funcs` (a list, which may take more) and, in `turns` mode,
    `rollout_func`.
    """
    options = {"scenario": scenario, "difficulty": difficulty, "mode": mode, "max_steps": max_steps}
    return EnvironmentReward(env, seeds, **options).inputs()


class EnvironmentReward:
    """The reward function that plays each rollout as an episode, and keeps the last batch's."""

    __name__ = "environment"

    def __init__(self, env: EnvLike, seeds: str | Iterable[int], **options: Any) -> None:
        self.source = load_env(env)
        if self.source.is_single:
            raise InputError("one environment cannot play a group of rollouts: pass its class")
        with self.source.open() as instance:
            self.settings = RolloutSettings.check(instance, seeds, **options)
            self.facts = self.source.describe(instance, self.settings.scenario)
        self._envs = IsolatedEnvs(self.source)
        self.played: list[Episode] = []
        self._has_worked = False

    def inputs(self) -> dict[str, Any]:
        inputs = {"train_dataset": self.dataset(self.settings.seeds), "reward_funcs": [self]}
        return inputs | ({"rollout_func": self._roll_out} if self.settings.mode == "turns" else {})

    def params(self) -> dict[str, Any]:
        """How episodes are played, for a run's record."""
        return self.settings.model_dump(
            include={"scenario", "difficulty", "mode"}, exclude_none=True
        )

    def dataset(self, seeds: Iterable[int]) -> Any:
        """A row for each seed, with its opening messages and the name of its task."""
        rows, settings = [], self.settings
        with self._envs.open() as env:
            for seed in seeds:
                start = env.reset(seed, settings.scenario, settings.difficulty)
                named = Episode(
                    task=start.task,
                    seed=seed,
                    scenario=start.scenario or settings.scenario,
                    difficulty=start.difficulty or settings.difficulty,
                )
                prompt = opening_messages(env, start.observation, settings.mode)
                if settings.mode == "turns":  # TRL hands a rollout function only the prompts
                    prompt = [message | {"seed": seed} for message in prompt]
                rows.append({"prompt": prompt, "seed": seed, "task_id": named.task})
        return Dataset.from_list(rows)

    def __call__(
        self, completions: Sequence[list[Message]], seed: Sequence[int], **batch: Any
    ) -> list[float | None]:
        if self.settings.mode == "plan":
            replies = _replies(completions, batch)
            with ThreadPoolExecutor(thread_name_prefix="rollbook-episode") as pool:
                self.played = list(pool.map(self._play_plan, seed, replies))
        if not (self._has_worked or any(episode.status != "error" for episode in self.played)):
            raise RollbookError(f"every one of the first rollouts errored: {self.played[0].error}")
        self._has_worked = True
        return [
            None if episode.status == "error" else episode.total_reward for episode in self.played
        ]

    def _spec(self, seed: int) -> EpisodeSpec:
        given = self.settings
        return EpisodeSpec(seed, given.mode, 0, given.scenario, given.difficulty, given.max_steps)

    def _play_plan(self, seed: int, reply: Reply) -> Episode:
        with self._envs.open() as env:
            return run_episode(env, _Said(reply), self._spec(seed))

    def _roll_out(self, prompts: Sequence[list[Message]], trainer: Any) -> dict[str, Any]:
        if trainer.use_vllm:
            raise InputError("turns are sampled from the model in training: set use_vllm=False")
        tokenizer, chat = _tokenizer(trainer), _chat(trainer)
        sampling, specs = trainer.generation_config, [self._spec(p[0]["seed"]) for p in prompts]
        with (
            unwrap_model_for_generation(
                trainer.model_wrapped,
                trainer.accelerator,
                gradient_checkpointing_kwargs=trainer.args.activation_checkpointing_kwargs,
            ) as model,
            torch.no_grad(),
        ):
            window = getattr(model.config.get_text_config(), "max_position_embeddings", math.inf)
            speaker, room = Speaker(model, sampling, chat.ends), window - sampling.max_new_tokens
            played = play_together(self._envs, specs, chat, speaker, room)
        self.played = [episode for episode, _ in played]
        parts = zip(*(_split(talk, tokenizer.eos_token_id) for _, talk in played), strict=True)
        names = ("prompt_ids", "completion_ids", "env_mask")
        return dict(zip(names, map(list, parts), strict=True)) | {"logprobs": None}


class _Said(Policy):
    """Answers with what the trainer has already sampled."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply

    def complete(self, request: Request) -> Reply:
        return self._reply


def _tokenizer(trainer: Any) -> Any:
    return getattr(trainer.processing_class, "tokenizer", trainer.processing_class)


def _chat(trainer: Any) -> Chat:
    options = trainer.chat_template_kwargs
    return Chat(_tokenizer(trainer), trainer.eos_token_ids, "the model", **options)


def _replies(completions: Sequence[list[Message]], batch: dict[str, Any]) -> list[Reply]:
    """TRL's completions, each with what is needed to tell its reasoning from its answer."""
    messages = [completion[-1] for completion in completions]
    replies = [Reply(m.get("content") or "", m.get("reasoning_content")) for m in messages]
    # TRL's text does not show that the chat template opened <think>, and lacks tags that are
    # special tokens. A reward function's only way to the tokenizer is this bound method.
    if (trainer := getattr(batch.get("log_extra"), "__self__", None)) is None:
        return replies
    chat = _chat(trainer)
    for index, completion in enumerate(completions):
        if len(completion) == 1 and replies[index].reasoning is None:
            prompt = chat.encode(chat.prompt(batch["prompts"][index]))
            raw = chat.reply(prompt, batch["completion_ids"][index])
            if raw.starts_in_reasoning or strip_reasoning(raw.completion) != raw.completion:
                replies[index] = Reply(raw.completion, starts_in_reasoning=raw.starts_in_reasoning)
    return replies


def _split(talk: Conversation, filler: int) -> tuple[list[int], list[int], list[int]]:
    """The prompt, the rest, and which of the rest are the model's own."""
    if not talk.tokens:  # it failed before its first turn, and TRL takes no empty row
        return [filler], [filler], [0]
    start = talk.is_own.index(1)
    return talk.tokens[:start], talk.tokens[start:], talk.is_own[start:]
