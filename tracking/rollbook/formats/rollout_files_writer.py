"""The JSON files of `replay`, `monitor` and `evaluate`, in the layout that their readers expect.

A trace is an episode's `metadata` and a traced step is its `info`, with the rewards added. That
is how the stellarator's keys get there without this module knowing them.
"""

from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import IO, Any

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.summary import TERM_PREFIX, Summary
from rollbook.files.strict_json import strict_json
from rollbook.records.episode import Episode
from rollbook.records.run import Run
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes
from rollbook.store.selection import Selection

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
