"""The settings and the tasks of `rollbook train`, validated before a model is loaded."""

import os
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from pydantic import Field

from rollbook.errors import InputError
from rollbook.records.tags import checked_tags
from rollbook.rollout.datasets.dataset import (
    Dataset,
    DatasetOptions,
    hold_out_dataset,
    hold_out_sample,
)
from rollbook.rollout.datasets.environment import DatasetConfig
from rollbook.rollout.environment import Mode
from rollbook.rollout.loading import EnvConfig
from rollbook.rollout.settings import Options, parse_seeds

KeepWeights = Literal["best", "all", "none"]
"""Which evaluated weights stay on disk. `best` keeps the last ones too."""
SCRATCH = "scratch"
TASK_OPTIONS = (
    *("dataset", "eval_dataset", "reward", "weight", "success", "tools", "env_args"),
    *DatasetOptions.model_fields,
)


class TrainSettings(Options):
    env: str | None = None
    task_options: dict[str, Any] = Field(default_factory=dict)
    """The dataset, rewards, tools and the like, as `EnvConfig.saved`."""
    model: str
    label: str = "grpo"
    tags: dict[str, str] = Field(default_factory=dict)
    scenario: str | None = None
    difficulty: str | None = None
    mode: Mode | None = None
    max_steps: int | None = None
    seeds: str = "0-999"
    steps: int = Field(default=100, ge=1)
    group_size: int = Field(default=8, ge=2)
    groups: int = Field(default=4, ge=1)
    learning_rate: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    temperature: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    max_tokens: int = Field(default=256, ge=1)
    seed: int = Field(default=0, ge=0, lt=2**32)
    grpo: dict[str, Any] = Field(default_factory=dict)
    eval_seeds: str | None = None
    eval_every: int | None = Field(default=None, ge=1)
    eval_samples: int = Field(default=1, ge=1)
    keep_weights: KeepWeights = "best"
    warm_start: str | None = None
    warm_start_steps: int = Field(default=2400, ge=1)

    @classmethod
    def check(cls, **options: Any) -> Self:
        settings = cls.from_options(options | {"tags": checked_tags(options.get("tags"))})
        if settings.model == SCRATCH and not settings.warm_start:
            raise InputError("--model scratch is untrained: give --warm-start POLICY to imitate")
        return settings


@dataclass(frozen=True)
class TrainingTasks:
    """What to train on and to hold out: an environment's seeds, or a dataset's rows."""

    env: EnvConfig
    seeds: str | list[int]
    held_out: list[int] | None
    """None for the seeds that follow the training's."""

    @classmethod
    def load(cls, settings: TrainSettings, eval_dataset: Any = None, **options: Any) -> Self:
        env = EnvConfig.from_options(settings.env, **options)
        if not isinstance(config := env.env, DatasetConfig):
            if eval_dataset is not None:
                raise InputError("--eval-dataset is for a dataset: use --eval-seeds with --env")
            return cls(env, settings.seeds, _eval_seeds(settings.eval_seeds))
        if settings.eval_seeds or settings.seeds != TrainSettings.model_fields["seeds"].default:
            raise InputError("a dataset has no seeds: use --limit and --eval-dataset")
        if eval_dataset is None:
            dataset, held_out = hold_out_sample(config.dataset)
        else:
            columns = config.dataset.options.model_copy(update={"limit": None})
            evaluation = Dataset.read(eval_dataset, columns)
            dataset, held_out = hold_out_dataset(config.dataset, evaluation)
            is_named = isinstance(eval_dataset, str | os.PathLike)
            env.saved["eval_dataset"] = os.fspath(eval_dataset) if is_named else None
        return cls(replace(env, env=replace(config, dataset=dataset)), dataset.seeds, held_out)


def _eval_seeds(given: str | None) -> list[int] | None:
    try:
        return parse_seeds(given) if given else None
    except InputError as error:
        raise InputError(str(error).replace("--seeds", "--eval-seeds")) from None
