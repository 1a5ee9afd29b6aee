"""The results of tau-bench, which are one JSON list of episodes, and those of tau2-bench."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from rollbook.files.json_files import read_records
from rollbook.files.text import Placed
from rollbook.formats.conversations import ModelCall, as_message, episode_fields, turns_after
from rollbook.formats.source import (
    Preview,
    RunHeader,
    RunsAndEpisodes,
    Source,
    file_within,
    readable,
    whole_objects,
)
from rollbook.formats.values import (
    identifier,
    is_number,
    number,
    object_at,
    objects_at,
    only,
    parse_json,
    short_id,
    timestamp,
    without,
)
from rollbook.records.episode import TASK_CHECKSUM, TOTAL_USAGE, Episode
from rollbook.records.message import ASSISTANT, TOOL, USER, Message, read_tool_call, text_of
from rollbook.records.run import IMPORTED, Run

_FILE_NAME = re.compile(r"(?:tool-calling|act|react|few-shot)-(.+)-[\d.]+_range_.*")
_DOMAIN = re.compile(r"# *(\w+) agent policy", re.IGNORECASE)
_API_OUTPUT = "API output:"
_FOLDER = "simulations"
_GRADED, _FAULTS = ("user_stop", "agent_stop"), ("infrastructure_error", "unexpected_error")
_NOT_METADATA = ("task_id", "trial", "messages", "ticks", "policy", "effect_timeline", "info")
_SETTINGS = ("num_trials", "max_steps", "max_errors", "seed")


def detect_tau(preview: Preview) -> bool:
    return {"task_id", "reward", "traj"} <= preview.record.keys()


def _is_success(reward: float | None) -> bool | None:
    return None if reward is None else abs(reward - 1) <= 1e-6


def read_tau(source: Source) -> RunsAndEpisodes:
    # Only the system prompt names the domain, and only the file's name the model.
    first = next((item for item in readable(read_records(source.path)) if item.get("traj")), {})
    found = _DOMAIN.search(str(first.get("traj", ""))[:500])
    domain, named = found and found[1].lower(), _FILE_NAME.fullmatch(source.path.name)
    model = named and named[1]
    env = f"tau-bench/{domain}" if domain else "tau-bench"
    yield RunHeader(Run(label=model or source.name, kind=IMPORTED, env=env, policy=model))
    yield from source.convert(read_records(source.path), lambda item: _tau_episode(item, domain))


def _tau_episode(item: dict[str, Any], domain: str | None) -> Episode:
    info, task = object_at(item, "info"), identifier(item["task_id"])
    goal, grading = object_at(info, "task"), object_at(info, "reward_info")
    reward, metadata = (
        number(item["reward"], "reward"),
        without(info, ("task", "error", "traceback")),
    )
    if goal:  # the user is a model, so the first prompt is never the same twice
        metadata[TASK_CHECKSUM] = short_id(goal.get("user_id"), goal.get("instruction"))
    messages = _with_calls(objects_at(item, "traj"))
    return Episode(
        task=f"{domain}/{task}" if domain else task,
        **({} if item.get("trial") is None else {"sample": item["trial"]}),
        status="error" if "error" in info else "ok" if grading or not info else "truncated",
        error=str(info["error"]) if "error" in info else None,
        total_reward=reward,
        success=_is_success(reward),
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


def detect_tau2(preview: Preview) -> bool:
    keys = preview.document.keys()
    is_results = {"info", "tasks"} <= keys and bool({_FOLDER, "simulation_index"} & keys)
    return is_results or {"task_id", "termination_reason", "duration"} <= keys


def group_tau2(files: list[Path]) -> list[tuple[Path, list[Path]]]:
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


def read_tau2(source: Source) -> RunsAndEpisodes:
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
    yield RunHeader(run, timestamp(members.get("timestamp")))
    tasks = {str(task.get("id")): task for task in objects_at(members, "tasks")}
    inside: Iterator[Placed] = document.items(_FOLDER)
    if "task_id" in members:
        inside = iter([(str(source.path), members)])
    records = inside if members.get(_FOLDER) else chain(inside, whole_objects(source.files[1:]))
    count = 0
    for episode in source.convert(records, lambda one: _tau2_episode(one, tasks, env)):
        count += 1
        yield episode
    planned = len(tasks) * info["num_trials"] if is_number(info.get("num_trials")) else 0
    if count < planned:
        source.warn(f"{source.path} has {count:,} of its {planned:,} simulations: it is incomplete")


def _tau2_episode(
    simulation: dict[str, Any], tasks: dict[str, Any], env: dict[str, Any]
) -> Episode:
    name, ending = str(identifier(simulation["task_id"])), simulation.get("termination_reason")
    grading, task = object_at(simulation, "reward_info"), tasks.get(name)
    reward = number(grading.get("reward"), "reward")
    metadata = {k: v for k, v in without(simulation, _NOT_METADATA).items() if v is not None}
    error = object_at(simulation, "info").get("error") or ending
    metadata[TOTAL_USAGE] = {"cost": simulation.get("agent_cost")}
    if task:
        metadata[TASK_CHECKSUM] = short_id(task.get("user_scenario") or task)
    return Episode(
        task=f"{env['domain_name']}/{name}" if env.get("domain_name") else name,
        **({} if simulation.get("trial") is None else {"sample": simulation["trial"]}),
        status="error" if ending in _FAULTS else "ok" if ending in _GRADED else "truncated",
        error=str(error) if ending in _FAULTS else None,
        total_reward=reward,
        success=_is_success(reward),
        # The reward is their product, so as terms they would not add up.
        outcomes=object_at(grading, "reward_breakdown"),
        truth=task,
        metadata=metadata,
        **_conversation(simulation, simulation.get("policy") or env.get("policy")),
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
