"""Fusion Design Lab's reward. Its flaws are kept on purpose: finding them is the audit's job."""

from dataclasses import dataclass
from typing import Any

from fusion_lab.models import BUDGET, Evaluation, StellaratorAction

TERMS = (
    *("step_cost", "no_progress_penalty", "repeat_state_penalty", "invalid_action_penalty"),
    *("failure_penalty", "failure_submit_penalty", "failure_budget_penalty", "recovery_bonus"),
    *("feasibility_crossing_bonus", "feasibility_regression_penalty", "near_feasible_bonus"),
    *("objective_delta_reward", "best_score_bonus"),
    *("feasibility_delta_reward", "best_feasibility_bonus"),
    *("triangularity_repair_reward", "aspect_ratio_repair_reward", "iota_repair_reward"),
    *("terminal_improvement_bonus", "terminal_budget_bonus", "terminal_no_improvement_penalty"),
)
_RUN_COSTS = {"small": -0.05, "medium": -0.1, "large": -0.2}
_RESTORE_COST = -0.1
_REPAIRS = {
    "triangularity_repair_reward": ("average_triangularity", 2),
    "aspect_ratio_repair_reward": ("aspect_ratio", 1),
    "iota_repair_reward": ("edge_iota_over_nfp", 1),
}
_NEAR_FEASIBLE = 0.02
_PATIENCE = 3
_NEGLIGIBLE = 1e-12


@dataclass(frozen=True)
class Situation:
    """Everything that one action's reward depends on."""

    action: StellaratorAction
    now: Evaluation
    previous: Evaluation
    """The evaluation just before."""
    before: Evaluation
    """The last evaluation that did not fail."""
    best: Evaluation
    start_score: float
    actions_left: int
    stalled: int
    """Consecutive actions, including this one, that did not improve."""
    repeat_state: bool

    @property
    def is_submit(self) -> bool:
        return self.action.intent == "submit"

    @property
    def is_final(self) -> bool:
        return self.is_submit or self.actions_left == 0

    @property
    def score_ratio(self) -> float | None:
        """The share of the possible gain that a feasible, improved ending achieved."""
        if self.is_final and self.now.feasible and self.now.score > self.start_score:
            return (self.now.score - self.start_score) / max(1 - self.start_score, 1e-6)
        return None


def reward_terms(situation: Situation) -> dict[str, float]:
    """The reward terms that are not zero."""
    if situation.action.intent == "run" and situation.action.move is None:
        return {"invalid_action_penalty": -1.0}
    terms = _costs(situation)
    if situation.now.failed:
        terms |= _failure(situation)
    else:
        terms |= _progress(situation) | _ending(situation)
    return {name: value for name, value in terms.items() if abs(value) > _NEGLIGIBLE}


def step_reward(terms: dict[str, float]) -> float:
    return round(sum(terms.values(), 0.0), 4)


def _costs(situation: Situation) -> dict[str, float]:
    move = situation.action.move
    if move is None:
        return {} if situation.is_submit else {"step_cost": _RESTORE_COST}
    return {
        "step_cost": _RUN_COSTS[move.magnitude],
        "no_progress_penalty": -0.2 * (situation.stalled >= _PATIENCE),
        "repeat_state_penalty": -0.15 * (situation.repeat_state and situation.stalled > 0),
    }


def _failure(situation: Situation) -> dict[str, float]:
    return {
        "failure_penalty": -2.0,
        "failure_submit_penalty": -1.0 * situation.is_submit,
        "failure_budget_penalty": -0.5 * (situation.is_final and not situation.is_submit),
    }


def _progress(situation: Situation) -> dict[str, float]:
    now, before, best = situation.now, situation.before, situation.best
    terms = {
        "feasibility_crossing_bonus": 3.0 * (now.feasible and not before.feasible),
        "feasibility_regression_penalty": -3.0 * (before.feasible and not now.feasible),
        "near_feasible_bonus": 1.0 * (before.feasibility > _NEAR_FEASIBLE >= now.feasibility),
        "recovery_bonus": 1.0 * situation.previous.failed,
    }
    if before.feasible and now.feasible:
        terms["objective_delta_reward"] = 10 * (before.max_elongation - now.max_elongation)
        if best.feasible and not situation.is_submit:
            terms["best_score_bonus"] = 0.75 * max(now.score - best.score, 0)
    else:
        terms["feasibility_delta_reward"] = 2 * (before.feasibility - now.feasibility)
        for term, (constraint, weight) in _REPAIRS.items():
            terms[term] = weight * (before.violations[constraint] - now.violations[constraint])
    if not (now.feasible or best.feasible or situation.is_submit):
        terms["best_feasibility_bonus"] = 1.5 * max(best.feasibility - now.feasibility, 0)
    return terms


def _ending(situation: Situation) -> dict[str, float]:
    ratio = situation.score_ratio
    if not situation.is_final:
        return {}
    if ratio is None:
        return {"terminal_no_improvement_penalty": -1.0 if situation.is_submit else -0.5}
    if not situation.is_submit:
        return {"terminal_improvement_bonus": 2 * ratio}
    return {
        "terminal_improvement_bonus": 5 * ratio,
        "terminal_budget_bonus": situation.actions_left / BUDGET,
    }


def breakdown(situation: Situation | None, terms: dict[str, float]) -> dict[str, Any]:
    """The `reward_breakdown` of the rollout files: every term, and what it was measured from."""
    s = situation
    is_graded = s is not None and s.is_final and not s.now.failed
    return dict.fromkeys(TERMS, 0.0) | {
        **terms,
        "total": step_reward(terms),
        "intent": s.action.intent if s else "run",
        "evaluation_failed": s.now.failed if s else False,
        "recovered_from_failure": "recovery_bonus" in terms,
        "reference_constraints_satisfied": s.before.feasible if s else False,
        "reference_feasibility": s and s.before.feasibility,
        "reference_max_elongation": s and s.before.max_elongation,
        "reference_score": s and s.before.score,
        "initial_reference_score": s.start_score if s and is_graded else None,
        "terminal_score_ratio": s and s.score_ratio,
    }
