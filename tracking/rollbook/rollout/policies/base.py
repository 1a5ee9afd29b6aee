"""The interface between the rollout loop and a policy, and the shapes of its messages."""

import hashlib
import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rollbook.errors import RollbookError
from rollbook.records.message import (
    TOOL,
    USER,
    Message,
    ToolCall,
    read_tool_call,
    text_of,
    tool_calls_of,
)
from rollbook.records.reasoning import strip_reasoning
from rollbook.records.values import plain
from rollbook.redaction import Secret
from rollbook.rollout.environment import Mode

DEFAULT_TIMEOUT_S = 600
"""For commands and servers. Functions and local models have a limit only if the user gives one."""

ToolSchema = dict[str, Any]
"""A tool's name, description and parameters, in OpenAI's shape."""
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


def as_text_messages(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> list[Message]:
    """The conversation with the tools in its system message, and results from the user."""
    written: list[Message] = []
    for is_result, run in groupby(messages, lambda message: message["role"] == TOOL):
        if is_result:
            results = (f"<tool_response>\n{_text(each)}\n</tool_response>" for each in run)
            written.append({"role": USER, "content": "\n".join(results)})
        else:
            written += [{"role": each["role"], "content": _text(each)} for each in run]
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
