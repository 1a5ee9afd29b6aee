"""The rollout collector's JSON Lines: one episode a line, with a prompt on each step."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tracking.episode import Episode
from tracking.errors import InputError
from tracking.files import read_text, replacing
from tracking.settings import StrPath
from tracking.values import plain

OUTCOME_KEYS = {
    "correct_mass": "mass_correct",
    "correct_channel": "channel_correct",
    "correct_spin": "spin_correct",
}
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
    text = read_text(Path(path), "the path")
    if text.lstrip().startswith("["):  # one JSON list in place of lines
        return [
            _as_episode(item, f"{path}, item {n}") for n, item in enumerate(_parse(text, path), 1)
        ]
    return [
        _as_episode(_parse(line, path, number), f"{path}, line {number}")
        for number, line in enumerate(text.split("\n"), start=1)
        if line.strip()
    ]


def collector_record(episode: Episode) -> dict[str, Any]:
    own_total = episode.total_reward if episode.env_reward is None else episode.env_reward
    return {
        **{key: getattr(episode, key) for key in _SAME_KEYS},
        "cumulative_reward": own_total,
        "discovered": episode.outcomes.get("discovered", episode.success),
        **{key: episode.outcomes.get(outcome) for key, outcome in OUTCOME_KEYS.items()},
        "steps": [_collector_step(episode, index) for index in range(len(episode.steps))],
    }


def _collector_step(episode: Episode, index: int) -> dict[str, Any]:
    step, turn_index = episode.steps[index], episode.turn_index(index)
    turn = None if turn_index is None else episode.turns[turn_index]
    fields = step.action if isinstance(step.action, dict) else {"value": step.action}
    return {
        "step": index,
        **{key: turn and getattr(turn, key) for key in ("prompt", "completion", "parsed_ok")},
        "action": {"action_type": step.action_label} | fields,
        "reward": step.reward,
        "done": step.done,
        "rule_violations": step.info.get("rule_violations", []),
        "observation_summary": step.observation,
        "terms": step.terms,
    }


def _parse(text: str, path: StrPath, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        reason = getattr(error, "msg", "it is too large or too deep")
        raise InputError(f"{path}, line {line} is not JSON ({reason}): mend or remove it") from None


def _as_episode(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{place} is not an episode: each must be one JSON object")
    return value
