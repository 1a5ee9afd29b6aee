"""Single episodes and prompts, with nothing stored."""

from collections.abc import Callable, Sequence
from typing import Any

from rollbook.errors import RollbookError
from rollbook.records.episode import Episode, Message
from rollbook.records.masking import mask_secrets
from rollbook.records.run import now
from rollbook.redaction import secrets_in_environment
from rollbook.rollout.datasets.dataset import Dataset, DatasetOptions
from rollbook.rollout.environment import Mode
from rollbook.rollout.loading import EnvLike, load_env
from rollbook.rollout.loop import opening_messages, run_episode
from rollbook.rollout.policies.base import ToolSchema, flat_prompt
from rollbook.rollout.policies.function import FunctionPolicy
from rollbook.rollout.settings import RolloutSettings
from rollbook.rollout.user_code import describe_failure


class _TemplatedPolicy(FunctionPolicy):
    def __init__(
        self, function: Callable[..., str], prompt_fn: Callable[[list[Message]], str]
    ) -> None:
        super().__init__(function, "generate_fn")
        self._prompt_fn = prompt_fn

    def format_prompt(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> str:
        return self._prompt_fn([dict(message) for message in messages])


def collect_episode(
    *,
    env: EnvLike,
    seed: int,
    generate_fn: Callable[[str, Any], str],
    prompt_fn: Callable[[list[Message]], str] = flat_prompt,
    config: Any = None,
    scenario: str | None = None,
    difficulty: str | None = None,
    max_steps: int | None = None,
    mode: Mode | None = None,
) -> Episode:
    """Run one episode and return it, without storing it.

    `prompt_fn(messages)` makes the prompt string, as a tokenizer's chat template does, and
    `generate_fn(prompt, config)` returns the completion. If either of them or the environment
    raises, the episode has the status `error` and keeps its steps so far.
    """
    policy = _TemplatedPolicy(lambda prompt: generate_fn(prompt, config), prompt_fn)
    with load_env(env).open() as instance:
        settings = RolloutSettings.check(
            instance, seed, scenario=scenario, difficulty=difficulty, max_steps=max_steps, mode=mode
        )
        episode = run_episode(instance, policy, next(settings.specs()))
    return mask_secrets(episode, secrets_in_environment())


def dataset_prompt(dataset: str, row: int, **options: Any) -> dict[str, Any]:
    """What the model would be sent for one row, counted from 0."""
    read = Dataset.read(dataset, DatasetOptions.from_options(options))
    problem = read.problem(row)
    messages = read.reward_input(problem).prompt
    return {"task": problem.task, "messages": messages, "prompt": flat_prompt(messages)}


def first_prompt(env: EnvLike, seed: int, **options: Any) -> dict[str, Any]:
    """What the model would be shown at the start of an episode: the file of `rollbook prompt`."""
    with load_env(env).open() as instance:
        settings = RolloutSettings.check(instance, seed, **options)
        try:
            observation = instance.reset(seed, settings.scenario, settings.difficulty).observation
            messages = opening_messages(instance, observation, settings.mode)
        except RollbookError:
            raise
        except Exception as error:
            reason = describe_failure(error)
            raise RollbookError(f"the environment could not be reset ({reason})") from error
        state = observation if isinstance(observation, dict) else {}
        return {
            "created_at_utc": now().isoformat(timespec="seconds"),
            "seed": seed,
            "messages": messages,
            "prompt": flat_prompt(messages),
            "target_spec": instance.goal,
            "budget_remaining": state.get("budget_remaining"),
            "diagnostics_text": messages[-1]["content"],
        }
