"""What a server does to a prompt without saying so, as far as its replies show it."""

import logging
import re
import threading
from dataclasses import replace

from rollbook.rollout.policies.base import Reply, Request
from rollbook.rollout.reasoning import OPEN, strip_reasoning

# No context window is this small. A lower count is more likely one that leaves out cached tokens.
_MIN_CUT_TOKENS = 200
# A word or a number is at least one token, except in a few tokenizers that join common words.
_MIN_TOKENS_PER_WORD = 0.8
_WORD = re.compile(r"[^\W_]+")

log = logging.getLogger("rollbook")


class PromptCutCheck:
    """Ollama drops part of a long prompt, and counts only the tokens that it kept."""

    def __init__(self) -> None:
        self._warning = _WarnOnce()

    def check(self, request: Request, tokens: int | None) -> None:
        if tokens is None or tokens < _MIN_CUT_TOKENS:
            return
        before = request.previous_input_tokens
        if before is not None and tokens <= before:
            evidence = f"after {before:,} in the turn before"
        elif tokens < _MIN_TOKENS_PER_WORD * (words := len(_WORD.findall(request.prompt))):
            evidence = f"for {words:,} words"
        else:
            return
        self._warning(
            f"the model server seems to truncate long prompts: it counted {tokens:,} input tokens "
            f"{evidence} (seed {request.seed}, turn {request.turn}). Such episodes are still "
            "scored. Give the server a longer context window (in Ollama, OLLAMA_CONTEXT_LENGTH)"
        )


class OpenThinkCheck:
    """R1-style chat templates end the prompt with `<think>`, so a reply that is cut off during
    its reasoning has no tag at all. Only a complete reply shows that the template does this."""

    def __init__(self) -> None:
        self._template_opens = self._has_parsed_cut_off = False
        self._warning = _WarnOnce()

    def mark(self, reply: Reply) -> Reply:
        text = reply.completion
        if reply.reasoning is not None or OPEN in text:
            return reply
        if strip_reasoning(text) != text:
            self._template_opens = True
        elif reply.finish_reason == "length":
            if self._template_opens:
                return replace(reply, starts_in_reasoning=True)
            self._has_parsed_cut_off = True
        if self._template_opens and self._has_parsed_cut_off:
            self._warning(
                "the server's chat template opens <think>, so earlier replies that reached the "
                "token limit were unfinished reasoning, but were parsed as answers: raise "
                "--max-tokens, or start the server with a reasoning parser"
            )
        return reply


class _WarnOnce:
    def __init__(self) -> None:
        self._first = threading.Lock()

    def __call__(self, message: str) -> None:
        if self._first.acquire(blocking=False):
            log.warning("%s", message)
