"""The environment interface, and finding the JSON of an action in a model's text."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar, cast

from rollbook.records.reasoning import strip_reasoning
from rollbook.records.values import MAX_DEPTH, plain_text

Mode = Literal["plan", "turns"]
Container = TypeVar("Container", list[Any], dict[str, Any])

_TOKEN = re.compile(
    r"""[ \t\r\n]*+(?:
        (?P<string>"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+")
      | (?P<scalar>-?(?:0|[1-9][0-9]{0,308})(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)?|true|false|null)
      | (?P<open>[\[{])
      | (?P<mark>[\]},:])
    )""",
    re.VERBOSE,
)
_VALUES = ("string", "scalar", "open")
# JSON's grammar within one container: its state, and the state that each token leads to.
_GRAMMAR: dict[str, dict[str, str]] = {
    "[": {**dict.fromkeys(_VALUES, "after item"), "]": "closed"},
    "item": dict.fromkeys(_VALUES, "after item"),
    "after item": {",": "item", "]": "closed"},
    "{": {"string": "after key", "}": "closed"},
    "key": {"string": "after key"},
    "after key": {":": "value"},
    "value": dict.fromkeys(_VALUES, "after value"),
    "after value": {",": "key", "}": "closed"},
}
# `int` refuses NaN and the infinities, which are not JSON.
_decode = json.JSONDecoder(parse_constant=int).raw_decode


@dataclass(frozen=True)
class Start:
    """The beginning of an episode."""

    observation: Any
    task: str | None = None
    """Give it when several seeds face the same problem; by default each seed is its own task."""
    scenario: str | None = None
    """Give it, and the difficulty, when the environment chose it."""
    difficulty: str | None = None
    truth: Any = None
    """What the policy must not see. It is stored with the episode."""


@dataclass(frozen=True)
class Transition:
    """The result of one action."""

    observation: Any
    reward: float | None
    terms: Mapping[str, float | None] = field(default_factory=dict)
    """The reward's components, which add up to it."""
    done: bool = False
    """The episode is over by the environment's rules."""
    truncated: bool = False
    """The episode is cut off before its end, as by a time limit."""
    info: Mapping[str, Any] = field(default_factory=dict)
    """Stored with the step. A `note` is printed beside it."""


@dataclass(frozen=True)
class Result:
    """What an episode achieved, as distinct from its reward. The fields are `Episode`'s."""

    success: bool | None = None
    score: float | None = None
    outcomes: Mapping[str, bool | float | None] = field(default_factory=dict)
    env_reward: float | None = None
    terminal_reward: float | None = None
    metadata: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    """The actions read from one completion in `plan` mode."""

    actions: Sequence[Any]
    problems: Sequence[str] = ()
    """The reason for each item that was skipped."""


class Environment(ABC):
    """A world for a model to act in. Only `reset` and `step` are required.

    An instance runs one episode at a time, and may be reset for another. Each worker has its own.
    All randomness must come from the seed.
    """

    version: str = "1"
    """Change it whenever results stop being comparable."""
    goal: str = ""
    """What the model is to do."""
    default_action: Any = None
    """Taken when a completion cannot be parsed."""
    max_steps: int = 1000
    """Where an episode is cut off, unless the user sets another limit."""
    modes: ClassVar[Sequence[Mode]] = ("turns",)
    """The first is the default. `plan` needs `parse_plan`."""
    scenarios: ClassVar[Sequence[str]] = ()
    difficulties: ClassVar[Sequence[str]] = ()
    outcomes: ClassVar[Mapping[str, type[bool] | type[float]]] = {}
    """Outcomes to list in every summary, even one in which they are all unknown."""
    lower_is_better: ClassVar[Collection[str]] = ()
    """The outcomes for which a lower value is better."""
    policies: ClassVar[Mapping[str, Callable[..., str]]] = {}
    """Functions that `--policy NAME` can choose."""

    @abstractmethod
    def reset(self, seed: int, scenario: str | None = None, difficulty: str | None = None) -> Start:
        """Begin an episode."""

    @abstractmethod
    def step(self, action: Any) -> Transition:
        """Take one action."""

    def result(self) -> Result:
        """What has been achieved so far."""
        return Result()

    def instructions(self, mode: Mode) -> str:
        """The system message."""
        return self.goal

    def describe(self, observation: Any) -> str:
        """The user message that shows an observation."""
        return plain_text(observation)

    def model_tools(self) -> Sequence[Any]:
        """Functions that the model may call, asked for after each `reset`.

        A call is no step, unless the function returns a `Transition`. A reply without a call goes
        to `parse`.
        """
        return ()

    @staticmethod
    def strip_reasoning(completion: str) -> str:
        """The text that `parse` and `parse_plan` get: the completion without its `<think>` blocks.

        Return the completion unchanged to read the reasoning too, as a format reward does.
        """
        return strip_reasoning(completion)

    def parse(self, completion: str) -> Any:
        """The action in a completion, or None. By default, its first JSON object."""
        return find_json(completion, dict)

    def parse_plan(self, completion: str) -> Plan:
        """The actions in a completion. By default, the items of its first JSON list."""
        actions = find_json(completion, list)
        return Plan(actions) if actions else Plan([], ["there is no JSON list of actions"])

    def label(self, action: Any) -> str:
        """A short label for an action."""
        return plain_text(action)

    def prepare(self, actions: Sequence[Any]) -> None:  # noqa: B027
        """Called with a plan before its first step, so that a slow simulator can work ahead."""

    def closed_tasks(self, scenario: str | None) -> Sequence[str] | None:
        """Every task of a scenario, if there is only a fixed set of them."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release the instance's resources."""


@dataclass(slots=True)
class _Open:
    start: int
    state: str
    depth: int = 1


def find_json(text: str, kind: type[Container]) -> Container | None:
    """The first JSON `list` or `dict` in a text, or None."""
    opener = "[" if kind is list else "{"
    if (first := text.find(opener)) < 0:
        return None
    # Most answers are short and valid. Within this length none can be too deep.
    try:
        return cast(Container, _decode(text[first : first + 2 * MAX_DEPTH])[0])
    except ValueError:
        pass
    # Trying the decoder at every bracket takes quadratic time on nested ones. One scan settles
    # every bracket that it passes.
    ends: dict[int, int | None] = {}
    for bracket in re.finditer(re.escape(opener), text):
        start = bracket.start()
        if start not in ends:
            _scan(text, start, ends)
        if ends[start] is not None:
            return cast(Container, json.loads(text[start : ends[start]]))
    return None


def _scan(text: str, start: int, ends: dict[int, int | None]) -> None:
    """Note where each container from `start` on ends, or None if it is not valid JSON."""
    ends[start] = None
    stack = [_Open(start, text[start])]
    position = start + 1
    while stack and (token := _TOKEN.match(text, position)):
        position = token.end()
        state = _GRAMMAR[stack[-1].state].get(token["mark"] or str(token.lastgroup))
        if state is None:
            return
        stack[-1].state = state
        if token["open"]:
            ends[position - 1] = None
            stack.append(_Open(position - 1, token["open"]))
        elif state == "closed":
            closed = stack.pop()
            if closed.depth <= MAX_DEPTH:
                ends[closed.start] = position
            if stack:
                stack[-1].depth = max(stack[-1].depth, closed.depth + 1)
