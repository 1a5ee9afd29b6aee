"""The interface between the rollout loop and a policy."""

import hashlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollbook.errors import RollbookError
from rollbook.records.message import Message, read_tool_call, text_of, tool_calls_of
from rollbook.redaction import Secret
from rollbook.rollout.environment import Mode

DEFAULT_TIMEOUT_S = 600
"""For commands and servers. Functions and local models have a limit only if the user gives one."""

ToolSchema = dict[str, Any]
"""A tool's name, description and parameters, in OpenAI's shape."""


class PolicyError(RollbookError):
    """One call failed. That episode is an error, and the run continues."""


class ServerFaultError(PolicyError):
    """The model's server is down, overloaded or slow, which may pass."""


class PolicyTimeoutError(PolicyError):
    def __init__(self, who: str, seconds: float) -> None:
        super().__init__(f"{who} timed out after {seconds:g} s: raise --timeout if it is slow")


@dataclass(frozen=True)
class Sampling:
    """Sampling settings. None leaves the choice to the model or its server."""

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None

    def given(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Request:
    """The input of one turn."""

    messages: Sequence[Message]
    prompt: str
    """The messages as one string."""
    seed: int
    sample: int
    turn: int
    mode: Mode
    previous_input_tokens: int | None = None
    tools: Sequence[ToolSchema] = ()


@dataclass(frozen=True)
class Reply:
    """The output of one turn, before reasoning is separated and secrets are masked."""

    completion: str
    """Exactly as the model wrote it, with any `<think>` block."""
    reasoning: str | None = None
    """Only reasoning that came in a field of its own."""
    finish_reason: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    starts_in_reasoning: bool = False
    """The prompt ended with `<think>`."""
    tool_calls: Sequence[dict[str, Any]] = ()
    """In OpenAI's shape."""
    cost: float | None = None
    """In dollars, if the server said."""


class Policy(ABC):
    """Answers prompts. One instance serves every worker thread at once."""

    name: str
    """Stored as the run's `policy`."""
    default_workers: int | None = None
    """How many episodes to run at once without `--workers`."""
    stores_reasoning_apart: bool = False
    """Whether a `<think>` block is stored as the turn's `reasoning`, or stays in its completion."""
    secrets: Sequence[Secret] = ()
    """Values to mask wherever they turn up in an episode."""

    def params(self) -> dict[str, Any]:
        """Settings to store with the run, beyond those that the user gave."""
        return {}

    def fingerprint(self) -> str | None:
        """Distinguishes it from another policy of the same name: see `fingerprint.is_same`."""
        return None

    def format_prompt(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> str:
        """The conversation as the one string that this policy's model reads."""
        return flat_prompt(messages)

    @abstractmethod
    def complete(self, request: Request) -> Reply:
        """Raise `PolicyError` to fail the episode, or `InputError` to stop the run."""

    def close(self) -> None:  # noqa: B027
        """Cancel any call in progress, and release the policy's resources."""


def flat_prompt(messages: Sequence[Message]) -> str:
    """A conversation as plain text, in `System:`, `User:` and `Assistant:` parts."""
    parts = [f"{message['role'].capitalize()}:\n{_flat_text(message)}" for message in messages]
    return "\n\n".join([*parts, "Assistant:"])


def _flat_text(message: Message) -> str:
    if type(content := message.get("content")) is str and "tool_calls" not in message:
        return content
    calls = (f"{c.name}({c.arguments_text})" for c in map(read_tool_call, tool_calls_of(message)))
    return "\n".join(filter(None, [text_of(content), *calls]))


def turn_seed(seed: int, sample: int, turn: int) -> int:
    """A seed for one call, hashed so that it is independent of the environment's."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{sample}/{turn}".encode()).digest()[:7])


def encodable(value: Any) -> Any:
    """Escape lone surrogates, which neither a tokenizer nor a request body accepts."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def finish_reason(given: str | None, completion: str, calls: Sequence[object] = ()) -> str | None:
    """`tool_calls`, or `empty` for a blank reply, unless the given reason says more."""
    if given not in ("stop", None):
        return given
    return "tool_calls" if calls else given if completion.strip() else "empty"


class Warnings:
    """Logs one warning for each topic, from any thread."""

    def __init__(self) -> None:
        self._topics: dict[str, object] = {}

    def once(self, topic: str, message: str) -> None:
        if self._topics.setdefault(topic, mine := object()) is mine:
            logging.getLogger("rollbook").warning("%s", message)
