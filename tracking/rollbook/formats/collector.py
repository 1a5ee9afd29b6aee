"""The rollout collector's JSON Lines: one episode per line, with a prompt on each step.

A file may mix these lines with Rollbook's own, so `jsonl.read` reads both.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from rollbook.errors import InputError
from rollbook.files.json_files import read_records
from rollbook.files.text import DamagedError, replacing
from rollbook.formats.conversations import is_other_shape
from rollbook.formats.source import Preview
from rollbook.formats.values import flag, number, object_at, objects_at, only, without
from rollbook.records.episode import Episode, Step, Turn
from rollbook.records.run import Run
from rollbook.records.values import plain
from rollbook.settings import StrPath

if TYPE_CHECKING:  # `load_episodes_jsonl` should not wait for the store to be imported
    from rollbook.formats.export import Export

_ENV = "collider"
_OUTCOME_KEYS = {
    "correct_mass": "mass_correct",
    "correct_channel": "channel_correct",
    "correct_spin": "spin_correct",
}
_TURN_KEYS = ("prompt", "completion", "parsed_ok")
_IDLE_TURNS = "turns_without_steps"
_SAME_KEYS = (
    "seed",
    "scenario",
    "difficulty",
    "truth",
    "total_reward",
    "terminal_reward",
    # Rollbook's additions, which the collector's readers ignore.
    "task",
    "sample",
    "status",
    "error",
    "success",
    "score",
    "outcomes",
    "terms",
)
_OUTCOMES = {"discovered": "discovered", **_OUTCOME_KEYS}
_OWN_KEYS = {"cumulative_reward", "trajectory", _IDLE_TURNS, *_OUTCOMES}
_OWN_STEP_KEYS = {"observation_summary", "rule_violations", *_TURN_KEYS}
_SHARED = Episode.model_fields.keys() - {"turns", "steps", "metadata", "outcomes"}
_SHARED_BY_STEP = {"action", "action_label", "reward", "terms", "done", "observation"}
_KNOWN = {*_OWN_KEYS, *_SHARED, "steps", "metadata", "outcomes"}
_KNOWN_IN_STEP = {*_TURN_KEYS, *_SHARED_BY_STEP, "observation_summary", "step", "turn"}


def detect(preview: Preview) -> bool:
    return is_record(preview.record) and not is_other_shape(preview.record)


def is_record(record: dict[str, Any]) -> bool:
    steps = record.get("steps")
    first = steps[0] if isinstance(steps, list) and steps and isinstance(steps[0], dict) else {}
    is_rollbooks = isinstance(record.get("turns"), list)
    return not is_rollbooks and bool(_OWN_KEYS & record.keys() or _OWN_STEP_KEYS & first.keys())


def note_environment(run: Run, episode: Episode) -> None:
    """Collector files name no environment, but the collider's outcomes identify it."""
    if not episode.outcomes.keys().isdisjoint(_OUTCOME_KEYS.values()):
        run.env = run.env or _ENV


def episode(record: dict[str, Any]) -> Episode:
    turns: list[Turn] = []
    steps = []
    previous_turn: object = None
    for item in objects_at(record, "steps") or objects_at(record, "trajectory"):
        turn_fields = only(item, _TURN_KEYS)
        has_turn = item.get("turn") is not None or any(v is not None for v in turn_fields.values())
        # Rollbook numbers the turns, since one turn can produce several steps.
        if has_turn and (previous_turn is None or item.get("turn") != previous_turn):
            turns.append(Turn(**turn_fields))
        previous_turn = item.get("turn")
        steps.append(_step(item, len(turns) - 1 if has_turn else None))
    turns += [Turn(**only(item, _TURN_KEYS)) for item in objects_at(record, _IDLE_TURNS)]

    # Rollbook writes every environment's outcomes under their own names as well.
    flags = {name: flag(record[key], key) for key, name in _OUTCOMES.items() if key in record}
    fields: dict[str, Any] = {
        "success": flags.get("discovered"),
        "env_reward": number(record.get("cumulative_reward"), "cumulative_reward"),
        "outcomes": object_at(record, "outcomes") if "outcomes" in record else flags,
        "metadata": object_at(record, "metadata") | without(record, _KNOWN),
    }
    made = Episode(**fields | only(record, _SHARED), turns=turns, steps=steps)
    if made.total_reward is None:
        made.total_reward = made.env_reward
    return made


def _step(item: dict[str, Any], turn: int | None) -> Step:
    action = item.get("action")
    label = action.get("action_type") if isinstance(action, dict) else action
    fields: dict[str, Any] = {
        "action_label": label if isinstance(label, str) else None,
        "observation": item.get("observation_summary"),
    }
    return Step(
        **fields | only(item, _SHARED_BY_STEP), turn=turn, info=without(item, _KNOWN_IN_STEP)
    )


def save_episodes_jsonl(episodes: Iterable[Episode | Mapping[str, Any]], path: StrPath) -> None:
    """Write episodes in the collector's format. Dictionaries are written unchanged."""
    with replacing(Path(path), "path") as file:
        for episode in episodes:
            line = collector_record(episode) if isinstance(episode, Episode) else plain(episode)
            file.write(json.dumps(line).encode() + b"\n")


def load_episodes_jsonl(path: StrPath) -> list[dict[str, Any]]:
    """Read a collector file as one dictionary per episode, with the file's own keys."""
    episodes = []
    try:
        for place, record in read_records(Path(path)):
            if isinstance(record, DamagedError):
                raise record
            if not isinstance(record, dict):
                raise InputError(f"{place} is not an episode: each must be one JSON object")
            episodes.append(record)
    except DamagedError as error:
        raise InputError(f"{error}: fix or remove it") from None
    return episodes


def write(export: "Export", output: IO[bytes]) -> None:
    for run in export.runs:
        for _, one in export.episodes(run):
            # Without these, a training's rollouts could not be told from its evaluations.
            context = one.model_dump(include={"train_step", "group", "split"}, exclude_none=True)
            if run.checkpoint_step is not None:
                context["checkpoint_step"] = run.checkpoint_step
            line = json.dumps(collector_record(one) | context, separators=(",", ":"))
            output.write(line.encode() + b"\n")


def collector_record(episode: Episode) -> dict[str, Any]:
    env_total = episode.total_reward if episode.env_reward is None else episode.env_reward
    stepped = {episode.turn_index(index) for index in range(len(episode.steps))}
    idle = [turn for index, turn in enumerate(episode.turns) if index not in stepped]
    return {
        **{key: getattr(episode, key) for key in _SAME_KEYS},
        "cumulative_reward": env_total,
        "discovered": episode.outcomes.get("discovered", episode.success),
        **{key: episode.outcomes.get(outcome) for key, outcome in _OUTCOME_KEYS.items()},
        "steps": [_collector_step(episode, index) for index in range(len(episode.steps))],
        **({_IDLE_TURNS: [_turn_fields(turn) for turn in idle]} if idle else {}),
    }


def _collector_step(episode: Episode, index: int) -> dict[str, Any]:
    step, turn_index = episode.steps[index], episode.turn_index(index)
    turn = None if turn_index is None else episode.turns[turn_index]
    fields = step.action if isinstance(step.action, dict) else {"value": step.action}
    return {
        "step": index,
        **_turn_fields(turn),
        "action": {"action_type": step.action_label} | fields,
        "reward": step.reward,
        "done": step.done,
        "rule_violations": step.info.get("rule_violations", []),
        "observation_summary": step.observation,
        "terms": step.terms,
        "turn": turn_index,
    }


def _turn_fields(turn: Turn | None) -> dict[str, Any]:
    return {key: turn and getattr(turn, key) for key in _TURN_KEYS}
