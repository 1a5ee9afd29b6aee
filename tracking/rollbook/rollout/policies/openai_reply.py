"""Interpreting a model server's responses. The OpenAI client does not validate them."""

import json
import math
import re
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import BaseModel, Field

from rollbook.records.message import tool_calls_of
from rollbook.records.overflow import is_context_overflow
from rollbook.records.reasoning import OPEN, strip_reasoning
from rollbook.rollout.policies.base import (
    Reply,
    Request,
    Warnings,
    finish_reason,
    split_calls,
    standard_call,
)

_FAILED_FINISHES = ("error", "abort", "network_error", "insufficient_system_resource")
_RATE_LIMIT = re.compile(r"rate.?limit|too many requests", re.IGNORECASE)
# As Ollama, OpenRouter, vLLM and llama.cpp say it.
_NO_TOOLS = re.compile(r"(?:not|that) support tool|enable-auto-tool-choice|tools param requires")
# No context window is this small. A lower count is more likely one that leaves out cached tokens.
_MIN_CUT_TOKENS = 200
# A word or a number is at least one token, except in a few tokenizers that join common words.
_MIN_TOKENS_PER_WORD = 0.8
_WORD = re.compile(r"[^\W_]+")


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
    def is_transient(self) -> bool:
        is_retryable = self.status in (408, 409, 429) or self.status >= 500
        return is_retryable and not (self.is_overflow or self.is_out_of_credit or self.lacks_tools)

    @property
    def unsupported_param(self) -> str | None:
        return str(self.param) if self.code.startswith("unsupported") else None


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
        output_tokens=usage.completion_tokens,
        tool_calls=calls,
        cost=_cost(usage),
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
    return tokens < _MIN_TOKENS_PER_WORD * len(_WORD.findall(prompt))


class PromptChecks:
    """Detects from the replies what a server silently does to prompts, and warns once of each."""

    def __init__(self) -> None:
        self._template_opens_think = self._has_parsed_cut_off = False
        self._warnings = Warnings()

    def check_truncation(self, request: Request, tokens: int | None) -> None:
        """Ollama drops part of a long prompt, and counts only the tokens that it kept."""
        if tokens is None or tokens < _MIN_CUT_TOKENS:
            return
        before = request.previous_input_tokens
        if before is not None and tokens <= before:
            evidence = f"after {before:,} in the turn before"
        elif is_undercounted(request.prompt, tokens):
            evidence = f"for {len(_WORD.findall(request.prompt)):,} words"
        else:
            return
        self._warnings.once(
            "truncation",
            f"the model server seems to truncate long prompts: it counted {tokens:,} input tokens "
            f"{evidence} (seed {request.seed}, turn {request.turn}). Such episodes are still "
            "scored. Give the server a longer context window (in Ollama, OLLAMA_CONTEXT_LENGTH)",
        )

    def check_calls_are_parsed(self, request: Request, reply: Reply) -> None:
        if request.tools and not reply.tool_calls and split_calls(reply.completion)[1]:
            self._warnings.once(
                "calls",
                "the model wrote <tool_call>, but the server returned it as text, so no tool ran "
                f"(seed {request.seed}, turn {request.turn}). If that is so for every call, start "
                "the server with a tool call parser that fits the model",
            )

    def mark_open_reasoning(self, reply: Reply) -> Reply:
        """R1-style chat templates end the prompt with `<think>`, so a reply that is cut off during
        its reasoning has no tag at all. Only a complete reply shows that the template does this."""
        text = reply.completion
        if reply.reasoning is not None or OPEN in text:
            return reply
        if strip_reasoning(text) != text:
            self._template_opens_think = True
        elif reply.finish_reason == "length":
            if self._template_opens_think:
                return replace(reply, starts_in_reasoning=True)
            self._has_parsed_cut_off = True
        if self._template_opens_think and self._has_parsed_cut_off:
            self._warnings.once(
                "reasoning",
                "the server's chat template opens <think>, so earlier replies that reached the "
                "token limit were unfinished reasoning, but were parsed as answers: raise "
                "--max-tokens, or start the server with a reasoning parser",
            )
        return reply
