"""The prompts, and parsing actions from the completions that answer them."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from fusion_lab.models import (
    BUDGET,
    FEASIBILITY_TOLERANCE,
    KNOBS,
    MAX_ASPECT_RATIO,
    MAX_TRIANGULARITY,
    MIN_IOTA,
    StellaratorAction,
)
from rollbook import Plan, find_json

GOAL = (
    "Reshape the boundary of a stellarator plasma so that its max_elongation is as low as "
    f"possible, with aspect_ratio <= {MAX_ASPECT_RATIO}, average_triangularity <= "
    f"{MAX_TRIANGULARITY} and abs(edge_iota_over_nfp) >= {MIN_IOTA}."
)
_KNOB_LINES = "\n".join(
    f"- {name}: {knob.low} to {knob.high}; "
    + ", ".join(f"{magnitude} {size}" for magnitude, size in knob.sizes.items())
    for name, knob in KNOBS.items()
)
_RULES = f"""{GOAL}
Feasibility is the worst relative violation of the three. A design scores only if it is \
{FEASIBILITY_TOLERANCE} or less. The solver can fail on an extreme design.

The knobs, with their ranges and step sizes:
{_KNOB_LINES}

The actions:
- {{"intent": "run", "parameter": KNOB, "direction": "increase" or "decrease", \
"magnitude": "small", "medium" or "large"}} turns one knob and solves the new design.
- {{"intent": "restore_best"}} goes back to the best design so far.
- {{"intent": "submit"}} ends the episode with the current design.
You have {BUDGET} actions, the submit included. Larger steps cost more, and submitting a feasible \
design early pays a bonus."""
_EXAMPLE = (
    '{"intent": "run", "parameter": "elongation", "direction": "decrease", "magnitude": "small"}'
)
_ANSWERS = {
    "plan": "Answer with your whole plan as one JSON list of actions, for example:\n"
    f'[{_EXAMPLE}, {{"intent": "submit"}}]',
    "turns": f"Answer with your next action as one JSON object, for example:\n{_EXAMPLE}",
}
_METRICS = (
    *("max_elongation", "aspect_ratio", "average_triangularity", "edge_iota_over_nfp"),
    *("vacuum_well", "feasibility", "score"),
)
Action = dict[str, str]
"""A `StellaratorAction` as a plan holds it, without the fields that do not apply."""


def instructions(mode: str) -> str:
    return f"{_RULES}\n\n{_ANSWERS[mode]}"


def diagnostics(observation: Mapping[str, Any]) -> str:
    knobs = ", ".join(f"{name} {value:g}" for name, value in observation["design"].items())
    lines = [f"knobs: {knobs}"]
    if observation["evaluation_failed"]:
        lines.append("the solver failed on this design")
    else:
        lines += [f"{name}: {observation[name]:.4f}" for name in _METRICS]
        lines.append(f"dominant_constraint: {observation['dominant_constraint']}")
        lines.append(f"feasible: {'yes' if observation['feasible'] else 'no'}")
    return "\n".join(
        [
            *lines,
            f"best_score: {observation['best_score']:.4f}",
            f"actions_left: {observation['budget_remaining']}",
        ]
    )


def read_plan(completion: str) -> Plan:
    """The valid actions of the first JSON list, up to the first submit and within the budget."""
    items = find_json(completion, list)
    if not items:
        return Plan([], [_why_no_list(completion) if items is None else "the list is empty"])
    actions: list[Action] = []
    problems: list[str] = []
    for number, item in enumerate(items, start=1):
        try:
            actions.append(_read_item(item))
        except ValueError as error:
            problems.append(f"item {number} {error}")
            continue
        if actions[-1]["intent"] == "submit":
            return Plan([*actions[:-1][: BUDGET - 1], actions[-1]], problems)
    return Plan(actions[:BUDGET], problems)


def read_action(completion: str) -> Action | None:
    try:
        return _read_item(find_json(completion, dict))
    except ValueError:
        return None


def _why_no_list(completion: str) -> str:
    try:
        if "[" in completion:
            json.JSONDecoder().raw_decode(completion, completion.index("["))
    except json.JSONDecodeError as error:
        return (
            f"the list stops being JSON at line {error.lineno} ({error.msg}): "
            "use plain double quotes, and no comment or trailing comma"
        )
    except (RecursionError, ValueError):
        pass
    return "there is no JSON list of actions"


def _read_item(item: Any) -> Action:
    if not isinstance(item, dict):
        raise ValueError(f"is {json.dumps(item):.40}, not an object")
    fields = {"intent": item.get("intent")}
    if fields["intent"] == "run":
        # An empty string fails validation with the list of choices; None would pass.
        fields |= {name: item.get(name) or "" for name in ("parameter", "direction")}
        fields["magnitude"] = item.get("magnitude") or "small"
    try:
        return StellaratorAction.model_validate(fields).model_dump(exclude_none=True)
    except ValidationError as error:
        problem = error.errors()[0]
        name, given = problem["loc"][0], problem["input"]
        fault = f"has the {name} {json.dumps(given):.40}" if given else f"has no {name}"
        choices = problem.get("ctx", {}).get("expected", "a name from the rules")
        raise ValueError(f"{fault}: use {choices}") from None
