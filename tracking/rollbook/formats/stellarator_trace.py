"""What a trace of the stellarator leaves unsaid: its task, its outcomes and its reward terms."""

from collections.abc import Sequence
from typing import Any

from rollbook.formats.shared.values import flag, integer, number, object_at
from rollbook.records.episode import Episode, Step
from rollbook.records.run import Run

_ENV = "stellarator"
# The old tool has three starts and takes them by seed, as the `frozen` scenario does.
_STARTS = ["start-0", "start-1", "start-2"]
_TERM_ENDINGS = ("_reward", "_bonus", "_penalty", "_cost")
_NEGLIGIBLE = 1e-12


def is_stellarators(trace_or_step: dict[str, Any]) -> bool:
    return "constraints_satisfied" in trace_or_step


def terms(breakdown: dict[str, Any]) -> dict[str, float | None]:
    """A breakdown lists every term, paid or not, among the figures that they came from."""
    listed = {n: number(paid, n) for n, paid in breakdown.items() if n.endswith(_TERM_ENDINGS)}
    return {n: paid for n, paid in listed.items() if paid is None or not abs(paid) <= _NEGLIGIBLE}


def complete(trace: dict[str, Any], steps: Sequence[Step]) -> dict[str, Any]:
    """Mark the step that ended the episode, and give the episode's fields."""
    submitted = False
    for step in steps:
        intent = object_at(step.info, "action_monitor").get("intent", step.action_label)
        submitted = intent == "submit"
        step.done = submitted or step.info.get("budget_remaining") == 0
    feasible = flag(trace["constraints_satisfied"], "constraints_satisfied")
    failed = flag(trace.get("evaluation_failed"), "evaluation_failed")
    score = number(trace.get("final_score"), "final_score")
    feasibility = number(trace.get("final_feasibility"), "final_feasibility")
    seed = integer(trace.get("seed"), "seed")
    task = trace.get("task") or (None if seed is None else _STARTS[seed % len(_STARTS)])
    return {
        "task": task,
        "scenario": "frozen" if task in _STARTS else "random",
        "success": feasible,
        "score": score,
        "env_reward": trace.get("total_reward"),
        "terminal_reward": steps[-1].reward if steps and steps[-1].done else None,
        "outcomes": {
            "feasible": feasible,
            "submitted": submitted,
            "evaluation_failed": failed,
            "final_score": score,
            "final_feasibility": None if failed else feasibility,
        },
    }


def note_environment(run: Run, episode: Episode) -> None:
    run.env = run.env or _ENV
    run.env_traits.closed_tasks = _STARTS if episode.task in _STARTS else None
