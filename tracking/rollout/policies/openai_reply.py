"""Reading a chat completion's body. The client's own types are built without being checked."""

import json

from pydantic import BaseModel, Field

from tracking.rollout.policies.base import Reply
from tracking.rollout.policies.model_text import finish_reason, split_reasoning


class _Message(BaseModel):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Body(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


def read_reply(text: str) -> Reply:
    """Raises `ValueError` if the body is malformed."""
    body = _Body.model_validate(json.loads(text))  # pydantic's parser refuses a lone surrogate
    message, usage = body.choices[0].message, body.usage or _Usage()
    thinking, completion = split_reasoning(message.content or message.refusal or "")
    reason = "refusal" if message.refusal else body.choices[0].finish_reason
    return Reply(
        completion,
        reasoning=message.reasoning_content or message.reasoning or thinking,
        finish_reason=finish_reason(reason, completion),
        input_tokens=usage.prompt_tokens,
        output_tokens=usage.completion_tokens,
    )
