"""One of TRL's rollouts as turns, which are several if the model called tools."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from rollbook.records.alignment import conversation_fields
from rollbook.records.message import TOOL, Message, read_tool_call, role_of
from rollbook.records.values import plain
from rollbook.training.trl.internals import ScoredBatch, eos_token_ids, has_tools

_TOOL_ERROR = "{'error': "  # how TRL shows the model an exception


def transcript_fields(trainer: Any, batch: ScoredBatch, index: int) -> dict[str, Any]:
    """The fields of an `Episode` that say what was written."""
    fields = _conversation(batch.prompts[index], batch.completions[index])
    turns, tokens = fields["turns"], batch.completion_ids[index]
    mask = batch.masks[index] if batch.masks else [1] * len(tokens)
    spans = list(generated_spans(mask))
    if len(spans) != len(turns):  # a rollout function of the user's gives all its turns as one
        spans = [slice(0, len(tokens))]
    for turn, span in zip(turns, spans, strict=False):
        has_ended = span.stop and tokens[span.stop - 1] in eos_token_ids(trainer)
        ending = "tool_calls" if turn.get("tool_calls") else "stop"
        turn["finish_reason"] = ending if has_ended else "length"
        turn["input_tokens"] = len(batch.prompt_ids[index]) + span.start
        turn["output_tokens"] = sum(mask[span])
    if has_tools(trainer) and turns[-1].get("tool_calls"):  # it ran out of tokens or of iterations
        fields["status"] = "truncated"
    return fields


def generated_spans(mask: Sequence[int]) -> Iterator[slice]:
    """Each run of ones."""
    changes = enumerate(pairwise([0, *mask, 0]))
    edges = [index for index, (before, after) in changes if before != after]
    return map(slice, edges[::2], edges[1::2])


def _conversation(prompt: Any, completion: Any) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"turns": [{"prompt": prompt, "completion": completion}]}
    # Copies, with a mark in place of each image.
    asked, written = plain([prompt, completion], lambda value: f"<{type(value).__name__}>")
    _link_results(written)
    fields = conversation_fields(asked + written, first_reply=len(asked))
    last = fields["last_messages"]
    return {"turns": fields["turns"], "last_messages": last if len(last) > 1 else []}


def _link_results(messages: list[Message]) -> None:
    """TRL gives calls no ids, and lists the results of async tools after those of the others."""
    waiting: list[dict[str, Any]] = []
    for position, message in enumerate(messages):
        if role_of(message) != TOOL:
            waiting = list(message.get("tool_calls") or [])
            for number, call in enumerate(waiting):
                call.setdefault("id", f"call_{position}_{number}")
            continue
        message["is_error"] = str(message["content"]).startswith(_TOOL_ERROR)
        names = [read_tool_call(call).name for call in waiting]
        if message.get("name") in names:
            message["tool_call_id"] = waiting.pop(names.index(message["name"]))["id"]
