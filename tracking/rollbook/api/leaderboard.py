"""`leaderboard`: labels against datasets and environments. It only reads the store."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from rollbook.analysis.comparison.sides import REWARD
from rollbook.records.tags import RunFilter
from rollbook.reports.leaderboard import LeaderboardResult, build_leaderboard
from rollbook.runs.reporting import Report, Reportable
from rollbook.runs.results import RunResult, locate_runs
from rollbook.settings import Home, StrPath
from rollbook.store.database import Store
from rollbook.store.recipes import find_evaluations

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True, repr=False)
class Leaderboard(LeaderboardResult, Reportable):
    """It prints as `rollbook leaderboard` does."""

    home: Home
    """Where the runs are stored."""

    def to_pandas(self) -> "DataFrame":
        """A row for each cell."""
        import pandas

        return pandas.DataFrame(self.as_dict()["cells"])

    def _report(self, store: Store) -> Report:
        from rollbook.reports.html.leaderboard_report import leaderboard_report

        runs = [run for cell in self.cells for run in cell.runs]
        return Report("leaderboard", leaderboard_report(self), runs, self.metric)

    def _repr_html_(self) -> str:
        from rollbook.reports.html.notebook import leaderboard_html

        return leaderboard_html(self)


def leaderboard(
    *runs: str | RunResult,
    tags: Mapping[str, object] | None = None,
    env: str | None = None,
    metric: str = REWARD,
    lower_is_better: bool = False,
    across_runs: bool = False,
    home: StrPath | None = None,
) -> Leaderboard:
    """A row for each label, and a column for each dataset or environment.

    A label stands for its newest run on each, or with `across_runs` for the mean of them all.
    With no `runs`, every label takes part. `tags` and `env` keep only the runs that have them.
    """
    place, references = locate_runs(runs, home)
    with Store(place) as store:
        wanted = RunFilter(tags or {}, env=env)
        result = rank_labels(store, references, wanted, metric, lower_is_better, across_runs)
    return Leaderboard(**vars(result), home=place)


def rank_labels(
    store: Store,
    references: list[str],
    wanted: RunFilter,
    metric: str,
    lower_is_better: bool,
    across_runs: bool,
) -> LeaderboardResult:
    found, warnings = find_evaluations(store, references, wanted)
    asked = set(references)  # checkpoints that were named one by one each get a row
    rows = [(run.name if asked & {run.name, run.run_id} else run.label, run) for run in found]
    result = build_leaderboard(store, rows, metric, lower_is_better, across_runs)
    return replace(result, warnings=(*warnings, *result.warnings))
