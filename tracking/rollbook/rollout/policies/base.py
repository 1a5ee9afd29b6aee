"""What the loop asks of a policy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollbook.errors import RollbookError
from rollbook.records.episode import Message
from rollbook.redaction import Secret
from rollbook.rollout.environment import Mode

DEFAULT_TIMEOUT_S = 600
"""For commands and servers. Functions and local models have a limit only if the user gives one."""


class PolicyError(RollbookError):
    """One call failed. That episode is an error, and the run goes on."""


def timed_out(who: str, seconds: float) -> PolicyError:
    return PolicyError(f"{who} timed out after {seconds:g} s: raise --timeout if it is slow")


@dataclass(frozen=True)
class Sampling:
    """How a model is to sample. None leaves the choice to the model or its server."""

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None

    def given(self) -> dict[str, float]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Request:
    """One turn's question."""

    messages: Sequence[Message]
    prompt: str
    """The messages as one string."""
    seed: int
    sample: int
    turn: int
    mode: Mode
    previous_input_tokens: int | None = None


@dataclass(frozen=True)
class Reply:
    """One turn's answer, before reasoning is separated and secrets are masked."""

    completion: str
    """Exactly as the model wrote it, with any `<think>` block."""
    reasoning: str | None = None
    """Only reasoning that came in a field of its own."""
    finish_reason: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    starts_in_reasoning: bool = False
    """The prompt ended with `<think>`."""


class Policy(ABC):
    """Answers prompts. One instance serves every worker thread at once."""

    name: str
    """How the run's record names it."""
    usual_workers: int | None = None
    """How many episodes to play at once if the user does not say."""
    stores_reasoning_apart: bool = False
    """Whether a `<think>` block is stored as the turn's `reasoning`, or stays in its completion."""
    secrets: Sequence[Secret] = ()
    """What to mask in the record if a reply repeats it."""

    def params(self) -> dict[str, Any]:
        """Settings for the run's record, beyond those that the user gave."""
        return {}

    def fingerprint(self) -> str | None:
        """What tells it from another policy of the same name, if the name alone does not."""
        return None

    def format_prompt(self, messages: Sequence[Message]) -> str:
        """The conversation as the one string that this policy's model reads."""
        return flat_prompt(messages)

    @abstractmethod
    def complete(self, request: Request) -> Reply:
        """Raise `PolicyError` to fail the episode, or `InputError` to stop the run."""

    def close(self) -> None:  # noqa: B027
        """End any call that is still under way, and release what the policy holds."""


def flat_prompt(messages: Sequence[Message]) -> str:
    """A conversation as plain text, in `System:`, `User:` and `Assistant:` parts."""
    parts = [f"{message['role'].capitalize()}:\n{message['content']}" for message in messages]
    return "\n\n".join([*parts, "Assistant:"])
