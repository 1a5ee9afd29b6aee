"""A Python function as a policy."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from rollbook.errors import InputError
from rollbook.rollout.fingerprint import fingerprint
from rollbook.rollout.policies.base import Policy, PolicyError, Reply, Request, Sampling
from rollbook.rollout.policies.time_limit import TimeLimit

_ARGUMENTS = ("messages", "prompt", "seed", "sample", "turn", "mode")


class FunctionPolicy(Policy):
    """Passes the arguments that the function names. A first one of another name gets messages."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        sampling: Sampling | None = None,
        timeout: float | None = None,
    ) -> None:
        self.name = name
        if given := sampling and sampling.given():
            _check_takes(function, name, given)
            function = functools.partial(function, **given)
        self._function = function
        self._first, self._keywords = _wanted_arguments(function, name)
        self._limit = TimeLimit(f"the policy {name}", timeout) if timeout else None

    def fingerprint(self) -> str:
        return fingerprint(self._function)

    def complete(self, request: Request) -> Reply:
        return self._limit.call(lambda: self._call(request)) if self._limit else self._call(request)

    def close(self) -> None:
        if self._limit:
            self._limit.close()

    def _call(self, request: Request) -> Reply:
        # Copies, so that a function that edits its messages cannot change the episode.
        offered = {**vars(request), "messages": [dict(message) for message in request.messages]}
        completion = self._function(
            *(offered[name] for name in self._first),
            **{name: offered[name] for name in self._keywords},
        )
        if not isinstance(completion, str):
            raise PolicyError(
                f"{self.name} returned {type(completion).__name__}, not the completion's text"
            )
        return Reply(completion)


def _check_takes(function: Callable[..., Any], name: str, sampling: dict[str, float]) -> None:
    """A setting that the function never sees must not be recorded as if it had been used."""
    for setting, value in sampling.items():
        try:
            inspect.signature(function).bind_partial(**{setting: value})
        except TypeError:
            option = setting.replace("_", "-")
            raise InputError(
                f"the policy {name} has no argument '{setting}': leave --{option} out"
            ) from None


def _wanted_arguments(function: Callable[..., Any], name: str) -> tuple[list[str], list[str]]:
    """What to pass first by position, and what by keyword."""
    first: list[str] = []
    keywords: list[str] = []
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if index == 0 and parameter.kind < parameter.KEYWORD_ONLY:
            first.append(parameter.name if parameter.name in _ARGUMENTS else "messages")
        elif parameter.name in _ARGUMENTS:
            keywords.append(parameter.name)
        elif parameter.default is parameter.empty and "*" not in str(parameter):
            raise InputError(
                f"the policy {name} needs an argument '{parameter.name}' that Rollbook cannot "
                f"give: give it a default, or take only {', '.join(_ARGUMENTS)}"
            )
    return first, keywords
