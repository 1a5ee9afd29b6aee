import pytest

from rollbook.records.turn import is_context_overflow

OVERFLOWS = [
    "context overflow: the conversation has 9000 tokens",
    "the prompt has 70 tokens, and the model's context window holds 64: lower --max-steps",
    "the prompt has 70 tokens, and the model's context window leaves room for 48",
    # OpenAI
    "HTTP 400: context_length_exceeded",
    "This model's maximum context length is 128000 tokens. However, your messages resulted in 1",
    "Your input exceeds the context window of this model. Please adjust your input",
    "Input tokens exceed the configured limit of 272000 tokens.",
    # vLLM
    "The decoder prompt (length 9001) is longer than the maximum model length of 8192.",
    "You passed 8193 input tokens. However, the model's context length is only 8192 tokens",
    # SGLang
    "The input (281421 tokens) is longer than the model's context length (204800 tokens).",
    "{'message': 'The input (9 tokens) is longer than the model\\'s context length (8 tokens).'}",
    "Requested token count exceeds the model's maximum context length of 131072 tokens.",
    "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens).",
    # llama.cpp
    "request (8293 tokens) exceeds the available context size (8192 tokens), try increasing it",
    "input (9000 tokens) is larger than the max context size (8192 tokens). skipping",
    '{"type": "exceed_context_size_error"}',
    "Context size has been exceeded.",
    # TGI
    "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096. Given: 4031",
    "Input validation error: `inputs` must have less than 1024 tokens. Given: 1500",
    # Anthropic
    "prompt is too long: 213462 tokens > 200000 maximum",
    "input length and `max_tokens` exceed context limit: 199000 + 8192 > 200000",
    "model_context_window_exceeded",
    # Others
    "litellm.ContextWindowExceededError",
    "Input is too long for requested model.",
    "The input token count (1196265) exceeds the maximum number of tokens allowed (1048575)",
]
OTHER_ERRORS = [
    "",
    "rpc error: context deadline exceeded",
    "HTTP 429: Rate limit reached on tokens per min (TPM): Limit 30000, Requested 31000",
    "ThrottlingException: Too many tokens, please wait before trying again.",
    "OverflowError: math range error (env.py, line 12, in context)",
    "RecursionError: maximum recursion depth exceeded",
    "RuntimeError: Working outside of application context.",
    "`max_new_tokens` must be strictly positive",
    "CUDA out of memory",
]


@pytest.mark.parametrize("text", OVERFLOWS)
def test_an_overflow_is_recognised(text):
    assert is_context_overflow(text)
    assert is_context_overflow(f"the model server failed (HTTP 400: {text})")


@pytest.mark.parametrize("text", OTHER_ERRORS)
def test_another_error_is_not(text):
    assert not is_context_overflow(text)
