"""Putting a run, with its report and its verdicts, into MLflow."""

import logging
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from rollbook.analysis.audit import Audit, audit_runs
from rollbook.analysis.summary import Summary, summarize
from rollbook.api.compare import compare_in
from rollbook.errors import InputError, first_line
from rollbook.publish.messages import Published
from rollbook.publish.publisher import Publisher, PublishError
from rollbook.publish.runs import Verdicts, publish_run, revision
from rollbook.records.run import CHECKPOINTS, TRAINING, Run
from rollbook.reports.audit_text import audit_headline
from rollbook.reports.terminal import NOT_HELD_OUT
from rollbook.store import runs
from rollbook.store.columns import EpisodeColumns
from rollbook.store.database import Store
from rollbook.store.reader import read_columns
from rollbook.store.selection import Selection

log = logging.getLogger("rollbook")


def sync(store: Store, run: Run, publisher: Publisher, summary: Summary | None = None) -> Run:
    """Publish a run, after the parent that it nests under."""
    parent = None
    if run.parent_run_id:
        parent = sync(store, runs.find_run(store, run.parent_run_id), publisher)
    return publish_alone(store, run, parent, publisher, summary)


def sync_or_warn(store: Store, run: Run, summary: Summary, publisher: Publisher) -> Run:
    try:
        return sync(store, run, publisher, summary)
    except Exception as error:  # whatever went wrong, the caller must still get the run
        reason = error if isinstance(error, PublishError) else f"publishing failed ({error!r})"
        log.warning("%s. The run is stored: 'rollbook sync' publishes it later", reason)
        return run


def publish_if_stale(
    store: Store, run: Run, publisher: Publisher, known: Mapping[str, Published]
) -> Run:
    """As `sync`, but making nothing for a run that MLflow is `known` to have as it stands."""
    parent = None
    if run.parent_run_id:
        parent = publish_if_stale(store, runs.find_run(store, run.parent_run_id), publisher, known)
    there = known.get(run.run_id)
    if there and there["revision"] == revision(store, run):
        return runs.update_run(store, run, mlflow_run_id=there["mlflow_run_id"])
    return publish_alone(store, run, parent, publisher)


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
    columns = read_columns(store, Selection.for_metrics(run.run_id))
    verdicts: Verdicts | None
    with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
        try:
            if run.kind == TRAINING:
                verdicts = _trained(store, run, evidence, Path(folder))
            elif run.kind == CHECKPOINTS:
                verdicts = _compared(store, run)
            else:
                verdicts = _audited(store, run, columns)
        except Exception as error:  # the figures and episodes are worth publishing without it
            _warn_of_failure(run, "its report", first_line(error))
            verdicts = Verdicts((), None, is_complete=False)
        summary = summary or summarize(columns, run.env_traits)
        return publish_run(store, run, parent, columns, summary, verdicts, publisher)


def _warn_of_failure(run: Run, part: str, reason: str) -> None:
    message = "run %s is published without %s (%s): 'rollbook sync' tries again"
    log.warning(message, run.run_id, part, reason)


def _audited(store: Store, run: Run, columns: EpisodeColumns) -> Verdicts:
    from rollbook.reports.html.run_report import run_report  # Matplotlib loads slowly

    at_hand = {run.run_id: columns}
    audit = audit_runs(store, [run], at_hand=at_hand)
    return Verdicts(_sentences(audit), run_report(store, audit, at_hand))


def _sentences(audit: Audit) -> list[str]:
    findings = [
        f"{finding.kind}{' (weaker)' * finding.weaker}: {finding.evidence}"
        for finding in audit.findings
    ]
    return [f"Reward audit: {audit_headline(audit)}", *findings]


def _trained(store: Store, run: Run, files: Sequence[Path] | None, folder: Path) -> Verdicts:
    from rollbook.analysis.training import Training
    from rollbook.reports.evidence import words
    from rollbook.reports.evidence.folder import REPORT, write_folder

    training = Training(store, run)
    failed: dict[str, str] = {}
    if files is None:
        files, _, failed = write_folder(training, folder, "all")
    for name, reason in failed.items():
        _warn_of_failure(run, name, reason)
    report = next((file.read_text("utf-8") for file in files if file.name == REPORT), None)
    caveat = NOT_HELD_OUT if training.held_out is False else None
    audit = _sentences(audit_runs(store, [run]))
    sentences = [*filter(None, [words.verdict(training), caveat]), *audit]
    return Verdicts(sentences, report, files, is_complete=not failed)


def _compared(store: Store, parent: Run) -> Verdicts | None:
    from rollbook.reports.html.comparison_report import comparison_report

    if len(runs.list_checkpoints(store, parent)) < 2:
        return None
    try:
        result = compare_in(store, [parent.run_id])
    except InputError as error:  # they cannot be compared, however often we try
        log.warning("run %s is published without its report (%s)", parent.run_id, error)
        return None
    page = comparison_report(store, result.baseline, result.candidates, result.warnings)
    return Verdicts(result.headlines[::-1], page)
