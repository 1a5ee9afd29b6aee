"""The one record of an episode. Its fields are also the keys of our JSON Lines format."""

import hashlib
import json
from collections.abc import Callable, Generator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from rollbook.records.chat import CheckedMessages, HistoryCopier, conversation_fields
from rollbook.records.conversation import given_messages
from rollbook.records.message import Message as Message
from rollbook.records.prompts import FEW_CHARACTERS, LazyPrompt
from rollbook.records.values import plain, total

MAX_INTEGER = 2**63 - 1
TERM_TOLERANCE = 1e-4
"""How closely a step's terms must add up to its reward."""
TOTAL_USAGE = "total_usage"
"""A key of the metadata: the whole episode's `input_tokens`, `output_tokens` and `cost`, where a
file states them. Each counts in place of the sum over the turns."""
TASK_CHECKSUM = "task_checksum"
"""A key of the metadata: text that identifies the task's content. It stands in for the first
prompt, which a simulated user or a container's name makes different every time."""
_MAPPINGS = (dict, Mapping)  # a dict is recognised much sooner by its own type
_DERIVED = frozenset({"task", "status", "total_reward"})


def _name(value: Any) -> Any:
    value = plain(value)
    return str(value) if type(value) is int else value


_Plain = BeforeValidator(plain)
Json = Annotated[Any, _Plain]
JsonObject = Annotated[dict[str, Any], _Plain]
Name = Annotated[str | None, BeforeValidator(_name)]
Flag = Annotated[bool | None, _Plain]
Number = Annotated[float | None, _Plain]
Integer = Annotated[Annotated[int, Field(ge=-MAX_INTEGER, le=MAX_INTEGER)] | None, _Plain]
Terms = Annotated[dict[str, float | None], _Plain]
Dictionaries = Annotated[list[dict[str, Any]], _Plain]


def _is_unused(value: Any) -> bool:
    """Newer fields are dumped only when used, so older episodes keep their lines and hashes."""
    return value is None or value == []


class Record(BaseModel):
    # A misspelt key would otherwise be dropped in silence.
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="constants")

    def _derive(self, field: str, value: Any) -> None:
        """Fill in a field without counting it as given, so that it can follow a later edit."""
        self.__dict__[field] = value
        self.model_fields_set.discard(field)


class Turn(Record):
    """One call of the model."""

    messages: Annotated[list[Message], _Plain] = Field(default_factory=list)
    """The conversation that the model was given, each message with `role` and `content`."""
    prompt: str | None = None
    """The same as one string: by the model's chat template where we know it."""
    completion: str | None = None
    """What the model answered; missing if the call failed."""
    reasoning: str | None = None
    """Thinking that the model returned apart from its answer."""
    finish_reason: str | None = None
    """Why the model stopped, such as `stop` or `length`."""
    parsed_ok: Flag = None
    """Whether the environment could read an action or a plan in the completion."""
    latency_s: Number = None
    """Seconds that the call took."""
    input_tokens: Integer = None
    output_tokens: Integer = None
    tool_calls: Dictionaries = Field(default_factory=list, exclude_if=_is_unused)
    """The tools that the reply called, in OpenAI's shape or Anthropic's."""
    cost: Number = Field(default=None, exclude_if=_is_unused)
    """What the call cost, in dollars."""

    @field_validator("messages", mode="wrap")
    @classmethod
    def _share_messages(cls, value: Any, check: Callable[[Any], Any]) -> Any:
        return value.messages if type(value) is CheckedMessages else check(value)

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _keep_lazy(cls, value: Any, check: Callable[[Any], Any]) -> Any:
        return value if type(value) is LazyPrompt else check(value)

    @field_serializer("prompt")
    def _dump_prompt(self, _: Any) -> str | None:
        return self.prompt

    def __iter__(self) -> Generator[tuple[str, Any], None, None]:
        yield from ((name, getattr(self, name)) for name in vars(self))


class _PromptField:
    """`Turn.prompt`, which gives a string even where the turn holds a `LazyPrompt`."""

    def __get__(self, turn: Turn | None, _: type) -> str | None:
        if turn is None:
            raise AttributeError("prompt")  # as for any field, or a subclass takes it as a default
        prompt: str | LazyPrompt | None = turn.__dict__["prompt"]
        return str(prompt) if isinstance(prompt, LazyPrompt) else prompt

    def __set__(self, turn: Turn, prompt: str | None) -> None:
        turn.__dict__["prompt"] = prompt


Turn.prompt = _PromptField()  # type: ignore[assignment]


def held_prompt(turn: Turn) -> str | LazyPrompt | None:
    """A turn's prompt, without putting it together."""
    prompt: str | LazyPrompt | None = turn.__dict__["prompt"]
    return prompt


def turn_sharing(messages: list[Message], prompt: str | LazyPrompt | None, **fields: Any) -> Turn:
    """A turn that shares its plain messages with other turns, where `Turn` would copy each."""
    asked = {"messages": CheckedMessages(list(messages)), "prompt": prompt}
    return Turn.model_validate(fields | asked)


class Step(Record):
    """One transition of the environment."""

    turn: Integer = None
    """The turn whose completion chose this action, from 0."""
    action: Json = None
    action_label: str | None = None
    """The action in a few words."""
    reward: Number = None
    """What the step paid: the sum of its terms unless given."""
    terms: Terms = Field(default_factory=dict)
    """The reward by cause. A term that is absent paid nothing; one that is None is unknown."""
    done: Flag = None
    """Whether the episode ended here by the environment's own rules."""
    observation: Json = None
    """What the policy saw before it acted."""
    info: JsonObject = Field(default_factory=dict)
    """Whatever else the environment reported. Its `note` is printed beside the step."""

    @model_validator(mode="after")
    def _fill_reward(self) -> Self:
        if "reward" not in self.model_fields_set:
            self._derive("reward", total(self.terms.values()))
        return self


class Episode(Record):
    """One attempt at one task. Nearly every field is optional, and missing is never zero.

    In place of `turns` it takes `messages`, a whole conversation in OpenAI's chat shape, as
    dictionaries or the client's own messages and responses. Each assistant message is a turn.
    """

    task: Name = None
    """The problem faced, on which runs are paired. Unless given, it is named after the scenario,
    difficulty and seed, or else after the first prompt."""
    seed: Integer = None
    sample: Integer = 0
    """Counts repeats of a seed, from 0."""
    scenario: Name = None
    difficulty: Name = None
    train_step: Integer = None
    """The training update that this rollout belongs to."""
    group: Name = None
    """Names the rollouts that a trainer compared with one another."""
    split: Name = None
    """Such as `train` or `eval`."""
    truth: Json = None
    """What the environment hid from the policy."""
    metadata: JsonObject = Field(default_factory=dict)

    status: Literal["ok", "truncated", "error"] = "ok"
    """`truncated` was cut off by a step limit; `error` is left out of every mean."""
    error: str | None = None

    total_reward: Number = None
    """What was paid: unless given, the sum over the steps, or with no steps over `terms`."""
    env_reward: Number = None
    """The environment's own total, which can differ."""
    terminal_reward: Number = None
    """The part of the reward that graded the ending."""
    terms: Terms = Field(default_factory=dict)
    """Reward terms that belong to no step."""

    success: Flag = None
    """Whether the task was achieved."""
    score: Number = None
    """How well it was achieved; higher is better."""
    outcomes: Annotated[dict[str, bool | float | None], _Plain] = Field(default_factory=dict)
    """More flags and numbers that say what was achieved."""

    turns: list[Turn] = Field(default_factory=list)
    steps: list[Step] = Field(default_factory=list)
    last_messages: Dictionaries = Field(default_factory=list, exclude_if=_is_unused)
    """The messages that no turn was given, such as the results of the last tool calls. They may
    begin with the last reply, exactly as it was written."""

    @property
    def messages(self) -> list[Message]:
        """The whole conversation, with each message once."""
        return given_messages(self)

    @model_validator(mode="before")
    @classmethod
    def _take_conversation(cls, fields: Any) -> Any:
        if not (isinstance(fields, _MAPPINGS) and "messages" in fields):
            return fields
        if fields.get("turns") or fields.get("last_messages"):
            raise ValueError("an episode takes messages or turns: give only one of them")
        rest = {name: value for name, value in fields.items() if name != "messages"}
        return rest | conversation_fields(fields["messages"])

    @field_validator("turns", mode="before")
    @classmethod
    def _copy_history_once(cls, turns: Any) -> Any:
        if not isinstance(turns, list | tuple) or dict not in map(type, turns):
            return turns
        copier, sharing = HistoryCopier(), list(turns)
        for index, turn in enumerate(turns):
            if type(turn) is dict and type(messages := turn.get("messages")) is list:
                sharing[index] = turn | {"messages": CheckedMessages(copier.copy(messages))}
        return sharing if copier.are_all_dictionaries else turns

    @model_validator(mode="after")
    def _fill_defaults(self) -> Self:
        if self.task is None:
            self._derive("task", self._default_task())
        if self.error is not None and "status" not in self.model_fields_set:
            self._derive("status", "error")
        if self.total_reward is None:
            self._derive("total_reward", self._default_total())
        return self

    def given_fields(self) -> dict[str, Any]:
        """As `model_dump`, without the task, status and rewards that were derived from the rest.

        The turns share their messages. In a long conversation a prompt may need `str`.
        """
        derived: dict[str, Any] = dict.fromkeys(_DERIVED - self.model_fields_set, True)
        derived["steps"] = {
            index: {"reward"}
            for index, step in enumerate(self.steps if isinstance(self.steps, list) else ())
            if isinstance(step, Step) and "reward" not in step.model_fields_set
        }
        turns = self.turns if isinstance(self.turns, list) else []
        shared = {
            index: turn
            for index, turn in enumerate(turns)
            if isinstance(turn, Turn) and isinstance(turn.messages, list)
        }
        derived["turns"] = {index: {"messages", "prompt"} for index in shared}
        fields = self.model_dump(exclude=derived, warnings=False)
        prompts = [held_prompt(turn) for turn in shared.values()]
        is_long = sum(len(one) for one in prompts if isinstance(one, LazyPrompt)) > FEW_CHARACTERS
        copier = HistoryCopier()
        for (index, turn), held in zip(shared.items(), prompts, strict=True):
            asked = {
                "messages": copier.copy(turn.messages),
                "prompt": held if is_long else turn.prompt,
            }
            fields["turns"][index] = asked | fields["turns"][index]
        return fields

    def mark_derived(self) -> Self:
        """For an episode that was read back, where nothing says which fields were given: those
        that equal what would be derived follow a later edit."""
        if self.status == ("ok" if self.error is None else "error"):
            self.model_fields_set.discard("status")
        if self.total_reward == self._default_total():
            self.model_fields_set.discard("total_reward")
        for step in self.steps:
            if step.terms and step.reward == total(step.terms.values()):
                step.model_fields_set.discard("reward")
        return self

    def turn_index(self, step: int) -> int | None:
        """The turn that chose a step. A step that names none goes with the turn of its number."""
        named = self.steps[step].turn
        index = step if named is None else named
        return index if 0 <= index < len(self.turns) else None

    def paid_by(self, term: str) -> float | None:
        """A term's sum over the whole episode; None if any part of it is unknown."""
        parts = [self.terms.get(term, 0.0), *(step.terms.get(term, 0.0) for step in self.steps)]
        return None if None in parts else total(parts)

    def _default_total(self) -> float | None:
        return total([step.reward for step in self.steps] if self.steps else self.terms.values())

    def _default_task(self) -> str:
        if self.seed is not None:
            return "/".join(filter(None, [self.scenario, self.difficulty, f"seed-{self.seed}"]))
        first_prompt = self.turns and (self.turns[0].messages or self.turns[0].prompt)
        first_prompt = first_prompt or (self.last_messages and self.messages[:2])
        if not first_prompt:
            raise ValueError("an episode needs a task, a seed or a prompt to name its problem")
        digest = hashlib.sha256(json.dumps(first_prompt, sort_keys=True).encode())
        return f"prompt-{digest.hexdigest()[:16]}"


_MISPLACED = {
    "reward": "use total_reward, or give each of its steps a reward",
    **dict.fromkeys(
        ("prompt", "completion"),
        "put it in a turn, as in turns=[{'prompt': ..., 'completion': ...}]",
    ),
}


def describe_invalid(error: ValidationError) -> str:
    """The first thing that is wrong with a record, in one line that names the field."""
    problem = error.errors(include_url=False)[0]
    field = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        cure = _MISPLACED.get(field, "check the spelling, or put it in metadata")
        return f"{error.title} has no field '{field}': {cure}"
    if problem["loc"][:1] == ("outcomes",) and len(problem["loc"]) > 1:
        name = f"the outcome {problem['loc'][1]!r} is {problem['input']!r:.60}"
        return f"{name}: give a flag or a number, or put it in metadata"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{error.title}.{field} is {problem['input']!r:.60}: {message}" if field else message
