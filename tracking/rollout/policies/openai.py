"""A model behind an OpenAI-compatible server as a policy."""

import os
import re
import time
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import openai

from tracking.errors import InputError, RollbookError, first_line
from tracking.redaction import hide, redact
from tracking.rollout.policies.base import Policy, PolicyError, Reply, Request, Sampling
from tracking.rollout.policies.model_text import encodable
from tracking.rollout.policies.openai_reply import read_reply
from tracking.values import replace_leaves

RETRIES = 5
_OPENAI_URL = "https://api.openai.com/v1"
_CONNECT_S = 10.0
_SHOWN = 300
# Servers that answer a wrong model name with 400 or 422, and not with 404.
_WRONG_MODEL = re.compile(
    r"model_not_found|server is pinned to|(?:unknown|valid) model"
    r"|model\b.{0,200}(?:not exist|not found)",
    re.IGNORECASE,
)


class OpenAIPolicy(Policy):
    def __init__(self, model: str, sampling: Sampling, timeout: float) -> None:
        if not model.strip():
            raise InputError("--policy openai: names no model: write openai:MODEL")
        self.name = f"openai:{model}"
        self._model, self._timeout = model, timeout
        self._sampling: dict[str, Any] = sampling.given()
        url, self._key = _read_variables()
        self._url = redact(url)
        self._client = openai.OpenAI(
            base_url=url,
            api_key=self._key or "none",  # the client insists on one
            timeout=openai.Timeout(timeout, connect=min(timeout, _CONNECT_S)),
            max_retries=RETRIES,
            http_client=_ImpatientClient(timeout),
        )
        self._check_server()

    def params(self) -> dict[str, Any]:
        return {"base_url": self._url}

    def complete(self, request: Request) -> Reply:
        try:
            body = self._post(replace_leaves(request.messages, encodable))
        except _TimeIsUpError:
            raise PolicyError(
                f"the model server timed out after {self._timeout:g} s: "
                "raise --timeout if it is slow"
            ) from None
        except openai.APIConnectionError as error:
            raise PolicyError(f"lost the model server ({self._cause(error)})") from None
        except openai.APIStatusError as error:
            if error.code == "content_filter":  # Azure refuses a prompt so
                return Reply("", finish_reason="content_filter")
            raise self._explain(error) from None
        try:
            # Masked before it is read, so that no field can carry the key into the record.
            return read_reply(hide(body, [self._key]))
        except (ValueError, RecursionError):
            raise PolicyError(
                f"the model server's reply is not a chat completion: {self._quote(body)}"
            ) from None

    def close(self) -> None:
        self._client.close()

    def _check_server(self) -> None:
        """Any answer will do: not every server lists its models, nor every key may ask."""
        try:
            with suppress(openai.APIStatusError):
                self._client.with_options(max_retries=0).models.with_raw_response.list()
        except (openai.APIConnectionError, _TimeIsUpError) as error:
            self.close()
            raise InputError(
                f"no model server answers at {self._url} ({self._cause(error)}): "
                "start it, or correct OPENAI_BASE_URL"
            ) from None

    def _post(self, messages: Any) -> str:
        sampling = self._sampling
        try:
            return self._client.chat.completions.with_raw_response.create(
                model=self._model, messages=messages, **sampling
            ).text
        except openai.BadRequestError as error:
            # OpenAI's reasoning models take only the newer name, and many servers only the older.
            if "max_tokens" not in sampling or _unsupported(error) != "max_tokens":
                raise
        self._sampling = {k.replace("max_", "max_completion_"): v for k, v in sampling.items()}
        return self._post(messages)

    def _explain(self, error: openai.APIStatusError) -> RollbookError:
        """What would fail every episode alike stops the run."""
        status, body = error.status_code, error.body
        message = (body.get("message") or body.get("detail")) if isinstance(body, dict) else None
        said = self._quote(f"HTTP {status}: {message or body or 'no reason given'}")
        if status == 401:  # its reason is left out, as it often quotes part of the key
            problem = "rejected the key: correct" if self._key else "needs a key: set"
            return InputError(f"the model server at {self._url} {problem} OPENAI_API_KEY")
        if status in (402, 403) or error.code == "insufficient_quota":
            return InputError(
                f"the model server at {self._url} will not serve {self._model!r} ({said}): "
                "check the rights and the credit of OPENAI_API_KEY"
            )
        if status in (404, 405) or (status < 500 and _WRONG_MODEL.search(f"{error.code} {said}")):
            return InputError(
                f"there is no model {self._model!r} at {self._url} ({said}): "
                "correct --policy, or OPENAI_BASE_URL, which usually ends in /v1"
            )
        if (setting := _unsupported(error)) in self._sampling:
            option = str(setting).replace("_", "-")
            return InputError(f"{self._model} refuses --{option} ({said}): leave it out")
        return PolicyError(f"the model server failed ({said})")

    def _cause(self, error: openai.OpenAIError) -> str:
        return self._quote(first_line(error.__cause__ or error))

    def _quote(self, text: str) -> str:
        # Masked before it is cut, or the cut could leave half a key standing.
        return " ".join(redact(hide(text, [self._key])).split())[:_SHOWN]


class _TimeIsUpError(openai.OpenAIError):
    """The client does not retry errors of this family."""


class _ImpatientClient(openai.DefaultHttpxClient):
    """Retrying a time-out would multiply --timeout, and pile work on a server that is behind."""

    def __init__(self, timeout: float) -> None:
        super().__init__()
        self._limit = timeout

    def send(self, *args: Any, **kwargs: Any) -> Any:
        began = time.monotonic()
        try:
            return super().send(*args, **kwargs)
        except Exception as error:
            if time.monotonic() - began >= self._limit:
                raise _TimeIsUpError from error
            raise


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


def _unsupported(error: openai.APIStatusError) -> str | None:
    return error.param if str(error.code).startswith("unsupported") else None
