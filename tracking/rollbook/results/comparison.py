"""Comparing stored runs with a baseline, and the episode pairs and curves that its report shows."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Self

import numpy as np

from rollbook.analysis.chart_data import band_over_runs
from rollbook.analysis.comparison.arms import (
    REWARD,
    SUCCESS,
    Arm,
    Extremes,
    Measure,
    choose_measures,
    name_arms,
    other_measures,
)
from rollbook.analysis.comparison.candidates import (
    Candidate,
    ComparedRun,
    TaskDifference,
    compare_arms,
    with_slices,
)
from rollbook.analysis.comparison.headlines import TASKS_SHOWN, headline, notes
from rollbook.analysis.comparison.matching import match_tasks
from rollbook.analysis.comparison.verdicts import MetricComparison, compare_slices
from rollbook.analysis.comparison.warnings import (
    Recipes,
    measure_warnings,
    opposite_slices,
    pair_warnings,
    recipe_warnings,
    run_warnings,
    slicing_warnings,
)
from rollbook.analysis.curves import by_step
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.sampling import task_order
from rollbook.analysis.summary import MEAN_REWARD, NOT_HELD_OUT
from rollbook.errors import InputError
from rollbook.records.annotation import PREFIX, REVIEW, deciding
from rollbook.records.frame import Frame
from rollbook.records.run import TRAINING, Run, overlaps_training
from rollbook.records.values import Result
from rollbook.results.slices import slice_by, task_slicings
from rollbook.store import runs
from rollbook.store.annotations import read_annotations
from rollbook.store.database import Store
from rollbook.store.reader import read_frame
from rollbook.store.recipes import by_benchmark, full_runs
from rollbook.store.search import read_first_prompts, read_prompt_starts
from rollbook.store.selection import Selection
from rollbook.text import one_line, plural

_FEWEST_FLIPS = 2
_LOOKED_AT = 500


class ComparisonResult(Result):
    """The comparison of each candidate with the baseline."""

    baseline: ComparedRun
    candidates: tuple[Candidate, ...]
    metric: str
    """The metric that decides the headlines and the gate."""
    warnings: tuple[str, ...]
    """What a reader must know before trusting the verdicts."""
    by: str | None = None
    """The column that the candidates' `slices` are of."""
    tasks_shown: int | None = TASKS_SHOWN
    """How many gains and how many losses are listed. None lists them all."""
    prompts: Mapping[str, str] = {}
    """The start of each listed task's prompt."""

    @property
    def is_across_runs(self) -> bool:
        return len(self.baseline.runs) > 1

    @property
    def headlines(self) -> tuple[str, ...]:
        """For each candidate, its verdict in one sentence. Labels in it are not escaped."""
        return tuple(headline(self.baseline, candidate) for candidate in self.candidates)

    @property
    def gate_failures(self) -> tuple[str, ...]:
        """The headlines of the candidates that are or may be worse, or cannot be compared."""
        return tuple(
            headline
            if candidate.run.status == "finished"
            else f"{candidate.name} did not finish. {headline}"
            for candidate, headline in zip(self.candidates, self.headlines, strict=True)
            if candidate.fails_gate
        )

    def as_dict(self) -> dict[str, Any]:
        return {
            "baseline": _identity(self.baseline),
            "metric": self.metric,
            "dataset": self.baseline.run.source,
            "warnings": list(self.warnings),
            "comparisons": [
                self._entry(candidate, result)
                for candidate in self.candidates
                for result in candidate.metrics.values()
            ],
            "other_comparisons": [
                self._entry(candidate, result)
                for candidate in self.candidates
                for result in candidate.other_metrics.values()
            ],
            "slices": [
                self._entry(candidate, one.result)
                | {"by": one.by, "value": one.value, "verdict": one.verdict}
                for candidate in self.candidates
                for one in candidate.slices
            ],
            "candidates": [
                _identity(candidate)
                | {
                    "headline": headline,
                    "dataset": candidate.run.source,
                    "settings": _named(candidate.settings),
                    "notes": list(notes(candidate)),
                    "terms": _named(candidate.terms),
                    "unexplained": candidate.unexplained,
                    "gained": self._tasks(candidate.gained(self.tasks_shown)),
                    "lost": self._tasks(candidate.lost(self.tasks_shown)),
                }
                for candidate, headline in zip(self.candidates, self.headlines, strict=True)
            ],
        }

    def with_warnings(self, first: Iterable[str]) -> Self:
        return self.model_copy(update={"warnings": (*first, *self.warnings)})

    def _entry(self, candidate: Candidate, result: MetricComparison) -> dict[str, Any]:
        values = {key: _named(value) for key, value in vars(result).items()}
        counts = {"baseline_runs": len(self.baseline.runs), "candidate_runs": len(candidate.runs)}
        return {"candidate": _identity(candidate)} | values | counts

    def _tasks(self, tasks: Sequence[TaskDifference]) -> list[dict[str, Any]]:
        return [_named(task) | {"prompt": self.prompts.get(task.task)} for task in tasks]


def compare_runs(
    store: Store,
    named: Sequence[Run],
    metric: str = REWARD,
    lower_is_better: bool = False,
    by: str | None = None,
    tasks_shown: int | None = TASKS_SHOWN,
    best: Collection[Run] = (),
) -> ComparisonResult:
    """Compare the first run with the others, or a single run's first checkpoint with its rest.

    `best` are those that were picked as the best checkpoint of their parent.
    """
    first, *others = with_failed_annotations(store, name_arms(_choose_runs(store, named)), metric)
    arms = [first, *(match_stored_tasks(store, first, arm) for arm in others)]
    arms = with_choices(store, arms, best)
    return _compare(store, arms, choose_measures(arms, metric, lower_is_better), by, tasks_shown)


def compare_recipes(
    store: Store,
    recipes: Mapping[str, Sequence[Run]],
    metric: str,
    lower_is_better: bool,
    by: str | None,
    tasks_shown: int | None,
    best: Collection[Run] = (),
) -> ComparisonResult:
    """Compare all the runs of the first label with all those of each other one."""
    whole = {name: [r for r in runs if not r.early_stop] for name, runs in recipes.items()}
    check_recipes(whole)
    full = {name: full_runs(store, own, across_runs=True) for name, own in whole.items()}
    full = {name: own if len(own) > 1 else whole[name] for name, own in full.items()}
    short = [run.run_id for name, own in whole.items() for run in own if run not in full[name]]
    members = name_arms([(run, _read_compared(store, run)) for own in full.values() for run in own])
    members = with_choices(store, with_failed_annotations(store, members, metric), best)
    members[1:] = [match_stored_tasks(store, members[0], arm) for arm in members[1:]]
    rest = iter(members)
    arms = [Arm.of_recipe(name, list(islice(rest, len(own)))) for name, own in full.items()]
    result = _compare(
        store, arms, choose_measures(members, metric, lower_is_better), by, tasks_shown
    )
    if all(each.deciding.difference is None for each in result.candidates):
        raise InputError(
            f"no task has a {result.metric} in every run of {' and '.join(whole)}, so they cannot "
            "be compared across runs: evaluate them all on the same tasks"
        )
    warnings = list(recipe_warnings(recipes, members, result.candidates))
    if short:
        warnings.append(f"Left out, as they lack tasks: {', '.join(short)}.")
    return result.with_warnings(warnings)


def _compare(
    store: Store,
    arms: Sequence[Arm],
    measures: Sequence[Measure],
    by: str | None,
    tasks_shown: int | None,
) -> ComparisonResult:
    first, *others = arms
    members = [member for arm in arms for member in arm.members or [arm]]
    baseline, found = compare_arms(first, others, measures, other_measures(members))
    warnings = [f"{one.run.label}: {NOT_HELD_OUT}" for one in members if overlaps_training(one.run)]
    for arm in members:
        warnings += [*run_warnings(arm), *measure_warnings(arm, measures[0])]
    for arm, candidate in zip(others, found, strict=True):
        warnings += pair_warnings(first, arm, candidate)

    pool = [arm.run.run_id for arm in members], [arm.frame for arm in arms]
    if by is not None:
        slicing = slice_by(store, *pool, by)
        sliced = zip(found, compare_slices(arms, slicing, measures[0]), strict=True)
        extremes = Extremes.of(arms, measures[0])
        found = [with_slices(candidate, own, extremes) for candidate, own in sliced]
        warnings += slicing_warnings(slicing)
    elif any(min(each.deciding.wins, each.deciding.losses) >= _FEWEST_FLIPS for each in found):
        for slicing in task_slicings(store, *pool):
            for arm, own in zip(others, compare_slices(arms, slicing, measures[0]), strict=True):
                warnings += opposite_slices(arm.name, own)
    return ComparisonResult(
        baseline=baseline,
        candidates=tuple(found),
        metric=measures[0].name,
        warnings=tuple(dict.fromkeys(warnings)),
        by=by,
        tasks_shown=tasks_shown,
        prompts=_prompts(store, found, tasks_shown),
    )


def _prompts(store: Store, found: Sequence[Candidate], limit: int | None) -> dict[str, str]:
    listed = (task for each in found for task in (*each.gained(limit), *each.lost(limit)))
    episodes = {task.baseline_episodes[0]: task.task for task in listed}
    return {episodes[at]: start for at, start in read_prompt_starts(store, list(episodes)).items()}


def _read_compared(store: Store, run: Run) -> Frame:
    """A run's frame, without the tasks that finished after an early stop was decided."""
    frame = read_frame(store, Selection.for_metrics(run.run_id))
    if not (stop := run.early_stop):
        return frame
    last = task_order(stop.last_task)
    return frame.take(np.array([task_order(task) <= last for task in frame.tasks], dtype=bool))


def _choose_runs(store: Store, named: Sequence[Run]) -> list[tuple[Run, Frame]]:
    """The baseline and the distinct candidates. A duplicate would make Holm's correction
    stricter."""
    series = [runs.list_checkpoints(store, run) or [run] for run in named]
    baseline, *candidates = series[0] if len(series) == 1 else [each[-1] for each in series]
    if not candidates:
        raise InputError(
            f"there is nothing to compare {named[0].name!r} with: name a CANDIDATE, "
            "or a label that has two or more checkpoints"
        )
    candidates = [run if run in named else _unless_failed_since(store, run) for run in candidates]
    chosen = [baseline, *{run.run_id: run for run in candidates}.values()]
    return [(run, _read_compared(store, run)) for run in chosen]


def _unless_failed_since(store: Store, checkpoint: Run) -> Run:
    """The checkpoint, or its step's newest evaluation if that failed, so that a gate cannot
    pass."""
    newest, _ = runs.resolve_run(store, checkpoint.name)
    is_retry = newest.parent_run_id == checkpoint.parent_run_id and newest.status == "failed"
    return newest if is_retry else checkpoint


def _identity(arm: ComparedRun) -> dict[str, Any]:
    named = arm.run.model_dump(include={"run_id", "label", "checkpoint_step"})
    if len(arm.runs) == 1:
        return named
    each = zip(arm.runs, arm.run_estimates, strict=True)
    return named | {"runs": [{"run_id": run.run_id} | _named(own) for run, own in each]}


def _named(value: Any) -> Any:
    """Convert named tuples to dictionaries, since JSON would write them as lists."""
    if hasattr(value, "_asdict"):
        return {key: _named(item) for key, item in value._asdict().items()}
    return [_named(item) for item in value] if isinstance(value, tuple) else value


def with_choices(store: Store, arms: Sequence[Arm], best: Collection[Run]) -> list[Arm]:
    """Note how many checkpoints each of the `best` was picked from."""
    counts = {
        run.run_id: len(runs.list_checkpoints(store, runs.find_run(store, str(run.parent_run_id))))
        for run in best
    }
    return [replace(arm, chosen_from=counts.get(arm.run.run_id, 1)) for arm in arms]


def with_failed_annotations(store: Store, arms: Sequence[Arm], metric: str) -> list[Arm]:
    """If the metric is an annotation, the episodes that it failed on are unscored for a verdict.

    A function that returns None has not failed, but a judge that gives no answer has. Results of
    different scorers under one name are refused.
    """
    key = PREFIX + metric.removeprefix(PREFIX)
    name = metric.removeprefix(PREFIX).partition("=")[0]
    is_outcome = metric != key and any(metric in arm.frame.outcomes for arm in arms)
    if is_outcome or not any(key in arm.frame.annotations for arm in arms):
        return list(arms)
    every = read_annotations(store, Selection([arm.run.run_id for arm in arms]), name)
    counted = {episode_id: deciding(own)[name] for episode_id, own in every.items()}
    scorers = {one.scorer for one in counted.values() if one.scorer and one.result is not None}
    scorers.discard(REVIEW)
    if len(scorers) > 1:
        first, second = (one_line(scorer, 100) for scorer in sorted(scorers)[:2])
        raise InputError(
            f"the annotation {name} comes from different scorers in these runs ({first}; "
            f"{second}): annotate or rescore them all in one command"
        )

    def with_failures(arm: Arm) -> Arm:
        failures = arm.frame.failed_rescorings | arm.frame.no_verdicts
        return replace(arm, frame=replace(arm.frame, failed_rescorings=failures))

    return list(map(with_failures, arms))


def typical_pair(store: Store, run: Run, measure: Measure, task: TaskDifference) -> tuple[int, int]:
    """Choose a baseline and a candidate episode that illustrate a task's difference.

    Pairs that differ in the same direction as the task's means come first, then those with the same
    seed and sample position, and then those nearest to the difference of the means.
    """
    if measure.pass_rate:  # a single episode has no pass@k
        measure = Measure(SUCCESS, is_flag=True, lower_is_better=False)
    before, after = (
        Arm(run, "", read_frame(store, Selection.of_ids(ids[:_LOOKED_AT])))
        for ids in (task.baseline_episodes, task.candidate_episodes)
    )
    with np.errstate(all="ignore"):
        gaps = np.subtract.outer(after.measured(measure), before.measured(measure)).T
        is_contrary = np.sign(gaps) != np.sign(task.difference or 0)
        distance = np.abs(gaps - (task.difference or 0))
    seeds = np.subtract.outer(before.frame.seeds, after.frame.seeds)
    is_mixed = ~np.eye(*gaps.shape, dtype=np.bool_) | (np.nan_to_num(seeds) != 0)
    best = np.lexsort([key.ravel() for key in (distance, is_mixed, is_contrary)])[0]
    left, right = np.unravel_index(best, gaps.shape)
    return int(before.frame.ids[left]), int(after.frame.ids[right])


def read_recipe_curves(
    store: Store, arms: Sequence[ComparedRun]
) -> dict[str, dict[str, list[tuple[float, Estimate]]]]:
    """For the training reward and the checkpoints' reward: each label's band over its runs."""
    curves: dict[str, dict[str, list[dict[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for arm in arms:
        for parent_id in dict.fromkeys(run.parent_run_id for run in arm.runs if run.parent_run_id):
            logged = by_step(runs.read_metrics(store, parent_id))
            rewards = {s: own.get("reward", own.get(MEAN_REWARD)) for s, own in logged.items()}
            parent = runs.find_run(store, parent_id)
            known = {
                step: value
                for step, value in rewards.items()
                if value is not None and np.isfinite(value)
            }
            if parent.kind == TRAINING and len(known) > 1:
                curves["training reward"][arm.name].append(known)
            if evaluated := [own for own in _checkpoint_curves(store, parent) if len(own) > 1]:
                curves["checkpoint reward"][arm.name] += evaluated
    return {
        title: {name: band_over_runs(own) for name, own in labels.items()}
        for title, labels in curves.items()
    }


def _checkpoint_curves(store: Store, parent: Run) -> list[dict[int, float]]:
    """The checkpoints' mean rewards as curves. A series does not record which seed a checkpoint
    belongs to, so values are assigned to curves arbitrarily: a band needs only each step's values.
    """
    curves: list[dict[int, float]] = []
    is_training = parent.kind == TRAINING
    every = (
        runs.list_checkpoints(store, parent)
        if is_training
        else runs.with_checkpoints(store, parent)[1:]
    )
    for run in every:
        summary = {name: value for name, value, _ in runs.read_metrics(store, run.run_id)}
        step, value = run.checkpoint_step, summary.get(MEAN_REWARD)
        if run.status == "finished" and step is not None and value is not None:
            if all(step in curve for curve in curves):
                curves.append({})
            next(curve for curve in curves if step not in curve)[step] = value
    return curves


def match_stored_tasks(store: Store, baseline: Arm, candidate: Arm) -> Arm:
    return match_tasks(partial(read_first_prompts, store), baseline, candidate)


def check_recipes(recipes: Recipes) -> None:
    if len(recipes) < 2:
        raise InputError("--across-runs compares different labels: name two or more")
    benchmarks = by_benchmark([run for runs in recipes.values() for run in runs])
    if len(benchmarks) > 1:
        raise InputError(
            f"these runs are on different datasets or environments ({', '.join(benchmarks)}), so "
            "there is no one verdict: choose one with --env, or use 'rollbook leaderboard'"
        )
    for name, own in recipes.items():
        if len(own) < 2:
            raise InputError(
                f"{name} has {plural(len(own), 'complete run')}, which cannot show how much its "
                "runs vary: give it 2 or more with this label, or leave out --across-runs"
            )
