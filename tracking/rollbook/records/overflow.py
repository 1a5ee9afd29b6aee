"""Recognising a context overflow from the text of an error."""

import re

CONTEXT_OVERFLOW = "context_overflow"
"""The `finish_reason` of a turn whose prompt did not fit in the model's context window."""

_MESSAGES = (
    r"context[ _-]?overflow",  # our own policies
    r"the prompt has \d+ tokens, and the model's context window",  # and what they once stored
    # Error codes and exception names: OpenAI, Anthropic, LiteLLM and llama.cpp.
    r"context[ _]?(length|window|size)[ _]?(has been )?exceeded",
    r"exceed_context_size",
    # OpenAI, xAI, vLLM and SGLang, and the gateways in front of them.
    r"maximum (context|prompt) length",
    r"exceed(s|ed)? (the )?(model's |available |max )?context (window|size|length|limit)",
    r"input tokens exceed the configured limit",
    r"(longer|larger) than the (model's context length|maximum model length|max context size)",
    r"context length is only \d+",
    r"input length \(\d+ tokens\) exceeds the maximum allowed length",
    # TGI.
    r"`inputs` (tokens \+ `max_new_tokens` must be <=|must have less than \d+ tokens)",
    # Anthropic, Bedrock and Gemini.
    r"prompt is too long",
    r"input is too long for requested model",
    r"input token count (\(\d+\) )?exceeds the maximum",
)
# A client library may quote the server's JSON with its apostrophes escaped.
_OVERFLOW = re.compile("|".join(_MESSAGES).replace("'", r"\\?'"), re.IGNORECASE)


def is_context_overflow(text: str) -> bool:
    """Whether an error says that the conversation did not fit in the model's context window."""
    return _OVERFLOW.search(text) is not None
