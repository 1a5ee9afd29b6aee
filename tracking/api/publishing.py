"""Putting a run, with its report and its verdicts, into MLflow."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tracking.analysis.audit import Audit, audit_runs
from tracking.analysis.summary import Summary
from tracking.api.compare import compare_in
from tracking.api.results import summarize_run
from tracking.errors import first_line
from tracking.publish.publisher import Publisher
from tracking.publish.runs import Verdicts, publish_run
from tracking.reports.audit_text import audit_headline
from tracking.run import CHECKPOINTS, TRAINING, Run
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
    store: Store,
    run: Run,
    parent: Run | None,
    publisher: Publisher,
    summary: Summary | None = None,
    *,
    evidence: Sequence[Path] | None = None,
) -> Run:
    """`evidence` is a training's files, if they have just been written."""
    with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
        try:
            if run.kind == TRAINING:
                verdicts = _trained(store, run, evidence, Path(folder))
            else:
                verdicts = (_compared if run.kind == CHECKPOINTS else _audited)(store, run)
        except Exception as error:  # the figures and episodes are worth publishing without it
            reason = first_line(error)
            log.warning("run %s is published without its report (%s)", run.run_id, reason)
            verdicts = None
        summary = summary or summarize_run(store, run)
        return publish_run(store, run, parent, summary, verdicts, publisher)


def _audited(store: Store, run: Run) -> Verdicts:
    from tracking.reports.html.run_report import run_report  # Matplotlib loads slowly

    audit = audit_runs(store, [run])
    return Verdicts(_sentences(audit), run_report(store, audit))


def _sentences(audit: Audit) -> list[str]:
    findings = [
        f"{finding.kind}{' (weaker)' * finding.weaker}: {finding.evidence}"
        for finding in audit.findings
    ]
    return [f"Reward audit: {audit_headline(audit)}", *findings]


def _trained(store: Store, run: Run, files: Sequence[Path] | None, folder: Path) -> Verdicts:
    from tracking.analysis.training import Training
    from tracking.reports.evidence import words
    from tracking.reports.evidence.folder import REPORT, write_folder

    training = Training(store, run)
    files = write_folder(training, folder, "all").files if files is None else files
    report = next((file.read_text("utf-8") for file in files if file.name == REPORT), None)
    sentences = [*filter(None, [words.verdict(training)]), *_sentences(audit_runs(store, [run]))]
    return Verdicts(sentences, report, files)


def _compared(store: Store, parent: Run) -> Verdicts | None:
    from tracking.reports.html.comparison_report import comparison_report

    if len(runs.list_checkpoints(store, parent)) < 2:
        return None
    result = compare_in(store, [parent.run_id])
    page = comparison_report(store, result.baseline, result.candidates, result.warnings)
    return Verdicts(result.headlines[::-1], page)
