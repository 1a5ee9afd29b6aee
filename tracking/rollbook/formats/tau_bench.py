"""tau-bench's results: one JSON list of episodes. As there, a crash counts as a failure."""

import re
from typing import Any

from rollbook.files.json_files import read_records
from rollbook.formats.hashing import short_id
from rollbook.formats.shared.conversations import turns_after
from rollbook.formats.shared.source import Draft, Parts, Preview, Source, readable
from rollbook.formats.shared.values import (
    identifier,
    is_number,
    number,
    object_at,
    objects_at,
    only,
    parse_json,
)
from rollbook.records.episode import TASK_CHECKSUM, Episode
from rollbook.records.message import ASSISTANT, TOOL, USER, Message, read_tool_call, text_of
from rollbook.records.run import IMPORTED, Run
from rollbook.redaction import redact
from rollbook.text import plural

_FILE_NAME = re.compile(r"(?:tool-calling|act|react|few-shot)-(.+)-[\d.]+_range_.*")
_DOMAIN = re.compile(r"# *(\w+) agent policy", re.IGNORECASE)
_API_OUTPUT = "API output:"


def detect(preview: Preview) -> bool:
    return {"task_id", "reward", "traj"} <= preview.record.keys()


def is_success(reward: float | None) -> bool | None:
    return None if reward is None else abs(reward - 1) <= 1e-6


def read(source: Source) -> Parts:
    # Only the system prompt names the domain, and only the file's name the model.
    first = next((item for item in readable(read_records(source.path)) if item.get("traj")), {})
    found = _DOMAIN.search(str(first.get("traj", ""))[:500])
    domain, named = found and found[1].lower(), _FILE_NAME.fullmatch(source.path.name)
    model = named and named[1]
    env = f"tau-bench/{domain}" if domain else "tau-bench"
    yield Draft(Run(label=model or source.name, kind=IMPORTED, env=env, policy=model))
    crashes = 0
    for episode in source.convert(read_records(source.path), lambda item: _episode(item, domain)):
        crashes += "crash" in episode.metadata
        yield episode
    if crashes:
        source.warn(
            f"{source.path}: as in tau-bench, {plural(crashes, 'crashed episode')} count as 0"
        )


def _episode(item: dict[str, Any], domain: str | None) -> Episode:
    info, task = object_at(item, "info"), identifier(item["task_id"])
    goal, grading = object_at(info, "task"), object_at(info, "reward_info")
    reward, metadata = number(item["reward"], "reward"), only(info, ["user_cost"])
    if goal:  # the user is a model, so the first prompt is never the same twice
        metadata[TASK_CHECKSUM] = short_id(goal.get("user_id"), goal.get("instruction"))
    if "error" in info:
        metadata["crash"] = redact(str(info["error"]))
    messages = _with_calls(objects_at(item, "traj"))
    return Episode(
        task=f"{domain}/{task}" if domain else task,
        **({} if item.get("trial") is None else {"sample": item["trial"]}),
        status="ok" if grading or not info else "truncated",
        total_reward=reward,
        success=is_success(reward),
        outcomes={k: v for k, v in object_at(grading, "info").items() if is_number(v)},
        truth=goal or None,
        metadata=metadata,
        **turns_after(0, messages),
    )


def _with_calls(messages: list[Message]) -> list[Message]:
    """The act and react strategies write a call as text, and get its result from the user."""
    found: list[Message] = []
    for message in messages:
        role, text = message.get("role"), text_of(message.get("content"))
        if role == USER and text.startswith(_API_OUTPUT):
            role, text = TOOL, text.removeprefix(_API_OUTPUT).strip()
            message = {"role": role, "content": text}
        elif role == ASSISTANT and "Action:" in text and not message.get("tool_calls"):
            call = parse_json(text.rpartition("Action:")[2])
            if isinstance(call, dict) and call.get("name") not in (None, "respond"):
                message = message | {"tool_calls": [read_tool_call(call).as_dict()]}
        found.append(message | {"is_error": text.startswith("Error")} if role == TOOL else message)
    return found
