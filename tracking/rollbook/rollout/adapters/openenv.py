"""A running OpenEnv server as a Rollbook `Environment`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from jsonschema import Draft202012Validator  # type: ignore[import-untyped]
from referencing import Registry

from rollbook.errors import InputError
from rollbook.records.message import text_of
from rollbook.rollout.adapters import reported_success
from rollbook.rollout.adapters.openenv_session import Session, check_address, fetch
from rollbook.rollout.environment import Environment, Mode, Result, Start, Transition
from rollbook.rollout.json_search import find_json
from rollbook.rollout.tools import Tool, ToolError, result_text

_CALL_FIELDS = ("tool_name", "result", "error", "metadata")


class OpenEnvEnvironment(Environment):
    """It opens no session until its first reset. No default action suits every server, so an
    action that is unparsed or rejected costs a step in which nothing happens."""

    def __init__(self, url: str, /, **arguments: Any) -> None:
        """`arguments` go to the server's `reset`."""
        check_address(url)
        if "seed" in arguments:
            raise InputError("--env-arg cannot set the seed of an OpenEnv server: use --seeds")
        self._arguments = arguments
        about = fetch(url, "metadata")
        self.version = str(about.get("version") or "unknown")
        self.goal = about.get("description") or ""
        self._schema: dict[str, Any] = fetch(url, "schema").get("action") or {}
        # With a registry of its own, it does not fetch the addresses that a schema names.
        self._validator = Draft202012Validator(self._schema, registry=Registry())
        self._session = Session(url)
        self._observation: dict[str, Any] = {}
        self._success: bool | None = None
        self._tools: list[Tool] = []
        self._acts_by_tools = False
        """Its actions are calls of tools. Another server may offer tools beside its actions."""

    def reset(self, seed: int, scenario: str | None = None, difficulty: str | None = None) -> Start:
        self._success = None
        started = self._session.reset(self._arguments | {"seed": seed})
        self._observation = _visible(started.get("observation", {}))
        self._tools = self._list_tools()
        return Start(self._observation)

    def step(self, action: dict[str, Any] | str | None) -> Transition:
        if isinstance(action, str):  # an answer in place of a call; many servers never say `done`
            return Transition(
                self._observation, 0.0, done=True, info={"note": "no tool was called"}
            )
        result = None if action is None else self._session.step(action)
        if result is None:
            note = "no valid action was given" if action is None else "the action was refused"
            shown = self._observation | {"invalid_action": f"{note}, so nothing happened"}
            return Transition(shown, 0.0, info={"note": note})
        return self._transition(result)

    def model_tools(self) -> list[Tool]:
        return self._tools

    def result(self) -> Result:
        return Result(success=self._success)

    def instructions(self, mode: Mode) -> str:
        if self._acts_by_tools:
            form = "Use the tools. A reply without a call ends the episode."
            return f"{self.goal}\n\n{form}".strip()
        form = "Each message is an observation. Answer with your action, as one JSON object"
        if self._schema:
            form += f" that fits this schema: {json.dumps(self._schema, ensure_ascii=False)}"
        return f"{self.goal}\n\n{form}".strip()

    def parse(self, completion: str) -> dict[str, Any] | str | None:
        if self._acts_by_tools:  # a call may also be written as the server's own action
            found = find_json(completion, dict) or {}
            is_action = found.get("type") == "list_tools" or "tool_name" in found
            return {"type": "call_tool"} | found if is_action else completion
        return next(filter(self._validator.is_valid, self._candidates(completion)), None)

    def close(self) -> None:
        self._session.close()

    def _transition(self, result: dict[str, Any]) -> Transition:
        info = result.get("metadata") or {}
        self._observation = _visible(result.get("observation", {}))
        self._success = reported_success(info, otherwise=self._success)
        reward = None if result.get("reward") is None else float(result["reward"])
        return Transition(self._observation, reward, done=result.get("done", False), info=info)

    def _list_tools(self) -> list[Tool]:
        listed = self._session.mcp("tools/list").get("result")
        fields = self._schema.get("properties", {}).keys()
        stepped = None
        if listed and ("tool_name" in fields or fields <= {"metadata", "type"}):
            # Only this way lists the tools that are for simulation alone.
            stepped = self._session.step({"type": "list_tools"})
        if stepped and stepped["observation"].get("tools"):
            listed = stepped["observation"]
        tools = (listed or {}).get("tools", [])
        self._acts_by_tools = bool(stepped and tools)
        call = self._step_by_call if self._acts_by_tools else self._call_beside_steps
        return [
            Tool(
                tool["name"],
                tool.get("description") or "",
                tool.get("input_schema") or tool.get("inputSchema") or {"type": "object"},
                partial(call, tool["name"]),
            )
            for tool in tools
        ]

    def _step_by_call(self, name: str, /, **arguments: Any) -> Transition:
        """Only a step carries the server's reward and `done`."""
        result = self._session.step(
            {"type": "call_tool", "tool_name": name, "arguments": arguments}
        )
        if result is None:
            raise ToolError("the call was refused")
        observation, transition = result.get("observation", {}), self._transition(result)
        info = {**transition.info, **({"is_error": True} if _has_failed(observation) else {})}
        return replace(transition, observation=_call_result(observation), info=info)

    def _call_beside_steps(self, name: str, /, **arguments: Any) -> str:
        response = self._session.mcp("tools/call", name=name, arguments=arguments)
        text = _call_result({name: response.get(name) for name in ("result", "error")})
        if _has_failed(response):
            raise ToolError(text.removeprefix("Error: "))
        return text

    def _candidates(self, completion: str) -> Iterator[dict[str, Any]]:
        """An object, or the bare value of the action's only required field."""
        required = self._schema.get("required", [])
        if (found := find_json(completion, dict)) is not None:
            yield found
        elif len(required) == 1 and completion.strip():
            with suppress(ValueError, RecursionError):
                yield {required[0]: json.loads(completion)}
            yield {required[0]: completion.strip()}


def _visible(observation: dict[str, Any]) -> dict[str, Any]:
    """Metadata is hidden from the model, like Gymnasium's `info`, unless there is nothing else."""
    return {name: value for name, value in observation.items() if name != "metadata"} or observation


def _call_result(observation: dict[str, Any]) -> str:
    """The tool's own text, and any field that the environment has added to the observation."""
    if error := observation.get("error"):
        text = f"Error: {error.get('message') if isinstance(error, dict) else error}"
    else:
        text = _content(observation.get("result"))
    added = {name: value for name, value in observation.items() if name not in _CALL_FIELDS}
    return f"{text}\n{result_text(added)}".lstrip("\n") if added else text


def _content(result: Any) -> str:
    """An MCP result has a list of content parts, but an environment may give any value."""
    is_wrapped = isinstance(result, dict) and isinstance(result.get("content"), list)
    return text_of(result["content"] if is_wrapped else result)


def _has_failed(response: dict[str, Any]) -> bool:
    result = response["result"] if isinstance(response.get("result"), dict) else {}
    return bool(response.get("error") or result.get("is_error") or result.get("isError"))
