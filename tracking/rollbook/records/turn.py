"""`Turn`, the conversation that it points into, and the detection of context overflows."""

import re
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    field_serializer,
    field_validator,
)

from rollbook.records.message import Message
from rollbook.records.prompts import FLAT, HeldPrompt, LazyPrompt, flat_text
from rollbook.records.values import Span, plain

MAX_INTEGER = 2**63 - 1
Count = Annotated[int, Field(ge=-MAX_INTEGER, le=MAX_INTEGER)] | None
Plain = BeforeValidator(plain)
_SHAPES_CONVERSATION = frozenset({"prompt", "completion", "reasoning", "tool_calls"})
CONTEXT_OVERFLOW = "context_overflow"
"""The `finish_reason` of a turn whose prompt did not fit in the model's context window."""

_MESSAGES = (
    r"context[ _-]?overflow",  # our own policies
    r"the prompt has \d+ tokens, and the model's context window",  # older stored errors
    # Error codes and exception names: OpenAI, Anthropic, LiteLLM and llama.cpp.
    r"context[ _]?(length|window|size)[ _]?(has been )?exceeded",
    r"exceed_context_size",
    # OpenAI, xAI, vLLM and SGLang, and the gateways in front of them.
    r"maximum (context|prompt) length",
    r"exceed(s|ed)? (the )?(model's |available |max )?context (window|size|length|limit)",
    r"input tokens exceed the configured limit",
    r"(longer|larger) than the (model's context length|maximum model length|max context size)",
    r"context length is only \d+",
    r"input length \(\d+ tokens\) exceeds the maximum allowed length",
    # TGI.
    r"`inputs` (tokens \+ `max_new_tokens` must be <=|must have less than \d+ tokens)",
    # Anthropic, Bedrock and Gemini.
    r"prompt is too long",
    r"input is too long for requested model",
    r"input token count (\(\d+\) )?exceeds the maximum",
)
# A client library may quote the server's JSON with its apostrophes escaped.
_OVERFLOW = re.compile("|".join(_MESSAGES).replace("'", r"\\?'"), re.IGNORECASE)


def is_unused(value: Any) -> bool:
    """Whether an optional field is empty, and so is left out when the record is serialised."""
    return value is None or value == []


class Record(BaseModel):
    # A misspelt key would otherwise be dropped in silence.
    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="constants")

    @classmethod
    def restore(cls, fields: dict[str, Any], names: set[str] | None = None) -> Self:
        """Build a record without validation, from all of its fields in their declared order.

        It takes a fraction of the time of `model_construct`. Records that derive no field can share
        one set of the fields' `names`, which is most of a small record's memory.
        """
        record, assign = cls.__new__(cls), object.__setattr__
        assign(record, "__dict__", fields)
        assign(record, "__pydantic_fields_set__", names or set(fields))
        assign(record, "__pydantic_extra__", None)
        assign(record, "__pydantic_private__", None)
        return record

    def _derive(self, field: str, value: Any) -> None:
        """Fill in a field without counting it as given, so that it can follow a later edit."""
        self.__dict__[field] = value
        self.__pydantic_fields_set__.discard(field)


@dataclass(slots=True)
class Conversation:
    """An episode's messages, each once and in order, and where each turn stands among them.

    A turn's part is the messages that it was the first to be given, and then its reply.
    """

    messages: list[Any] = field(default_factory=list)
    """Exactly as they were given. None stands for text that only its turn holds: a reply that no
    message repeats, or a prompt that came without messages."""
    contexts: list[list[Span]] = field(default_factory=list)
    """For each turn, the spans of the messages that it was given. A span may include a None."""
    ends: list[int] = field(default_factory=list)
    """For each turn, the position where its part ends. Later messages belong to no turn."""
    has_reply: list[bool] = field(default_factory=list)
    """For each turn, whether its part ends with a reply."""
    last: list[Span] = field(default_factory=list)
    """The positions of the episode's `last_messages`."""

    def select(self, spans: list[Span]) -> list[Message]:
        selected: list[Message] = []
        for start, stop in spans:
            selected += self.messages[start:stop]
        return [one for one in selected if one is not None] if None in selected else selected


class Context:
    """What a turn holds in place of its messages: its place in the conversation."""

    __slots__ = ("_listed", "conversation", "turn")

    def __init__(self, conversation: Conversation, turn: int) -> None:
        self.conversation, self.turn = conversation, turn
        self._listed: list[Message] | None = None

    def peek(self) -> list[Message]:
        """The messages, without caching the list: a list for every turn would take quadratic
        memory."""
        return self._select() if self._listed is None else self._listed

    def listed(self) -> list[Message]:
        """The messages, in a list that the caller may edit."""
        self._listed = self.peek()
        return self._listed

    @property
    def is_edited(self) -> bool:
        return self._listed is not None and self._listed != self._select()

    def _select(self) -> list[Message]:
        return self.conversation.select(self.conversation.contexts[self.turn])

    def __eq__(self, other: object) -> bool:
        return self.peek() == (other.peek() if isinstance(other, Context) else other)

    __hash__ = None  # type: ignore[assignment]


class Turn(Record):
    """One call of the model."""

    messages: list[Any] = Field(default_factory=list)
    """The conversation that the model was given, each message with `role` and `content`."""
    prompt: str | None = None
    """The messages as one string, rendered by the model's chat template if that is known."""
    completion: str | None = None
    """What the model answered; missing if the call failed."""
    reasoning: str | None = None
    """Thinking that the model returned apart from its answer."""
    finish_reason: str | None = None
    """Why the model stopped, such as `stop` or `length`."""
    parsed_ok: bool | None = None
    """Whether the environment could read an action or a plan in the completion."""
    latency_s: float | None = None
    """Seconds that the call took."""
    input_tokens: Count = None
    output_tokens: Count = None
    tool_calls: Annotated[list[dict[str, Any]], Plain] = Field(
        default_factory=list, exclude_if=is_unused
    )
    """The tools that the reply called, in OpenAI's shape or Anthropic's."""
    cost: float | None = Field(default=None, exclude_if=is_unused)
    """What the call cost, in dollars."""

    @property
    def has_output(self) -> bool:
        return self.completion is not None or bool(self.reasoning or self.tool_calls)

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _keep_derived(cls, value: Any, check: Callable[[Any], Any]) -> Any:
        return value if value is FLAT or type(value) is LazyPrompt else check(value)

    @field_serializer("messages")
    def _dump_messages(self, _: Any) -> Any:
        return peek_messages(self)

    @field_serializer("prompt")
    def _dump_prompt(self, _: Any) -> str | None:
        return self.prompt

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SHAPES_CONVERSATION:  # so that the episode aligns its turns again
            self.__dict__["messages"] = self.messages
        super().__setattr__(name, value)

    def __iter__(self) -> Generator[tuple[str, Any], None, None]:
        yield from ((name, getattr(self, name)) for name in vars(self))

    def __repr_args__(self) -> Any:
        return iter(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Turn) and _compared(self) == _compared(other)


def _compared(turn: Turn) -> dict[str, Any]:
    return vars(turn) | {"prompt": turn.prompt}


def peek_messages(turn: Turn) -> list[Message]:
    """A turn's messages, for reading only."""
    held = turn.__dict__["messages"]
    messages: list[Message] = held.peek() if type(held) is Context else held
    return messages


def held_prompt(turn: Turn) -> HeldPrompt:
    """A turn's prompt, without putting it together."""
    prompt: HeldPrompt = turn.__dict__["prompt"]
    return prompt


def _messages(turn: Turn) -> Any:
    held = turn.__dict__["messages"]
    return held.listed() if type(held) is Context else held


def _prompt(turn: Turn) -> str | None:
    held = held_prompt(turn)
    if held is FLAT:
        return flat_text(peek_messages(turn))
    return str(held) if isinstance(held, LazyPrompt) else held


class _Derived:
    """A field of `Turn` that is computed from what the turn holds."""

    def __init__(self, name: str, compute: Callable[[Turn], Any]) -> None:
        self._name, self._compute = name, compute

    def __get__(self, turn: Turn | None, _: type) -> Any:
        if turn is None:  # otherwise a subclass would take this for the field's default
            raise AttributeError(self._name)
        return self._compute(turn)

    def __set__(self, turn: Turn, value: Any) -> None:
        turn.__dict__[self._name] = value


Turn.messages = _Derived("messages", _messages)  # type: ignore[assignment]
Turn.prompt = _Derived("prompt", _prompt)  # type: ignore[assignment]


def is_context_overflow(text: str) -> bool:
    """Whether an error says that the conversation did not fit in the model's context window."""
    return _OVERFLOW.search(text) is not None
