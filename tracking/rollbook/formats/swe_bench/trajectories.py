"""The trajectories of mini-swe-agent and of SWE-agent, as conversations."""

import re
from collections.abc import Iterator
from typing import Any

from rollbook.formats.shared.conversations import turns_after
from rollbook.formats.shared.shapes import from_responses
from rollbook.formats.shared.source import Source
from rollbook.formats.shared.values import object_at, objects_at, only
from rollbook.records.episode import TOTAL_USAGE
from rollbook.records.message import ASSISTANT, TOOL, USER, Message, ToolCall, text_of

_KNOWN = (None, "mini-swe-agent-1", "mini-swe-agent-1.1")
_KEPT = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id")
_COMMAND = re.compile(r"```(?:bash|mswea_bash_command)[ \t]*\n(.*?)\n```", re.DOTALL)
_RETURN_CODE = re.compile(r"<returncode>(-?\d+)</returncode>")


def trajectory_fields(trajectory: dict[str, Any], source: Source) -> dict[str, Any]:
    if (version := trajectory.get("trajectory_format")) not in _KNOWN:
        source.warn(
            f"{source.path} has the unknown version {version!r:.40}: it is read as {_KNOWN[-1]}, "
            "and anything newer in it is left out"
        )
    info = object_at(trajectory, "info")
    stats, ending = object_at(info, "model_stats"), info.get("exit_status") or "unfinished"
    messages = list((_swe_agent if "history" in trajectory else _mini)(trajectory))
    usage = {
        "cost": stats.get("instance_cost") or None,  # 0 means that the model has no known price
        "input_tokens": stats.get("tokens_sent"),
        "output_tokens": stats.get("tokens_received"),
    }
    metadata = {"exit_status": ending, "submission": info.get("submission"), TOTAL_USAGE: usage}
    status = "ok" if str(ending).lower() == "submitted" else "truncated"
    return turns_after(0, messages) | {"status": status, "metadata": metadata}


def _mini(trajectory: dict[str, Any]) -> Iterator[Message]:
    is_waiting = False
    for item in objects_at(trajectory, "messages"):
        extra = object_at(item, "extra")
        response = extra["response"] if isinstance(extra.get("response"), dict) else {}
        if "role" not in item:  # a Responses model's whole response, or a result for it
            response = item if "call_id" not in item else {}
            items = objects_at(item, "output") if response else [item]
            item = next(iter(from_responses(items)), {"role": ASSISTANT})
        message, choices = only(item, _KEPT), objects_at(response, "choices")
        facts = {"usage": response.get("usage"), "cost": extra.get("cost") or None}
        facts["finish_reason"] = choices[0].get("finish_reason") if choices else None
        if message["role"] == ASSISTANT:
            commands = _COMMAND.findall(text_of(message.get("content")))
            if is_waiting := len(commands) == 1 and not message.get("tool_calls"):
                message["tool_calls"] = [ToolCall(None, "bash", {"command": commands[0]}).as_dict()]
            yield message | facts
            continue
        if choices:  # a reply that could not be parsed is kept only here
            yield {
                "role": ASSISTANT,
                "content": object_at(choices[0], "message").get("content"),
            } | facts
        code = _RETURN_CODE.search(text_of(message.get("content"))[:2000])
        if message["role"] == TOOL or (message["role"] == USER and is_waiting and code):
            status = extra.get("returncode", code and int(code[1]))
            message |= {"role": TOOL, "is_error": None if status is None else status != 0}
        is_waiting = False
        yield message


def _swe_agent(trajectory: dict[str, Any]) -> Iterator[Message]:
    for item in objects_at(trajectory, "history"):
        if item.get("role") == ASSISTANT and not item.get("is_demo"):
            break
        if not item.get("is_demo"):
            yield only(item, ("role", "content"))
    for step in objects_at(trajectory, "trajectory"):
        action = str(step.get("action") or "").strip()
        reply = {"role": ASSISTANT, "content": step.get("thought") or step.get("response")}
        if action:
            call = ToolCall(None, action.split()[0], {"command": action})
            reply["tool_calls"] = [call.as_dict()]
        yield reply
        yield {"role": TOOL if action else USER, "content": step.get("observation")}
