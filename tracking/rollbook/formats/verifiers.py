"""The two result files of the verifiers library.

Up to version 0.3 it writes `results.jsonl` with `metadata.json`. From 0.4 it writes `traces.jsonl`,
in which each line has a trace for each agent.
"""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollbook.analysis.summary import TERM_PREFIX
from rollbook.errors import InputError
from rollbook.files.json_files import read_records
from rollbook.files.text import COMPRESSION_SUFFIXES
from rollbook.formats import conversations
from rollbook.formats.source import (
    Preview,
    RunHeader,
    RunsAndEpisodes,
    Source,
    document,
    readable,
)
from rollbook.formats.values import (
    flag,
    identifier,
    integer,
    is_number,
    number,
    number_or_none,
    object_at,
    objects_at,
    only,
    short_id,
    timestamp,
    without,
)
from rollbook.records.episode import TOTAL_USAGE, Episode, Message, Turn
from rollbook.records.run import IMPORTED, Run

_RESULT_KEYS = {"example_id", "id", "prompt", "completion", "reward", "metrics", "answer", "error"}
_MAX_TURNS = "max_turns_reached"
_STOPS = (_MAX_TURNS, "max_total_completion_tokens_reached", "prompt_too_long", "timeout_reached")
_TRACE_KEYS = {"task", "agent", "nodes", "calls", "rewards", "metrics", "traces", "env", "group"}
_TRACE_LIMITS = ("max_", "context_length", "compaction_failed")


def detect(preview: Preview) -> bool:
    return _is_result(preview.record)


def _is_result(record: dict[str, Any]) -> bool:
    return {"reward", "completion"} <= record.keys() and bool({"example_id", "id"} & record.keys())


def _label(env: Any, model: Any) -> str | None:
    """The name that verifiers gives a run's folder."""
    return f"{env}--{model}".replace("/", "--") if env and model else None


def group(files: list[Path]) -> list[tuple[Path, list[Path]]]:
    """Each file of results, with the metadata beside it."""
    names = [f"metadata.json{suffix}" for suffix in ("", *COMPRESSION_SUFFIXES)]
    beside = (
        [path for name in names if (path := file.with_name(name)).is_file()] for file in files
    )
    return [(file, [file, *found[:1]]) for file, found in zip(files, beside, strict=True)]


def read(source: Source) -> RunsAndEpisodes:
    metadata: dict[str, Any] = {}
    for beside in map(document, source.files[1:]):
        source.damaged(beside.damage)
        metadata = beside.members
    env, model = metadata.get("env_id") or metadata.get("env"), metadata.get("model")
    run = Run(
        label=_label(env, model) or source.name,
        kind=IMPORTED,
        env=env,
        policy=model,
        params=without(metadata, ("env_id", "model")),
    )
    # Older files give the time of day separately; in newer ones `time` is a duration.
    date = timestamp(f"{metadata.get('date')}T{metadata.get('time')}") or timestamp(
        metadata.get("date")
    )
    header = RunHeader(run, date, reported_metrics=_reported_metrics(metadata))
    yield header
    columns = metadata.get("state_columns") or []
    by_prompt = _are_ids_misnumbered(source.path)
    if by_prompt:
        source.warn(
            f"{source.path}: its example ids do not match its prompts, as in some older versions "
            "of verifiers. Tasks are named after their prompt and answer instead"
        )
    rows = read_records(source.path)
    for episode in source.convert(rows, lambda row: _result_episode(row, columns, by_prompt)):
        if header.date is None and isinstance(timing := episode.metadata.get("timing"), dict):
            header.date = timestamp(timing.get("start_time"))
        yield episode


def _reported_metrics(metadata: dict[str, Any]) -> dict[str, Any]:
    # Older files have an `avg_<name>` for each metric.
    older = {key.removeprefix("avg_"): metadata[key] for key in metadata if key.startswith("avg_")}
    means = object_at(metadata, "avg_metrics") or older
    reported = {TERM_PREFIX + name: mean for name, mean in means.items()}
    reported["mean_total_reward"] = metadata.get("avg_reward")
    examples, rollouts = metadata.get("num_examples", 0), metadata.get("rollouts_per_example", 0)
    if is_number(examples) and is_number(rollouts) and min(examples, rollouts) > 0:
        reported["episode_count"] = examples * rollouts
    return reported


def _id(record: dict[str, Any]) -> Any:
    return identifier(record["example_id" if "example_id" in record else "id"])


def _prompt_task(record: dict[str, Any]) -> str:
    """A task id from the prompt and the answer, since in a game all prompts are the same."""
    return f"prompt-{short_id(record.get('prompt'), record.get('answer'))}"


def _are_ids_misnumbered(path: Path) -> bool:
    """Whether ids and prompts form groups of the same sizes, but not the same groups."""
    records = filter(_is_result, readable(read_records(path)))
    rows = [(str(_id(record)), _prompt_task(record)) for record in records if record.get("prompt")]
    by_id, by_task = (sorted(Counter(row[at] for row in rows).values()) for at in (0, 1))
    return by_id == by_task and len(set(rows)) > len(by_id)


def _result_episode(record: dict[str, Any], state_columns: list[str], by_prompt: bool) -> Episode:
    terms = object_at(record, "metrics") or {
        name: value
        for name, value in without(record, [*_RESULT_KEYS, *state_columns, "task", "seed"]).items()
        if not isinstance(value, bool)
        and number_or_none(value) is not None
        and not name.endswith("_ms")
    }
    conversation = conversations.exchange(record.get("prompt"), record["completion"])
    turns, rest = conversation["turns"], {}
    if record["reward"] is None:  # the weights are unknown, so the terms cannot be summed
        rest, terms = {"metrics": terms}, {}
    error = record.get("error")
    if isinstance(error, dict):
        error = error.get("error_chain_repr") or error.get("error") or error
    is_truncated = flag(record.get("is_truncated"), "is_truncated")
    if len(turns) == 1:  # the file has only totals, which cannot be split among turns
        turns[0] = _with_totals(turns[0], record, is_truncated)
    elif totals := _tokens(record):
        rest[TOTAL_USAGE] = totals
    stop = record.get("stop_condition")
    # A single-turn environment ends every episode at its limit of one turn.
    is_truncated = is_truncated or (stop in _STOPS and (stop != _MAX_TURNS or len(turns) > 1))
    return Episode(
        task=_prompt_task(record) if by_prompt else _id(record),
        truth=None if record.get("answer") == "" else record.get("answer"),
        status="error" if error else "truncated" if is_truncated else "ok",
        error=str(error) if error else None,
        total_reward=record["reward"],
        terms=terms,
        **conversation,
        metadata=without(record, {*_RESULT_KEYS, *terms})
        | rest
        | ({"example_id": _id(record)} if by_prompt else {}),
    )


def _tokens(record: dict[str, Any]) -> dict[str, Any]:
    usage = only(object_at(record, "token_usage"), ("input_tokens", "output_tokens"))
    return {key: integer(count, key) for key, count in usage.items()}


def _with_totals(turn: Turn, record: dict[str, Any], is_truncated: bool | None) -> Turn:
    fields = _tokens(record)
    if is_truncated and record.get("stop_condition") != "prompt_too_long":
        fields["finish_reason"] = "length"
    return turn.model_copy(update=fields)


def detect_traces(preview: Preview) -> bool:
    record = preview.record
    return isinstance(record.get("task"), dict) and bool({"traces", "nodes"} & record.keys())


def read_traces(source: Source) -> RunsAndEpisodes:
    """A run for each agent and model."""
    headers = _agent_runs(source)

    def episodes(line: dict[str, Any]) -> list[tuple[RunHeader, Episode]]:
        traces = _traces(line)
        made = [(headers[_agent(one)], one) for one in traces if _agent(one) in headers]
        if not made and len(dict(headers.keys())) < len(headers):
            raise InputError(
                f"{source.path} has traces of several models, and a failure that names none: "
                "give each model a file of its own"
            )
        # An episode that failed before the policy's trace began counts against every agent.
        made = made or [(header, traces[0] if traces else {}) for header in headers.values()]
        for header, trace in made:
            dates = (header.date, timestamp(object_at(trace, "timing").get("start")))
            header.date = min(filter(None, dates), default=None)
        return [(header, _trace_episode(line, trace)) for header, trace in made]

    yield from headers.values()
    for made in source.convert(read_records(source.path), episodes):
        for pair in made:
            yield from pair


def _agent_runs(source: Source) -> dict[tuple[str, str], RunHeader]:
    """As in verifiers' own means, a judge's or a simulated user's trace does not count."""
    found: dict[bool, dict[tuple[str, str], Run]] = {True: {}, False: {}}
    for line in readable(read_records(source.path)):
        with suppress(ValueError, TypeError):  # reading the episodes reports it
            for trace in _traces(line):
                agent, env = object_at(trace, "agent"), object_at(line, "env").get("id")
                runs, (name, model) = found[bool(agent.get("trainable", True))], _agent(trace)
                if (name, model) not in runs:
                    runs[name, model] = Run(
                        label=_label(env, model) or source.name,
                        kind=IMPORTED,
                        env=env or None,
                        policy=model or None,
                        params={"agents": {name: object_at(agent, "config")}},
                    )
    runs = found[True] or found[False] or {("", ""): Run(label=source.name, kind=IMPORTED)}
    headers = {key: RunHeader(run) for key, run in runs.items()}
    for key, header in headers.items() if len(headers) > 1 else ():
        header.key = "/".join(key)
        header.run.label = "--".join(filter(None, [header.run.env or source.name, *key])).replace(
            "/", "--"
        )
    return headers


def _traces(line: dict[str, Any]) -> list[dict[str, Any]]:
    return [line] if "nodes" in line else objects_at(line, "traces")


def _agent(trace: dict[str, Any]) -> tuple[str, str]:
    """Its name and its model."""
    agent = object_at(trace, "agent")
    return str(agent.get("name")), str(object_at(agent, "config").get("model") or "")


def _trace_episode(line: dict[str, Any], trace: dict[str, Any]) -> Episode:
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
    model_calls = [_model_call(nodes, messages, index, calls.get(index, {})) for index in answers]
    return Episode(
        task=identifier(_task_name(task)),
        train_step=work.get("step"),
        split=work.get("type"),
        group=object_at(line, "group").get("id"),
        status="error" if not is_ok else "truncated" if _is_truncated(trace) else "ok",
        error=None if is_ok else reason,
        terms={name: _weighted(reward) for name, reward in object_at(trace, "rewards").items()},
        outcomes=object_at(trace, "metrics"),
        **conversations.episode_fields(model_calls, messages),
        metadata=without(line, _TRACE_KEYS)
        | without(trace, _TRACE_KEYS)
        | {"task": task, "rewards": trace.get("rewards"), "calls": trace.get("calls")}
        | {"agent": object_at(trace, "agent").get("name")}
        | {"episode": only(line, ("id", "env", "ok", "is_timeout", "errors"))},
    )


def _is_truncated(trace: dict[str, Any]) -> bool:
    """As verifiers' `Trace.is_truncated`, and also when time ran out."""
    answered = [call for call in objects_at(trace, "calls") if not call.get("error")]
    return bool(
        str(trace.get("stop_condition")).startswith(_TRACE_LIMITS)
        or flag(trace.get("is_timeout"), "is_timeout")
        or (answered and answered[-1].get("finish_reason") == "length")
    )


def _task_name(task: dict[str, Any]) -> Any:
    """The task's own key if it chose one, or else its row, which is the older `example_id`."""
    key, row = task.get("key"), (object_at(task, "data") or task).get("idx")
    return key if row is None or key not in (None, task.get("hash")) else row


def _weighted(reward: Any) -> float | None:
    if not isinstance(reward, dict):
        return number(reward, "a reward")
    score, weight = number(reward["score"], "a score"), number(reward.get("weight", 1), "a weight")
    return None if score is None or weight is None else score * weight


def _model_call(
    nodes: list[dict[str, Any]], messages: list[Message], index: int, call: dict[str, Any]
) -> conversations.ModelCall:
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
    fields = {
        "finish_reason": call.get("finish_reason"),
        "latency_s": end - start if start and end else None,
        "input_tokens": None if fresh is None else fresh + (cached or 0),
        "output_tokens": usage.get("completion_tokens"),
        "cost": usage.get("cost"),
    }
    return conversations.ModelCall(history[::-1], messages[index], fields)
