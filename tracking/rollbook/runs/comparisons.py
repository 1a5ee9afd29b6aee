"""A comparison as users get it: one that can write its report, and show itself in a notebook."""

from dataclasses import dataclass

from rollbook.reports.comparing import ComparisonResult
from rollbook.runs.reporting import Report, Reportable
from rollbook.settings import Home
from rollbook.store.database import Store


@dataclass(frozen=True, repr=False, kw_only=True)
class Comparison(ComparisonResult, Reportable):
    """Candidates against a baseline. It prints as `rollbook compare` does."""

    home: Home
    """Where the runs are stored."""

    def _report(self, store: Store) -> Report:
        from rollbook.reports.html.comparison_report import comparison_report

        runs = [run for side in (self.baseline, *self.candidates) for run in side.runs]
        settings = (self.metric, self.by) if self.by else self.metric
        return Report("compare", comparison_report(store, self), runs, settings)

    def _repr_html_(self) -> str:
        from rollbook.reports.html.notebook import comparison_html

        with Store(self.home) as store:
            return comparison_html(store, self)
