"""The rollout collector's episodes, with a prompt on each step."""

from typing import Any

from rollbook.formats.collector_file import IDLE_TURNS, OUTCOME_KEYS, TURN_KEYS
from rollbook.formats.values import flag, number, object_at, objects_at, only, without
from rollbook.records.episode import Episode, Step, Turn

ENV = "collider"
_OUTCOMES = {"discovered": "discovered", **OUTCOME_KEYS}
_OWN_KEYS = {"cumulative_reward", "trajectory", IDLE_TURNS, *_OUTCOMES}
_OWN_STEP_KEYS = {"observation_summary", "rule_violations", *TURN_KEYS}
_SHARED = Episode.model_fields.keys() - {"turns", "steps", "metadata", "outcomes"}
_SHARED_BY_STEP = {"action", "action_label", "reward", "terms", "done", "observation"}
_KNOWN = {*_OWN_KEYS, *_SHARED, "steps", "metadata", "outcomes"}
_KNOWN_IN_STEP = {*TURN_KEYS, *_SHARED_BY_STEP, "observation_summary", "step", "turn"}


def recognises(record: dict[str, Any]) -> bool:
    steps = record.get("steps")
    first = steps[0] if isinstance(steps, list) and steps and isinstance(steps[0], dict) else {}
    is_ours = isinstance(record.get("turns"), list)
    return not is_ours and bool(_OWN_KEYS & record.keys() or _OWN_STEP_KEYS & first.keys())


def is_colliders(episode: Episode) -> bool:
    return not episode.outcomes.keys().isdisjoint(OUTCOME_KEYS.values())


def episode(record: dict[str, Any]) -> Episode:
    turns: list[Turn] = []
    steps = []
    named: object = None
    for item in objects_at(record, "steps") or objects_at(record, "trajectory"):
        said = only(item, TURN_KEYS)
        has_turn = item.get("turn") is not None or any(v is not None for v in said.values())
        # Rollbook numbers the turns, since one plan makes several steps.
        if has_turn and (named is None or item.get("turn") != named):
            turns.append(Turn(**said))
        named = item.get("turn")
        steps.append(_step(item, len(turns) - 1 if has_turn else None))
    turns += [Turn(**only(item, TURN_KEYS)) for item in objects_at(record, IDLE_TURNS)]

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
