"""The JSON files of `replay`, `monitor` and `evaluate`.

A trace is an episode's `metadata`, and a traced step is its `info`, with the rewards added. So the
writer needs no knowledge of an environment's keys. The reader knows the stellarator's, because
the older rollout tool left its task, outcomes and reward terms implicit.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.summary import TERM_PREFIX, Summary
from rollbook.files.json_files import strict_json
from rollbook.formats import collector
from rollbook.formats.conversations import as_messages
from rollbook.formats.source import Preview, RunHeader, RunsAndEpisodes, Source
from rollbook.formats.values import (
    as_object,
    flag,
    integer,
    is_number,
    number,
    object_at,
    objects_at,
    only,
    timestamp,
    without,
)
from rollbook.records.episode import Episode, Step, Turn
from rollbook.records.run import Run
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes
from rollbook.store.selection import Selection

STEMS = {"replay": "llm_rollout", "monitor": "llm_monitor", "evaluate": "llm_evaluate"}
# The fields that an import of the file needs to reproduce the run's summary.
_TRACED = {
    "seed",
    "sample",
    "task",
    "scenario",
    "difficulty",
    "status",
    "error",
    "outcomes",
    "success",
    "score",
    "env_reward",
    "terminal_reward",
    "terms",
}
_RUN_KEYS = ("label", "env", "policy")
_NOT_PARAMS = {*_RUN_KEYS, "created_at_utc", "run_id", "episodes", "trace", "summary", "seeds"}
_TRACE_FIELDS = Episode.model_fields.keys() - {"turns", "steps", "metadata"}
_STEP_KEYS = {"step", "action_label", "reward", "episode_total_reward"}
_ENTRY_KEYS = {
    "seed",
    "sample",
    "status",
    "error",
    "trace",
    "actions",
    "parsed_action_count",
    "messages",
    "prompt",
    "completion",
    "later_completions",
    "parsed_turns",
}
# The older tool has three starting points and picks one by seed, as the `frozen` scenario does.
_STARTS = ["start-0", "start-1", "start-2"]
_TERM_ENDINGS = ("_reward", "_bonus", "_penalty", "_cost")
_NEGLIGIBLE = 1e-12


def detect(preview: Preview) -> bool:
    members = preview.document
    has_results = "trace" in members or isinstance(members.get("episodes"), list)
    return has_results and bool({"created_at_utc", "summary", "actions"} & members.keys())


def read(source: Source) -> RunsAndEpisodes:
    document = source.document
    source.damaged(document.damage)
    head = document.members
    [first] = head.get("episodes") or [{}]
    is_evaluation = "completion_command" in head or (isinstance(first, dict) and "trace" in first)
    kind = "replay" if "trace" in head else "evaluate" if is_evaluation else "monitor"
    params = without(head, _NOT_PARAMS)
    if kind != "evaluate":
        params = {"source": None, "actions": []} | params
    command, plan = head.get("completion_command"), head.get("source")
    named: dict[str, Any] = {"label": kind, "policy": command or (plan and f"file:{plan}")}
    named |= {key: value for key, value in only(head, _RUN_KEYS).items() if value}
    header = RunHeader(
        Run(**named, kind=kind, params=params),
        timestamp(head.get("created_at_utc")),
        reported_metrics=object_at(head, "summary"),
        origin_id=head["run_id"] if isinstance(head.get("run_id"), str) else None,
    )

    def episode(entry: dict[str, Any]) -> Episode:
        if kind == "evaluate":
            return _evaluated(entry)
        actions, seed = params["actions"], only(head, ["seed"])
        return _traced(seed | entry, [Turn(parsed_ok=bool(actions))], actions)

    entries = (
        [(str(source.path), head["trace"])] if kind == "replay" else document.items("episodes")
    )
    failed = 0
    for index, made in enumerate(source.convert(entries, episode)):
        if index == 0:
            yield header
        if _is_stellarator(made.metadata):
            header.run.env = header.run.env or "stellarator"
            header.run.env_traits.closed_tasks = _STARTS if made.task in _STARTS else None
            failed += made.outcomes.get("evaluation_failed") is True
        else:
            collector.note_environment(header.run, made)
        yield made
    if (
        failed
        and (claim := header.reported_metrics.pop("mean_final_feasibility", None)) is not None
    ):
        source.warn(
            f"{source.path} gives mean_final_feasibility as {claim!r:.40}, counting 1e6 for each "
            f"failed design. Rollbook excludes failed designs ({failed} here) from that mean"
        )


def _evaluated(entry: dict[str, Any]) -> Episode:
    actions = entry.get("actions") or []
    first = only(entry, ("prompt", "completion"))
    first["messages"] = as_messages(entry.get("messages"), "user")
    texts = [first, *({"completion": text} for text in entry.get("later_completions") or ())]
    turns = [Turn(**fields) for fields in texts] if any(first.values()) else []
    answered = [turn for turn in turns if turn.completion is not None]
    count = integer(entry.get("parsed_action_count", len(actions)), "parsed_action_count") or 0
    if "parsed_turns" in entry:
        for turn, parsed in zip(turns, entry["parsed_turns"], strict=False):
            turn.parsed_ok = flag(parsed, "parsed_turns")
    elif count == 0 or count >= len(answered):  # otherwise it is unknown which were parsed
        for turn in answered:
            turn.parsed_ok = count > 0
    trace = only(entry, _TRACE_FIELDS) | as_object(entry["trace"], "'trace'")
    return _traced(without(entry, _ENTRY_KEYS) | trace, turns, actions)


def _traced(trace: dict[str, Any], turns: list[Turn], actions: list[Any]) -> Episode:
    items = objects_at(trace, "steps")
    is_plan = len(turns) == 1
    # In a closed loop, the list omits the fallback actions taken after unparsed completions.
    taken = iter(actions if is_plan or all(t.parsed_ok is not None for t in turns[:-1]) else ())
    steps = []
    for index, item in enumerate(items):
        turn = 0 if is_plan else index if index < len(turns) else None
        is_listed = turn is None or turns[turn].parsed_ok
        steps.append(_step(item, turn, next(taken, None) if is_listed else None))
    fields = only(trace, _TRACE_FIELDS)
    metadata = without(trace, {*_TRACE_FIELDS, "steps", "episode_id"})
    if _is_stellarator(trace):
        fields = _stellarator_fields(trace, steps) | fields
    elif "discovered" in (outcomes := object_at(trace, "outcomes")):
        fields = {"success": outcomes["discovered"]} | fields
    return Episode(**fields, metadata=metadata, turns=turns, steps=steps)


def _step(item: dict[str, Any], turn: int | None, action: Any) -> Step:
    breakdown = object_at(item, "reward_breakdown")
    if _is_stellarator(item):
        terms, info = _stellarator_terms(breakdown), without(item, _STEP_KEYS)
    else:
        terms = {
            name: value for name, value in breakdown.items() if value is None or is_number(value)
        }
        info = without(item, _STEP_KEYS | ({"reward_breakdown"} if terms == breakdown else set()))
    fields = only(item, ("action_label", "reward"))
    return Step(**fields, turn=turn, action=action, terms=terms, info=info)


def _is_stellarator(trace_or_step: dict[str, Any]) -> bool:
    return "constraints_satisfied" in trace_or_step


def _stellarator_terms(breakdown: dict[str, Any]) -> dict[str, float | None]:
    """The nonzero reward terms. A breakdown also has the measurements behind them."""
    listed = {n: number(value, n) for n, value in breakdown.items() if n.endswith(_TERM_ENDINGS)}
    return {
        n: value for n, value in listed.items() if value is None or not abs(value) <= _NEGLIGIBLE
    }


def _stellarator_fields(trace: dict[str, Any], steps: Sequence[Step]) -> dict[str, Any]:
    """Mark the step that ended the episode, and return the episode's fields."""
    submitted = False
    for step in steps:
        intent = object_at(step.info, "action_monitor").get("intent", step.action_label)
        submitted = intent == "submit"
        step.done = submitted or step.info.get("budget_remaining") == 0
    feasible = flag(trace["constraints_satisfied"], "constraints_satisfied")
    failed = flag(trace.get("evaluation_failed"), "evaluation_failed")
    score = number(trace.get("final_score"), "final_score")
    feasibility = number(trace.get("final_feasibility"), "final_feasibility")
    seed = integer(trace.get("seed"), "seed")
    task = trace.get("task") or (None if seed is None else _STARTS[seed % len(_STARTS)])
    return {
        "task": task,
        "scenario": "frozen" if task in _STARTS else "random",
        "success": feasible,
        "score": score,
        "env_reward": trace.get("total_reward"),
        "terminal_reward": steps[-1].reward if steps and steps[-1].done else None,
        "outcomes": {
            "feasible": feasible,
            "submitted": submitted,
            "evaluation_failed": failed,
            "final_score": score,
            "final_feasibility": None if failed else feasibility,
        },
    }


def has_rollout_file(run: Run, output_dir: Path | None = None) -> bool:
    """Whether the run gets the JSON file of the stellarator's rollout tool, which is large."""
    is_wanted = run.kind != "evaluate" or run.env == "stellarator" or output_dir is not None
    return run.kind in STEMS and is_wanted


def file_name(run: Run, attempt: int = 1) -> str:
    suffix = f"_{attempt}" if attempt > 1 else ""
    return f"{STEMS[run.kind]}_{run.created_at:%Y%m%dT%H%M%SZ}{suffix}.json"


class Entry(NamedTuple):
    """One episode's JSON in its run's file, with what the file's summary needs of it."""

    text: str
    seed: int | None
    numbers: dict[str, float]
    """The floats in its metadata. An episode that errored has none."""


def _file_entry(kind: str, episode_id: int, episode: Episode) -> Entry:
    fields = (_evaluation_entry if kind == "evaluate" else _trace)(episode_id, episode)
    metadata = {} if episode.status == "error" else episode.metadata
    numbers = {name: value for name, value in metadata.items() if isinstance(value, float)}
    return Entry(
        f"\n{strict_json(fields, indent=2)}".replace("\n", "\n    "), episode.seed, numbers
    )


def write_rollout_file(store: Store, run: Run, summary: Summary, folder: Path) -> Path:
    """Write the run's file into `folder`, under a name that no other file there has."""
    folder.mkdir(parents=True, exist_ok=True)
    for attempt in count(1):
        path = folder / file_name(run, attempt)
        try:
            file = path.open("x")
        except FileExistsError:
            continue
        with file:
            stored = read_episodes(store, Selection.of_run(run.run_id))
            _write(run, (_file_entry(run.kind, *episode) for episode in stored), summary, file)
        break
    return path


def _trace(episode_id: int, episode: Episode) -> dict[str, Any]:
    steps, running_total = [], 0.0
    for position, step in enumerate(episode.steps, start=1):
        running_total = round(running_total + (step.reward or 0.0), 10)
        steps.append(
            {"reward_breakdown": step.terms}
            | step.info
            | {
                "step": position,
                "action_label": step.action_label,
                "reward": step.reward,
                "episode_total_reward": running_total,
            }
        )
    reward = None if episode.status == "error" else episode.total_reward
    return episode.metadata | {
        **episode.model_dump(include=_TRACED),
        "episode_id": episode_id,
        "total_reward": reward and round(reward, 10),
        "steps": steps,
    }


def _write(run: Run, entries: Iterator[Entry], summary: Summary, file: IO[str]) -> None:
    created = run.created_at.isoformat(timespec="seconds")
    head: dict[str, Any] = {"created_at_utc": created, "run_id": run.run_id}
    if run.kind == "evaluate":
        head |= {"label": run.label, "policy": run.policy, "env": run.env}
        head["completion_command"] = run.params.get("completion_command")
    else:
        actions = run.params["actions"]
        head |= {"source": run.params["source"], "actions": actions}
        head["parsed_action_count"] = len(actions)
    if run.kind == "replay":
        only_one = next(entries)
        whole = head | {"seed": only_one.seed, "trace": json.loads(only_one.text)}
        file.write(strict_json(whole, indent=2) + "\n")
        return

    # The episodes are written one at a time, so that a run never has to fit in memory.
    seeds: list[int | None] = []
    # Readers expect each mean to be that of the traces, even where a trace has a placeholder,
    # such as 1e6, for an outcome that is missing in the store.
    traced: dict[str, list[float]] = {
        name: [] for name, kind in run.env_traits.outcomes.items() if kind == "number"
    }
    file.write(_members(head, "{\n") + ',\n  "episodes": [')
    for text, seed, numbers in entries:
        file.write(("," if seeds else "") + text)
        seeds.append(seed)
        for name in traced.keys() & numbers.keys():
            traced[name].append(numbers[name])
    metrics = summary.metrics | {
        f"mean_{name}": estimates.mean(np.array(values))
        for name, values in traced.items()
        if values
    }
    rounded = {
        name: value and round(value, 4)
        for name, value in metrics.items()
        if not name.startswith(TERM_PREFIX)
    }
    file.write(_members({"seeds": seeds, "summary": rounded}, "\n  ],\n") + "\n}\n")


def _members(members: dict[str, Any], opening: str) -> str:
    """An object's indented members, without its braces."""
    return opening + strict_json(members, indent=2)[2:-2]


def _evaluation_entry(episode_id: int, episode: Episode) -> dict[str, Any]:
    """The first turn's prompt and completion, as in `plan` mode, and any later completions."""
    first = episode.turns[0] if episode.turns else None
    actions = [
        step.action
        for step in episode.steps
        if step.turn is not None and episode.turns[step.turn].parsed_ok
    ]
    return {
        **episode.model_dump(include={"seed", "sample", "status", "error"}),
        "messages": first.messages if first else [],
        "prompt": first and first.prompt,
        "completion": first and first.completion,
        "later_completions": [turn.completion for turn in episode.turns[1:]],
        "parsed_turns": [turn.parsed_ok for turn in episode.turns],
        "parsed_action_count": len(actions),
        "actions": actions,
        "trace": _trace(episode_id, episode),
    }
