"""Parsing actions from a completion."""

import json
from typing import Any

from pydantic import ValidationError

from fusion_lab.models import BUDGET, StellaratorAction
from rollbook import Plan, find_json

Action = dict[str, str]
"""A `StellaratorAction` as a plan holds it, without the fields that do not apply."""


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
