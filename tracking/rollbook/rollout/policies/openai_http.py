"""The connection to an OpenAI-compatible server, and reading its replies and its errors."""

import base64
import json
import math
import os
import re
import resource
import ssl
import time
import urllib.request
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import aiohttp
import certifi
from pydantic import BaseModel, Field

from rollbook.errors import InputError, first_line
from rollbook.records.alignment import output_tokens
from rollbook.records.message import TOOL, separate_reasoning, tool_calls_of
from rollbook.records.turn import is_context_overflow
from rollbook.records.values import replace_leaves
from rollbook.redaction import Secret, redact, secrets_in
from rollbook.rollout.concurrency import MAX_WORKERS
from rollbook.rollout.policies.base import (
    Reply,
    Request,
    encodable,
    finish_reason,
    flat_prompt,
    reasoning_fields,
    standard_call,
)

_OPENAI_URL = "https://api.openai.com/v1"
_FAILED_FINISHES = ("error", "abort", "network_error", "insufficient_system_resource")
_RATE_LIMIT = re.compile(r"rate.?limit|too many requests", re.IGNORECASE)
# As Ollama, OpenRouter, vLLM and llama.cpp say it.
_NO_TOOLS = re.compile(r"(?:not|that) support tool|enable-auto-tool-choice|tools param requires")
_NO_IMAGES = re.compile(
    r"image( input)?s? (is|are) not supported|not a multimodal model"
    r"|(not|that) support (image|vision)|image_url is only supported",
    re.IGNORECASE,
)
_UNKNOWN_FIELD = re.compile(
    r"unsupported|unrecognized|unknown|unexpected|extra|unused|not (supported|permitted|allowed)",
    re.IGNORECASE,
)
# No context window is this small. A lower count is more likely one that leaves out cached tokens.
_MIN_CUT_TOKENS = 200
# A word or a number is at least one token, except in a few tokenizers that join common words.
_MIN_TOKENS_PER_WORD = 0.8
_SEPARATORS = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256))


class Server:
    """The address, the credentials and the connections."""

    def __init__(self, base_url: str | None) -> None:
        self.option = "OPENAI_BASE_URL" if base_url is None else "--base-url"
        url = (os.environ.get("OPENAI_BASE_URL", "") if base_url is None else base_url).strip()
        self.key = os.environ.get("OPENAI_API_KEY", "").strip()
        if base_url is None and not (url := url or (self.key and _OPENAI_URL)):
            raise InputError(
                "--policy openai:MODEL needs a server: give --base-url or set OPENAI_BASE_URL for "
                "your own, or OPENAI_API_KEY for OpenAI's"
            )
        if not (self.key.isascii() and self.key.isprintable()):  # aiohttp's error would quote it
            raise InputError("OPENAI_API_KEY contains an invalid character: copy it again")
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise InputError(
                f"{self.option} is not a valid URL: write it as http://localhost:8000/v1"
            ) from None
        self.url, self.secrets = redact(url), [Secret(self.key, "OPENAI_API_KEY"), *secrets_in(url)]
        login, _, host = parts.netloc.rpartition("@")
        self._parts = parts._replace(netloc=host)
        headers = {
            "Content-Type": "application/json",
            "Authorization": f"Bearer {self.key or 'none'}",
            "OpenAI-Organization": os.environ.get("OPENAI_ORG_ID", "").strip(),
            "OpenAI-Project": os.environ.get("OPENAI_PROJECT_ID", "").strip(),
        }
        if login:
            headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
        self._headers = {name: value for name, value in headers.items() if value}
        # Looked up once, since aiohttp's `trust_env` would do so for every request.
        proxies = {} if urllib.request.proxy_bypass(host) else urllib.request.getproxies()
        proxy = proxies.get(parts.scheme) or proxies.get("all")
        self._proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy
        self._session: aiohttp.ClientSession | None = None

    async def request(
        self, route: str, data: bytes | None, connect_s: float
    ) -> tuple[int, str, Mapping[str, str]]:
        """The status, the body and the headers. Any other outcome is a `ConnectionError`."""
        self._session = self._session or self._connect()
        url = self._parts._replace(path=f"{self._parts.path.rstrip('/')}/{route}").geturl()
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=connect_s)
        try:
            async with self._session.request(
                "POST" if data else "GET", url, data=data, timeout=timeout, headers=self._headers
            ) as response:
                body = await response.read()
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise ConnectionError(first_line(error)) from None
        return response.status, body.decode(errors="replace"), response.headers

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def _connect(self) -> aiohttp.ClientSession:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2 * MAX_WORKERS if hard == resource.RLIM_INFINITY else min(2 * MAX_WORKERS, hard)
        if 0 <= soft < wanted:  # each call is an open file, and the usual limit is 1,024
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                soft = wanted
        context: ssl.SSLContext | bool = True
        if self._parts.scheme == "https":
            context = ssl.create_default_context()
            context.load_verify_locations(certifi.where())  # Python on macOS has none of its own
        most = max(soft - 200, soft // 2) if soft > 0 else 0  # the store needs files too
        connector = aiohttp.TCPConnector(limit=most, ssl=context)
        return aiohttp.ClientSession(connector=connector, proxy=self._proxy)


def encode_body(body: dict[str, Any]) -> bytes:
    text = json.dumps(body)
    if "\\ud" in text:  # which may be half of a surrogate pair
        text = json.dumps(replace_leaves(body, encodable))
    return text.encode()


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a response asks the client to wait, or 0."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit)
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0.0


@dataclass
class ServerError(Exception):
    """A failure that the server reported, by its HTTP status or inside a 200 response."""

    http_status: int
    message: str
    code: str = ""
    """The error's `code` and `type`, which servers use in different ways."""
    param: str | None = None
    retry_after: float = 0.0

    @classmethod
    def from_text(cls, http_status: int, text: str, retry_after: float) -> Self:
        error: Any = text
        with suppress(ValueError, RecursionError):
            error = json.loads(text)
        error = error[0] if isinstance(error, list) and error else error  # as Gemini sends it
        if isinstance(error, dict) and error.get("error") and "message" not in error:
            error = error["error"]
        return cls.from_body(http_status, error, retry_after)

    @classmethod
    def from_body(cls, http_status: int, error: Any, retry_after: float = 0.0) -> Self:
        fields = error if isinstance(error, dict) else {}
        message = str(fields.get("message") or fields.get("detail") or error or "no reason given")
        # A gateway's message may be only "Provider returned error".
        if isinstance(metadata := fields.get("metadata"), dict) and metadata.get("raw"):
            message += f": {metadata['raw']}"
        code = " ".join(str(fields[name]) for name in ("code", "type") if fields.get(name))
        return cls(http_status, message, code, fields.get("param"), retry_after)

    @property
    def status(self) -> int:
        """The HTTP status, or the one that an error inside a 200 response stands for."""
        if self.http_status != 200:
            return self.http_status
        if stated := re.match(r"[45]\d\d\b", self.code):
            return int(stated[0])
        return 429 if _RATE_LIMIT.search(f"{self.code} {self.message}") else 502

    @property
    def is_overflow(self) -> bool:
        return self.status != 429 and is_context_overflow(f"{self.code} {self.message}")

    @property
    def is_out_of_credit(self) -> bool:
        return self.status == 402 or "insufficient_quota" in self.code

    @property
    def lacks_tools(self) -> bool:
        return bool(_NO_TOOLS.search(self.message))

    @property
    def lacks_images(self) -> bool:
        return bool(_NO_IMAGES.search(self.message))

    @property
    def is_transient(self) -> bool:
        is_retryable = self.status in (408, 409, 429) or self.status >= 500
        is_lacking = self.lacks_tools or self.lacks_images
        return is_retryable and not (self.is_overflow or self.is_out_of_credit or is_lacking)

    @property
    def unsupported_param(self) -> str | None:
        return str(self.param) if self.code.startswith("unsupported") else None

    def refused_field(self, sent: Collection[str]) -> str | None:
        """The one of these fields that the server says it does not take."""
        if self.unsupported_param in sent:
            return self.unsupported_param
        if self.status not in (400, 422) or not _UNKNOWN_FIELD.search(self.message):
            return None
        return next(
            (name for name in sent if re.search(rf"\b{re.escape(name)}\b", self.message)), None
        )


class _Part(BaseModel):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[_Part] | None" = None
    reasoning: str | None = None


class _Message(BaseModel):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: Any = None
    cost: Any = None
    estimated_cost: Any = None


class _Body(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


def read_reply(text: str) -> Reply:
    """Raises `ServerError` if the body reports a failure, and `ValueError` if it is malformed."""
    if not text.strip():  # a server that sent blank lines while the request waited, then gave up
        raise ServerError(200, "the response is empty")
    data = json.loads(text)  # pydantic's parser refuses a lone surrogate
    if error := _reported_error(data):
        raise ServerError.from_body(200, error)
    body = _Body.model_validate(data)
    choice, usage = body.choices[0], body.usage or _Usage()
    message = choice.message
    parts = message.content if isinstance(message.content, list) else []
    refusal = message.refusal or "".join(part.refusal or "" for part in parts)
    completion = _text(message.content) or refusal
    calls = list(map(standard_call, tool_calls_of(data["choices"][0]["message"])))
    has_output = completion or calls or usage.completion_tokens
    if not has_output and is_context_overflow(choice.finish_reason or ""):
        raise ServerError(200, f"the finish reason is {choice.finish_reason!r}")
    reason = "refusal" if refusal else choice.finish_reason
    return Reply(
        completion,
        reasoning=message.reasoning_content or message.reasoning or _thinking(parts) or None,
        finish_reason=finish_reason(reason, completion, calls),
        input_tokens=usage.prompt_tokens,
        output_tokens=output_tokens(vars(usage)),
        tool_calls=calls,
        cost=_cost(usage),
        sent_back=reasoning_fields(data["choices"][0]["message"]),
    )


def _cost(usage: _Usage) -> float | None:
    """Where OpenRouter, DeepInfra and Perplexity put it. An odd one must not lose the reply."""
    cost: Any = usage.estimated_cost if usage.cost is None else usage.cost
    cost = cost.get("total_cost") if isinstance(cost, dict) else cost
    return cost if type(cost) in (int, float) and 0 <= cost < math.inf else None


def _reported_error(data: Any) -> Any:
    """Looked for before validation, since such a body often has no choices or no message."""
    match data:
        case {"error": error} if error:
            return error
        case {"choices": [{"error": error}, *_]} if error:
            return error
        case {"object": "error"}:
            return data
        case {"choices": [{"finish_reason": reason}, *_]} if reason in _FAILED_FINISHES:
            return f"the finish reason is {reason!r}"
    return None


def _text(content: str | list[_Part] | None) -> str:
    if isinstance(content, list):
        return "".join(part.text or "" for part in content if part.type in ("text", "output_text"))
    return content or ""


def _thinking(parts: list[_Part]) -> str:
    return "\n".join(
        _text(part.thinking) or part.reasoning or part.text or ""
        for part in parts
        if part.type.startswith(("thinking", "reasoning"))
    )


def is_undercounted(prompt: str, tokens: int | None) -> bool:
    """Whether a server counted too few input tokens to have read the whole prompt."""
    if tokens is None or tokens < _MIN_CUT_TOKENS:
        return False
    return tokens < _MIN_TOKENS_PER_WORD * _word_count(prompt)


def evidence_of_cut(request: Request, tokens: int | None) -> str | None:
    """Ollama drops part of a long prompt, and counts only the tokens that it kept."""
    if tokens is None or tokens < _MIN_CUT_TOKENS:
        return None
    before, messages = request.previous_input_tokens, request.messages
    if before is not None and tokens <= before:
        # At the user's next message, a template drops the reasoning of a tool loop.
        thought = (
            separate_reasoning(one) or "think>" in str(one.get("content")) for one in messages
        )
        if messages[-1]["role"] == TOOL or not any(thought):
            return f"it counted {tokens:,} input tokens after {before:,} in the turn before"
    if is_undercounted(request.prompt, tokens):
        answers = (one for one in messages if "think>" not in str(one.get("content")))
        if is_undercounted(read := flat_prompt(list(answers)), tokens):
            return f"it counted {tokens:,} input tokens for {_word_count(read):,} words"
    return None


def _word_count(text: str) -> int:
    return len(text.encode(errors="replace").translate(_SEPARATORS).split())
