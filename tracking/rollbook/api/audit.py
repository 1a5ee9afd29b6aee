"""`audit`: whether a reward can be trusted. It only reads the store."""

from collections.abc import Mapping

from pydantic import Field

from rollbook.analysis.audit import Audit, ChosenOutcome
from rollbook.analysis.scan import Pattern
from rollbook.errors import InputError
from rollbook.reports.audit_text import audit_text
from rollbook.results.diagnosis import audit_runs, scan_runs
from rollbook.runs.reporting import Report, Reportable
from rollbook.runs.results import RunResult, locate_runs, resolve_runs
from rollbook.settings import Home, StrPath
from rollbook.store.database import Store


class AuditResult(Audit, Reportable):
    """An audit, which prints as `rollbook audit` does."""

    home: Home = Field(exclude=True)
    """Where the runs are stored."""
    patterns: tuple[Pattern, ...] = ()
    """The scan's strongest, for one training or checkpoint series. They are no findings."""

    def _report(self, store: Store) -> Report:
        from rollbook.reports.pages.saved import run_report

        weights = self.reweighting and self.reweighting.weights
        return Report("audit", run_report(store, self), self.runs, weights)

    def __repr__(self) -> str:
        return audit_text(self, self.patterns)

    def _repr_html_(self) -> str:
        from rollbook.reports.pages.saved import audit_html

        with Store(self.home) as store:
            return audit_html(store, self)


def audit(
    *runs: str | RunResult,
    reweight: Mapping[str, float] | None = None,
    outcome: str | None = None,
    lower_is_better: bool = False,
    home: StrPath | None = None,
) -> AuditResult:
    """Check whether the reward of these runs tracks their outcomes.

    Each run is a RUN as on the command line, or what `evaluate` returned. They are audited
    together, pooled by task. `reweight` maps terms to weights, and adds what those would change.
    `outcome` names an outcome or an annotation to check against, in place of success and score.
    """
    if not isinstance(reweight, Mapping | None):
        raise InputError("reweight must map terms to weights, such as {'format': 0.2}")
    if lower_is_better and outcome is None:
        raise InputError("--lower-is-better is for --outcome: name one, or leave it out")
    place, references = locate_runs(runs, home)
    with Store(place) as store:
        found, warnings = resolve_runs(store, references)
        chosen = None
        if outcome is not None:
            is_declared = any(outcome in run.env_traits.lower_is_better for run in found)
            chosen = ChosenOutcome(outcome, lower_is_better or is_declared)
        result = audit_runs(store, found, reweight, outcome=chosen)
        patterns = scan_runs(store, found).top_patterns if len(found) == 1 else ()
    result = result.model_copy(update={"warnings": (*warnings, *result.warnings)})
    return AuditResult(**vars(result), home=place, patterns=patterns)
