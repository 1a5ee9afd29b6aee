"""A Python function as a policy."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rollbook.errors import InputError
from rollbook.records.alignment import reply_fields, unwrapped
from rollbook.records.message import ASSISTANT, Message, role_of, text_of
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
    option_of,
    reasoning_fields,
    standard_call,
)

_ARGUMENTS = ("messages", "prompt", "seed", "sample", "turn", "mode", "tools")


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
        if sampling:
            _check_takes(function, name, sampling)
            function = functools.partial(function, **sampling)
        self._function = function
        self._first, self._keywords = _wanted_arguments(function, name)
        tools = inspect.signature(function).parameters.get("tools")
        self._has_own_tools = (
            "tools" in self._keywords and tools and tools.default is not tools.empty
        )
        self._limit = TimeLimit(timeout) if timeout else None

    def fingerprint(self) -> str:
        return code_hash(self._function) or fingerprint(self._function)

    def check_images(self, image: Message) -> None:
        if "messages" not in (*self._first, *self._keywords):
            super().check_images(image)

    def complete(self, request: Request) -> Reply:
        if self._limit:
            returned = self._limit.call(f"the policy {self.name}", lambda: self._call(request))
        else:
            returned = resolve(self._call(request))
        if isinstance(returned, str):
            return Reply(returned)
        if isinstance(returned, list | tuple):
            return self._read_conversation(returned, request.messages)
        return self._read_reply(*self._unwrap(returned))

    def close(self) -> None:
        if self._limit:
            self._limit.close()

    def _call(self, request: Request) -> Any:
        # Copies, so that a function that edits its messages cannot change the episode.
        copies = {
            "messages": list(map(for_server, request.messages)),
            "tools": plain(request.tools),
        }
        offered = vars(request) | copies
        keywords = {name: offered[name] for name in self._keywords}
        if not request.tools and self._has_own_tools:
            del keywords["tools"]
        return self._function(*(offered[name] for name in self._first), **keywords)

    def _unwrap(self, returned: Any) -> tuple[Message, dict[str, Any]]:
        message, facts = unwrapped(returned)
        if not (isinstance(message, dict) and role_of(message)):
            raise self._bad_result(returned)
        return message, facts

    def _read_reply(self, message: Message, facts: dict[str, Any]) -> Reply:
        if role_of(message) != ASSISTANT:
            raise self._bad_result(message)
        turn = reply_fields(message | facts)
        calls = turn["tool_calls"] = list(map(standard_call, turn["tool_calls"]))
        turn["finish_reason"] = finish_reason(turn["finish_reason"], turn["completion"], calls)
        return Reply(**turn, sent_back=reasoning_fields(message))

    def _read_conversation(self, returned: Sequence[Any], given: Sequence[Message]) -> Reply:
        """The function ran an agent loop. It may repeat the prompt, change it or leave it out."""
        items = list(map(self._unwrap, returned))
        messages = [message for message, _ in items]
        start = _prompt_length(messages, given)
        replies = [n for n in range(start, len(items)) if role_of(messages[n]) == ASSISTANT]
        if not replies:
            raise PolicyError(f"{self.name} returned a conversation with no reply of the model")
        earlier: list[Message | Reply] = [*(messages[:start] or given)]
        for index in range(start, replies[-1]):
            is_reply = role_of(messages[index]) == ASSISTANT
            earlier.append(self._read_reply(*items[index]) if is_reply else messages[index])
        last = self._read_reply(*items[replies[-1]])
        return replace(last, earlier=earlier, later=messages[replies[-1] + 1 :])

    def _bad_result(self, returned: Any) -> PolicyError:
        return PolicyError(
            f"{self.name} returned {type(returned).__name__}, not the completion's text, a "
            "message with the role 'assistant', or a list of messages"
        )


def _prompt_length(messages: Sequence[Message], given: Sequence[Message]) -> int:
    """How many of a returned conversation's messages came before the model's first new reply."""

    def said(message: Message) -> tuple[str, str]:
        return role_of(message), text_of(message.get("content"))

    asked, all_said = list(map(said, given)), list(map(said, messages))
    if all_said[: len(asked)] == asked:
        return len(asked)
    # The replies in the prompt are examples or history, and count only where they are repeated.
    examples = [one for one in asked if one[0] == ASSISTANT]
    for index, one in enumerate(all_said):
        if one[0] == ASSISTANT and not (index and examples and examples.pop(0) == one):
            return index
    return len(messages)


def _check_takes(function: Callable[..., Any], name: str, sampling: Sampling) -> None:
    """A setting that the function never sees must not be recorded as if it had been used."""
    for setting, value in sampling.items():
        fix = f"leave {option_of(setting)} out"
        if setting in _ARGUMENTS:
            raise InputError(f"the policy {name} gets the episode's own '{setting}': {fix}")
        try:
            inspect.signature(function).bind_partial(**{setting: value})
        except TypeError:
            raise InputError(f"the policy {name} has no argument '{setting}': {fix}") from None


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
