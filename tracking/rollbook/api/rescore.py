"""`rescore`: another reward for stored episodes, with no new rollout."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any

from rollbook.analysis.annotations import Rescored, compare_rewards
from rollbook.analysis.summary import SUCCESS_RATE
from rollbook.api.annotate import RunsToAnnotate, annotating, counts_text
from rollbook.errors import InputError, RollbookError, refuse_options
from rollbook.records.annotation import Answer
from rollbook.records.episode import MAX_INTEGER, Episode
from rollbook.records.message import USER, text_of
from rollbook.records.run import CHECKPOINTS, Run, SuccessRule
from rollbook.records.turn import CONTEXT_OVERFLOW
from rollbook.records.values import Result, total
from rollbook.reports.annotation_text import rescoring_text
from rollbook.rollout.datasets.environment import checked_weights
from rollbook.rollout.rewards.inputs import RewardInput
from rollbook.rollout.rewards.scorer import (
    RewardError,
    RewardsLike,
    Score,
    Scorer,
    name_rewards,
    weighted_terms,
)
from rollbook.rollout.settings import check_limits
from rollbook.runs.results import RunResult
from rollbook.runs.success import apply_rule, check_rule, summarize_again
from rollbook.scoring.annotators import (
    WAITING_WORKERS,
    Annotator,
    Counts,
    Group,
    annotate_episodes,
    scorer_name,
)
from rollbook.settings import StrPath
from rollbook.store.reader import read_episodes, read_page
from rollbook.store.selection import EpisodeRow, Page, Selection
from rollbook.text import number, one_line, paragraphs, table


@dataclass
class Rescorer(Annotator):
    source = "reward"

    rewards: Scorer
    weights: Mapping[str, float]
    runs: Mapping[int, Run]
    """Each episode's run, by the episode's id."""
    rows: Sequence[EpisodeRow]
    """Every episode of those runs, if a reward takes a task's samples together."""
    chat: bool = False
    answer_column: str | None = None
    workers: int = WAITING_WORKERS

    def __post_init__(self) -> None:
        terms = [
            f"{self.weights.get(one.name, 1):g} * "
            + scorer_name(one.given if isinstance(one.given, str) else None, one.function)
            for one in self.rewards.functions
        ]
        signatures = (one.signature for one in self.rewards.functions)
        self._last_only = all(one is None or one.takes_only_last_reply for one in signatures)
        options = ["--chat"] if self.chat else []
        if self.answer_column:
            options.append(f"--answer-column {self.answer_column}")
        self.scorer = " ".join([" + ".join(terms), *options])

    def try_out(self, episode_id: int, episode: Episode) -> None:
        given = self._input(episode_id, episode)
        if self.answer_column and self.answer_column not in given.row:
            raise InputError(
                f"episode {episode_id} has no column {self.answer_column!r}: --answer-column takes "
                f"one of {', '.join(given.row):.200}"
            )
        self.rewards.try_out(given)

    def groups(self, ids: Sequence[int]) -> Sequence[Sequence[int]]:
        """A task's samples in one run and training step, including any beyond `--limit`."""
        if not self.rewards.takes_groups:
            return super().groups(ids)
        by_task: defaultdict[object, list[int]] = defaultdict(list)
        for row in self.rows:
            by_task[row.run_id, row.task, row.train_step].append(row.episode_id)
        wanted = set(ids)
        return [group for group in by_task.values() if not wanted.isdisjoint(group)]

    def batch_size(self) -> int:
        return self.rewards.batch_size

    def answer_groups(self, groups: Sequence[Group]) -> Sequence[Answer | Exception]:
        inputs = []
        for group in groups:
            known = next(episode_id for episode_id, _ in group if episode_id in self.runs)
            inputs.append({at: self._input(known, one) for at, one in group if has_completion(one)})
        try:
            results = self.rewards.score(*(list(group.values()) for group in inputs))
        except InputError as error:  # such as a column that only this row lacks
            raise RollbookError(str(error)) from None
        scores = dict(zip(chain.from_iterable(inputs), results, strict=True))
        return [self._answer_of(scores.get(at)) for at, _ in chain.from_iterable(groups)]

    def _answer_of(self, scores: dict[str, Score] | RewardError | None) -> Answer | Exception:
        if not isinstance(scores, dict):
            return scores or Answer(None, "The episode has no completion.")
        terms = weighted_terms(scores, self.weights)
        listed = ", ".join(f"{name} {value}" for name, value in terms.items())
        return Answer(total(terms.values()), listed if len(terms) > 1 else None)

    def _input(self, episode_id: int, episode: Episode) -> RewardInput:
        params, first = self.runs[episode_id].params, episode.turns[0]
        prompt = first.messages or [{"role": USER, "content": first.prompt or ""}]
        was_text = not first.messages or ("dataset_hash" in params and not params.get("chat"))
        text = text_of(prompt[-1].get("content"))
        row = {"task_id": episode.task, params.get("prompt_column", "prompt"): text}
        if episode.truth is not None:
            row["answer"] = episode.truth
        column = self.answer_column or params.get("answer_column")
        text_prompt = text if was_text and not self.chat else None
        row |= episode.metadata
        given = RewardInput(prompt, row, text_prompt, column, params.get("first_choice"))
        return given.with_replies_of(episode, last_only=self._last_only)


def has_completion(episode: Episode) -> bool:
    """Whether there is a completion to score: false if the model's last call failed, unless that
    was a context overflow."""
    if not episode.turns:
        return False
    last = episode.turns[-1]
    return last.completion is not None or last.finish_reason == CONTEXT_OVERFLOW


class RescoreResult(Result):
    name: str | None = None
    """The name of the annotation that holds the new rewards. None if only success was set."""
    counts: Counts = Counts()
    runs: tuple[Rescored, ...] = ()
    success: tuple[tuple[Run, float | None], ...] = ()
    """Each run whose success was set, and its success rate."""

    def as_dict(self) -> dict[str, Any]:
        rates = [
            {"run_id": run.run_id, "label": run.name, "rule": run.params["success"], "rate": rate}
            for run, rate in self.success
        ]
        runs = list(map(_run_json, self.runs))
        return {"name": self.name, "runs": runs, "success": rates} | asdict(self.counts)

    def __repr__(self) -> str:
        parts = []
        if self.name:
            parts.append(
                f"Rescored as the annotation {one_line(self.name)}: {counts_text(self.counts)}."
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
        store, owners = target.store, target.choose(limit)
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
        with target.alone(name):
            counts = annotate_episodes(store, target.selection, list(owners), name, rescorer)
        rates = _set_success(target, rule) if rule else ()
        found = (compare_rewards(run, frame, name) for run, frame in target.frames())
        compared = tuple(filter(None, found))
        return RescoreResult(name=name, counts=counts, runs=compared, success=rates)


def _success_rule(target: RunsToAnnotate, text: str, *new_names: str) -> SuccessRule:
    for run in target.runs:
        if run.status == "running":
            raise InputError(f"{run.name} is still running: set its success when it has ended")
    return check_rule(target.store, target.runs, text, new_names)


def _set_success(target: RunsToAnnotate, rule: SuccessRule) -> tuple[tuple[Run, float | None], ...]:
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
