"""Scoring a completion with several reward functions, each of which gives a reward term."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from rollbook.errors import InputError
from rollbook.rollout.main_thread import call_on_main_thread, can_use_main_thread
from rollbook.rollout.rewards.function import (
    BUILT_IN,
    BadResultError,
    RewardError,
    RewardFunction,
    RewardLike,
    Score,
    default_name,
)
from rollbook.rollout.rewards.inputs import RewardInput
from rollbook.rollout.rewards.processes import RewardProcesses
from rollbook.rollout.rewards.styles import right_answer

RewardsLike = RewardLike | Iterable[RewardLike] | Mapping[str, RewardLike]

_NAMED = re.compile(r"([\w/. -]+)=(.+)")

log = logging.getLogger("rollbook")


def weighted_terms(
    scores: Mapping[str, Score], weights: Mapping[str, float]
) -> dict[str, float | None]:
    return {name: one.reward and one.reward * weights.get(name, 1) for name, one in scores.items()}


def number_repeats(names: Sequence[str]) -> list[str]:
    """Number repeated names, such as those of two lambdas."""
    counts = [names[: index + 1].count(name) for index, name in enumerate(names)]
    return [name if n == 1 else f"{name}_{n}" for name, n in zip(names, counts, strict=True)]


def name_rewards(given: RewardsLike) -> dict[str, RewardLike]:
    """By the name of each term. `NAME=SPEC` gives one, and a repeated name is numbered."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, str) or not isinstance(given, Iterable):
        pairs = [_with_name(given)]
    else:
        pairs = list(map(_with_name, given))
    names = number_repeats([name for name, _ in pairs])
    for _, reward in pairs:
        if not (callable(reward) or (isinstance(reward, str) and _is_reference(reward))):
            raise InputError(
                f"there is no reward {reward!r:.60}: --reward takes {', '.join(BUILT_IN)}, "
                "module:function or file.py:function"
            )
    return {name: reward for name, (_, reward) in zip(names, pairs, strict=True)}


class Scorer:
    """Any thread may call it.

    Scorers such as Math-Verify work only on a main thread. So a function that was named runs in
    a subprocess, and one given as an object on this process's main thread, where it shares the
    caller's state. With a timeout, or with no main thread to be had, that too gets a subprocess.
    """

    def __init__(self, rewards: Mapping[str, RewardLike], timeout: float | None = None) -> None:
        self.functions = [RewardFunction(name, given) for name, given in rewards.items()]
        self._timeout = timeout
        # An object that can stay in this process need not be one that can be pickled.
        by_name = {one.name: one.given for one in self.functions if isinstance(one.given, str)}
        objects = {name: given for name, given in rewards.items() if name not in by_name}
        self._pools = RewardProcesses(by_name), RewardProcesses(objects)

    def score(self, given: RewardInput) -> dict[str, Score]:
        """Raises `RewardError` if any function fails."""
        return {function.name: self.call(function, given) for function in self.functions}

    def call(self, function: RewardFunction, given: RewardInput) -> Score:
        if function.is_async or function.given == "exact":
            return function.call(given, self._timeout)
        is_object = not isinstance(function.given, str)
        if is_object and not self._timeout and can_use_main_thread():
            return call_on_main_thread(partial(function.call, given))
        return self._pools[is_object].call(function, given, self._timeout)

    def try_out(self, example: RewardInput) -> dict[str, Score]:
        """Call each function once, to refuse one that cannot work before a model is called."""
        for function in self.functions:
            function.signature.arguments(example, {})
        answer = right_answer(example).get("answer")
        example = example.with_completion("42" if answer is None else str(answer))
        scores = {}
        for function in self.functions:
            try:
                scores[function.name] = self.call(function, example)
                if scores[function.name].reward is None:
                    log.warning(
                        "on a trial completion, the reward %s returned None, which counts as "
                        "missing: check that it has a return statement",
                        function.name,
                    )
            except BadResultError as error:
                raise InputError(str(error)) from None
            except RewardError as error:
                if self._needs_chat(function, example):
                    raise InputError(
                        f"{error}. It expects a conversation, and the prompts are text: add --chat"
                    ) from None
                # Not refused, since many scorers raise on an answer in another format.
                log.warning("on a trial completion, %s", error)
        return scores

    def close(self) -> None:
        for pool in self._pools:
            pool.close()

    def _needs_chat(self, function: RewardFunction, example: RewardInput) -> bool:
        if function.signature.style != "trl" or example.text_prompt is None:
            return False
        try:
            self.call(function, replace(example, text_prompt=None))
        except RewardError:
            return False
        return True


def _with_name(reward: RewardLike) -> tuple[str, RewardLike]:
    if isinstance(reward, str) and (match := _NAMED.fullmatch(reward)):
        return match[1].strip(), match[2].strip()
    return default_name(reward), reward


def _is_reference(reward: str) -> bool:
    return ":" in reward or reward in BUILT_IN
