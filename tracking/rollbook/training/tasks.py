"""What `rollbook train` trains on and holds out: an environment's seeds, or a dataset's rows."""

import os
from dataclasses import dataclass, replace
from typing import Any, Self

from rollbook.errors import InputError
from rollbook.rollout.datasets.dataset import (
    Dataset,
    DatasetOptions,
    hold_out_dataset,
    hold_out_sample,
)
from rollbook.rollout.datasets.environment import DatasetConfig
from rollbook.rollout.loading import EnvConfig
from rollbook.rollout.settings import parse_seeds
from rollbook.training.settings import TrainSettings

TASK_OPTIONS = (
    *("dataset", "eval_dataset", "reward", "weight", "success", "tools", "env_args"),
    *DatasetOptions.model_fields,
)


@dataclass(frozen=True)
class TrainingTasks:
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
