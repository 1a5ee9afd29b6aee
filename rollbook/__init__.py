"""Rollbook: an experiment tracker for language models that act in RL environments."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tracking.api.collect import collect_episode as collect_episode
    from tracking.api.evaluate import evaluate as evaluate
    from tracking.api.query import query as query
    from tracking.episode import Episode as Episode
    from tracking.errors import InputError as InputError
    from tracking.errors import RollbookError as RollbookError
    from tracking.errors import require_extra as require_extra
    from tracking.rollout.environment import Environment as Environment
    from tracking.rollout.environment import Plan as Plan
    from tracking.rollout.environment import Result as Result
    from tracking.rollout.environment import Start as Start
    from tracking.rollout.environment import Transition as Transition
    from tracking.rollout.json_search import find_json as find_json
    from tracking.rollout.policies.base import flat_prompt as flat_prompt

# Each name is imported when it is first used, so that an environment does not pay for the store.
_MODULES = {
    "Environment": "tracking.rollout.environment",
    "Episode": "tracking.episode",
    "InputError": "tracking.errors",
    "Plan": "tracking.rollout.environment",
    "Result": "tracking.rollout.environment",
    "RollbookError": "tracking.errors",
    "Start": "tracking.rollout.environment",
    "Transition": "tracking.rollout.environment",
    "collect_episode": "tracking.api.collect",
    "evaluate": "tracking.api.evaluate",
    "find_json": "tracking.rollout.json_search",
    "flat_prompt": "tracking.rollout.policies.base",
    "query": "tracking.api.query",
    "require_extra": "tracking.errors",
}

if not TYPE_CHECKING:
    __all__ = list(_MODULES)

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'rollbook' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__() -> list[str]:
        return __all__
