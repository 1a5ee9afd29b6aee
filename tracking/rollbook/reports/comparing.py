"""Comparing stored runs with a baseline, and wording the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rollbook.analysis.comparison.candidates import Candidate, ComparedRun, compare_sides
from rollbook.analysis.comparison.matching import match_tasks
from rollbook.analysis.comparison.sides import (
    REWARD,
    Side,
    choose_measures,
    name_sides,
    other_measures,
)
from rollbook.analysis.comparison.verdicts import MetricComparison
from rollbook.analysis.progress import overlaps_training
from rollbook.errors import InputError
from rollbook.records.run import TRAINING, Run
from rollbook.reports import comparison_text as words
from rollbook.reports.comparison_warnings import measure_warnings, pair_warnings, run_warnings
from rollbook.reports.terminal import NOT_HELD_OUT
from rollbook.store import runs
from rollbook.store.columns import EpisodeColumns
from rollbook.store.database import Store
from rollbook.store.reader import read_columns
from rollbook.store.selection import Selection
from rollbook.text import one_line

_MAX_ERROR_SHARE = 0.5


@dataclass(frozen=True, repr=False)
class ComparisonResult:
    """Candidates against a baseline."""

    baseline: ComparedRun
    candidates: tuple[Candidate, ...]
    metric: str
    """The metric that decides the headlines and the gate."""
    warnings: tuple[str, ...]
    """What a reader must know before trusting the verdicts."""

    @property
    def headlines(self) -> tuple[str, ...]:
        """For each candidate, its verdict in one sentence. Labels in it are not escaped."""
        return tuple(words.headline(self.baseline, candidate) for candidate in self.candidates)

    @property
    def gate_failures(self) -> tuple[str, ...]:
        """The headlines of the candidates that are worse, or have too many errors to judge."""
        return tuple(
            headline
            for candidate, headline in zip(self.candidates, self.headlines, strict=True)
            if candidate.deciding.verdict == "worse"
            or candidate.deciding.difference is None
            or candidate.error_share > _MAX_ERROR_SHARE
        )

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "baseline": _identity(self.baseline.run),
            "metric": self.metric,
            "warnings": list(self.warnings),
            "comparisons": [
                _entry(candidate, result)
                for candidate in self.candidates
                for result in candidate.metrics.values()
            ],
            "other_comparisons": [
                _entry(candidate, result)
                for candidate in self.candidates
                for result in candidate.other_metrics.values()
            ],
            "candidates": [
                _identity(candidate.run)
                | {
                    "headline": headline,
                    "notes": list(words.notes(candidate)),
                    "terms": _named(candidate.terms),
                    "unexplained": candidate.unexplained,
                    "gained": _named(candidate.gained(words.TASKS_SHOWN)),
                    "lost": _named(candidate.lost(words.TASKS_SHOWN)),
                }
                for candidate, headline in zip(self.candidates, self.headlines, strict=True)
            ],
        }

    def __repr__(self) -> str:
        warnings = "".join(f"\nWarning: {one_line(warning)}" for warning in self.warnings)
        return words.comparison_text(self.baseline, self.candidates) + (
            warnings and f"\n{warnings}"
        )


def compare_runs(
    store: Store, named: Sequence[Run], metric: str = REWARD, lower_is_better: bool = False
) -> ComparisonResult:
    """Compare the first run with the others, or a single run's first checkpoint with its rest."""
    first, *others = sides = name_sides(_load(store, named))
    measures = choose_measures(sides, metric, lower_is_better)
    others = [match_tasks(store, first, side) for side in others]
    found = compare_sides(first, others, measures, other_measures(sides))
    warnings = [warning for side in sides for warning in _training_warnings(side)]
    for side in sides:
        warnings += [*run_warnings(side), *measure_warnings(side, measures[0])]
    for side, candidate in zip(others, found, strict=True):
        warnings += pair_warnings(first, side, candidate)
    return ComparisonResult(
        baseline=ComparedRun.of(first, measures[0]),
        candidates=tuple(found),
        metric=measures[0].name,
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _load(store: Store, named: Sequence[Run]) -> list[tuple[Run, EpisodeColumns]]:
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
    return [(run, read_columns(store, Selection.for_metrics(run.run_id))) for run in chosen]


def _unless_failed_since(store: Store, checkpoint: Run) -> Run:
    """A gate must not pass on an older evaluation of a step whose newest has failed."""
    newest, _ = runs.resolve_run(store, checkpoint.name)
    is_retry = newest.parent_run_id == checkpoint.parent_run_id and newest.status == "failed"
    return newest if is_retry else checkpoint


def _training_warnings(side: Side) -> Iterator[str]:
    if overlaps_training(side.run):
        yield f"{side.run.label}: {NOT_HELD_OUT}"
    if side.run.kind == TRAINING and len(side.columns.ids):
        yield (
            f"{side.name} has no evaluated checkpoint, so its training rollouts are compared: "
            "they are not held out, and come from a policy that kept changing."
        )


def _entry(candidate: Candidate, result: MetricComparison) -> dict[str, Any]:
    values = {key: _named(value) for key, value in vars(result).items()}
    return {"candidate": _identity(candidate.run)} | values


def _identity(run: Run) -> dict[str, Any]:
    return {"run_id": run.run_id, "label": run.label, "checkpoint_step": run.checkpoint_step}


def _named(value: Any) -> Any:
    """Named tuples as objects, which JSON would otherwise write as lists."""
    if hasattr(value, "_asdict"):
        return {key: _named(item) for key, item in value._asdict().items()}
    return [_named(item) for item in value] if isinstance(value, tuple) else value
