"""A model behind an OpenAI-compatible server as a policy."""

import os
import re
import threading
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import openai

from rollbook.errors import InputError, RollbookError, first_line
from rollbook.records.values import replace_leaves
from rollbook.redaction import Secret, hide, redact
from rollbook.rollout.policies.backoff import Backoff, retry_after
from rollbook.rollout.policies.base import (
    DEFAULT_TIMEOUT_S,
    Policy,
    PolicyError,
    Reply,
    Request,
    Sampling,
    timed_out,
)
from rollbook.rollout.policies.model_text import encodable
from rollbook.rollout.policies.openai_checks import OpenThinkCheck, PromptCutCheck
from rollbook.rollout.policies.openai_reply import ServerError, read_reply
from rollbook.rollout.policies.time_limit import TimeLimit, TimeLimitError

_OPENAI_URL = "https://api.openai.com/v1"
_CONNECT_S = 10.0
_SHOWN = 300
# Servers that answer a wrong model name with 400 or 422, and not with 404.
_WRONG_MODEL = re.compile(
    r"model_not_found|server is pinned to|(?:unknown|valid) model"
    r"|model\b.{0,200}(?:not exist|not found)",
    re.IGNORECASE,
)
_MODERATED = re.compile(r"moderat|flagged|guardrail|content.?(?:filter|policy)", re.IGNORECASE)
_HARMLESS = [{"role": "user", "content": "Say OK."}]


class OpenAIPolicy(Policy):
    stores_reasoning_apart = True

    def __init__(self, model: str, sampling: Sampling, timeout: float | None) -> None:
        if not model.strip():
            raise InputError("--policy openai: names no model: write openai:MODEL")
        self.name = f"openai:{model}"
        self._model, self._limit = model, TimeLimit(timeout or DEFAULT_TIMEOUT_S)
        self._sampling: dict[str, Any] = sampling.given()
        url, self._key = _read_variables()
        self._url = redact(url)
        self.secrets = [Secret(self._key, "OPENAI_API_KEY")]
        self._prompt_cut, self._open_think = PromptCutCheck(), OpenThinkCheck()
        self._closed = threading.Event()
        self._client = openai.OpenAI(
            base_url=url,
            api_key=self._key or "none",  # the client insists on one
            timeout=_socket_timeout(self._limit.seconds),
            max_retries=0,  # its own retries end within seconds, and miss errors inside a 200
        )
        self._check_server()

    def params(self) -> dict[str, Any]:
        return {"base_url": self._url}

    def complete(self, request: Request) -> Reply:
        messages = replace_leaves(request.messages, encodable)
        deadline = time.monotonic() + self._limit.seconds
        try:
            # A socket's time-out starts again with every byte, so it is no deadline.
            reply = self._limit.call(lambda: self._ask(messages, deadline))
        except TimeLimitError:
            raise timed_out("the model server", self._limit.seconds) from None
        self._prompt_cut.check(request, reply.input_tokens)
        return self._open_think.mark(reply)

    def close(self) -> None:
        self._closed.set()
        self._client.close()
        self._limit.close()

    def _check_server(self) -> None:
        """Any answer will do: not every server lists its models, nor every key may ask."""
        try:
            with suppress(openai.APIStatusError):
                self._limit.call(self._client.models.with_raw_response.list)
        except (openai.APIConnectionError, TimeLimitError) as error:
            self.close()
            cause = "timed out" if isinstance(error, TimeLimitError) else self._cause(error)
            raise InputError(
                f"no model server answers at {self._url} ({cause}): "
                "start it, or correct OPENAI_BASE_URL"
            ) from None

    def _ask(self, messages: Any, deadline: float) -> Reply:
        backoff = Backoff()
        while not self._closed.is_set():
            try:
                return self._post(messages, deadline)
            except ConnectionError as error:
                problem, pause = f"lost the model server ({error})", backoff.next_pause(False, 0)
            except ServerError as error:
                if error.http_status == 400 and error.code.startswith("content_filter"):  # Azure
                    return Reply("", finish_reason="content_filter")
                if not error.is_transient:
                    raise self._explain(error, deadline) from None
                problem = f"the model server failed ({self._describe(error)})"
                pause = backoff.next_pause(error.status == 429, error.retry_after)
            if pause is None:
                raise PolicyError(problem)
            if time.monotonic() + pause >= deadline:
                raise PolicyError(
                    f"{problem}, and a retry in {pause:,.1f} s would pass the --timeout of "
                    f"{self._limit.seconds:g} s"
                )
            self._closed.wait(pause)
        raise PolicyError("the run has stopped")

    def _post(self, messages: Any, deadline: float) -> Reply:
        sampling = self._sampling
        try:
            body = self._download(messages, sampling, deadline)
        except ServerError as error:
            # OpenAI's reasoning models take only the newer name, and many servers only the older.
            if "max_tokens" not in sampling or error.unsupported_param != "max_tokens":
                raise
            self._sampling = {k.replace("max_", "max_completion_"): v for k, v in sampling.items()}
            return self._post(messages, deadline)
        try:
            return read_reply(body)
        except (ValueError, RecursionError):
            raise PolicyError(
                f"the model server's reply is not a chat completion: {self._quote(body)}"
            ) from None

    def _download(self, messages: Any, sampling: dict[str, Any], deadline: float) -> str:
        """Read in pieces, to hang up at the deadline and so free the server of the request."""
        pieces = []
        try:
            with self._client.chat.completions.with_streaming_response.create(
                model=self._model,
                messages=messages,
                timeout=_socket_timeout(_time_left(deadline)),
                **sampling,
            ) as response:
                for piece in response.iter_text():
                    _time_left(deadline)
                    pieces.append(piece)
        except openai.APIStatusError as error:
            wait = retry_after(error.response.headers)
            raise ServerError.from_body(error.status_code, error.body, wait) from None
        except Exception as error:  # the client does not wrap its HTTP library's errors in a body
            _time_left(deadline)
            raise ConnectionError(self._cause(error)) from None
        return "".join(pieces)

    def _explain(self, error: ServerError, deadline: float) -> RollbookError:
        """What would fail every episode alike stops the run."""
        status, said = error.status, self._describe(error)
        if error.is_overflow:
            return PolicyError(f"context overflow ({said}): lower --max-steps or --max-tokens")
        if status == 401:  # its reason is left out, as it often quotes part of the key
            problem = "rejected the key: correct" if self._key else "needs a key: set"
            return InputError(f"the model server at {self._url} {problem} OPENAI_API_KEY")
        if status == 403 and (
            _MODERATED.search(f"{error.code} {error.message}") or self._is_allowed(deadline)
        ):
            return PolicyError(f"the model server refused this prompt ({said})")
        if status == 403 or error.is_out_of_credit:
            return InputError(
                f"the model server at {self._url} will not serve {self._model!r} ({said}): "
                "check the rights and the credit of OPENAI_API_KEY"
            )
        if status in (404, 405) or _WRONG_MODEL.search(f"{error.code} {said}"):
            return InputError(
                f"there is no model {self._model!r} at {self._url} ({said}): "
                "correct --policy, or OPENAI_BASE_URL, which usually ends in /v1"
            )
        if (setting := error.unsupported_param) in self._sampling:
            option = str(setting).replace("_", "-")
            return InputError(f"{self._model} refuses --{option} ({said}): leave it out")
        return PolicyError(f"the model server failed ({said})")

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
        # Masked before it is cut, or the cut could leave half a key standing.
        return " ".join(redact(hide(text, self.secrets, placeholders=True)).split())[:_SHOWN]


def _time_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeLimitError
    return seconds


def _socket_timeout(seconds: float) -> openai.Timeout:
    return openai.Timeout(seconds, connect=min(seconds, _CONNECT_S))


def _read_variables() -> tuple[str, str]:
    url, key = (os.environ.get(name, "").strip() for name in ("OPENAI_BASE_URL", "OPENAI_API_KEY"))
    if not url and not key:
        raise InputError(
            "--policy openai:MODEL has no server to ask: set OPENAI_BASE_URL for your own, "
            "or OPENAI_API_KEY for OpenAI's"
        )
    if not (key.isascii() and key.isprintable()):  # the HTTP library's error would quote it
        raise InputError("OPENAI_API_KEY has a character that no key has: copy it again")
    url = url or _OPENAI_URL
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url, key
    raise InputError("OPENAI_BASE_URL is not an address: write it as http://localhost:8000/v1")
