"""Rollbook: an experiment tracker for language models that act in RL environments."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tracking.api.audit import audit as audit
    from tracking.api.collect import collect_episode as collect_episode
    from tracking.api.compare import compare as compare
    from tracking.api.evaluate import evaluate as evaluate
    from tracking.api.evidence import evidence as evidence
    from tracking.api.imports import import_runs as import_runs
    from tracking.api.own_loop import start_run as start_run
    from tracking.api.query import query as query
    from tracking.api.resume import resume as resume
    from tracking.episode import Episode as Episode
    from tracking.errors import InputError as InputError
    from tracking.errors import RollbookError as RollbookError
    from tracking.errors import require_extra as require_extra
    from tracking.reports.collector_file import load_episodes_jsonl as load_episodes_jsonl
    from tracking.reports.collector_file import save_episodes_jsonl as save_episodes_jsonl
    from tracking.rollout.checker import check_env as check_env
    from tracking.rollout.environment import Environment as Environment
    from tracking.rollout.environment import Plan as Plan
    from tracking.rollout.environment import Result as Result
    from tracking.rollout.environment import Start as Start
    from tracking.rollout.environment import Transition as Transition
    from tracking.rollout.json_search import find_json as find_json
    from tracking.rollout.policies.base import flat_prompt as flat_prompt
    from tracking.training.active import start_training as start_training
    from tracking.training.command import train as train
    from tracking.training.grpo import track as track
    from tracking.training.grpo_env import grpo_inputs as grpo_inputs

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
    "audit": "tracking.api.audit",
    "check_env": "tracking.rollout.checker",
    "collect_episode": "tracking.api.collect",
    "compare": "tracking.api.compare",
    "evaluate": "tracking.api.evaluate",
    "evidence": "tracking.api.evidence",
    "find_json": "tracking.rollout.json_search",
    "flat_prompt": "tracking.rollout.policies.base",
    "grpo_inputs": "tracking.training.grpo_env",
    "import_runs": "tracking.api.imports",
    "load_episodes_jsonl": "tracking.reports.collector_file",
    "query": "tracking.api.query",
    "require_extra": "tracking.errors",
    "resume": "tracking.api.resume",
    "save_episodes_jsonl": "tracking.reports.collector_file",
    "start_run": "tracking.api.own_loop",
    "start_training": "tracking.training.active",
    "track": "tracking.training.grpo",
    "train": "tracking.training.command",
}
# These load PyTorch as they are imported, so `import *` leaves them out.
_TRL_NAMES = ("grpo_inputs", "track")
_TRL_NEEDS = ("accelerate", "datasets", "torch", "transformers", "trl")

if not TYPE_CHECKING:
    __all__ = [name for name in _MODULES if name not in _TRL_NAMES]

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'rollbook' has no attribute {name!r}")
        if name in _TRL_NAMES:
            for module in _TRL_NEEDS:
                __getattr__("require_extra")(module, "train", f"rollbook.{name}")
        return globals().setdefault(name, getattr(import_module(_MODULES[name]), name))

    def __dir__() -> list[str]:
        """Only what can be loaded, since `help` and `inspect` fetch every name."""
        return list(_MODULES if all(map(find_spec, _TRL_NEEDS)) else __all__)
