"""Tools: describing Python functions to a model, and running its calls of them."""

import inspect
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from rollbook.errors import InputError, RollbookError, first_line
from rollbook.records.message import ToolCall
from rollbook.records.values import plain
from rollbook.redaction import redact
from rollbook.rollout.concurrency import TimeLimit, TimeLimitError, resolve
from rollbook.rollout.user_code import load_object


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]
    """The JSON Schema of its arguments."""
    function: Callable[..., Any]
    """Called with the arguments by keyword. It may be `async`."""

    def as_dict(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        fields = {"name": self.name, "description": self.description}
        return {"type": "function", "function": fields | {"parameters": self.parameters}}

    def with_time_limit(self, limit: TimeLimit, *, ends_episode: bool = False) -> "Tool":
        """A call that takes too long is an error that the model sees, unless it `ends_episode`."""

        def call(**arguments: Any) -> Any:
            try:
                return limit.call(f"the tool {self.name}", lambda: self.function(**arguments))
            except TimeLimitError as error:
                if ends_episode:
                    raise
                raise ToolError(str(error).partition(":")[0]) from None

        return replace(self, function=call)

    def taking_turns(self, turns: threading.Semaphore) -> "Tool":
        def call(**arguments: Any) -> Any:
            with turns:
                return resolve(self.function(**arguments))

        return replace(self, function=call)


class ToolResult(NamedTuple):
    value: Any
    is_error: bool = False


class ToolError(Exception):
    """A failure whose message the model sees word for word."""


class Toolbox:
    """The tools that one episode offers."""

    def __init__(self, tools: Iterable[Tool | Callable[..., Any]]) -> None:
        self._tools: dict[str, Tool] = {}
        for tool in map(as_tool, tools):
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise InputError(f"two tools are named {tool.name!r}: rename one")
        self.schemas = [tool.as_dict() for tool in self._tools.values()]

    def run(self, call: ToolCall) -> ToolResult:
        """A failure is a result, except a `RollbookError`, such as an environment's lost server."""
        if (tool := self._tools.get(call.name or "")) is None:
            return _failed(f"there is no tool {call.name!r}; there are {', '.join(self._tools)}")
        if (arguments := call.parsed_arguments) is None:
            return _failed("the arguments are not a JSON object")
        try:
            return ToolResult(resolve(tool.function(**plain(arguments))))
        except RollbookError:
            raise
        except ToolError as error:
            return _failed(str(error))
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            return _failed(f"invalid arguments ({'; '.join(problems)})")
        except (Exception, SystemExit) as error:
            return _failed(f"{type(error).__name__}: {error}")


def load_tools(given: Iterable[Any]) -> list[Tool]:
    """Each item is a function, or a reference to a function or to a list of them."""
    tools: list[Tool] = []
    for item in given:
        if isinstance(item, str) and ":" not in item:
            raise InputError(f"--tools {item} names no function: give module:name or file.py:name")
        found = load_object(item, "--tools") if isinstance(item, str) else item
        tools += map(as_tool, found if isinstance(found, list | tuple) else [found])
    Toolbox(tools)  # refuses a repeated name
    return tools


def _failed(reason: str) -> ToolResult:
    return ToolResult(f"Error: {redact(reason)}", is_error=True)


def as_tool(function: Tool | Callable[..., Any]) -> Tool:
    """Describe a function from its signature and docstring."""
    if isinstance(function, Tool):
        return function
    import docstring_parser

    inner = getattr(function, "func", function)  # of a partial
    if not inspect.isroutine(inner):
        raise InputError(f"the tool {function!r:.60} is not a function: give functions or methods")
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(cast(Any, function))
        schema = adapter.json_schema()
    except (PydanticUserError, NameError, TypeError, ValueError) as error:
        raise InputError(
            f"the tool {inner.__name__} cannot be described to a model ({first_line(error)}): "
            "give its arguments types that JSON has"
        ) from error
    if schema.get("type") != "object":
        raise InputError(f"the tool {inner.__name__} takes arguments by position: give each a name")
    docstring = docstring_parser.parse(inspect.getdoc(inner) or "")
    explained = {parameter.arg_name: parameter.description for parameter in docstring.params}
    for name, argument in schema["properties"].items():
        argument.pop("title", None)
        if explained.get(name):
            argument["description"] = explained[name]
    description = (docstring.description or "").strip()
    return Tool(inner.__name__, description, schema, lambda **named: adapter.validate_python(named))
