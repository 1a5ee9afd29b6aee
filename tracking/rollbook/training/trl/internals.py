"""Every use of a private part of `GRPOTrainer`, and all that differs between TRL's versions."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any, NamedTuple

import trl
from packaging.version import Version

from rollbook.errors import InputError

OLDEST_TRACKED = "0.24"
OLDEST_BUILT = "1.20"
"""For a trainer that Rollbook builds, or gives a rollout function."""
_NEEDED = ("_generate", "_metrics", "_logs", "reward_func_names", "reward_weights")


class ScoredBatch(NamedTuple):
    """One process's rollouts. Each field has an item for each rollout."""

    rows: Sequence[Mapping[str, Any]]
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


def check_trainer(trainer: Any) -> None:
    """Refuse now what could not be followed once training has begun."""
    name = type(trainer).__name__
    if isinstance(trainer, type) or not hasattr(trainer, "_calculate_rewards"):
        raise InputError(f"a {name} cannot be tracked: give a GRPOTrainer")
    require_trl(OLDEST_TRACKED, "track")
    missing = [part for part in _NEEDED if not hasattr(trainer, part)]
    if missing or len(inspect.signature(trainer._calculate_rewards).parameters) < 4:
        raise InputError(
            f"this {name} of TRL {trl.__version__} cannot be tracked, as it has no usable "
            f"{(missing or ['_calculate_rewards'])[0]}: log with rollbook.start_training instead"
        )


def require_trl(oldest: str, purpose: str) -> None:
    if Version(trl.__version__).release < Version(oldest).release:
        raise InputError(
            f"{purpose} needs TRL {oldest} or newer, not {trl.__version__}: upgrade it"
        )


def eos_token_ids(trainer: Any) -> Any:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    return getattr(trainer, "eos_token_ids", None) or [tokenizer.eos_token_id]


def has_tools(trainer: Any) -> bool:
    return bool(getattr(trainer, "tools", None))


def has_environments(trainer: Any) -> bool:
    """Those of TRL's own `environment_factory`."""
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


def on_scored_batch(trainer: Any, callback: Callable[[Callable[[], ScoredBatch]], None]) -> None:
    """No `TrainerCallback` event sees the rewards of single rollouts. The callback is given a
    function that reads the batch, so that it can catch any fault in that too."""
    generate, calculate = trainer._generate, trainer._calculate_rewards
    generated: list[Any] = []

    @wraps(generate)
    def generate_and_keep(*arguments: Any, **options: Any) -> Any:
        output = generate(*arguments, **options)
        generated[:] = [output]
        return output

    def read_batch(given: Sequence[Any], rewards: Any) -> ScoredBatch:
        rows, prompts, completions, tokens = given[:4]
        first = trainer.accelerator.process_index * len(prompts)
        own = rewards[first : first + len(prompts)].float().cpu().numpy()
        prompt_ids, _, third = generated[0][:3]
        masks = third if isinstance(third, list) else None  # a count, before TRL had tools
        extras = getattr(trainer, "_pending_extra_logs", {})
        return ScoredBatch(rows, prompts, completions, prompt_ids, tokens, masks, own, extras)

    @wraps(calculate)
    def calculate_and_report(*arguments: Any, **options: Any) -> Any:
        rewards = calculate(*arguments, **options)  # of all processes
        callback(partial(read_batch, [*arguments, *options.values()], rewards))
        return rewards

    trainer._generate, trainer._calculate_rewards = generate_and_keep, calculate_and_report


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
