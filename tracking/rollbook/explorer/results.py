"""The analyses that several pages need, each computed once for a run as it now is."""

from rollbook.analysis.audit import Audit, audit_runs
from rollbook.analysis.scan import Scan, scan_runs
from rollbook.explorer.visit import Visit
from rollbook.records.frame import Frame
from rollbook.records.run import Run
from rollbook.store.reader import read_frame
from rollbook.store.selection import Selection


def columns(visit: Visit, run: Run) -> Frame:
    selection = Selection.for_metrics(run.run_id)
    return visit.remember("columns", [run], lambda: read_frame(visit.store, selection))


def audit(visit: Visit, run: Run) -> Audit:
    return visit.remember("audit", [run], lambda: audit_runs(visit.store, [run]))


def scan(visit: Visit, run: Run) -> Scan:
    return visit.remember("scan", [run], lambda: scan_runs(visit.store, [run]))
