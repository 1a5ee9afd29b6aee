"""The Agent Trajectory Interchange Format. It has no task id and no reward."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollbook.formats.shared.conversations import ModelCall, episode_fields
from rollbook.formats.shared.source import (
    Draft,
    Parts,
    Preview,
    Source,
    file_within,
    whole_object,
)
from rollbook.formats.shared.values import object_at, objects_at
from rollbook.records.episode import TOTAL_USAGE, Episode
from rollbook.records.message import ASSISTANT, TOOL, USER, Message, ToolCall
from rollbook.records.run import IMPORTED, Run

_KNOWN = {f"ATIF-v1.{minor}" for minor in range(9)}
_USAGE = {"input_tokens": "prompt_tokens", "output_tokens": "completion_tokens", "cost": "cost_usd"}


def detect(preview: Preview) -> bool:
    return str(preview.document.get("schema_version")).startswith("ATIF-")


def read(source: Source) -> Parts:
    agent, fields = read_trajectory(source.path, source)
    yield Draft(Run(label=source.name, kind=IMPORTED, policy=agent.get("model_name")))
    yield Episode(**fields, task=None if fields["turns"] else source.name)
    source.warn(f"{source.path} has no task id and no reward: import its Harbor job for those")


def read_trajectory(path: Path, source: Source) -> tuple[dict[str, Any], dict[str, Any]]:
    """The agent, and the fields of an episode, with what any continuations add."""
    messages: list[Message] = []
    calls: list[ModelCall] = []
    for index, trajectory in enumerate(_with_continuations(path, source)):
        for step in objects_at(trajectory, "steps"):
            if index and step.get("is_copied_context"):
                continue
            message = _message(step)
            is_call = step.get("llm_call_count") != 0 and not step.get("is_copied_context")
            if message["role"] == ASSISTANT and is_call:
                used = object_at(step, "metrics")
                facts = {ours: used.get(theirs) for ours, theirs in _USAGE.items()}
                calls.append(ModelCall(list(messages), message, facts))
            messages += [message, *_results(step, bool(message.get("tool_calls")))]
    # Many agents give metrics for a few steps only.
    totals = object_at(trajectory, "final_metrics")
    stated = {ours: totals.get(f"total_{theirs}") for ours, theirs in _USAGE.items()}
    fields = episode_fields(calls, messages) | {"metadata": {TOTAL_USAGE: stated}}
    return object_at(trajectory, "agent"), fields


def _with_continuations(path: Path, source: Source) -> Iterator[dict[str, Any]]:
    folder, seen = path.parent, set()
    while True:
        seen.add(path.resolve())
        trajectory = whole_object(path)
        if (version := trajectory.get("schema_version")) not in _KNOWN:
            source.warn(
                f"{path} has the unknown version {version!r:.30}: it is read as ATIF-v1.8, and "
                "anything newer in it is left out"
            )
        yield trajectory
        if not (reference := trajectory.get("continued_trajectory_ref")):
            return
        if not (following := file_within(folder, reference)) or following.resolve() in seen:
            source.warn(
                f"{path} continues in {reference!r:.80}, which is not another file in its folder: "
                "the rest of the conversation is left out"
            )
            return
        path = following


def _message(step: dict[str, Any]) -> Message:
    role = step.get("source") or USER
    calls = [
        ToolCall(call.get("tool_call_id"), call.get("function_name"), call.get("arguments") or {})
        for call in objects_at(step, "tool_calls")
    ]
    extras = {
        "reasoning_content": step.get("reasoning_content"),
        "tool_calls": [call.as_dict() for call in calls],
    }
    message = {"role": ASSISTANT if role == "agent" else role, "content": step.get("message")}
    return message | {key: value for key, value in extras.items() if value}


def _results(step: dict[str, Any], has_calls: bool) -> Iterator[Message]:
    for result in objects_at(object_at(step, "observation"), "results"):
        if has_calls:
            answered = {"tool_call_id": result.get("source_call_id")}
            yield {"role": TOOL, "content": result.get("content")} | answered
        elif result.get("content"):  # such as a complaint that the reply could not be parsed
            yield {"role": USER, "content": result["content"]}
