"""The connection to an OpenEnv server.

It uses the server's WebSocket protocol directly. OpenEnv's own client silently reconnects after a
lost connection, and would then step an environment that was never reset.
"""

import json
import threading
import time
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import urlsplit

import httpx
from websockets import ConnectionClosed, State, WebSocketException
from websockets.sync.client import ClientConnection, connect

from rollbook.errors import InputError, RollbookError, first_line
from rollbook.redaction import redact

FULL_SERVER_WAIT_S = 30.0
_TIMEOUT_S, _CONNECT_S, _POLL_S = 600.0, 10.0, 0.1
_MAX_MESSAGE_BYTES = 100 * 2**20
_LOOPBACK = ("localhost", "127.0.0.1", "::1")

# One lock for each address, so that only the first worker in line polls a full server.
_queues: dict[str, threading.Lock] = {}
# The thread of each open session in this process.
_holders: dict["Session", int] = {}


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
