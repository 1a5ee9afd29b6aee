"""A model behind an OpenAI-compatible server as a policy."""

import hashlib
import json
import os
import random
import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import openai

from rollbook.errors import InputError, RollbookError, first_line
from rollbook.records.values import replace_leaves
from rollbook.redaction import Secret, hide, redact
from rollbook.rollout.concurrency import TimeLimit
from rollbook.rollout.policies.base import (
    DEFAULT_TIMEOUT_S,
    Policy,
    PolicyError,
    PolicyTimeoutError,
    Reply,
    Request,
    Sampling,
    ServerFaultError,
    encodable,
    for_server,
)
from rollbook.rollout.policies.openai_reply import PromptChecks, ServerError, read_reply

RETRIES = 5
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 16.0
RATE_LIMIT_WAIT_S = 120.0
"""Limits are per minute, and the other workers may use up the next minute's requests too."""
# Not the global generator, which an environment or a trainer may have seeded.
_jitter = random.SystemRandom()

_SERVER = "the model server"
_OPENAI_URL = "https://api.openai.com/v1"
_CONNECT_S = 10.0
_MAX_QUOTED = 300
# Servers that answer a wrong model name with 400 or 422, and not with 404.
_WRONG_MODEL = re.compile(
    r"model_not_found|server is pinned to|(?:unknown|valid) model"
    r"|model\b.{0,200}(?:not exist|not found)",
    re.IGNORECASE,
)
_MODERATED = re.compile(r"moderat|flagged|guardrail|content.?(?:filter|policy)", re.IGNORECASE)
_HARMLESS = {"messages": [{"role": "user", "content": "Say OK."}]}


class OpenAIPolicy(Policy):
    stores_reasoning_apart = True

    def __init__(self, model: str, sampling: Sampling, timeout: float | None) -> None:
        if not model.strip():
            raise InputError("--policy openai: names no model: write openai:MODEL")
        self.name = f"openai:{model}"
        self._model, self._limit = model, TimeLimit(_SERVER, timeout or DEFAULT_TIMEOUT_S)
        self._sampling: dict[str, Any] = sampling.given()
        url, self._key = _read_variables()
        self._url = redact(url)
        self.secrets = [Secret(self._key, "OPENAI_API_KEY")]
        self._checks = PromptChecks()
        self._closed = threading.Event()
        self._client = openai.OpenAI(
            base_url=url,
            api_key=self._key or "none",  # the client insists on one
            timeout=_socket_timeout(self._limit.seconds),
            max_retries=0,  # its own retries end within seconds, and miss errors inside a 200
        )
        self._root: str | None = None
        self._check_server()

    def params(self) -> dict[str, Any]:
        return {"base_url": self._url}

    def fingerprint(self) -> str | None:
        """Of the weights' path, where the server says what it serves under this name."""
        return self._root and hashlib.sha256(ascii(self._root).encode()).hexdigest()[:16]

    def complete(self, request: Request) -> Reply:
        messages = list(map(for_server, request.messages))
        for message in messages:
            if message.get("tool_calls"):  # some servers refuse empty text, and all take null
                message["content"] = message.get("content") or None
        tools = {"tools": list(request.tools)} if request.tools else {}
        chat = replace_leaves({"messages": messages} | tools, encodable)
        deadline = time.monotonic() + self._limit.seconds
        # A socket's timeout restarts with every byte, so it cannot enforce the deadline.
        try:
            reply = self._limit.call(lambda: self._post_with_retries(chat, deadline))
        except PolicyTimeoutError as error:
            raise ServerFaultError(str(error)) from None
        self._checks.check_truncation(request, reply.input_tokens)
        self._checks.check_calls_are_parsed(request, reply)
        return self._checks.mark_open_reasoning(reply)

    def close(self) -> None:
        self._closed.set()
        self._client.close()
        self._limit.close()

    def _check_server(self) -> None:
        """Any answer will do: not every server lists its models, and not every key may ask."""
        try:
            with suppress(openai.APIStatusError, ValueError, LookupError, TypeError):
                listed = json.loads(
                    self._limit.call(self._client.models.with_raw_response.list).text
                )
                [self._root] = [one["root"] for one in listed["data"] if one["id"] == self._model]
        except (openai.APIConnectionError, PolicyTimeoutError) as error:
            self.close()
            cause = "timed out" if isinstance(error, PolicyError) else self._cause(error)
            raise InputError(
                f"no model server answers at {self._url} ({cause}): "
                "start it, or correct OPENAI_BASE_URL"
            ) from None

    def _post_with_retries(self, chat: dict[str, Any], deadline: float) -> Reply:
        """Exponential backoff. Rate limits are retried for a time, other failures a few times."""
        backoff, failures, rate_limited_s = FIRST_PAUSE_S, 0, 0.0
        while not self._closed.is_set():
            try:
                return self._post(chat, deadline)
            except ConnectionError as error:
                problem, status, asked = f"lost the model server ({error})", None, 0.0
            except ServerError as error:
                if error.http_status == 400 and error.code.startswith("content_filter"):  # Azure
                    return Reply("", finish_reason="content_filter")
                if not error.is_transient:
                    raise self._explain(error, deadline) from None
                problem = f"the model server failed ({self._describe(error)})"
                status, asked = error.status, error.retry_after
            pause = max(asked, backoff * _jitter.uniform(0.75, 1))
            backoff = min(2 * backoff, LONGEST_PAUSE_S)
            if status == 429 and rate_limited_s < RATE_LIMIT_WAIT_S:
                rate_limited_s += pause
            elif status != 429 and failures < RETRIES:
                failures += 1
            else:
                raise ServerFaultError(problem)
            if time.monotonic() + pause >= deadline:
                raise ServerFaultError(
                    f"{problem}, and a retry in {pause:,.1f} s would pass the --timeout of "
                    f"{self._limit.seconds:g} s"
                )
            self._closed.wait(pause)
        raise PolicyError("the run has stopped")

    def _post(self, chat: dict[str, Any], deadline: float) -> Reply:
        sampling = self._sampling
        try:
            body = self._download(chat, sampling, deadline)
        except ServerError as error:
            # OpenAI's reasoning models take only the newer name, and many servers only the older.
            if "max_tokens" not in sampling or error.unsupported_param != "max_tokens":
                raise
            self._sampling = {k.replace("max_", "max_completion_"): v for k, v in sampling.items()}
            return self._post(chat, deadline)
        try:
            return read_reply(body)
        except (ValueError, RecursionError):
            raise PolicyError(
                f"the model server's reply is not a chat completion: {self._quote(body)}"
            ) from None

    def _download(self, chat: dict[str, Any], sampling: dict[str, Any], deadline: float) -> str:
        """Read in pieces, so that closing the connection at the deadline frees the server."""
        pieces = []
        try:
            with self._client.chat.completions.with_streaming_response.create(
                model=self._model,
                timeout=_socket_timeout(self._time_left(deadline)),
                **chat | sampling,
            ) as response:
                for piece in response.iter_text():
                    self._time_left(deadline)
                    pieces.append(piece)
        except openai.APIStatusError as error:
            wait = _retry_after(error.response.headers)
            raise ServerError.from_body(error.status_code, error.body, wait) from None
        except Exception as error:  # the client does not wrap its HTTP library's errors in a body
            self._time_left(deadline)
            raise ConnectionError(self._cause(error)) from None
        return "".join(pieces)

    def _explain(self, error: ServerError, deadline: float) -> RollbookError:
        """An error that every episode would hit is an `InputError`, which stops the run."""
        status, details = error.status, self._describe(error)
        if error.is_overflow:
            return PolicyError(f"context overflow ({details})")
        if error.lacks_tools:
            return InputError(
                f"the model server at {self._url} takes no tools for {self._model!r} ({details}): "
                "enable tool calling there, or use another model"
            )
        if status == 401:  # its reason is left out, as it often quotes part of the key
            problem = "rejected the key: correct" if self._key else "needs a key: set"
            return InputError(f"the model server at {self._url} {problem} OPENAI_API_KEY")
        if status == 403 and (
            _MODERATED.search(f"{error.code} {error.message}") or self._is_allowed(deadline)
        ):
            return PolicyError(f"the model server refused this prompt ({details})")
        if status == 403 or error.is_out_of_credit:
            return InputError(
                f"the model server at {self._url} will not serve {self._model!r} ({details}): "
                "check the permissions and the credit of OPENAI_API_KEY"
            )
        if status in (404, 405) or _WRONG_MODEL.search(f"{error.code} {details}"):
            return InputError(
                f"there is no model {self._model!r} at {self._url} ({details}): "
                "correct --policy, or OPENAI_BASE_URL, which usually ends in /v1"
            )
        if (setting := error.unsupported_param) in self._sampling:
            option = str(setting).replace("_", "-")
            return InputError(
                f"{self._model} does not support --{option} ({details}): leave it out"
            )
        return PolicyError(f"the model server failed ({details})")

    def _is_allowed(self, deadline: float) -> bool:
        """A 403 is about the key, and not about one prompt, if a harmless prompt gets one too."""
        try:
            with suppress(ConnectionError, PolicyError):
                self._post(_HARMLESS, deadline)
        except ServerError as error:
            return error.status != 403
        return True

    def _describe(self, error: ServerError) -> str:
        inside = f"error {error.code}".strip() + " inside " if error.http_status == 200 else ""
        return self._quote(f"{inside}HTTP {error.http_status}: {error.message}")

    def _cause(self, error: Exception) -> str:
        return self._quote(first_line(error.__cause__ or error))

    def _quote(self, text: str) -> str:
        # Masked before truncating, which could otherwise leave part of a key visible.
        return " ".join(redact(hide(text, self.secrets, placeholders=True)).split())[:_MAX_QUOTED]

    def _time_left(self, deadline: float) -> float:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise PolicyTimeoutError(_SERVER, self._limit.seconds)
        return seconds


def _retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a response asks the client to wait, or 0."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit)
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0.0


def _socket_timeout(seconds: float) -> openai.Timeout:
    return openai.Timeout(seconds, connect=min(seconds, _CONNECT_S))


def _read_variables() -> tuple[str, str]:
    url, key = (os.environ.get(name, "").strip() for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY"))
    if not url and not key:
        raise InputError(
            "--policy openai:MODEL needs a server: set OPENAI_BASE_URL for your own, "
            "or OPENAI_API_KEY for OpenAI's"
        )
    if not (key.isascii() and key.isprintable()):  # the HTTP library's error would quote it
        raise InputError("OPENAI_API_KEY contains an invalid character: copy it again")
    url = url or _OPENAI_URL
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url, key
    raise InputError("OPENAI_BASE_URL is not a valid URL: write it as http://localhost:8000/v1")
