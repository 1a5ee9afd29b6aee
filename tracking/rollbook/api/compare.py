"""`compare`: whether runs are better than a baseline. It only reads the store."""

from dataclasses import dataclass, replace

from rollbook.analysis.comparison.sides import REWARD
from rollbook.api.reporting import Report, Reportable
from rollbook.reports.comparing import ComparisonResult, compare_runs
from rollbook.runs.results import RunResult, locate_runs, resolve_runs
from rollbook.settings import Home, StrPath
from rollbook.store.database import Store


@dataclass(frozen=True, repr=False)
class Comparison(ComparisonResult, Reportable):
    """Candidates against a baseline. It prints as `rollbook compare` does."""

    home: Home
    """Where the runs are stored."""

    def _report(self, store: Store) -> Report:
        from rollbook.reports.html.comparison_report import comparison_report

        page = comparison_report(store, self.baseline, self.candidates, self.warnings)
        runs = [side.run for side in (self.baseline, *self.candidates)]
        return Report("compare", page, runs, self.metric)


def compare(
    baseline: str | RunResult,
    *candidates: str | RunResult,
    metric: str = REWARD,
    lower_is_better: bool = False,
    home: StrPath | None = None,
) -> Comparison:
    """Compare each candidate with the baseline, paired by task.

    A run is a RUN as on the command line, or what `evaluate` returned. A training or a checkpoint
    series stands for its last checkpoint; given alone, each later checkpoint is compared
    with its first. `metric` decides the headline: `total_reward`, `success`, `score`, an
    outcome, or one such as `pass@8`, `pass^4`, `output_tokens` or `cost`. `lower_is_better` is for
    an outcome whose environment does not declare that; tokens and cost need no such flag.
    """
    place, references = locate_runs((baseline, *candidates), home)
    with Store(place) as store:
        runs, warnings = resolve_runs(store, references)
        result = compare_runs(store, runs, metric, lower_is_better)
    result = replace(result, warnings=(*warnings, *result.warnings))
    return Comparison(**vars(result), home=place)
