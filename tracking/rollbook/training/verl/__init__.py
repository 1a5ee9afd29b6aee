"""The plugin that verl loads through its `verl.plugins` entry point, in every one of its processes.

verl's list of loggers is closed, and it has no hook for rollouts. So this module patches its
`Tracking` and the `fit` of its two trainers, each when verl imports it. The patches do nothing, and
import nothing, unless `trainer.logger` has `rollbook`.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from rollbook.errors import InputError

LOGGER = "rollbook"
_tracker: ContextVar[object | None] = ContextVar("tracker", default=None)
"""The tracker of the `fit` that is running."""


def _is_chosen(loggers: Any) -> bool:
    return LOGGER in ([loggers] if isinstance(loggers, str) else loggers or ())


def _patch_tracking(module: ModuleType) -> None:
    module.Tracking.supported_backend.append(LOGGER)
    initialize = module.Tracking.__init__

    @wraps(initialize)
    def initialize_with_rollbook(
        self: Any,
        project_name: str,
        experiment_name: str,
        default_backend: Any = "console",
        *arguments: Any,
        **options: Any,
    ) -> None:
        is_chosen, tracker = _is_chosen(default_backend), _tracker.get()
        if is_chosen and tracker is None:
            raise InputError(
                "the rollbook logger follows only the fit of verl's PPOTrainer and RayPPOTrainer: "
                "remove it from trainer.logger, set trainer.rollout_data_dir, and run "
                "'rollbook import --watch' on that folder"
            )
        initialize(self, project_name, experiment_name, default_backend, *arguments, **options)
        if is_chosen:
            self.logger[LOGGER] = tracker

    module.Tracking.__init__ = initialize_with_rollbook


def _patch_fit(trainer_class: Any, tracker_name: str) -> None:
    fit = trainer_class.fit

    @wraps(fit)
    def tracked_fit(trainer: Any, *arguments: Any, **options: Any) -> Any:
        if not _is_chosen(trainer.config.trainer.logger):
            return fit(trainer, *arguments, **options)
        from rollbook.training.verl import trackers

        tracker = getattr(trackers, tracker_name)(trainer, *arguments, **options)
        token = _tracker.set(tracker)
        try:
            with tracker.following():
                return fit(trainer, *arguments, **options)
        finally:
            _tracker.reset(token)

    trainer_class.fit = tracked_fit


_PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "verl.utils.tracking": _patch_tracking,
    "verl.trainer.ppo.ray_trainer": lambda module: _patch_fit(module.RayPPOTrainer, "V0Tracker"),
    "verl.trainer.ppo.v1.trainer_base": lambda module: _patch_fit(module.PPOTrainer, "V1Tracker"),
}


def _patch(module: ModuleType) -> None:
    # In a verl that lacks these parts, its own `Tracking` or the patch above refuses the logger.
    with suppress(AttributeError):
        _PATCHES[module.__name__](module)


class _PatchingFinder:
    """An import hook. Importing the trainers here would cost each of verl's workers seconds."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _PATCHES or not (spec := PathFinder.find_spec(name, path, target)):
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            _patch(module)

        loader.exec_module = execute_and_patch
        return spec


for _name in _PATCHES.keys() & sys.modules.keys():
    _patch(sys.modules[_name])
sys.meta_path.insert(0, _PatchingFinder())
