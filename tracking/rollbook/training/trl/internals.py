"""The private parts of TRL's trainers that Rollbook uses, and what differs between versions."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
import trl
from packaging.version import Version

from rollbook.errors import InputError
from rollbook.rollout.rewards.scorer import number_repeats
from rollbook.training.adapter import float32_values, observing

_OLDEST_TRACKED = "0.24"
_OLDEST_BUILT = (
    ("TRL", trl, "1.20"),
    ("Transformers", transformers, "5.24"),
    ("PyTorch", torch, "2.7"),
)
_OLDEST_ASYNC = "1.21"
_FIRST_TO_SKIP_UNSCORED = "1.6"
_NEEDED = (
    *("_calculate_rewards", "_generate", "_generate_and_score_completions", "_metrics", "_logs"),
    *("reward_func_names", "reward_weights"),
)
_NEEDED_IF_ASYNC = ("_trained_groups", "_dropped_groups", "model_version")


class ScoredBatch(NamedTuple):
    """One process's rollouts. Each field has an item for each rollout."""

    original_rows: Sequence[Mapping[str, Any]]
    """As the dataset has them."""
    rows: Sequence[Mapping[str, Any]]
    """With any columns that a rollout function has added."""
    prompts: Sequence[Any]
    completions: Sequence[Any]
    prompt_ids: Sequence[Sequence[int]]
    completion_ids: Sequence[Sequence[int]]
    masks: Sequence[Sequence[int]] | None
    """1 for each of the `completion_ids` that the model generated. None if it generated all."""
    rewards: Any
    """An array with a column for each reward function, NaN where it returned None."""
    extras: Mapping[str, Sequence[Any]]
    """What reward functions passed to `log_extra`, by column."""
    advantages: Any
    """An array, or None for a subclass that does not give one for each rollout."""


def is_async(trainer: Any) -> bool:
    return any(kind.__name__ == "AsyncGRPOTrainer" for kind in type(trainer).__mro__)


def check_trainer(trainer: Any) -> None:
    """Refuse a trainer whose rollouts could not be read once training has begun."""
    name = type(trainer).__name__
    if is_async(trainer):
        _require("TRL", trl, _OLDEST_ASYNC, "tracking an AsyncGRPOTrainer")
        missing = [part for part in _NEEDED_IF_ASYNC if not hasattr(trainer, part)]
        if trainer.rollout_worker and not hasattr(trainer.rollout_worker, "_loop_cls"):
            missing.append("rollout_worker")
    elif isinstance(trainer, type) or not hasattr(trainer, "_calculate_rewards"):
        raise InputError(
            f"a {name} cannot be tracked: give a GRPOTrainer, an RLOOTrainer or an AsyncGRPOTrainer"
        )
    else:
        _require("TRL", trl, _OLDEST_TRACKED, "track")
        missing = [part for part in _NEEDED if not hasattr(trainer, part)]
        if len(inspect.signature(trainer._calculate_rewards).parameters) < 4:
            missing.append("_calculate_rewards")
    if missing:
        raise InputError(
            f"this {name} of TRL {trl.__version__} cannot be tracked, as it has no usable "
            f"{missing[0]}: log with rollbook.start_training instead"
        )


def trains_on_unscored() -> bool:
    """Whether TRL trains on a reward of 0 when every reward function has returned None."""
    return Version(trl.__version__).release < Version(_FIRST_TO_SKIP_UNSCORED).release


def reward_weights(trainer: Any) -> dict[str, float]:
    """Each reward function's weight, by the name of its term."""
    if not is_async(trainer):
        names, weights = trainer.reward_func_names, trainer.reward_weights.float().cpu().numpy()
        return dict(zip(number_repeats(names), float32_values(weights), strict=True))
    from trl.trainer.utils import get_callable_name

    functions = _worker_option(trainer, "reward_funcs") or ()
    return dict.fromkeys(number_repeats([get_callable_name(each) for each in functions]), 1.0)


def reward_functions(trainer: Any) -> dict[str, Any]:
    """Each reward function, by the name of its term."""
    given = _worker_option(trainer, "reward_funcs") if is_async(trainer) else trainer.reward_funcs
    return dict(zip(reward_weights(trainer), given or (), strict=False))


def _worker_option(trainer: Any, name: str) -> Any:
    """An argument of an `AsyncGRPOTrainer`. Only its main process keeps them."""
    worker = getattr(trainer, "rollout_worker", None)
    return worker._loop_kwargs.get(name) if worker else None


def require_recent_versions(purpose: str) -> None:
    """For a trainer that Rollbook builds, or gives a rollout function."""
    for name, package, oldest in _OLDEST_BUILT:
        _require(name, package, oldest, purpose)


def _require(name: str, package: Any, oldest: str, purpose: str) -> None:
    if Version(package.__version__).release < Version(oldest).release:
        raise InputError(
            f"{purpose} needs {name} {oldest} or newer, not {package.__version__}: upgrade it"
        )


def eos_token_ids(trainer: Any) -> Any:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    return getattr(trainer, "eos_token_ids", None) or [tokenizer.eos_token_id]


def has_tools(trainer: Any) -> bool:
    in_worker = _worker_option(trainer, "tools") or _worker_option(trainer, "environment_factory")
    return bool(getattr(trainer, "tools", None) or in_worker)


def has_environments(trainer: Any) -> bool:
    """Whether the trainer has TRL's own `environment_factory`."""
    if _worker_option(trainer, "environment_factory"):
        return True
    return any(getattr(trainer, name, None) for name in ("environment_factories", "environments"))


def eval_group_size(trainer: Any) -> int:
    return int(getattr(trainer, _eval_size_name(trainer)))


@contextmanager
def one_rollout_each(trainer: Any) -> Iterator[None]:
    name, size = _eval_size_name(trainer), eval_group_size(trainer)
    setattr(trainer, name, 1)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"std\(\): degrees of freedom")
            yield
    finally:
        setattr(trainer, name, size)


def _eval_size_name(trainer: Any) -> str:
    return "num_generations_eval" if hasattr(trainer, "num_generations_eval") else "num_generations"


@contextmanager
def reporting_batches(
    trainer: Any, callback: Callable[[Callable[[], ScoredBatch]], None]
) -> Iterator[None]:
    """Call `callback` for each batch that is scored in the block, which no `TrainerCallback` sees.

    It is given a function that reads the batch, so that it can catch any fault in that too.
    """
    seen: dict[str, Any] = {}

    def keep_generated(output: Any, *_: Any, **__: Any) -> None:
        seen["generated"] = output

    def keep_rewards(rewards: Any, *arguments: Any, **options: Any) -> None:
        seen["rewards"], seen["scored"] = rewards, [*arguments, *options.values()]
        seen["extras"] = dict(getattr(trainer, "_pending_extra_logs", {}))  # TRL clears it soon

    def read_batch(original_rows: list[dict[str, Any]], output: Any) -> ScoredBatch:
        rows, prompts, completions, tokens = seen.pop("scored")[:4]
        first = trainer.accelerator.process_index * len(prompts)
        rewards = seen.pop("rewards")[first : first + len(prompts)]  # it has every process's
        prompt_ids, _, third = seen.pop("generated")[:3]
        advantages = output["advantages"].detach().float().cpu().numpy()
        return ScoredBatch(
            original_rows=original_rows,
            rows=rows,
            prompts=prompts,
            completions=completions,
            prompt_ids=prompt_ids,
            completion_ids=tokens,
            masks=third if _are_masks(third) else None,
            rewards=rewards.float().cpu().numpy(),
            extras={k: v for k, v in seen.pop("extras").items() if len(v) == len(rows)},
            advantages=advantages if advantages.shape == (len(rows),) else None,
        )

    def generate_and_report(inputs: Any, *arguments: Any, **options: Any) -> Any:
        original_rows = [dict(row) for row in inputs]
        output = generate_and_score(inputs, *arguments, **options)
        callback(partial(read_batch, original_rows, output))
        return output

    generate_and_score = trainer._generate_and_score_completions
    trainer._generate_and_score_completions = generate_and_report
    try:
        with (
            observing(trainer, "_generate", keep_generated),
            observing(trainer, "_calculate_rewards", keep_rewards),
        ):
            yield
    finally:
        trainer._generate_and_score_completions = generate_and_score


def _are_masks(value: Any) -> bool:
    """`_generate` gives GRPO's tool masks third. RLOO has its completions there, and old versions
    a count."""
    return isinstance(value, list) and all(
        isinstance(mask, list) and (not mask or isinstance(mask[0], int)) for mask in value
    )


def calling_trainer(reward_kwargs: Mapping[str, Any]) -> Any:
    """The trainer that called a reward function, or None. `log_extra` is one of its methods."""
    return getattr(reward_kwargs.get("log_extra"), "__self__", None)


def save_without_pushing(trainer: Any, path: Path) -> None:
    trainer.save_model(str(path), _internal_call=True)


@contextmanager
def discarding_logs(trainer: Any) -> Iterator[None]:
    """Keep what happens in the block out of the trainer's next log entry."""
    pending = trainer._metrics, trainer._logs
    trainer._metrics, trainer._logs = copy.deepcopy(pending)
    try:
        yield
    finally:
        trainer._metrics, trainer._logs = pending
