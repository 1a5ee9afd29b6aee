"""`audit`: whether a reward can be trusted. It only reads the store."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from rollbook.analysis.audit import Audit, audit_runs
from rollbook.api.reporting import Report, Reportable
from rollbook.errors import InputError
from rollbook.reports.audit_text import audit_text
from rollbook.runs.results import RunResult, locate_runs, resolve_runs
from rollbook.settings import Home, StrPath
from rollbook.store.database import Store


@dataclass(frozen=True, repr=False)
class AuditResult(Audit, Reportable):
    """An audit, which prints as `rollbook audit` does."""

    home: Home
    """Where the runs are stored."""

    def _report(self, store: Store) -> Report:
        from rollbook.reports.html.run_report import run_report

        weights = self.reweighting and self.reweighting.weights
        return Report("audit", run_report(store, self), self.runs, weights)

    def __repr__(self) -> str:
        return audit_text(self)


def audit(
    *runs: str | RunResult,
    reweight: Mapping[str, float] | None = None,
    home: StrPath | None = None,
) -> AuditResult:
    """Check whether the reward of these runs tracks their outcomes.

    Each run is a RUN as on the command line, or what `evaluate` returned. They are audited
    together, pooled by task. `reweight` maps terms to weights, and adds what those would change.
    """
    if not isinstance(reweight, Mapping | None):
        raise InputError("reweight must map terms to weights, such as {'format': 0.2}")
    place, references = locate_runs(runs, home)
    with Store(place) as store:
        found, warnings = resolve_runs(store, references)
        result = audit_runs(store, found, reweight)
    result = replace(result, warnings=(*warnings, *result.warnings))
    return AuditResult(**vars(result), home=place)
