"""`compare`: whether runs are better than a baseline. It only reads the store."""

from rollbook.analysis.comparison.arms import REWARD
from rollbook.analysis.comparison.headlines import TASKS_SHOWN
from rollbook.errors import InputError
from rollbook.records.tags import RunFilter
from rollbook.results.comparison import compare_recipes, compare_runs
from rollbook.runs.reporting import Comparison as Comparison
from rollbook.runs.results import RunResult, expand_best, locate_runs, means_best, resolve_runs
from rollbook.settings import StrPath
from rollbook.store.database import Store
from rollbook.store.recipes import Evaluations, find_evaluations, only_one


def compare(
    baseline: str | RunResult,
    *candidates: str | RunResult,
    metric: str = REWARD,
    lower_is_better: bool = False,
    by: str | None = None,
    across_runs: bool = False,
    env: str | None = None,
    all_tasks: bool = False,
    home: StrPath | None = None,
) -> Comparison:
    """Compare each candidate with the baseline, paired by task.

    A run is a RUN as on the command line, or what `evaluate` returned. A training or a checkpoint
    series stands for its last checkpoint; given alone, each later checkpoint is compared
    with its first. `metric` decides the headline: `total_reward`, `success`, `score`, an
    outcome, a reward term, or one such as `pass@8`, `pass^4`, `output_tokens` or `cost`.
    `lower_is_better` is for an outcome whose environment does not declare that.

    `by` also compares each slice of a dataset column, scenario, difficulty or annotation.
    `across_runs` takes every run of each label, and `env` only those on that dataset or
    environment. `all_tasks` lists every task that changed, and not only the largest changes.
    """
    place, references = locate_runs((baseline, *candidates), home)
    shown = None if all_tasks else TASKS_SHOWN
    with Store(place) as store:
        if across_runs or env is not None:
            if not candidates:
                raise InputError("--across-runs and --env compare labels: name two or more")
            named = (expand_best(store, name) for name in references)
            found = [find_evaluations(store, names, RunFilter(env=env)) for names in named]
            warnings = [warning for _, own in found for warning in own]
        if across_runs:
            recipes = {name: runs for name, (runs, _) in zip(references, found, strict=True)}
            result = compare_recipes(store, recipes, metric, lower_is_better, by, shown)
        else:
            chosen = references if env is None else [runs[0].run_id for runs, _ in found]
            runs, repeated = resolve_runs(store, chosen)
            warnings = repeated if env is None else warnings + _only_newest(references, found)
            if repeated:
                warnings.append(
                    "--across-runs uses every run of a label, and --env those on one dataset."
                )
            best = [
                run for name, run in zip(references, runs, strict=True) if means_best(store, name)
            ]
            result = compare_runs(store, runs, metric, lower_is_better, by, shown, best)
    return Comparison(**vars(result.with_warnings(warnings)), home=place)


def _only_newest(references: list[str], found: list[Evaluations]) -> list[str]:
    return [
        only_one(name, runs, runs[0])
        for name, (runs, _) in zip(references, found, strict=True)
        if len(runs) > 1
    ]
