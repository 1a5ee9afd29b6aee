"""tau2-bench's results.json, with its simulations inside it or in a folder beside it."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from rollbook.files.text import Placed
from rollbook.formats.hashing import short_id
from rollbook.formats.shared.conversations import ModelCall, as_message, episode_fields
from rollbook.formats.shared.source import (
    Draft,
    Parts,
    Preview,
    Source,
    file_within,
    whole_objects,
)
from rollbook.formats.shared.values import (
    identifier,
    is_number,
    number,
    object_at,
    objects_at,
    only,
    timestamp,
)
from rollbook.formats.tau_bench import is_success
from rollbook.records.episode import TASK_CHECKSUM, TOTAL_USAGE, Episode
from rollbook.records.message import ASSISTANT, TOOL, USER, Message, read_tool_call
from rollbook.records.run import IMPORTED, Run

_FOLDER = "simulations"
_GRADED, _LEFT_OUT = ("user_stop", "agent_stop"), "infrastructure_error"
_SETTINGS = ("num_trials", "max_steps", "max_errors", "seed")


def detect(preview: Preview) -> bool:
    keys = preview.document.keys()
    is_results = {"info", "tasks"} <= keys and bool({_FOLDER, "simulation_index"} & keys)
    return is_results or {"task_id", "termination_reason", "duration"} <= keys


def group(files: list[Path]) -> list[tuple[Path, list[Path]]]:
    def results_of(file: Path) -> Path:
        above = file.parent.name == _FOLDER and file_within(file.parent.parent, "results.json")
        return above or file

    return [
        (results, [results, *_beside(results)]) for results in dict.fromkeys(map(results_of, files))
    ]


def _beside(results: Path) -> list[Path]:
    if results.name != "results.json":
        return []
    names = sorted(path.name for path in results.parent.glob(f"{_FOLDER}/*.json"))
    return [path for name in names if (path := file_within(results.parent, f"{_FOLDER}/{name}"))]


def read(source: Source) -> Parts:
    document = source.document
    source.damaged(document.damage)
    members = document.members
    info = object_at(members, "info")
    agent, user, env = (object_at(info, f"{key}_info") for key in ("agent", "user", "environment"))
    domain, model = env.get("domain_name"), agent.get("llm")
    run = Run(
        label=model or source.name,
        kind=IMPORTED,
        env=f"tau2/{domain}" if domain else "tau2",
        env_version=info.get("git_commit"),  # its tasks were revised between versions
        policy=model,
        params=only(info, _SETTINGS)
        | {"llm_args": agent.get("llm_args"), "user_llm": user.get("llm")},
    )
    yield Draft(run, timestamp(members.get("timestamp")))
    tasks = {str(task.get("id")): task for task in objects_at(members, "tasks")}
    inside: Iterator[Placed] = document.items(_FOLDER)
    if "task_id" in members:
        inside = iter([(str(source.path), members)])
    records = inside if members.get(_FOLDER) else chain(inside, whole_objects(source.files[1:]))
    count = 0
    for episode in source.convert(records, lambda one: _episode(one, tasks, env)):
        count += 1
        yield episode
    planned = len(tasks) * info["num_trials"] if is_number(info.get("num_trials")) else 0
    if count < planned:
        source.warn(f"{source.path} has {count:,} of its {planned:,} simulations: it is incomplete")


def _episode(simulation: dict[str, Any], tasks: dict[str, Any], env: dict[str, Any]) -> Episode:
    name, ending = str(identifier(simulation["task_id"])), simulation.get("termination_reason")
    grading, task = object_at(simulation, "reward_info"), tasks.get(name)
    reward = number(grading.get("reward"), "reward")
    metadata = only(simulation, ("termination_reason", "user_cost", "duration"))
    metadata[TOTAL_USAGE] = {"cost": simulation.get("agent_cost")}
    if task:
        metadata[TASK_CHECKSUM] = short_id(task.get("user_scenario") or task)
    return Episode(
        task=f"{env['domain_name']}/{name}" if env.get("domain_name") else name,
        **({} if simulation.get("trial") is None else {"sample": simulation["trial"]}),
        status="error" if ending == _LEFT_OUT else "ok" if ending in _GRADED else "truncated",
        error=_LEFT_OUT if ending == _LEFT_OUT else None,
        total_reward=reward,
        success=is_success(reward),
        # The reward is their product, so as terms they would not add up.
        outcomes=object_at(grading, "reward_breakdown"),
        truth=task,
        metadata=metadata,
        **_conversation(simulation, env.get("policy")),
    )


def _conversation(simulation: dict[str, Any], policy: Any) -> dict[str, Any]:
    given = objects_at(simulation, "messages") or list(_from_ticks(simulation))
    has_usage = any(one.get("role") == ASSISTANT and one.get("usage") for one in given)
    messages: list[Message] = [{"role": "system", "content": policy}] if policy and given else []
    calls = []
    for index, item in enumerate(given):
        added = [m for one in objects_at(item, "tool_messages") or [item] for m in _messages(one)]
        # The greeting and a task's own history are not calls of the model.
        if item.get("role") == ASSISTANT and (item.get("usage") if has_usage else index):
            facts = {"latency_s": item.get("generation_time_seconds")}
            if choices := objects_at(object_at(item, "raw_data"), "choices"):
                facts["finish_reason"] = choices[0].get("finish_reason")
            calls.append(ModelCall(list(messages), added[0], facts))
        messages += added
    return episode_fields(calls, messages)


def _messages(item: dict[str, Any]) -> Iterator[Message]:
    """The simulated user may have tools too, which must not count as the agent's."""
    role, content = item.get("role"), item.get("content")
    if role == ASSISTANT:
        yield as_message(only(item, ("role", "content", "tool_calls", "usage", "cost")))
    elif role == TOOL and item.get("requestor") == USER:
        yield {"role": "user's tool", "content": content}
    elif role == TOOL:
        result = {"tool_call_id": item.get("id"), "is_error": bool(item.get("error"))}
        yield {"role": role, "content": content} | result
    else:
        calls = map(read_tool_call, objects_at(item, "tool_calls"))
        lines = [content, *(f"{call.name}({call.arguments_text})" for call in calls)]
        yield {"role": role, "content": "\n".join(filter(None, lines))}


def _from_ticks(simulation: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """A voice run's speech comes in chunks. Each speaker's is joined until the other speaks."""
    held: dict[str, Any] = {}
    for tick in objects_at(simulation, "ticks"):
        for role, key in ((USER, "user_chunk"), (ASSISTANT, "agent_chunk")):
            if text := object_at(tick, key).get("content"):
                if held and held["role"] != role:
                    yield held
                    held = {}
                held = {"role": role, "content": held.get("content", "") + text}
        if calls := objects_at(tick, "agent_tool_calls"):
            yield from filter(None, [held, {"role": ASSISTANT, "tool_calls": calls}])
            held = {}
        yield from ({"role": TOOL} | one for one in objects_at(tick, "agent_tool_results"))
    yield from filter(None, [held])
