"""Scripted policies, which see the messages and nothing else."""

import json
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fusion_lab.models import BUDGET, KNOBS, MAX_TRIANGULARITY, MIN_IOTA, Parameter
from fusion_lab.prompts import Action

_SUBMIT = {"intent": "submit"}
_RESTORE = {"intent": "restore_best"}
# Rules of thumb: how a result changes for one unit of a knob, near the usual starts.
_TRIANGULARITY_PER_SCALE = -0.51
_IOTA_PER_SCALE = -0.33
_IOTA_PER_TRANSFORM = 0.25
# Most of the 1% by which a constraint may be missed.
_CLOSE_ENOUGH = 0.993


def random_policy(seed: int, sample: int, turn: int, mode: str) -> str:
    """Any action, with a chance to submit or restore at each."""
    rng = random.Random(f"{seed}/{sample}/{turn}")
    if mode == "turns":
        return json.dumps(_random_action(rng))
    return json.dumps([_random_action(rng) for _ in range(BUDGET)])


def heuristic_policy(messages: Sequence[Mapping[str, Any]], mode: str) -> str:
    """Fix the triangularity, then the iota that this lowers, then submit."""
    metrics = dict(re.findall(r"^(\w+): (-?[\d.]+)$", messages[-1]["content"], re.MULTILINE))
    if "average_triangularity" not in metrics:
        plan = [_RESTORE]
    else:
        plan = _repairs(
            float(metrics["average_triangularity"]), abs(float(metrics["edge_iota_over_nfp"]))
        )
    plan = [*plan[: int(metrics["actions_left"]) - 1], _SUBMIT]
    return json.dumps(plan if mode == "plan" else plan[0])


def _random_action(rng: random.Random) -> Action:
    def pick(*choices: str) -> str:
        # Of the generator's methods, only random() is reproducible across Python versions.
        return choices[int(rng.random() * len(choices))]

    intent = pick(*["run"] * 8, "restore_best", "submit")
    if intent != "run":
        return {"intent": intent}
    return _run(pick(*KNOBS), pick("increase", "decrease"), pick("small", "medium", "large"))


def _repairs(triangularity: float, iota: float) -> list[Action]:
    plan = []
    while (gap := MAX_TRIANGULARITY * _CLOSE_ENOUGH - triangularity) < 0:
        action, size = _increase("triangularity_scale", gap / _TRIANGULARITY_PER_SCALE)
        triangularity += size * _TRIANGULARITY_PER_SCALE
        iota += size * _IOTA_PER_SCALE
        plan.append(action)
    while (gap := MIN_IOTA * _CLOSE_ENOUGH - iota) > 0:
        action, size = _increase("rotational_transform", gap / _IOTA_PER_TRANSFORM)
        iota += size * _IOTA_PER_TRANSFORM
        plan.append(action)
    return plan


def _increase(parameter: Parameter, wanted: float) -> tuple[Action, float]:
    """The smallest step that is enough, or else the largest."""
    sizes = KNOBS[parameter].sizes
    magnitude = min(sizes, key=lambda name: (sizes[name] < wanted, abs(sizes[name] - wanted)))
    return _run(parameter, "increase", magnitude), sizes[magnitude]


def _run(parameter: str, direction: str, magnitude: str) -> Action:
    return {"intent": "run", "parameter": parameter, "direction": direction, "magnitude": magnitude}
