"""Comparing stored runs with a baseline, and wording the result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np

from rollbook.analysis.comparison.annotated import with_failed_annotations
from rollbook.analysis.comparison.breakdown import TaskDifference
from rollbook.analysis.comparison.candidates import Candidate, ComparedRun, compare_sides
from rollbook.analysis.comparison.matching import match_tasks
from rollbook.analysis.comparison.sides import (
    REWARD,
    Measure,
    Side,
    choose_measures,
    name_sides,
    other_measures,
)
from rollbook.analysis.comparison.slices import compare_slices
from rollbook.analysis.comparison.verdicts import MetricComparison
from rollbook.analysis.progress import overlaps_training
from rollbook.analysis.sampling import task_order
from rollbook.analysis.slices import slice_by, task_slicings
from rollbook.errors import InputError
from rollbook.records.frame import Frame
from rollbook.records.run import Run
from rollbook.reports import comparison_text as words
from rollbook.reports.comparison_warnings import measure_warnings, pair_warnings, run_warnings
from rollbook.reports.recipe_warnings import check_recipes, recipe_warnings
from rollbook.reports.slice_text import opposite_slices, slicing_warnings
from rollbook.reports.terminal import NOT_HELD_OUT
from rollbook.store import runs
from rollbook.store.database import Store
from rollbook.store.reader import read_frame
from rollbook.store.recipes import full_runs
from rollbook.store.search import read_prompt_starts
from rollbook.store.selection import Selection
from rollbook.text import one_line

_FEWEST_FLIPS = 2


@dataclass(frozen=True, repr=False)
class ComparisonResult:
    """Candidates against a baseline."""

    baseline: ComparedRun
    candidates: tuple[Candidate, ...]
    metric: str
    """The metric that decides the headlines and the gate."""
    warnings: tuple[str, ...]
    """What a reader must know before trusting the verdicts."""
    by: str | None = None
    """The column that the candidates' `slices` are of."""
    tasks_shown: int | None = words.TASKS_SHOWN
    """How many gains and how many losses are listed. None lists them all."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    """The start of each listed task's prompt."""

    @property
    def is_across_runs(self) -> bool:
        return len(self.baseline.runs) > 1

    @property
    def text(self) -> str:
        return words.comparison_text(self.baseline, self.candidates, self.tasks_shown, self.prompts)

    @property
    def headlines(self) -> tuple[str, ...]:
        """For each candidate, its verdict in one sentence. Labels in it are not escaped."""
        return tuple(words.headline(self.baseline, candidate) for candidate in self.candidates)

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
        """What `--json` prints."""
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
                    "notes": list(words.notes(candidate)),
                    "terms": _named(candidate.terms),
                    "unexplained": candidate.unexplained,
                    "gained": self._tasks(candidate.gained(self.tasks_shown)),
                    "lost": self._tasks(candidate.lost(self.tasks_shown)),
                }
                for candidate, headline in zip(self.candidates, self.headlines, strict=True)
            ],
        }

    def __repr__(self) -> str:
        warnings = "".join(f"\nWarning: {one_line(warning)}" for warning in self.warnings)
        return self.text + (warnings and f"\n{warnings}")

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
    tasks_shown: int | None = words.TASKS_SHOWN,
) -> ComparisonResult:
    """Compare the first run with the others, or a single run's first checkpoint with its rest."""
    first, *others = with_failed_annotations(store, name_sides(_load(store, named)), metric)
    sides = [first, *(match_tasks(store, first, side) for side in others)]
    return _compare(store, sides, choose_measures(sides, metric, lower_is_better), by, tasks_shown)


def compare_recipes(
    store: Store,
    recipes: Mapping[str, Sequence[Run]],
    metric: str,
    lower_is_better: bool,
    by: str | None,
    tasks_shown: int | None,
) -> ComparisonResult:
    """Compare all the runs of the first label with all those of each other one."""
    whole = {name: [r for r in runs if not r.early_stop] for name, runs in recipes.items()}
    check_recipes(whole)
    full = {name: full_runs(store, own, across_runs=True) for name, own in whole.items()}
    full = {name: own if len(own) > 1 else whole[name] for name, own in full.items()}
    short = [run.run_id for name, own in whole.items() for run in own if run not in full[name]]
    members = name_sides([(run, _columns(store, run)) for own in full.values() for run in own])
    members = with_failed_annotations(store, members, metric)
    members[1:] = [match_tasks(store, members[0], side) for side in members[1:]]
    rest = iter(members)
    sides = [Side.of_recipe(name, list(islice(rest, len(own)))) for name, own in full.items()]
    result = _compare(
        store, sides, choose_measures(members, metric, lower_is_better), by, tasks_shown
    )
    if all(each.deciding.difference is None for each in result.candidates):
        raise InputError(
            f"no task has a {result.metric} in every run of {' and '.join(whole)}, so they cannot "
            "be compared across runs: evaluate them all on the same tasks"
        )
    warnings = list(recipe_warnings(recipes, members, result.candidates))
    if short:
        warnings.append(f"Left out, as they lack tasks: {', '.join(short)}.")
    return replace(result, warnings=(*warnings, *result.warnings))


def _compare(
    store: Store,
    sides: Sequence[Side],
    measures: Sequence[Measure],
    by: str | None,
    tasks_shown: int | None,
) -> ComparisonResult:
    first, *others = sides
    members = [member for side in sides for member in side.members or [side]]
    baseline, found = compare_sides(first, others, measures, other_measures(members))
    warnings = [f"{one.run.label}: {NOT_HELD_OUT}" for one in members if overlaps_training(one.run)]
    for side in members:
        warnings += [*run_warnings(side), *measure_warnings(side, measures[0])]
    for side, candidate in zip(others, found, strict=True):
        warnings += pair_warnings(first, side, candidate)

    pool = [side.run.run_id for side in members], [side.columns for side in sides]
    if by is not None:
        slicing = slice_by(store, *pool, by)
        sliced = zip(found, compare_slices(sides, slicing, measures[0]), strict=True)
        found = [replace(candidate, slices=tuple(own)) for candidate, own in sliced]
        warnings += slicing_warnings(slicing)
    elif any(min(each.deciding.wins, each.deciding.losses) >= _FEWEST_FLIPS for each in found):
        for slicing in task_slicings(store, *pool):
            for side, own in zip(others, compare_slices(sides, slicing, measures[0]), strict=True):
                warnings += opposite_slices(side.name, own)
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


def _columns(store: Store, run: Run) -> Frame:
    """Without the tasks that other workers finished after an early stop was decided."""
    columns = read_frame(store, Selection.for_metrics(run.run_id))
    if not (stop := run.early_stop):
        return columns
    last = task_order(stop.last_task)
    return columns.take(np.array([task_order(task) <= last for task in columns.tasks], dtype=bool))


def _load(store: Store, named: Sequence[Run]) -> list[tuple[Run, Frame]]:
    """The baseline, then each candidate once: a repeat would count against it in Holm's method."""
    series = [runs.list_checkpoints(store, run) or [run] for run in named]
    baseline, *candidates = series[0] if len(series) == 1 else [each[-1] for each in series]
    if not candidates:
        raise InputError(
            f"there is nothing to compare {named[0].name!r} with: name a CANDIDATE, "
            "or a label that has two or more checkpoints"
        )
    candidates = [run if run in named else _unless_failed_since(store, run) for run in candidates]
    chosen = [baseline, *{run.run_id: run for run in candidates}.values()]
    return [(run, _columns(store, run)) for run in chosen]


def _unless_failed_since(store: Store, checkpoint: Run) -> Run:
    """A gate must not pass on an older evaluation of a step whose newest has failed."""
    newest, _ = runs.resolve_run(store, checkpoint.name)
    is_retry = newest.parent_run_id == checkpoint.parent_run_id and newest.status == "failed"
    return newest if is_retry else checkpoint


def _identity(side: ComparedRun) -> dict[str, Any]:
    named = side.run.model_dump(include={"run_id", "label", "checkpoint_step"})
    if len(side.runs) == 1:
        return named
    each = zip(side.runs, side.run_estimates, strict=True)
    return named | {"runs": [{"run_id": run.run_id} | _named(own) for run, own in each]}


def _named(value: Any) -> Any:
    """Named tuples as objects, which JSON would otherwise write as lists."""
    if hasattr(value, "_asdict"):
        return {key: _named(item) for key, item in value._asdict().items()}
    return [_named(item) for item in value] if isinstance(value, tuple) else value
