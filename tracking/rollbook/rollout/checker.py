"""`check_env`: finding common mistakes in an environment."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, cast

from rollbook.errors import InputError
from rollbook.records.episode import TERM_TOLERANCE, Episode
from rollbook.records.reasoning import THINK_TAGS
from rollbook.records.values import plain, total
from rollbook.rollout.environment import Environment
from rollbook.rollout.loading import EnvLike, EnvSource, PolicyLike, load_env, load_policy
from rollbook.rollout.loop import EpisodeSpec, run_episode
from rollbook.rollout.policies.base import Policy
from rollbook.rollout.policies.function import FunctionPolicy
from rollbook.rollout.settings import RolloutSettings
from rollbook.rollout.workers import IsolatedEnvs

_UNPARSEABLE = "a completion that cannot be parsed"

log = logging.getLogger("rollbook")


def check_env(
    env: EnvLike,
    policy: PolicyLike | None = None,
    *,
    seeds: str | Iterable[int] = (0, 1, 2),
    max_steps: int = 20,
) -> None:
    """Run a few episodes, and raise `InputError` with a line for each problem found.

    It finds exceptions, episodes that a seed does not reproduce, instances that share state, reward
    terms that do not add up and values that cannot be stored. It tries unparseable completions,
    and `policy` or else the environment's own policies. With neither, it tries only the default
    action.
    """
    source = load_env(env)
    problems: dict[str, str] = {}
    with source.open() as instance:
        settings = RolloutSettings.check(instance, seeds, max_steps=max_steps)
        chosen = [policy] if policy else list(instance.policies)
        policies = [load_policy(name, instance, settings) for name in chosen]
        policies.append(FunctionPolicy(lambda: "?", _UNPARSEABLE))
        scenarios: list[str | None] = [*instance.scenarios] or [None]
        cases = product(policies, instance.modes, scenarios, settings.seeds)
        inspected = _Inspected(instance)
        episodes = []
        for actor, mode, scenario, seed in cases:
            spec = EpisodeSpec(seed, mode, scenario=scenario, max_steps=max_steps)
            episodes.append((actor, spec, run_episode(cast(Environment, inspected), actor, spec)))
        for actor in policies:
            actor.close()
    # On another instance and in another order, so that state left over from before shows.
    with source.open() as instance:
        for actor, spec, episode in reversed(episodes):
            for kind, text in _problems(episode, run_episode(instance, _replaying(episode), spec)):
                problems[kind] = f"{text} (seed {spec.seed}, policy: {actor.name})"
    if not (problems or source.is_single):
        first_seed = [(spec, one) for _, spec, one in episodes if spec.seed == settings.seeds[0]]
        if problem := _shared_state(source, first_seed):
            problems["shared"] = problem
    if lines := [*problems.values(), *inspected.unstorable.values()]:
        raise InputError("\n- ".join([f"{source.name} has these problems:", *lines]))


def _shared_state(source: EnvSource, episodes: list[tuple[EpisodeSpec, Episode]]) -> str | None:
    """Repeat each episode while a second instance runs between its turns, as workers do."""
    envs = IsolatedEnvs(source)

    def disturb(spec: EpisodeSpec, episode: Episode) -> None:
        with envs.open() as other:
            run_episode(other, _replaying(episode), replace(spec, seed=spec.seed + 1, max_steps=2))

    with suppress(InputError), envs.open() as instance:  # a server may have room for only one
        for spec, episode in episodes:
            policy = _replaying(episode, before_first_turn=partial(disturb, spec, episode))
            again = run_episode(instance, policy, spec)
            if where := _first_difference(_comparable(episode), _comparable(again), "episode"):
                return (
                    f"its instances share state: while another ran, seed {spec.seed} gave a "
                    f"different {where}. Keep all state, including random generators, on the "
                    "instance, or use --workers 1"
                )
    if envs.seeds_globally:
        log.warning(
            "%s seeds the global random generator, so workers must take turns to call it, and a "
            "policy that draws from that generator can change its episodes: give each instance "
            "its own random.Random(seed)",
            source.name,
        )
    return None


class _Inspected:
    """A proxy that inspects an environment's values before the loop converts them to JSON."""

    def __init__(self, env: Environment) -> None:
        self._env = env
        self.unstorable: dict[str, str] = {}

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._env, name)
        if name not in ("reset", "step", "result"):
            return found

        def watching(*arguments: Any) -> Any:
            if name == "step":
                self._inspect("action", arguments[0])
            returned = found(*arguments)
            for field in ("observation", "info", "truth", "metadata"):
                self._inspect(field, getattr(returned, field, None))
            return returned

        return watching

    def _inspect(self, field: str, value: Any) -> None:
        def note(odd: Any) -> None:
            self.unstorable[field] = (
                f"the {field} holds a {type(odd).__name__}, which cannot be stored and would be "
                "kept only as its repr: use numbers, text, lists, dicts, arrays or dataclasses"
            )

        plain(value, note)


def _replaying(episode: Episode, before_first_turn: Callable[[], None] = lambda: None) -> Policy:
    """The same completions again, so that a policy's sampling is not blamed on the environment."""
    completions = [turn.completion for turn in episode.turns]

    def replay(turn: int) -> str | None:
        if turn == 0:
            before_first_turn()
        return completions[turn] if turn < len(completions) else ""

    return FunctionPolicy(replay, "replay")


def _problems(episode: Episode, again: Episode) -> Iterator[tuple[str, str]]:
    if episode.error:
        took_default = episode.turns and episode.turns[-1].parsed_ok is False
        advice = ": set default_action to an action that step accepts" if took_default else ""
        yield episode.error, f"after {len(episode.steps)} steps, {episode.error}{advice}"
    elif where := _first_difference(_comparable(episode), _comparable(again), "episode"):
        yield (
            "repeat",
            f"it is not repeatable: the same seed and actions gave a different {where}. Derive "
            "all randomness from the seed, and set all state in reset",
        )
    for index, step in enumerate(episode.steps):
        summed = total(step.terms.values())
        if step.reward is None or not math.isfinite(step.reward):
            yield "reward", f"step {index} has the reward {step.reward}, which cannot be averaged"
        elif summed is not None and not abs(summed - step.reward) <= TERM_TOLERANCE:
            yield (
                "terms",
                f"the terms of step {index} add up to {summed:g}, but its reward is "
                f"{step.reward:g}: give every part of the reward a term, with its weight applied",
            )


def _comparable(episode: Episode) -> dict[str, Any]:
    record = episode.model_dump()
    record["metadata"].pop(THINK_TAGS, None)  # the policy's, which a replay does not repeat
    prompts = [turn["messages"][-1] for turn in record.pop("turns")]
    return {"steps": record.pop("steps"), "prompts": prompts} | record


def _first_difference(first: Any, second: Any, path: str) -> str | None:
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        inner = (_first_difference(first[key], second[key], f"{path}.{key}") for key in first)
    elif isinstance(first, list) and isinstance(second, list) and len(first) == len(second):
        pairs = enumerate(zip(first, second, strict=True))
        inner = (_first_difference(a, b, f"{path}[{index}]") for index, (a, b) in pairs)
    else:
        return None if repr(first) == repr(second) else path  # by repr, so that NaN equals NaN
    return next(filter(None, inner), None)
