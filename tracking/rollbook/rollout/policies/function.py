"""A Python function as a policy."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from rollbook.errors import InputError
from rollbook.records.alignment import conversation_fields
from rollbook.records.values import plain
from rollbook.rollout.concurrency import TimeLimit, resolve
from rollbook.rollout.fingerprint import code_hash, fingerprint
from rollbook.rollout.policies.base import (
    Policy,
    PolicyError,
    Reply,
    Request,
    Sampling,
    finish_reason,
    for_server,
    standard_call,
)

_ARGUMENTS = ("messages", "prompt", "seed", "sample", "turn", "mode", "tools")
# So that the limit reports a slow coroutine, which is then cancelled.
_CANCEL_DELAY_S = 0.1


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
        tools = inspect.signature(function).parameters.get("tools")
        self._has_own_tools = (
            "tools" in self._keywords and tools and tools.default is not tools.empty
        )
        self._limit = TimeLimit(f"the policy {name}", timeout) if timeout else None

    def fingerprint(self) -> str:
        return code_hash(self._function) or fingerprint(self._function)

    def complete(self, request: Request) -> Reply:
        return self._limit.call(lambda: self._call(request)) if self._limit else self._call(request)

    def close(self) -> None:
        if self._limit:
            self._limit.close()

    def _call(self, request: Request) -> Reply:
        # Copies, so that a function that edits its messages cannot change the episode.
        copies = {
            "messages": list(map(for_server, request.messages)),
            "tools": plain(request.tools),
        }
        offered = vars(request) | copies
        keywords = {name: offered[name] for name in self._keywords}
        if not request.tools and self._has_own_tools:
            del keywords["tools"]
        returned = self._function(*(offered[name] for name in self._first), **keywords)
        returned = resolve(returned, self._limit.seconds + _CANCEL_DELAY_S if self._limit else None)
        return Reply(returned) if isinstance(returned, str) else self._read_message(returned)

    def _read_message(self, returned: Any) -> Reply:
        try:
            [turn] = map(dict, conversation_fields([returned])["turns"])
        except ValueError:
            raise PolicyError(
                f"{self.name} returned {type(returned).__name__}, not the completion's text or a "
                "message with the role 'assistant'"
            ) from None
        calls = turn["tool_calls"] = list(map(standard_call, turn["tool_calls"]))
        turn["finish_reason"] = finish_reason(turn["finish_reason"], turn["completion"], calls)
        return Reply(
            **{name: turn[name] for name in turn.keys() & Reply.__dataclass_fields__.keys()}
        )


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
