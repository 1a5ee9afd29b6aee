"""Auditing a reward. Nothing here writes, creates a home or loads MLflow."""

from collections.abc import Mapping
from dataclasses import dataclass

from tracking.analysis.audit import Audit, audit_runs
from tracking.api.results import RunResult
from tracking.errors import InputError
from tracking.reports.audit_text import audit_text
from tracking.settings import Home, StrPath
from tracking.store.database import Store
from tracking.store.runs import find_run


@dataclass(frozen=True, repr=False)
class AuditResult(Audit):
    """An audit, which prints as `rollbook audit` does."""

    home: Home
    """Where its episodes are."""

    def __repr__(self) -> str:
        return audit_text(self)


def audit(
    *runs: str | RunResult,
    reweight: Mapping[str, float] | None = None,
    home: StrPath | None = None,
) -> AuditResult:
    """Ask whether the reward of these runs pays for what is achieved.

    Each run is a RUN as on the command line, or what `evaluate` returned. They are audited
    together, pooled by task. `reweight` maps terms to weights, and adds what those would change.
    """
    for run in runs:
        if not isinstance(run, str | RunResult):
            raise InputError(f"{run!r:.60} is not a run: give labels, ids or results, one by one")
    if not isinstance(reweight, Mapping | None):
        raise InputError("reweight must map terms to weights, such as {'format': 0.2}")
    homes = [run.home for run in runs if isinstance(run, RunResult)]
    place = homes[0] if homes and home is None else Home.locate(home)
    with Store(place) as store:
        found = [find_run(store, run if isinstance(run, str) else run.run_id) for run in runs]
        return AuditResult(**vars(audit_runs(store, found, reweight)), home=place)
