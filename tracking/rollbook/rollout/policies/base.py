"""The interface between the rollout loop and a policy, and the shapes of its messages."""

import hashlib
import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from rollbook.errors import InputError, RollbookError
from rollbook.records.message import (
    ASSISTANT,
    TOOL,
    USER,
    Message,
    ToolCall,
    content_parts,
    read_tool_call,
    separate_reasoning,
    text_of,
    tool_calls_of,
)
from rollbook.records.reasoning import strip_reasoning
from rollbook.records.values import plain
from rollbook.redaction import Secret
from rollbook.rollout.concurrency import AdaptiveLimit
from rollbook.rollout.environment import Mode

DEFAULT_TIMEOUT_S = 600
"""For commands and servers. Functions and local models have a limit only if the user gives one."""

ToolSchema = dict[str, Any]
"""A tool's name, description and parameters, in OpenAI's shape."""
Sampling = dict[str, Any]
"""The fields of a request that the user gave, such as `temperature` and `stop`."""
REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks")
_OTHER_SHAPES = ("name", "arguments", "input", "index")
CALL_TAGS = OPEN_CALL, CLOSE_CALL = "<tool_call>", "</tool_call>"

_INSTRUCTIONS = (
    "You may call these tools:\n<tools>\n{tools}\n</tools>\n\nWrite each call in this form:\n"
    '<tool_call>\n{{"name": NAME, "arguments": JSON_OBJECT}}\n</tool_call>'
)
_CALL = re.compile(rf"{OPEN_CALL}(.*?)(?:{CLOSE_CALL}|(?={OPEN_CALL})|\Z)", re.DOTALL)
_TAG = re.compile(r"<(?=/?(?:think|tool_call))")  # within a call, it is escaped as JSON allows
_NAME = re.compile(r'"name"\s*:\s*"([^"\\]+)"')


class PolicyError(RollbookError):
    """One call failed. That episode is an error, and the run continues."""


class ServerFaultError(PolicyError):
    """The model's server is down, overloaded or slow, which may pass."""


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
    latency_s: float | None = None
    """If the policy knows better than the time that its call took."""
    sent_back: Message = field(default_factory=dict)
    """The fields of the message that carry its reasoning through a tool loop."""
    earlier: "Sequence[Message | Reply]" = ()
    """If the policy ran an agent loop itself: the whole conversation before this reply."""
    later: Sequence[Message] = ()
    """And what came after it."""

    def cost_at(self, price: tuple[float, float] | None) -> float | None:
        """What the server charged, or else its tokens at these dollars per million."""
        tokens_in, tokens_out = self.input_tokens, self.output_tokens
        if self.cost is not None or not price or tokens_in is None or tokens_out is None:
            return self.cost
        return (tokens_in * price[0] + tokens_out * price[1]) / 1e6


class Policy(ABC):
    """Answers prompts. One instance serves every worker thread at once."""

    name: str
    """Stored as the run's `policy`."""
    default_workers: int | None = None
    """How many episodes to run at once without `--workers`."""
    limit: AdaptiveLimit | None = None
    """How many calls its server takes at present, if that is to decide instead."""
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

    def check_images(self, image: Message) -> None:
        """Refuse a dataset with images, of which this part is one, unless the model sees them."""
        raise InputError(
            f"the dataset has images, which the policy {self.name} cannot be sent: serve a vision "
            "model and use --policy openai:MODEL, or give a function that takes messages"
        )

    def check_prefill(self) -> None:  # noqa: B027
        """Refuse prompts that end with the start of the reply, unless the model continues it."""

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
    return "\n\n".join(parts if prefill_of(messages) else [*parts, "Assistant:"])


def prefill_of(messages: Sequence[Message]) -> str:
    """The start of the reply, if the prompt ends with one for the model to continue."""
    is_prefill = messages and messages[-1].get("role") == ASSISTANT
    return text_of(messages[-1].get("content")) if is_prefill else ""


def option_of(field: str) -> str:
    """The option that sets a field of `Sampling`."""
    is_own = field in ("temperature", "top_p", "max_tokens")
    return "--" + field.replace("_", "-") if is_own else f"--sampling {field}"


def reasoning_fields(message: Message) -> Message:
    """What a server wants back of a reply's reasoning: its own fields, or its thinking parts."""
    fields = {name: message[name] for name in REASONING_FIELDS if message.get(name) is not None}
    if any("thinking" in str(part.get("type")) for part in content_parts(message)):
        parts = message["content"]
        fields["content"] = [part for part in parts if not tool_calls_of({"content": [part]})]
    return fields


def _flat_text(message: Message) -> str:
    if type(content := message.get("content")) is str and "tool_calls" not in message:
        return content
    calls = (f"{c.name}({c.arguments_text})" for c in map(read_tool_call, tool_calls_of(message)))
    return "\n".join(filter(None, [text_of(content), *calls]))


def turn_seed(seed: int, sample: int, turn: int, salt: int | None = None) -> int:
    """A seed for one call, hashed so that it is independent of the environment's."""
    key = f"{seed}/{sample}/{turn}" + ("" if salt is None else f"/{salt}")
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:7])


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


def standard_call(call: dict[str, Any]) -> dict[str, Any]:
    """In OpenAI's shape. Unknown fields stay: Gemini wants its signature of each call back."""
    others = {key: value for key, value in call.items() if key not in _OTHER_SHAPES}
    return others | read_tool_call(call).as_dict()


def for_server(message: Message) -> Message:
    """A copy that a strict server accepts."""
    sent: Message = plain(message)
    sent.pop("is_error", None)
    if sent.get("tool_calls"):
        sent["tool_calls"] = [
            standard_call(call) | _repaired(call).as_dict() for call in tool_calls_of(sent)
        ]
    return sent


def for_template(message: Message) -> Message:
    """With its content as text, and each call's arguments as an object."""
    shown = message | {"content": text_of(message.get("content"))}
    shown.pop("tool_calls", None)  # templates ask whether the key is there
    if thought := separate_reasoning(message):
        shown["reasoning_content"] = thought
        if not shown["content"]:  # gpt-oss's name for it, whose template refuses both at once
            shown["thinking"] = thought
    if calls := list(map(_repaired, tool_calls_of(message))):
        shown["tool_calls"] = [
            call.as_dict() | {"function": {"name": call.name, "arguments": call.parsed_arguments}}
            for call in calls
        ]
    return shown


def _repaired(given: dict[str, Any]) -> ToolCall:
    """Servers parse the arguments of earlier calls, and refuse the whole request if they cannot."""
    call = read_tool_call(given)
    arguments = call.arguments or "{}"
    if call.parsed_arguments is None:
        arguments = json.dumps({"invalid_json": call.arguments_text}, ensure_ascii=False)
    return ToolCall(call.id, call.name or "unnamed", arguments)


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """The conversation with calls in the assistant's text, and results from the user."""
    written: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == TOOL):
        if is_result:
            results = (f"<tool_response>\n{_text(each)}\n</tool_response>" for each in run)
            written.append({"role": USER, "content": "\n".join(results)})
        else:
            written += [{"role": each["role"], "content": _text(each)} for each in run]
    return written


def as_text_messages(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> list[Message]:
    """For a model that has only text: the tools in the system message, in the form of Hermes."""
    written = with_calls_as_text(messages)
    system = [written.pop(0)["content"]] if written[0]["role"] == "system" else []
    system.append(_INSTRUCTIONS.format(tools="\n".join(map(_json, tools))))
    return [{"role": "system", "content": "\n\n".join(system)}, *written]


def split_calls(completion: str) -> tuple[str, list[dict[str, Any]]]:
    """The text without its calls, and the calls. One in the reasoning was only considered."""
    answer = strip_reasoning(completion)
    calls = [_read_call(body.strip()).as_dict() for body in _CALL.findall(answer)]
    if not calls:
        return completion, []
    if completion.endswith(answer):
        return completion.removesuffix(answer) + _CALL.sub("", answer).strip(), calls
    return _CALL.sub("", completion).strip(), calls


def _read_call(body: str) -> ToolCall:
    """A call that does not parse is still a call, so that the model is told what was wrong."""
    if not (fields := ToolCall(None, None, body).parsed_arguments):
        name = _NAME.search(body)
        return ToolCall(None, name[1] if name else None, body)
    return read_tool_call({"arguments": fields.get("parameters")} | fields)._replace(id=None)


def _text(message: Message) -> str:
    bodies = (
        f'{{"name": {_json(call.name)}, "arguments": {call.arguments_text}}}'
        for call in map(read_tool_call, message.get("tool_calls") or ())
    )
    calls = ["\n".join([OPEN_CALL, _TAG.sub(r"\\u003c", body), CLOSE_CALL]) for body in bodies]
    return "\n".join(filter(None, [text_of(message.get("content")), *calls]))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
