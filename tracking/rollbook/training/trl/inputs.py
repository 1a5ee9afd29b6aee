"""A Rollbook environment as the dataset and the reward of TRL's `GRPOTrainer`."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch
from datasets import Dataset
from trl.models import unwrap_model_for_generation

from rollbook.errors import InputError, RollbookError
from rollbook.records.episode import Episode, Message
from rollbook.records.reasoning import strip_reasoning
from rollbook.rollout.environment import Mode
from rollbook.rollout.loading import EnvLike, load_env
from rollbook.rollout.loop import EpisodeSpec, opening_messages, run_episode, why_unanswered
from rollbook.rollout.policies.base import Policy, Reply, Request
from rollbook.rollout.policies.hf_model import Chat
from rollbook.rollout.settings import RolloutSettings
from rollbook.rollout.workers import IsolatedEnvs
from rollbook.training.trl.generation import TokenSequence, generate_episodes
from rollbook.training.trl.internals import (
    calling_trainer,
    eos_token_ids,
    require_recent_versions,
)


def grpo_inputs(
    env: EnvLike,
    seeds: str | Iterable[int] = "0-999",
    *,
    scenario: str | None = None,
    difficulty: str | None = None,
    mode: Mode | None = None,
    max_steps: int | None = None,
) -> dict[str, Any]:
    """The keyword arguments that make a `GRPOTrainer` train on an environment's seeds.

    They are `train_dataset`, `reward_funcs` (a list that you may extend) and, in `turns` mode,
    `rollout_func`.
    """
    options = {"scenario": scenario, "difficulty": difficulty, "mode": mode, "max_steps": max_steps}
    return EnvironmentReward(env, seeds, **options).inputs()


class EnvironmentReward:
    """The reward function that scores each rollout as an episode, and keeps the last batch's."""

    __name__ = "environment"

    def __init__(self, env: EnvLike, seeds: str | Iterable[int], **options: Any) -> None:
        self.source = load_env(env)
        if self.source.is_single:
            raise InputError(
                "one environment instance cannot run a group of rollouts: pass its class"
            )
        if (config := self.source.dataset) and (
            config.dataset.has_prefills or config.dataset.first_image()
        ):
            raise InputError(
                f"{self.source.name} has images or prefills, which 'rollbook train' cannot give "
                "the model: set up the trainer yourself, and use rollbook.track"
            )
        with self.source.open() as instance:
            self.settings = RolloutSettings.check(instance, seeds, **options)
            if self.source.dataset and not self.source.tools:
                # One completion is the whole episode, so TRL can generate it in its own way.
                self.settings = self.settings.model_copy(update={"mode": "plan"})
            self.run_fields = self.source.describe(instance, self.settings.scenario)
        self._envs = IsolatedEnvs(self.source)
        self.episodes: list[Episode] = []
        self._is_first_batch = True

    def inputs(self) -> dict[str, Any]:
        if self.settings.mode == "turns":
            require_recent_versions("grpo_inputs in turns mode")
        inputs = {"train_dataset": self.dataset(self.settings.seeds), "reward_funcs": [self]}
        return inputs | ({"rollout_func": self._roll_out} if self.settings.mode == "turns" else {})

    def params(self) -> dict[str, Any]:
        """The rollout settings to store with a run."""
        names = {"scenario", "difficulty", "mode"}
        return self.settings.model_dump(include=names, exclude_none=True) | self.source.params()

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
                self.episodes = list(pool.map(self._run_plan, seed, replies))
        if self.source.grader:
            self.episodes = self.source.grader.grade_batch(seed, self.episodes)
        if self._is_first_batch and all(reasons := list(map(why_unanswered, self.episodes))):
            raise RollbookError(f"every rollout of the first batch failed: {reasons[0]}")
        self._is_first_batch = False
        return [None if each.status == "error" else each.total_reward for each in self.episodes]

    def _spec(self, seed: int) -> EpisodeSpec:
        return replace(self.settings.spec(seed), is_graded_later=True)

    def _run_plan(self, seed: int, reply: Reply) -> Episode:
        with self._envs.open() as env:
            return run_episode(env, _FixedReply(reply), self._spec(seed))

    def _roll_out(self, prompts: Sequence[list[Message]], trainer: Any) -> dict[str, Any]:
        if trainer.use_vllm:
            raise InputError("multi-turn rollouts do not support vLLM: set use_vllm=False")
        specs = [self._spec(prompt[0]["seed"]) for prompt in prompts]
        with (
            unwrap_model_for_generation(
                trainer.model_wrapped,
                trainer.accelerator,
                gradient_checkpointing_kwargs=trainer.args.activation_checkpointing_kwargs,
            ) as model,
            torch.no_grad(),
        ):
            chat = _chat(trainer)
            rollouts = generate_episodes(self._envs, specs, chat, model, trainer.generation_config)
        self.episodes = [episode for episode, _ in rollouts]
        rows = [_split(tokens, chat.tokenizer.eos_token_id) for _, tokens in rollouts]
        prompt_ids, completion_ids, mask = map(list, zip(*rows, strict=True))
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": completion_ids,
            "env_mask": mask,
            "logprobs": None,
        }


def find_environment(trainer: Any) -> EnvironmentReward | None:
    functions = getattr(trainer, "reward_funcs", ())
    return next((each for each in functions if isinstance(each, EnvironmentReward)), None)


class _FixedReply(Policy):
    """Answers with what the trainer has already sampled."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply

    def complete(self, request: Request) -> Reply:
        return self._reply


def _chat(trainer: Any) -> Chat:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    return Chat(tokenizer, eos_token_ids(trainer), "the model", **trainer.chat_template_kwargs)


def _replies(completions: Sequence[list[Message]], batch: dict[str, Any]) -> list[Reply]:
    """TRL's completions, with what is needed to separate reasoning from answer."""
    messages = [completion[-1] for completion in completions]
    replies = [Reply(m.get("content") or "", m.get("reasoning_content")) for m in messages]
    # TRL's text does not show that the chat template opened <think>, and lacks tags that are
    # special tokens, so the tokens are decoded again.
    if (trainer := calling_trainer(batch)) is None:
        return replies
    chat = _chat(trainer)
    for index, completion in enumerate(completions):
        if len(completion) == 1 and replies[index].reasoning is None:
            prompt = chat.encode(chat.prompt(batch["prompts"][index]))
            raw = chat.reply(prompt, batch["completion_ids"][index])
            if raw.starts_in_reasoning or strip_reasoning(raw.completion) != raw.completion:
                replies[index] = Reply(raw.completion, starts_in_reasoning=raw.starts_in_reasoning)
    return replies


def _split(conversation: TokenSequence, filler: int) -> tuple[list[int], list[int], list[int]]:
    """The first prompt, the remaining tokens, and their loss mask."""
    if not conversation.tokens:  # it failed before its first turn, and TRL takes no empty row
        return [filler], [filler], [0]
    start = conversation.mask.index(1)
    return conversation.tokens[:start], conversation.tokens[start:], conversation.mask[start:]
