"""Prompts, plans and replays, for scripts that drive the stellarator themselves."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import rollbook
from fusion_lab import prompts
from fusion_lab.environment import StellaratorEnvironment
from fusion_lab.models import StellaratorAction

Observation = rollbook.Start | rollbook.Transition | Mapping[str, Any]


def build_messages(observation: Observation) -> list[dict[str, str]]:
    """The system and user messages that ask for a plan, from what `reset` or `step` returned."""
    state = observation if isinstance(observation, Mapping) else observation.observation
    return [
        {"role": "system", "content": prompts.instructions("plan")},
        {"role": "user", "content": prompts.diagnostics(state)},
    ]


def build_prompt(observation: Observation) -> str:
    """`build_messages` as one string."""
    return rollbook.flat_prompt(build_messages(observation))


def parse_action_plan(completion: str) -> list[StellaratorAction]:
    """The usable actions in a completion; none if it holds no plan."""
    actions = prompts.read_plan(StellaratorEnvironment.strip_reasoning(completion)).actions
    return [StellaratorAction.model_validate(action) for action in actions]


def run_episode_with_actions(
    actions: Sequence[StellaratorAction | Mapping[str, Any]],
    seed: int = 0,
    scenario: str | None = None,
) -> rollbook.Episode:
    """Run these actions as a plan. Nothing is stored."""
    plan = [
        StellaratorAction.model_validate(item).model_dump(exclude_none=True) for item in actions
    ]
    return rollbook.collect_episode(
        env=StellaratorEnvironment,
        seed=seed,
        scenario=scenario,
        generate_fn=lambda prompt, config: json.dumps(plan),
    )
