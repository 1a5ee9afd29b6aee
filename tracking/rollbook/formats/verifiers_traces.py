"""`traces.jsonl`, as verifiers writes it from 0.4: a line holds a trace for each agent."""

from typing import Any

from rollbook.files.json_files import read_records
from rollbook.formats.shared import conversations
from rollbook.formats.shared.source import IMPORTED, Draft, Parts, Source
from rollbook.formats.shared.values import (
    flag,
    identifier,
    integer,
    moment,
    number,
    object_at,
    objects_at,
    only,
    without,
)
from rollbook.formats.verifiers_results import label
from rollbook.records.episode import Episode, Message, Turn
from rollbook.records.run import Run

_KNOWN = {"task", "agent", "nodes", "calls", "rewards", "metrics", "traces", "env", "group"}
_LIMITS = ("max_", "context_length", "compaction_failed")


def recognises(record: dict[str, Any]) -> bool:
    return isinstance(record.get("task"), dict) and bool({"traces", "nodes"} & record.keys())


def read(source: Source) -> Parts:
    draft = Draft(Run(label=source.name, kind=IMPORTED))
    agents: dict[str, Any] = {}

    def episodes(line: dict[str, Any]) -> list[Episode]:
        traces = [line] if "nodes" in line else objects_at(line, "traces")
        # As in verifiers' own means, a judge's or a simulated user's trace does not count.
        played = [t for t in traces if object_at(t, "agent").get("trainable", True)] or traces
        made = [_episode(line, trace) for trace in played or [{}]]
        for trace in played:
            agent = object_at(trace, "agent")
            agents.setdefault(str(agent.get("name")), object_at(agent, "config"))
            dates = (draft.date, moment(object_at(trace, "timing").get("start")))
            draft.date = min(filter(None, dates), default=None)
        if played and draft.run.policy is None:
            env, model = object_at(line, "env").get("id"), next(iter(agents.values())).get("model")
            name = label(env, model) or source.name
            draft.run = Run(label=name, kind=IMPORTED, env=env or None, policy=model)
        return made

    yield draft
    for made in source.convert(read_records(source.path), episodes):
        yield from made
    draft.run.params["agents"] = agents
    if len(agents) > 1:
        source.warn(
            f"{source.path} has traces of several agents ({', '.join(agents)}), which become one "
            "run: its means mix their rewards. Each episode's metadata names its agent"
        )


def _episode(line: dict[str, Any], trace: dict[str, Any]) -> Episode:
    task = object_at(line, "task")
    errors = objects_at(trace, "errors") or objects_at(line, "errors")
    is_ok = bool(trace) and flag(trace.get("ok", not errors), "ok")
    # When the policy fails before its trace begins, a judge's or a user's may be all that is left.
    if not object_at(trace, "agent").get("trainable", True) and line.get("ok") is False:
        is_ok = False
    reason = f"{errors[-1].get('type')}: {errors[-1].get('message')}" if errors else "it failed"
    work = object_at(object_at(line, "run"), "work")
    nodes = objects_at(trace, "nodes")
    calls = {integer(call.get("node"), "node"): call for call in objects_at(trace, "calls")}
    answers = [index for index, node in enumerate(nodes) if flag(node.get("sampled"), "sampled")]
    messages = [conversations.as_message(node["message"]) for node in nodes]
    turns = [_turn(nodes, messages, index, calls.get(index, {})) for index in answers]
    return Episode(
        task=identifier(_task_name(task)),
        train_step=work.get("step"),
        split=work.get("type"),
        group=object_at(line, "group").get("id"),
        status="error" if not is_ok else "truncated" if _is_truncated(trace) else "ok",
        error=None if is_ok else reason,
        terms={name: _paid(reward) for name, reward in object_at(trace, "rewards").items()},
        outcomes=object_at(trace, "metrics"),
        turns=turns,
        metadata=without(line, _KNOWN)
        | without(trace, _KNOWN)
        | {"task": task, "rewards": trace.get("rewards"), "calls": trace.get("calls")}
        | {"agent": object_at(trace, "agent").get("name")}
        | {"episode": only(line, ("id", "env", "ok", "is_timeout", "errors"))}
        | conversations.leftovers(messages, turns, [messages[index] for index in answers]),
    )


def _is_truncated(trace: dict[str, Any]) -> bool:
    """As verifiers' `Trace.is_truncated`, and also when time ran out."""
    answered = [call for call in objects_at(trace, "calls") if not call.get("error")]
    return bool(
        str(trace.get("stop_condition")).startswith(_LIMITS)
        or flag(trace.get("is_timeout"), "is_timeout")
        or (answered and answered[-1].get("finish_reason") == "length")
    )


def _task_name(task: dict[str, Any]) -> Any:
    """The task's own key if it chose one, or else its row, which is the older `example_id`."""
    key, row = task.get("key"), (object_at(task, "data") or task).get("idx")
    return key if row is None or key not in (None, task.get("hash")) else row


def _paid(reward: Any) -> float | None:
    if not isinstance(reward, dict):
        return number(reward, "a reward")
    score, weight = number(reward["score"], "a score"), number(reward.get("weight", 1), "a weight")
    return None if score is None or weight is None else score * weight


def _turn(
    nodes: list[dict[str, Any]], messages: list[Message], index: int, call: dict[str, Any]
) -> Turn:
    history, at = [], index
    while (parent := integer(nodes[at].get("parent"), "parent")) is not None:
        if not 0 <= parent < at:
            raise ValueError(f"node {at} must come after its parent, which is {parent}")
        history.append(messages[parent])
        at = parent
    usage, time = object_at(call, "usage"), object_at(call, "time")
    start, end = (number(time.get(key), key) for key in ("start", "end"))
    fresh, cached = (
        integer(usage.get(key), key) for key in ("prompt_tokens", "cached_input_tokens")
    )
    return conversations.turn(
        history[::-1],
        messages[index],
        finish_reason=call.get("finish_reason"),
        latency_s=end - start if start and end else None,
        input_tokens=None if fresh is None else fresh + (cached or 0),
        output_tokens=usage.get("completion_tokens"),
    )
