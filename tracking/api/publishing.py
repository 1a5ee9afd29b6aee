"""Putting a run, with its report and its verdicts, into MLflow."""

import logging

from tracking.analysis.audit import audit_runs
from tracking.analysis.summary import Summary
from tracking.api.compare import compare_in
from tracking.api.results import summarize_run
from tracking.errors import first_line
from tracking.publish.publisher import Publisher
from tracking.publish.runs import Verdicts, publish_run
from tracking.reports.audit_text import audit_headline
from tracking.run import CHECKPOINTS, Run
from tracking.store import runs
from tracking.store.database import Store

log = logging.getLogger("rollbook")


def publish(store: Store, run: Run, publisher: Publisher, summary: Summary | None = None) -> Run:
    """Publish a run, after the parent that it nests under."""
    parent = None
    if run.parent_run_id:
        parent = publish(store, runs.find_run(store, run.parent_run_id), publisher)
    return publish_alone(store, run, parent, publisher, summary)


def publish_alone(
    store: Store, run: Run, parent: Run | None, publisher: Publisher, summary: Summary | None = None
) -> Run:
    try:
        verdicts = _compared(store, run) if run.kind == CHECKPOINTS else _audited(store, run)
    except Exception as error:  # the figures and episodes are worth publishing without it
        log.warning("run %s is published without its report (%s)", run.run_id, first_line(error))
        verdicts = None
    return publish_run(
        store, run, parent, summary or summarize_run(store, run), verdicts, publisher
    )


def _audited(store: Store, run: Run) -> Verdicts:
    from tracking.reports.html.run_report import run_report  # Matplotlib loads slowly

    audit = audit_runs(store, [run])
    findings = [
        f"{finding.kind}{' (weaker)' * finding.weaker}: {finding.evidence}"
        for finding in audit.findings
    ]
    return Verdicts([f"Reward audit: {audit_headline(audit)}", *findings], run_report(store, audit))


def _compared(store: Store, parent: Run) -> Verdicts | None:
    from tracking.reports.html.comparison_report import comparison_report

    if len(runs.list_checkpoints(store, parent)) < 2:
        return None
    result = compare_in(store, [parent.run_id])
    page = comparison_report(store, result.baseline, result.candidates, result.warnings)
    return Verdicts(result.headlines[::-1], page)
