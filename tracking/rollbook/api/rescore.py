"""`rescore`: another reward for stored episodes, with no new rollout."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict
from typing import Any

from rollbook.analysis.annotations import Rescored, compare_rewards
from rollbook.analysis.summary import SUCCESS_RATE
from rollbook.api.annotating import Target, annotating, tally_text
from rollbook.errors import InputError, refuse_options
from rollbook.records.episode import MAX_INTEGER
from rollbook.records.result import Result
from rollbook.records.run import CHECKPOINTS, Run
from rollbook.records.success import SuccessRule
from rollbook.reports.annotation_text import rescoring_text
from rollbook.rollout.datasets.environment import checked_weights
from rollbook.rollout.rewards.scorer import RewardsLike, Scorer, name_rewards
from rollbook.rollout.settings import check_limits
from rollbook.runs.results import RunResult
from rollbook.runs.success import apply_rule, check_rule, summarize_again
from rollbook.scoring.annotators import WAITING_WORKERS
from rollbook.scoring.passes import Tally, run_pass
from rollbook.scoring.rescoring import Rescorer, has_completion
from rollbook.settings import StrPath
from rollbook.store.reader import read_episodes, read_page
from rollbook.store.selection import Page, Selection
from rollbook.text import number, one_line, paragraphs, table


class RescoreResult(Result):
    name: str | None = None
    """Of the annotation that keeps the new rewards. None if only success was set."""
    tally: Tally = Tally()
    runs: tuple[Rescored, ...] = ()
    success: tuple[tuple[Run, float | None], ...] = ()
    """Each run whose success was set, and its success rate."""

    def as_dict(self) -> dict[str, Any]:
        rates = [
            {"run_id": run.run_id, "label": run.name, "rule": run.params["success"], "rate": rate}
            for run, rate in self.success
        ]
        runs = list(map(_run_json, self.runs))
        return {"name": self.name, "runs": runs, "success": rates} | asdict(self.tally)

    def __repr__(self) -> str:
        parts = []
        if self.name:
            parts.append(
                f"Rescored as the annotation {one_line(self.name)}: {tally_text(self.tally)}."
            )
            parts.append(rescoring_text(self.runs))
        if self.success:
            rows = [(one_line(run.name, 40), number(rate)) for run, rate in self.success]
            parts.append(f"Success means: {one_line(self.success[0][0].params['success'])}")
            parts.append(table(("run", "success_rate"), rows, {1}))
        return paragraphs(*parts)


def rescore(
    *runs: str | RunResult,
    reward: RewardsLike = (),
    success: str | None = None,
    name: str | None = None,
    weight: Mapping[str, float] | None = None,
    answer_column: str | None = None,
    chat: bool = False,
    limit: int | None = None,
    timeout: float | None = None,
    workers: int | None = None,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> RescoreResult:
    """Run reward functions on the stored completions and columns, and keep their weighted sum as
    an annotation. `success` is a rule such as `correct>=1` that sets the episodes' success.

    `reward` is as for `evaluate`, and the rest are `rollbook rescore`'s options.
    """
    if not (rewards := name_rewards(reward)):
        if success is None:
            raise InputError("give the new reward with --reward, or a rule with --success")
        unused = {"name": name, "answer_column": answer_column, "limit": limit, "timeout": timeout}
        refuse_options(
            "--reward", **unused, workers=workers, weight=weight or None, chat=chat or None
        )
        with annotating(runs, home, mlflow) as target:
            return RescoreResult(success=_set_success(target, _success_rule(target, success)))
    name = name or (next(iter(rewards)) if len(rewards) == 1 else "rescored")
    weights = checked_weights(weight or {}, rewards)
    check_limits(timeout, workers)
    scorer = Scorer(rewards, timeout, workers)
    with closing(scorer), annotating(runs, home, mlflow) as target:
        target.check_name(name)
        rule = None if success is None else _success_rule(target, success, name)
        store, owners = target.store, target.sample(limit)
        rows = read_page(store, target.selection, Page(MAX_INTEGER)) if scorer.takes_groups else []
        rescorer = Rescorer(
            scorer, weights, owners, rows, chat, answer_column, workers or WAITING_WORKERS
        )
        if limit is not None:
            target.check_scorer(name, owners, rescorer.scorer)
        episodes = read_episodes(store, Selection.of_ids(list(owners)))
        if not (first := next((item for item in episodes if has_completion(item[1])), None)):
            raise InputError(f"no episode of {target.runs[0].name!r} has a completion to score")
        rescorer.try_out(*first)
        tally = run_pass(store, target.selection, list(owners), name, rescorer)
        rates = _set_success(target, rule) if rule else ()
        found = (compare_rewards(run, frame, name) for run, frame in target.frames())
        compared = tuple(filter(None, found))
        return RescoreResult(name=name, tally=tally, runs=compared, success=rates)


def _success_rule(target: Target, text: str, *new_names: str) -> SuccessRule:
    for run in target.runs:
        if run.status == "running":
            raise InputError(f"{run.name} is still running: set its success when it has ended")
    return check_rule(target.store, target.runs, text, new_names)


def _set_success(target: Target, rule: SuccessRule) -> tuple[tuple[Run, float | None], ...]:
    changed = [apply_rule(target.store, run, rule) for run in target.runs]
    rates = [(run, summarize_again(target.store, run).metrics[SUCCESS_RATE]) for run in changed]
    return tuple((run, rate) for run, rate in rates if run.kind != CHECKPOINTS)


def _run_json(one: Rescored) -> dict[str, Any]:
    fields = one._asdict() | {
        "mean_before": one.mean_before.value,
        "mean_after": one.mean_after.value,
        "changed_most": [change._asdict() for change in one.changed_most],
    }
    del fields["run"]
    return {"run_id": one.run.run_id, "label": one.run.name} | fields
