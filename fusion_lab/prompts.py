"""The prompts."""

from collections.abc import Mapping
from typing import Any

from fusion_lab.models import (
    BUDGET,
    FEASIBILITY_TOLERANCE,
    KNOBS,
    MAX_ASPECT_RATIO,
    MAX_TRIANGULARITY,
    MIN_IOTA,
)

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
