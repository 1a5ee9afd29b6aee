"""`rollbook train`: a tracked GRPO training on an environment or a dataset, through TRL."""

import os
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollbook.errors import InputError, require_extra, writing_to
from rollbook.publish.local import mlflow_environment
from rollbook.records.run import TRAINING, new_run
from rollbook.rollout.loading import is_given
from rollbook.settings import Home, StrPath
from rollbook.training.settings import TASK_OPTIONS, TrainingTasks, TrainSettings

if TYPE_CHECKING:
    from rollbook.runs.results import RunResult

_SETTINGS_FILE = "rollbook-train.json"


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
