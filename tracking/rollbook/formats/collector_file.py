"""The rollout collector's JSON Lines: one episode a line, with a prompt on each step."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rollbook.errors import InputError
from rollbook.files.json_files import read_records
from rollbook.files.text import DamagedError, replacing
from rollbook.records.episode import Episode, Turn
from rollbook.records.values import plain
from rollbook.settings import StrPath

OUTCOME_KEYS = {
    "correct_mass": "mass_correct",
    "correct_channel": "channel_correct",
    "correct_spin": "spin_correct",
}
TURN_KEYS = ("prompt", "completion", "parsed_ok")
IDLE_TURNS = "turns_without_steps"
_SAME_KEYS = (
    *("seed", "scenario", "difficulty", "truth", "total_reward", "terminal_reward"),
    # Ours, which the collector's readers pass over.
    *("task", "sample", "status", "error", "success", "score", "outcomes", "terms"),
)


def save_episodes_jsonl(episodes: Iterable[Episode | Mapping[str, Any]], path: StrPath) -> None:
    """Write episodes in the collector's format. A dictionary, as loaded, is written as it is."""
    with replacing(Path(path), "path") as file:
        for episode in episodes:
            line = collector_record(episode) if isinstance(episode, Episode) else plain(episode)
            file.write(json.dumps(line).encode() + b"\n")


def load_episodes_jsonl(path: StrPath) -> list[dict[str, Any]]:
    """Read a collector's file as one dictionary an episode, with the file's own keys."""
    episodes = []
    try:
        for place, record in read_records(Path(path)):
            if isinstance(record, DamagedError):
                raise record
            if not isinstance(record, dict):
                raise InputError(f"{place} is not an episode: each must be one JSON object")
            episodes.append(record)
    except DamagedError as error:
        raise InputError(f"{error}: mend or remove it") from None
    return episodes


def collector_record(episode: Episode) -> dict[str, Any]:
    own_total = episode.total_reward if episode.env_reward is None else episode.env_reward
    stepped = {episode.turn_index(index) for index in range(len(episode.steps))}
    idle = [turn for index, turn in enumerate(episode.turns) if index not in stepped]
    return {
        **{key: getattr(episode, key) for key in _SAME_KEYS},
        "cumulative_reward": own_total,
        "discovered": episode.outcomes.get("discovered", episode.success),
        **{key: episode.outcomes.get(outcome) for key, outcome in OUTCOME_KEYS.items()},
        "steps": [_collector_step(episode, index) for index in range(len(episode.steps))],
        **({IDLE_TURNS: [_turn_fields(turn) for turn in idle]} if idle else {}),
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
    return {key: turn and getattr(turn, key) for key in TURN_KEYS}
