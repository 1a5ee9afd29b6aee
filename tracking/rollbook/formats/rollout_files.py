"""The files of the rollout commands: `replay`, `monitor` and `evaluate`."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.summary import TERM_PREFIX, Summary
from rollbook.files.strict_json import strict_json
from rollbook.formats import collector, stellarator_trace
from rollbook.formats.shared.conversations import as_messages
from rollbook.formats.shared.source import Draft, Parts, Source
from rollbook.formats.shared.values import (
    as_object,
    flag,
    integer,
    is_number,
    moment,
    object_at,
    objects_at,
    only,
    without,
)
from rollbook.records.episode import Episode, Step, Turn
from rollbook.records.run import Run
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes
from rollbook.store.selection import Selection

_RUN_KEYS = ("label", "env", "policy")
_NOT_PARAMS = {*_RUN_KEYS, "created_at_utc", "run_id", "episodes", "trace", "summary", "seeds"}
_TRACE_FIELDS = Episode.model_fields.keys() - {"turns", "steps", "metadata"}
_STEP_KEYS = {"step", "action_label", "reward", "episode_total_reward"}
_ENTRY_KEYS = {
    *("seed", "sample", "status", "error", "trace", "actions", "parsed_action_count"),
    *("messages", "prompt", "completion", "later_completions", "parsed_turns"),
}


def recognises(members: dict[str, Any]) -> bool:
    has_results = "trace" in members or isinstance(members.get("episodes"), list)
    return has_results and bool({"created_at_utc", "summary", "actions"} & members.keys())


def read(source: Source) -> Parts:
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
    draft = Draft(
        Run(**named, kind=kind, params=params),
        moment(head.get("created_at_utc")),
        claims=object_at(head, "summary"),
        stamp=[named, head.get("run_id")],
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
    stand_ins = 0
    for index, made in enumerate(source.convert(entries, episode)):
        if index == 0:
            yield draft
        if stellarator_trace.is_stellarators(made.metadata):
            stellarator_trace.note_environment(draft.run, made)
            stand_ins += made.outcomes.get("evaluation_failed") is True
        elif collector.is_colliders(made):
            draft.run.env = draft.run.env or collector.ENV
        yield made
    if stand_ins and (claim := draft.claims.pop("mean_final_feasibility", None)) is not None:
        source.warn(
            f"{source.path} says that mean_final_feasibility is {claim!r:.40}, counting 1e6 for a "
            f"failed design: Rollbook leaves the {stand_ins} failed out of that mean"
        )


def _evaluated(entry: dict[str, Any]) -> Episode:
    actions = entry.get("actions") or []
    first = only(entry, ("prompt", "completion"))
    first["messages"] = as_messages(entry.get("messages"), "user")
    said = [first, *({"completion": text} for text in entry.get("later_completions") or ())]
    turns = [Turn(**fields) for fields in said] if any(first.values()) else []
    answered = [turn for turn in turns if turn.completion is not None]
    count = integer(entry.get("parsed_action_count", len(actions)), "parsed_action_count") or 0
    if "parsed_turns" in entry:
        for turn, parsed in zip(turns, entry["parsed_turns"], strict=False):
            turn.parsed_ok = flag(parsed, "parsed_turns")
    elif count == 0 or count >= len(answered):  # otherwise there is no telling which were parsed
        for turn in answered:
            turn.parsed_ok = count > 0
    trace = only(entry, _TRACE_FIELDS) | as_object(entry["trace"], "'trace'")
    return _traced(without(entry, _ENTRY_KEYS) | trace, turns, actions)


def _traced(trace: dict[str, Any], turns: list[Turn], actions: list[Any]) -> Episode:
    items = objects_at(trace, "steps")
    is_plan = len(turns) == 1
    # In a closed loop the list leaves out the actions that stood in for an unparsed completion.
    taken = iter(actions if is_plan or all(t.parsed_ok is not None for t in turns[:-1]) else ())
    steps = []
    for index, item in enumerate(items):
        turn = 0 if is_plan else index if index < len(turns) else None
        is_listed = turn is None or turns[turn].parsed_ok
        steps.append(_step(item, turn, next(taken, None) if is_listed else None))
    fields = only(trace, _TRACE_FIELDS)
    metadata = without(trace, {*_TRACE_FIELDS, "steps", "episode_id"})
    if stellarator_trace.is_stellarators(trace):
        fields = stellarator_trace.complete(trace, steps) | fields
    elif "discovered" in (outcomes := object_at(trace, "outcomes")):
        fields = {"success": outcomes["discovered"]} | fields
    return Episode(**fields, metadata=metadata, turns=turns, steps=steps)


def _step(item: dict[str, Any], turn: int | None, action: Any) -> Step:
    breakdown = object_at(item, "reward_breakdown")
    if stellarator_trace.is_stellarators(item):
        terms, info = stellarator_trace.terms(breakdown), without(item, _STEP_KEYS)
    else:
        terms = {name: paid for name, paid in breakdown.items() if paid is None or is_number(paid)}
        info = without(item, _STEP_KEYS | ({"reward_breakdown"} if terms == breakdown else set()))
    fields = only(item, ("action_label", "reward"))
    return Step(**fields, turn=turn, action=action, terms=terms, info=info)


STEMS = {"replay": "llm_rollout", "monitor": "llm_monitor", "evaluate": "llm_evaluate"}
# Enough for an import of the file to have the run's summary.
_TRACED = {
    *("seed", "sample", "task", "scenario", "difficulty", "status", "error", "outcomes"),
    *("success", "score", "env_reward", "terminal_reward", "terms"),
}


def file_name(run: Run, attempt: int = 1) -> str:
    suffix = f"_{attempt}" if attempt > 1 else ""
    return f"{STEMS[run.kind]}_{run.created_at:%Y%m%dT%H%M%SZ}{suffix}.json"


def write_rollout_file(
    store: Store,
    run: Run,
    summary: Summary,
    folder: Path,
    episodes: Iterator[tuple[int, Episode]] | None = None,
) -> Path:
    """Write the run's file into `folder`, under a name that no other file there has.

    `episodes` are the run's, if the caller is reading them anyway.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for attempt in count(1):
        path = folder / file_name(run, attempt)
        try:
            file = path.open("x")
        except FileExistsError:
            continue
        with file:
            _write(
                run, episodes or read_episodes(store, Selection.of_run(run.run_id)), summary, file
            )
        break
    return path


def trace(episode_id: int, episode: Episode) -> dict[str, Any]:
    steps, so_far = [], 0.0
    for number, step in enumerate(episode.steps, start=1):
        so_far = round(so_far + (step.reward or 0.0), 10)
        steps.append(
            {"reward_breakdown": step.terms}
            | step.info
            | {
                "step": number,
                "action_label": step.action_label,
                "reward": step.reward,
                "episode_total_reward": so_far,
            }
        )
    reward = None if episode.status == "error" else episode.total_reward
    return episode.metadata | {
        **episode.model_dump(include=_TRACED),
        "episode_id": episode_id,
        "total_reward": reward and round(reward, 10),
        "steps": steps,
    }


def _write(
    run: Run, episodes: Iterator[tuple[int, Episode]], summary: Summary, file: IO[str]
) -> None:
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
        episode_id, episode = next(episodes)
        whole = head | {"seed": episode.seed, "trace": trace(episode_id, episode)}
        file.write(strict_json(whole, indent=2) + "\n")
    else:
        _stream(file, run, head, episodes, summary)


def _stream(
    file: IO[str],
    run: Run,
    head: dict[str, Any],
    episodes: Iterator[tuple[int, Episode]],
    summary: Summary,
) -> None:
    entry = _evaluation_entry if run.kind == "evaluate" else trace
    seeds: list[int | None] = []
    # Readers expect each mean to be that of the traces, even where a trace has a stand-in, such
    # as 1e6, for an outcome that is missing everywhere else.
    traced: dict[str, list[float]] = {
        name: [] for name, kind in run.env_traits.outcomes.items() if kind == "number"
    }
    file.write(_members(head, "{\n") + ',\n  "episodes": [')
    for episode_id, episode in episodes:
        text = strict_json(entry(episode_id, episode), indent=2)
        file.write(("," if seeds else "") + f"\n{text}".replace("\n", "\n    "))
        seeds.append(episode.seed)
        for name, values in traced.items():
            if episode.status != "error" and isinstance(episode.metadata.get(name), float):
                values.append(episode.metadata[name])
    figures = summary.metrics | {
        f"mean_{name}": estimates.mean(np.array(values))
        for name, values in traced.items()
        if values
    }
    rounded = {
        name: value and round(value, 4)
        for name, value in figures.items()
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
        "trace": trace(episode_id, episode),
    }
