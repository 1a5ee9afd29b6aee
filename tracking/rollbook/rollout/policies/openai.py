"""A model behind an OpenAI-compatible server as a policy."""

import asyncio
import hashlib
import json
import random
import re
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from rollbook.errors import InputError, RollbookError
from rollbook.records.message import ASSISTANT, USER, Message
from rollbook.records.reasoning import CLOSE, OPEN, is_unclosed_mistral, strip_reasoning
from rollbook.redaction import hide, redact
from rollbook.rollout.concurrency import AdaptiveLimit, TimeLimitError, event_loop
from rollbook.rollout.policies.base import (
    DEFAULT_TIMEOUT_S,
    REASONING_FIELDS,
    Policy,
    PolicyError,
    Reply,
    Request,
    Sampling,
    ServerFaultError,
    Warnings,
    for_server,
    option_of,
    prefill_of,
    split_calls,
)
from rollbook.rollout.policies.openai_http import (
    Server,
    ServerError,
    encode_body,
    evidence_of_cut,
    read_reply,
    retry_after,
)

T = TypeVar("T")

RETRIES = 5
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 16.0
RATE_LIMIT_WAIT_S = 120.0
"""Limits are per minute, and the other workers may use up the next minute's requests too."""
# Not the global generator, which an environment or a trainer may have seeded.
_jitter = random.SystemRandom()

_FIRST_CONNECT_S, _CONNECT_S = 10.0, 60.0
_MAX_QUOTED = 300
_OVERHEAD_TOKENS = 50
"""What a request costs a server apart from its reply, in tokens of a reply."""
# Servers that answer a wrong model name with 400 or 422, and not with 404.
_WRONG_MODEL = re.compile(
    r"model_not_found|server is pinned to|(?:unknown|valid) model"
    r"|model\b.{0,200}(?:not exist|not found)",
    re.IGNORECASE,
)
_MODERATED = re.compile(r"moderat|flagged|guardrail|content.?(?:filter|policy)", re.IGNORECASE)
_HARMLESS = {"role": USER, "content": "Say OK."}
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


class _Prefill(NamedTuple):
    """A way to ask a server to continue the last message."""

    of_request: dict[str, Any]
    of_message: dict[str, Any]


# As vLLM and SGLang want it; as Mistral and DeepSeek do; and for servers that do so unasked.
_PREFILLS = (_Prefill(_CONTINUE, {}), _Prefill({}, {"prefix": True}), _Prefill({}, {}))


class OpenAIPolicy(Policy):
    """Workers wait in their threads, while one event loop makes all of their requests."""

    stores_reasoning_apart = True

    def __init__(
        self,
        model: str,
        sampling: Sampling,
        timeout: float | None,
        base_url: str | None = None,
        adapts: bool = False,
    ) -> None:
        if not model.strip():
            raise InputError("--policy openai: names no model: write openai:MODEL")
        self.name, self._model, self._sampling = f"openai:{model}", model, sampling
        self.limit = AdaptiveLimit() if adapts else None
        self._timeout = timeout or DEFAULT_TIMEOUT_S
        self._server = Server(base_url)
        self._url, self.secrets = self._server.url, self._server.secrets
        self._loop = event_loop("http")
        self._calls: set[Future[Any]] = set()
        self._is_closed = self._wants_newer_limit = self._repeats_prefill = self._shows_tools = (
            False
        )
        self._refused_reasoning: set[str] = set()
        self._prefill = _PREFILLS[0]
        self._opens_think: bool | None = None
        """Whether the chat template ends the prompt with `<think>`, once that is known."""
        self._probing, self._warnings = threading.Lock(), Warnings()
        self._root: str | None = None
        try:
            self._wait(self._check_server())
        except BaseException:
            self.close()
            raise

    def params(self) -> dict[str, Any]:
        return {"base_url": self._url}

    def fingerprint(self) -> str | None:
        """Of the weights' path, where the server says what it serves under this name."""
        return self._root and hashlib.sha256(ascii(self._root).encode()).hexdigest()[:16]

    def check_images(self, image: Message) -> None:
        """Some servers drop images for a text model. Then neither tokens nor reply change."""
        text = {"type": "text", "text": "What is in the picture?"}

        def ask(*parts: Message) -> tuple[int | None, str] | None:
            reply = self._probe([{"role": USER, "content": parts}], temperature=0, max_tokens=4)
            return (reply.input_tokens, reply.completion) if reply else None

        if (seen := ask(image, text)) and seen == ask(text) and self._counts_tokens(seen[0]):
            raise InputError(
                f"the model server at {self._url} drops the dataset's images before "
                f"{self._model!r} sees them: serve a vision model"
            )

    def check_prefill(self) -> None:
        """A server that continues a prefill of one token counts one more than without it."""
        plain = self._probe([_HARMLESS], max_tokens=1)
        if "continue_final_message" in self._sampling:
            plain = None
        for way in _PREFILLS:
            messages = [_HARMLESS, {"role": ASSISTANT, "content": "Well", **way.of_message}]
            if not (reply := self._probe(messages, max_tokens=1, **way.of_request)):
                continue
            counts = plain and plain.input_tokens, reply.input_tokens
            is_continued = not (counts[0] and counts[1]) or counts[1] <= counts[0] + 1
            if not is_continued and way.of_request:  # a template may add tokens of its own
                unasked = self._probe(messages, max_tokens=1)
                is_continued = bool(unasked and unasked.input_tokens != reply.input_tokens)
            if is_continued:
                self._prefill, self._repeats_prefill = way, reply.completion.startswith("Well")
                return
        raise InputError(
            f"the dataset's prompts end with a prefill, and the model server at {self._url} "
            "does not continue an assistant's message: use one that does, such as vLLM or "
            "llama.cpp, or use hf:"
        )

    def complete(self, request: Request) -> Reply:
        messages = list(map(for_server, request.messages))
        for message in messages:
            if message.get("tool_calls"):  # some servers refuse empty text, and all take null
                message["content"] = message.get("content") or None
        body = {"messages": messages, **self._sampling}
        if request.tools:
            body["tools"] = request.tools
        if "seed" in body:  # or a task's samples would all be the same
            body["seed"] += request.sample
        if prefill := prefill_of(messages):
            body = self._prefill.of_request | body
            messages[-1] |= self._prefill.of_message
        reply = self._wait(self._ask(body))
        if self._repeats_prefill:
            reply = replace(reply, completion=reply.completion.removeprefix(prefill))
        self._check_reply(request, reply)
        return reply if prefill else self._mark_open_reasoning(reply)

    def close(self) -> None:
        self._is_closed = True
        for call in self._calls.copy():
            call.cancel()
        asyncio.run_coroutine_threadsafe(self._server.close(), self._loop).result()

    def _wait(self, call: Coroutine[Any, Any, T]) -> T:
        self._calls.add(future := asyncio.run_coroutine_threadsafe(call, self._loop))
        try:
            return future.result()
        finally:
            self._calls.discard(future)
            future.cancel()

    def _probe(self, messages: list[Any], **fields: Any) -> Reply | None:
        """A small request that shows how the server behaves. None if it fails."""
        sampling = {name: value for name, value in self._sampling.items() if name != "stop"}
        with suppress(PolicyError):
            return self._wait(self._ask({"messages": messages} | sampling | fields))
        return None

    def _check_reply(self, request: Request, reply: Reply) -> None:
        if evidence := evidence_of_cut(request, reply.input_tokens):
            self._warnings.once(
                "truncation",
                f"the model server truncates long prompts: {evidence}. Such episodes count as "
                "context overflows. Give it a longer context (in Ollama, OLLAMA_CONTEXT_LENGTH)",
            )
            raise PolicyError(f"context overflow: the server cut the prompt, as {evidence}")
        self._shows_tools |= bool(reply.tool_calls)
        if not request.tools or reply.tool_calls:
            return
        if not split_calls(reply.completion)[1]:
            self._check_tools_are_shown(request, reply.input_tokens)
        else:
            self._warnings.once(
                "calls",
                "the model wrote <tool_call>, but the server returned it as text, so no tool ran "
                f"(seed {request.seed}, turn {request.turn}). If that is so for every call, start "
                "the server with a tool call parser that fits the model",
            )

    def _check_tools_are_shown(self, request: Request, tokens: int | None) -> None:
        """A chat template that has no tools drops them, and the prompt's tokens stay the same."""
        with self._probing:
            if not self._shows_tools and tokens:
                without = self._probe(list(map(for_server, request.messages)), max_tokens=1)
                is_same = without and without.input_tokens == tokens
                if is_same and self._counts_tokens(tokens) and not self._shows_tools:
                    raise InputError(
                        f"the model server at {self._url} does not show {self._model!r} its "
                        "tools: give it a chat template that has tools, or use hf:"
                    )
            self._shows_tools = True

    def _counts_tokens(self, tokens: int | None) -> bool:
        """Whether another prompt gets another count than this, which a fixed one would not."""
        other = self._probe([{"role": USER, "content": "Say OK. " * 40}], max_tokens=1)
        return bool(other and other.input_tokens != tokens)

    def _mark_open_reasoning(self, reply: Reply) -> Reply:
        """R1-style chat templates end the prompt with `<think>`, so a reply that is cut off during
        its reasoning has no tag at all. Only a complete reply shows that the template does this."""
        text = reply.completion
        may_be_cut = reply.finish_reason == "length" or "stop" in self._sampling
        has_marks = reply.reasoning is not None or strip_reasoning(text) != text
        if has_marks or reply.tool_calls or not (may_be_cut and text):
            self._learn_of_think(reply)
            return reply
        with self._probing:
            if self._opens_think is None:
                # The calls in flight may tell, even if the answer to this one never ends.
                others = self._calls.copy()
                self._learn_of_think(self._probe([_HARMLESS], max_tokens=1024))
                for other in others:
                    with suppress(Exception):  # its own worker reports that
                        if self._opens_think is None:
                            self._learn_of_think(other.result())
                self._opens_think = bool(self._opens_think)
        return replace(reply, starts_in_reasoning=self._opens_think or is_unclosed_mistral(text))

    def _learn_of_think(self, reply: Reply | None) -> None:
        if reply and CLOSE in (text := reply.completion) and OPEN not in text:
            self._opens_think = self._opens_think or strip_reasoning(text) != text
        elif reply and reply.finish_reason != "length":
            self._opens_think = bool(self._opens_think)

    async def _check_server(self) -> None:
        """Any answer will do: not every server lists its models, and not every key may ask."""
        try:
            async with asyncio.timeout(self._timeout):
                _, text, _ = await self._server.request("models", None, _FIRST_CONNECT_S)
        except (ConnectionError, TimeoutError) as error:
            cause = self._quote(str(error)) or "timed out"
            raise InputError(
                f"no model server answers at {self._url} ({cause}): "
                f"start it, or correct {self._server.option}"
            ) from None
        with suppress(ValueError, LookupError, TypeError):
            listed = json.loads(text)["data"]
            [self._root] = [one["root"] for one in listed if one["id"] == self._model]

    async def _ask(self, body: dict[str, Any]) -> Reply:
        """Exponential backoff. Rate limits are retried for a time, other failures a few times."""
        backoff, failures, rate_limited_s, left = FIRST_PAUSE_S, 0, 0.0, self._timeout
        while not self._is_closed:
            if self.limit:
                await self.limit.wait_for_room()
            began = time.monotonic()
            try:
                reply = await self._post_within(body, left)
                return replace(reply, latency_s=time.monotonic() - began)
            except TimeoutError:
                late = TimeLimitError("the model server", self._timeout)
                raise ServerFaultError(str(late)) from None
            except ConnectionError as error:
                problem, status, asked = (
                    f"lost the model server ({self._quote(str(error))})",
                    0,
                    0.0,
                )
            except ServerError as error:
                if error.http_status == 400 and error.code.startswith("content_filter"):  # Azure
                    return Reply("", finish_reason="content_filter")
                if not error.is_transient:
                    raise await self._explain(error) from None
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
            if (left := left - (time.monotonic() - began) - pause) <= 0:
                raise ServerFaultError(
                    f"{problem}, and a retry in {pause:,.1f} s would pass the --timeout of "
                    f"{self._timeout:g} s"
                )
            await self._pause(pause)
        raise PolicyError("the run has stopped")

    async def _pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def _post_within(self, body: dict[str, Any], seconds: float) -> Reply:
        """Limit one request's time, and report its end to the adaptive limit.

        Where Rollbook chose how many to send, the server may have queued this one behind the
        others. So its time starts again whenever the server answers one that was sent no later.
        """
        if not (limit := self.limit):
            async with asyncio.timeout(seconds):
                return await self._post(body)

        timer: asyncio.TimerHandle

        def expire() -> None:
            nonlocal timer
            if (
                left := limit.last_answer(call.began + seconds / 10) + seconds - time.monotonic()
            ) > 0:
                timer = self._loop.call_later(left, expire)
            else:
                timeout.reschedule(0)

        call, work, is_overloaded = limit.begin(), None, False
        timer = self._loop.call_later(seconds, expire)
        try:
            async with asyncio.timeout(None) as timeout:
                reply = await self._post(body)
            work = _OVERHEAD_TOKENS + max(reply.output_tokens or 0, 0)
            return reply
        except (ServerError, ConnectionError, TimeoutError) as error:
            is_overloaded = not isinstance(error, ServerError) or error.is_transient
            raise
        finally:
            timer.cancel()
            limit.end(call, work, is_overloaded=is_overloaded)

    async def _post(self, body: dict[str, Any]) -> Reply:
        # OpenAI's reasoning models take only the newer name, and many servers only the older.
        if self._wants_newer_limit and "max_tokens" in body:
            body["max_completion_tokens"] = body.pop("max_tokens")
        for name in self._refused_reasoning:
            for message in body["messages"]:
                message.pop(name, None)
        data = encode_body({"model": self._model} | body)
        status, text, headers = await self._server.request("chat/completions", data, _CONNECT_S)
        if status >= 300:
            error = ServerError.from_text(status, text, retry_after(headers))
            sent_back = [
                name for name in REASONING_FIELDS if any(name in one for one in body["messages"])
            ]
            if "max_tokens" in body and error.unsupported_param == "max_tokens":
                self._wants_newer_limit = True
            elif refused := error.refused_field(sent_back):
                self._refused_reasoning.add(refused)
            else:
                raise error
            return await self._post(body)
        try:
            return read_reply(text)
        except (ValueError, RecursionError):
            raise PolicyError(
                f"the model server's reply is not a chat completion: {self._quote(text)}"
            ) from None

    async def _explain(self, error: ServerError) -> RollbookError:
        """An error that every episode would hit is an `InputError`, which stops the run."""
        status, details = error.status, self._describe(error)
        if error.is_overflow:
            return PolicyError(f"context overflow ({details})")
        if error.lacks_tools:
            return InputError(
                f"the model server at {self._url} takes no tools for {self._model!r} ({details}): "
                "enable tool calling there, or use another model"
            )
        if error.lacks_images:
            return InputError(
                f"the model server at {self._url} takes no images for {self._model!r} "
                f"({details}): serve a vision model"
            )
        if status == 401:  # its reason is left out, as it often quotes part of the key
            problem = "rejected the key: correct" if self._server.key else "needs a key: set"
            return InputError(f"the model server at {self._url} {problem} OPENAI_API_KEY")
        if status == 403 and (
            _MODERATED.search(f"{error.code} {error.message}") or await self._is_allowed()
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
                f"correct --policy, or {self._server.option}, which usually ends in /v1"
            )
        if setting := error.refused_field(self._sampling):
            return InputError(
                f"{self._model} does not support {option_of(setting)} ({details}): leave it out"
            )
        return PolicyError(f"the model server failed ({details})")

    async def _is_allowed(self) -> bool:
        """A 403 is about the key, and not about one prompt, if a harmless prompt gets one too."""
        try:
            with suppress(ConnectionError, PolicyError, TimeoutError):
                async with asyncio.timeout(self._timeout):
                    await self._post({"messages": [_HARMLESS], **self._sampling})
        except ServerError as error:
            return error.status != 403
        return True

    def _describe(self, error: ServerError) -> str:
        inside = f"error {error.code}".strip() + " inside " if error.http_status == 200 else ""
        return self._quote(f"{inside}HTTP {error.http_status}: {error.message}")

    def _quote(self, text: str) -> str:
        # Masked before truncating, which could otherwise leave part of a key visible.
        return " ".join(redact(hide(text, self.secrets, placeholders=True)).split())[:_MAX_QUOTED]
