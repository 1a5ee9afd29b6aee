"""A running OpenEnv server as one of our environments."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import httpx
from jsonschema import Draft202012Validator  # type: ignore[import-untyped]
from referencing import Registry

from rollbook.errors import InputError
from rollbook.rollout.adapters.openenv_session import TIMEOUT_S, Session, unreachable
from rollbook.rollout.adapters.success import reported_success
from rollbook.rollout.environment import Environment, Mode, Result, Start, Transition
from rollbook.rollout.json_search import find_json

_CONNECT_S = 10.0
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class OpenEnvEnvironment(Environment):
    """It takes no session until its first reset. There is no action that every server accepts,
    so one that is unparsed or refused costs a step in which nothing happens."""

    def __init__(self, url: str) -> None:
        _check_address(url)
        about = _fetch(url, "metadata")
        self.version = str(about.get("version") or "unknown")
        self.goal = about.get("description") or ""
        self._schema: dict[str, Any] = _fetch(url, "schema").get("action") or {}
        # With a registry of its own, it does not fetch the addresses that a schema names.
        self._validator = Draft202012Validator(self._schema, registry=Registry())
        self._session = Session(url)
        self._observation: dict[str, Any] = {}
        self._success: bool | None = None

    def reset(self, seed: int, scenario: str | None = None, difficulty: str | None = None) -> Start:
        self._success = None
        self._observation = _visible(self._session.reset(seed).observation)
        return Start(self._observation)

    def step(self, action: dict[str, Any] | None) -> Transition:
        result = None if action is None else self._session.step(action)
        if result is None:
            note = "no valid action was given" if action is None else "the action was refused"
            shown = self._observation | {"invalid_action": f"{note}, so nothing happened"}
            return Transition(shown, 0.0, info={"note": note})
        info = result.metadata or {}
        self._observation = _visible(result.observation)
        self._success = reported_success(info, otherwise=self._success)
        reward = None if result.reward is None else float(result.reward)
        return Transition(self._observation, reward, done=result.done, info=info)

    def result(self) -> Result:
        return Result(success=self._success)

    def instructions(self, mode: Mode) -> str:
        form = "Each message is an observation. Answer with your action, as one JSON object"
        if self._schema:
            form += f" that fits this schema: {json.dumps(self._schema, ensure_ascii=False)}"
        return f"{self.goal}\n\n{form}".strip()

    def parse(self, completion: str) -> dict[str, Any] | None:
        return next(filter(self._validator.is_valid, self._readings(completion)), None)

    def close(self) -> None:
        self._session.close()

    def _readings(self, completion: str) -> Iterator[dict[str, Any]]:
        """An object, or the bare value of the action's only required field."""
        required = self._schema.get("required", [])
        if (found := find_json(completion, dict)) is not None:
            yield found
        elif len(required) == 1 and completion.strip():
            with suppress(ValueError, RecursionError):
                yield {required[0]: json.loads(completion)}
            yield {required[0]: completion.strip()}


def _visible(observation: dict[str, Any]) -> dict[str, Any]:
    """Metadata is for the record, like Gymnasium's `info`, unless it is all that there is."""
    return {name: value for name, value in observation.items() if name != "metadata"} or observation


def _check_address(url: str) -> None:
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = parts.hostname and parts.port != 0 and not (parts.query or parts.fragment)
        if parts.scheme in ("http", "https", "ws", "wss") and is_plain:
            return
    # Not quoted, as a password in a malformed address would not be recognised.
    raise InputError("--env openenv:URL needs a server's address, as in http://localhost:8000")


def _fetch(url: str, route: str) -> dict[str, Any]:
    """What the server says of itself over HTTP, or nothing if it lacks the route."""
    parts = urlsplit(url.rstrip("/"))
    try:
        response = httpx.get(
            f"{parts.scheme.replace('ws', 'http')}://{parts.netloc}{parts.path}/{route}",
            timeout=httpx.Timeout(TIMEOUT_S, connect=_CONNECT_S),
            trust_env=parts.hostname not in _LOOPBACK,  # no proxy, as in OpenEnv's client
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise unreachable(url, error) from None
    with suppress(ValueError):
        if response.is_success and isinstance(body := response.json(), dict):
            return body
    return {}
