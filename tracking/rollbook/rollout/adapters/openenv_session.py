"""A session on an OpenEnv server, which by default has room for only one."""

import re
import threading
import time
from typing import Any

from openenv.core.generic_client import GenericEnvClient

from rollbook.errors import InputError, RollbookError, first_line
from rollbook.redaction import redact

PATIENCE_S = 30.0
"""How long to wait for a server that other clients fill."""
TIMEOUT_S = 600.0
_PAUSE_S = 0.1

# One lock for each address, so that only the first in line polls a full server.
_queues: dict[str, threading.Lock] = {}
# The thread of each session that this process has.
_holders: dict["Session", int] = {}


class Session:
    def __init__(self, url: str) -> None:
        self._url = url
        # No ping time-out: a server that is deep in a step may not answer pings.
        self._client = GenericEnvClient(
            url, message_timeout_s=TIMEOUT_S, websocket_ping_timeout_s=None
        ).sync()
        self._socket: Any = None

    def reset(self, seed: int) -> Any:
        if not self._is_open:
            with _queues.setdefault(self._url, threading.Lock()):
                self._wait_for_room()
                _holders[self] = threading.get_ident()
        return self._client.reset(seed=seed)

    def step(self, action: dict[str, Any]) -> Any:
        """What the action led to, or None if the server refused it as invalid."""
        # The client would connect again in silence, and step an environment that was never reset.
        if not self._is_open:
            raise RollbookError("the OpenEnv server closed the session in mid-episode")
        try:
            return self._client.step(action)
        except RuntimeError as error:
            if _code(error) == "VALIDATION_ERROR":
                return None
            raise

    def close(self) -> None:
        _holders.pop(self, None)
        self._client.close()

    @property
    def _is_open(self) -> bool:
        return self._socket is not None and self._socket.close_code is None

    def _wait_for_room(self) -> None:
        """Without limit, as long as another of our workers has a session to give up."""
        me, deadline = threading.get_ident(), time.monotonic() + PATIENCE_S
        while not self._try_to_open():
            holders = _holders.copy().items()
            if any(other._url == self._url and thread != me for other, thread in holders):
                deadline = time.monotonic() + PATIENCE_S
            elif time.monotonic() > deadline:
                raise InputError(
                    f"--env openenv:{redact(self._url)} has had no free session for "
                    f"{PATIENCE_S:g} s: close its other clients, or raise its max_concurrent_envs"
                )
            time.sleep(_PAUSE_S)

    def _try_to_open(self) -> bool:
        try:
            self._client.state()  # a full server accepts the connection, and refuses any message
        except ConnectionError as error:
            raise unreachable(self._url, error.__cause__ or error) from None
        except RuntimeError as error:
            if _code(error) == "CAPACITY_REACHED":
                self._client.disconnect()
                return False
            if _code(error) != "EXECUTION_ERROR":  # there need be no state before a reset
                raise
        self._socket = self._client._ws
        return True


def unreachable(url: str, cause: BaseException) -> InputError:
    return InputError(
        redact(
            f"--env openenv:{url} reaches no OpenEnv server ({first_line(cause)}): "
            "start it, or correct the address"
        )
    )


def _code(error: RuntimeError) -> str | None:
    """The client passes on the server's error code only in its message."""
    match = re.search(r"\(code: (\w+)\)\Z", str(error))
    return match[1] if match else None
