"""A running OpenEnv server as a Rollbook `Environment`."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx
from jsonschema import Draft202012Validator  # type: ignore[import-untyped]
from referencing import Registry
from websockets import ConnectionClosed, State, WebSocketException
from websockets.sync.client import ClientConnection, connect

from rollbook.errors import InputError, RollbookError, first_line
from rollbook.records.message import text_of
from rollbook.records.values import plain_text
from rollbook.redaction import redact
from rollbook.rollout.adapters import reported_success
from rollbook.rollout.environment import Environment, Mode, Result, Start, Transition, find_json
from rollbook.rollout.tools import Tool, ToolError

_CALL_FIELDS = ("tool_name", "result", "error", "metadata")
FULL_SERVER_WAIT_S = 30.0
_TIMEOUT_S, _CONNECT_S, _POLL_S = 600.0, 10.0, 0.1
_MAX_MESSAGE_BYTES = 100 * 2**20
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

# One lock for each address, so that only the first worker in line polls a full server.
_queues: dict[str, threading.Lock] = {}
# The thread of each open session in this process.
_holders: dict["Session", int] = {}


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
    return f"{text}\n{plain_text(added)}".lstrip("\n") if added else text


def _content(result: Any) -> str:
    """An MCP result has a list of content parts, but an environment may give any value."""
    is_wrapped = isinstance(result, dict) and isinstance(result.get("content"), list)
    return text_of(result["content"] if is_wrapped else result)


def _has_failed(response: dict[str, Any]) -> bool:
    result = response["result"] if isinstance(response.get("result"), dict) else {}
    return bool(response.get("error") or result.get("is_error") or result.get("isError"))


class _ServerError(RollbookError):
    def __init__(self, details: dict[str, Any]) -> None:
        self.code = details.get("code")
        super().__init__(f"the OpenEnv server failed ({self.code}): {details.get('message')}")


class Session:
    """A session on an OpenEnv server, which by default allows only one at a time."""

    def __init__(self, url: str) -> None:
        self._url, self._connection = url, ExitStack()
        self._socket: ClientConnection | None = None

    def reset(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if self._socket is None or self._socket.state is not State.OPEN:
            with _queues.setdefault(self._url, threading.Lock()):
                self._wait_for_room()
                _holders[self] = threading.get_ident()
        return self._call(type="reset", data=arguments)

    def step(self, action: dict[str, Any]) -> dict[str, Any] | None:
        """The server's result, or None if it rejected the action as invalid."""
        try:
            return self._call(type="step", data=action)
        except _ServerError as error:
            if error.code != "VALIDATION_ERROR":
                raise
            return None

    def mcp(self, method: str, **params: Any) -> dict[str, Any]:
        """The JSON-RPC response to an MCP request. It takes no step, and gets no reward."""
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        try:
            return self._call(type="mcp", data=request)
        except _ServerError as error:  # an older server
            return {"error": {"message": str(error)}}

    def close(self) -> None:
        _holders.pop(self, None)
        if self._socket:
            with suppress(ConnectionClosed):
                self._socket.send(json.dumps({"type": "close"}))
        self._connection.close()

    def _call(self, **message: Any) -> dict[str, Any]:
        assert self._socket
        with suppress(ConnectionClosed):  # a server that hangs up may have sent its reason first
            self._socket.send(json.dumps(message))
        try:
            reply = json.loads(self._socket.recv(_TIMEOUT_S))
        except ConnectionClosed:
            raise RollbookError("the OpenEnv server closed the session in mid-episode") from None
        except TimeoutError:
            self.close()  # or its late reply would be taken for the next one
            raise RollbookError(f"the OpenEnv server timed out after {_TIMEOUT_S:g} s") from None
        data: dict[str, Any] = reply.get("data", {})
        if reply.get("type") == "error":
            raise _ServerError(data)
        return data

    def _wait_for_room(self) -> None:
        """There is no time limit while another of our workers holds a session."""
        me, deadline = threading.get_ident(), time.monotonic() + FULL_SERVER_WAIT_S
        while not self._try_to_connect():
            holders = _holders.copy().items()
            if any(other._url == self._url and thread != me for other, thread in holders):
                deadline = time.monotonic() + FULL_SERVER_WAIT_S
            elif time.monotonic() > deadline:
                raise InputError(
                    f"--env openenv:{redact(self._url)} has had no free session for "
                    f"{FULL_SERVER_WAIT_S:g} s: close its other clients, or raise its "
                    "max_concurrent_envs"
                )
            time.sleep(_POLL_S)

    def _try_to_connect(self) -> bool:
        self.close()
        try:
            self._socket = self._connection.enter_context(
                connect(
                    _route(self._url, "ws", "ws"),
                    open_timeout=_CONNECT_S,
                    ping_timeout=None,  # a server in the middle of a long step may not answer
                    max_size=_MAX_MESSAGE_BYTES,
                    proxy=None if urlsplit(self._url).hostname in _LOOPBACK else True,
                )
            )
            self._call(type="state")  # a full server accepts the connection, and then refuses this
        except (OSError, WebSocketException) as error:
            raise _unreachable(self._url, error) from None
        except _ServerError as error:
            if error.code == "CAPACITY_REACHED":
                return False
            if error.code != "EXECUTION_ERROR":  # there need be no state before a reset
                raise
        return True


def check_address(url: str) -> None:
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = parts.hostname and parts.port != 0 and not (parts.query or parts.fragment)
        if parts.scheme in ("http", "https", "ws", "wss") and is_plain:
            return
    # Not quoted, as a password in a malformed address would not be recognised.
    raise InputError("--env openenv:URL needs a server's address, as in http://localhost:8000")


def fetch(url: str, route: str) -> dict[str, Any]:
    """A JSON object from one of the server's HTTP routes, which is empty if there is none."""
    try:
        response = httpx.get(
            _route(url, "http", route),
            timeout=httpx.Timeout(_TIMEOUT_S, connect=_CONNECT_S),
            trust_env=urlsplit(url).hostname not in _LOOPBACK,  # no proxy for this machine
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise _unreachable(url, error) from None
    with suppress(ValueError):
        if response.is_success and isinstance(body := response.json(), dict):
            return body
    return {}


def _route(url: str, scheme: str, route: str) -> str:
    parts = urlsplit(url.rstrip("/"))
    secure = "s" if parts.scheme in ("https", "wss") else ""
    return f"{scheme}{secure}://{parts.netloc}{parts.path}/{route}"


def _unreachable(url: str, cause: BaseException) -> InputError:
    problem = redact(f"--env openenv:{url} reaches no OpenEnv server ({first_line(cause)})")
    return InputError(f"{problem}: start it, or correct the address")
