"""`rollbook train`: a tracked GRPO training through TRL, validated before a model is loaded."""

import os
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import Field

from rollbook.errors import InputError, require_extra, writing_to
from rollbook.publish.local import mlflow_environment
from rollbook.records.run import TRAINING, checked_tags, new_run
from rollbook.rollout.datasets.dataset import (
    Dataset,
    DatasetOptions,
    hold_out_dataset,
    hold_out_sample,
)
from rollbook.rollout.datasets.environment import DatasetConfig
from rollbook.rollout.environment import Mode
from rollbook.rollout.loading import EnvConfig, is_given
from rollbook.rollout.settings import Options, parse_seeds
from rollbook.settings import Home, StrPath
from rollbook.training.watcher import AlertRules

KeepWeights = Literal["best", "all", "none"]
"""Which evaluated weights stay on disk. `best` keeps the last ones too."""
SCRATCH = "scratch"
TASK_OPTIONS = (
    *("dataset", "eval_dataset", "reward", "weight", "success", "tools", "env_args"),
    *DatasetOptions.model_fields,
)
if TYPE_CHECKING:
    from rollbook.runs.results import RunResult

_SETTINGS_FILE = "rollbook-train.json"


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
    stop_on: list[str] = Field(default_factory=list)
    warm_start: str | None = None
    warm_start_steps: int = Field(default=2400, ge=1)

    @classmethod
    def check(cls, **options: Any) -> Self:
        settings = cls.from_options(options | {"tags": checked_tags(options.get("tags"))})
        AlertRules.check(stop_on=settings.stop_on or None)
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


def train(
    *,
    resume: str | None = None,
    output_dir: StrPath | None = None,
    home: StrPath | None = None,
    mlflow: bool = True,
    **options: Any,
) -> "RunResult":
    """Train a model with GRPO. The arguments are the options of `rollbook train`.

    `dataset`, `eval_dataset`, `reward` and `tools` may also be objects, as for `evaluate`.
    """
    for module in ("torch", "trl"):
        require_extra(module, "train", "rollbook train")
    location = Home.locate(home)
    given = {name: value for name in TASK_OPTIONS if is_given(value := options.pop(name, None))}
    if resume is None:
        if options.get("env") is None and "dataset" not in given:
            raise InputError("--env is required, or else --dataset with --reward")
        if options.get("env") is not None and "dataset" in given:
            raise InputError("give either --env or --dataset")
        settings = TrainSettings.check(**options)
        new_run(settings.label, TRAINING)
        folder = _new_folder(output_dir, location)
    elif any(value not in (None, {}) for value in options.values()) or output_dir:
        raise InputError("--resume uses the training's stored options: leave the others out")
    else:
        settings, folder = _stored(resume, location)
        given = _with_saved(given, settings.task_options)
    tasks = TrainingTasks.load(settings, **given)
    settings = settings.model_copy(update={"task_options": tasks.env.saved})
    # TRL, and the MLflow that it imports, send telemetry unless they are told not to.
    os.environ.update(
        mlflow_environment(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")
    )
    from rollbook.api.runs import show_run
    from rollbook.training.trl.internals import require_recent_versions

    require_recent_versions("rollbook train")
    from rollbook.training.trl.job import GrpoJob

    job = GrpoJob(settings, tasks, folder, location, mlflow)
    with writing_to(folder, "--output-dir"):
        if folder.resolve().is_relative_to(location.path):
            location.create()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _SETTINGS_FILE).write_text(settings.model_dump_json(indent=2))
    return show_run(job.run(is_resumed=resume is not None), home)


def _with_saved(given: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    unsaved = {name for name, value in saved.items() if value is None}
    if given.keys() != unsaved:
        again = f", but give {' and '.join(sorted(unsaved))} again" if unsaved else ""
        raise InputError(
            f"--resume uses the training's stored options: leave the others out{again}"
        )
    return saved | given


def _new_folder(output_dir: StrPath | None, home: Home) -> Path:
    folder = Path(output_dir or home.path / "trainings" / secrets.token_hex(6)).resolve()
    if any(folder.glob("checkpoint-*")):
        raise InputError(
            f"{folder} holds another training's checkpoints: choose another --output-dir, or "
            "continue that training with --resume RUN"
        )
    return folder


def _stored(reference: str, home: Home) -> tuple[TrainSettings, Path]:
    from rollbook.runs.results import named_run
    from rollbook.store.database import Store
    from rollbook.store.runs import find_run

    with Store(home) as store:
        run = named_run(store, reference)
        run = find_run(store, run.parent_run_id or run.run_id)
    folder = Path(run.params.get("output_dir", ""))
    if run.kind != TRAINING or not (folder / _SETTINGS_FILE).is_file():
        raise InputError(
            f"--resume {reference}: 'rollbook train' did not start this run, or its folder is "
            "gone. Resume your own trainer with resume_from_checkpoint, and an evaluation with "
            "'rollbook resume'"
        )
    if run.status in ("running", "finished"):
        raise InputError(f"run {run.run_id} is {run.status}: only a stopped run can be resumed")
    return TrainSettings.model_validate_json((folder / _SETTINGS_FILE).read_text()), folder
