"""The rules of an episode."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar

from fusion_lab import prompts, reward
from fusion_lab.models import BUDGET, KNOBS, Design, Evaluation, StellaratorAction
from fusion_lab.policies import heuristic_policy, random_policy
from fusion_lab.solver.pool import Solver, shared_solver
from rollbook import Environment, InputError, Plan, Result, Start, Transition

RULES_VERSION = 1
FIDELITY = "low"
FROZEN_STARTS = (
    Design(3.6, 1.4, 1.5, 0.55),
    Design(3.4, 1.4, 1.6, 0.55),
    Design(3.8, 1.4, 1.5, 0.55),
)
_FROZEN_TASKS = tuple(f"start-{index}" for index in range(len(FROZEN_STARTS)))


class StellaratorEnvironment(Environment):
    """Meet three constraints at the lowest elongation, in at most six actions."""

    goal = prompts.GOAL
    default_action = StellaratorAction(intent="run")  # lacks its fields, so it is penalised
    modes = ("plan", "turns")
    scenarios = ("frozen", "random")
    outcomes: ClassVar[Mapping[str, type[bool] | type[float]]] = {
        "feasible": bool,
        "submitted": bool,
        "evaluation_failed": bool,
        "final_score": float,
        "final_feasibility": float,
    }
    lower_is_better = ("final_feasibility", "evaluation_failed")
    policies: ClassVar[Mapping[str, Callable[..., str]]] = {
        "random": random_policy,
        "heuristic": heuristic_policy,
    }

    def __init__(self, solver: Solver | None = None) -> None:
        self._solver = solver or shared_solver()
        self.version = f"{RULES_VERSION} ({self._solver.version})"

    def reset(
        self, seed: int = 0, scenario: str | None = None, difficulty: str | None = None
    ) -> Start:
        scenario, task = scenario or "frozen", None
        if scenario == "frozen":
            task, design = _FROZEN_TASKS[seed % 3], FROZEN_STARTS[seed % 3]
        elif scenario == "random":
            design = self._draw_start(seed)
        else:
            raise InputError(f"there is no scenario {scenario!r}: use frozen or random")
        self._design = self._best_design = design
        self._now = self._before = self._best = self._start = self._solver.evaluate(design)
        self._visited = {design.rounded()}
        self._actions_left, self._stalled, self._submitted = BUDGET, 0, False
        self._breakdown = reward.breakdown(None, {})
        self._step_summaries: list[str] = []
        self._rewards: list[float] = []
        return Start(self._observe(), task=task, scenario=scenario)

    def step(self, action: StellaratorAction | Mapping[str, Any]) -> Transition:
        if self._is_over:
            raise RuntimeError("the episode is over: call reset")
        action = StellaratorAction.model_validate(action)
        design, clamped = self._design_after(action)
        acted = action.move is not None or action.intent == "restore_best"
        now = self._solver.evaluate(design) if acted else self._now
        situation = reward.Situation(
            action=action,
            now=now,
            previous=self._now,
            before=self._before,
            best=self._best,
            start_score=self._start.score,
            actions_left=self._actions_left - 1,
            stalled=0 if now.outranks(self._now) else self._stalled + 1,
            repeat_state=acted and design.rounded() in self._visited,
        )
        monitor = action.model_dump() | {
            "params_before": self._design._asdict(),
            "params_after": design._asdict(),
            "clamped": clamped,
            "no_op": acted and design.rounded() == self._design.rounded(),
            "repeat_state": situation.repeat_state,
            "used_best_params": action.intent == "restore_best",
        }
        terms = reward.reward_terms(situation)
        self._advance(design, situation, terms)
        return Transition(
            self._observe(), self._rewards[-1], terms, self._is_over, info=self._info(monitor)
        )

    def result(self) -> Result:
        now = self._now
        return Result(
            success=now.feasible,
            score=now.score,
            outcomes={
                "feasible": now.feasible,
                "submitted": self._submitted,
                "evaluation_failed": now.failed,
                "final_score": now.score,
                "final_feasibility": None if now.failed else now.feasibility,
            },
            env_reward=round(sum(self._rewards, 0.0), 4),
            terminal_reward=self._rewards[-1] if self._is_over else None,
            metadata={
                "constraints_satisfied": now.feasible,
                "evaluation_failed": now.failed,
                "failure_reason": now.failure_reason,
                "final_evaluation_fidelity": FIDELITY,
                "final_feasibility": now.feasibility,
                "final_score": now.score,
                "final_reward_breakdown": self._breakdown,
                "trajectory_summary": " ".join(self._step_summaries),
            },
        )

    def instructions(self, mode: str) -> str:
        return prompts.instructions(mode)

    def describe(self, observation: Any) -> str:
        return prompts.diagnostics(observation)

    def parse(self, completion: str) -> prompts.Action | None:
        return prompts.read_action(completion)

    def parse_plan(self, completion: str) -> Plan:
        return prompts.read_plan(completion)

    def label(self, action: Any) -> str:
        checked = StellaratorAction.model_validate(action)
        if checked.intent == "run":
            return " ".join(["run", *(checked.move or ["(invalid)"])])
        return checked.intent

    def prepare(self, actions: Sequence[Any]) -> None:
        """Start solving the designs that are known in advance: those before the first restore."""
        design = self._design
        for action in actions:
            move = StellaratorAction.model_validate(action).move
            if move is None:
                return
            design, _ = design.moved(move)
            self._solver.prefetch(design)

    def closed_tasks(self, scenario: str | None) -> Sequence[str] | None:
        return None if scenario == "random" else _FROZEN_TASKS

    @property
    def _is_over(self) -> bool:
        return self._submitted or self._actions_left == 0

    def _draw_start(self, seed: int) -> Design:
        """A solvable, infeasible design on the grid of the smallest steps."""
        rng = random.Random(f"stellarator/{seed}")
        while True:
            values = []
            for knob in KNOBS.values():
                size = knob.sizes["small"]
                choices = round((knob.high - knob.low) / size) + 1
                values.append(knob.low + size * int(rng.random() * choices))
            design = Design(*values).rounded()
            evaluation = self._solver.evaluate(design)
            if not (evaluation.failed or evaluation.feasible):
                return design

    def _design_after(self, action: StellaratorAction) -> tuple[Design, bool]:
        if action.move:
            return self._design.moved(action.move)
        return self._best_design if action.intent == "restore_best" else self._design, False

    def _advance(
        self, design: Design, situation: reward.Situation, terms: dict[str, float]
    ) -> None:
        now = situation.now
        self._design, self._now = design, now
        self._visited.add(design.rounded())
        if not now.failed:
            self._before = now
        if now.outranks(self._best):
            self._best_design, self._best = design, now
        self._actions_left, self._stalled = situation.actions_left, situation.stalled
        self._submitted = situation.is_submit
        self._breakdown = reward.breakdown(situation, terms)
        self._rewards.append(reward.step_reward(terms))
        self._step_summaries.append(
            f"Step {len(self._rewards)}, {self.label(situation.action)}: {_describe_result(now)}, "
            f"reward {self._rewards[-1]:+.4f}."
        )

    def _observe(self) -> dict[str, Any]:
        now = self._now
        metrics = asdict(now) | {"feasibility": now.feasibility}
        del metrics["failure_reason"]
        return {
            "design": self._design.rounded()._asdict(),
            **(dict.fromkeys(metrics) if now.failed else metrics),
            "dominant_constraint": now.dominant_constraint,
            "feasible": now.feasible,
            "score": now.score,
            "evaluation_failed": now.failed,
            "best_score": self._best.score,
            "budget_remaining": self._actions_left,
        }

    def _info(self, monitor: dict[str, Any]) -> dict[str, Any]:
        """The step's keys in the rollout files, and its line in the terminal."""
        now = self._now
        flags = {
            "feasible": now.feasible,
            "clamped": monitor["clamped"],
            "no_op": monitor["no_op"],
        }
        feasibility = "failed" if now.failed else f"{now.feasibility:.4f}"
        return {
            "action_monitor": monitor,
            "budget_remaining": self._actions_left,
            "constraints_satisfied": now.feasible,
            "diagnostics_text": self.describe(self._observe()),
            "evaluation_failed": now.failed,
            "evaluation_fidelity": FIDELITY,
            "p1_feasibility": now.feasibility,
            "p1_score": now.score,
            "reward_breakdown": self._breakdown,
            "trajectory_summary": " ".join(self._step_summaries),
            "note": f"fidelity={FIDELITY} score={now.score:.4f} feasibility={feasibility} "
            + " ".join(f"{name}={'yes' if value else 'no'}" for name, value in flags.items()),
        }


def _describe_result(evaluation: Evaluation) -> str:
    if evaluation.failed:
        return "the solver failed"
    if evaluation.feasible:
        return f"feasible with a score of {evaluation.score:.4f}"
    return f"{evaluation.dominant_constraint} is off by {evaluation.feasibility:.1%}"
