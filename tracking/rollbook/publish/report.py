"""A run's HTML report, and its conclusions for the run's description in MLflow."""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from rollbook.analysis.audit import Audit, audit_runs
from rollbook.analysis.summary import (
    MEAN_REWARD,
    NOT_HELD_OUT,
    SCORED_REWARD,
    SCORED_SUCCESS,
    SUCCESS_RATE,
    Summary,
)
from rollbook.errors import InputError, first_line
from rollbook.publish.artifacts import warn_of_missing
from rollbook.publish.server import DEFAULT_PORT, HOST, remote_address
from rollbook.records.frame import Frame
from rollbook.records.run import CHECKPOINTS, TRAINING, Run
from rollbook.records.tags import NOTE
from rollbook.reports.audit_text import audit_headline
from rollbook.reports.evidence.folder import REPORT, Written, write_folder
from rollbook.reports.terminal import episode_counts, unscored_note
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.runs import list_checkpoints
from rollbook.text import escape_markdown, interval, number

EVIDENCE = "evidence"
_MAX_VERDICTS = 10
_HEADLINE = {
    "Mean reward": MEAN_REWARD,
    "Success rate": SUCCESS_RATE,
    "Mean reward of the scored episodes": SCORED_REWARD,
    "Success rate of the scored episodes": SCORED_SUCCESS,
}

log = logging.getLogger("rollbook")


def write_report(
    store: Store, run: Run, columns: Frame, folder: Path, evidence: Written | None
) -> tuple[list[str], bool]:
    """Returns the report's verdicts, and False if a part failed that may succeed another time."""
    try:
        if run.kind == TRAINING:
            return _training_report(store, run, folder, evidence)
        if run.kind == CHECKPOINTS:
            return _comparison_report(store, run, folder), True
        return _audit_report(store, run, columns, folder), True
    except Exception as error:  # the metrics and episodes are still worth publishing
        warn_of_missing(run, "its report", first_line(error))
        return [], False


def describe(
    home: Home, run: Run, summary: Summary, verdicts: Sequence[str], trace_count: int = 0
) -> str:
    """The description on the run's page, in Markdown: key metrics, then the verdicts."""
    headline = [f"{episode_counts(summary)}."] if summary.count("episode_count") else []
    for title, name in _HEADLINE.items():
        if summary.metrics.get(name) is not None:
            bounds = interval(summary.intervals.get(name))
            headline.append(
                f"{title} **{number(summary.metrics[name])}**"
                + (f" (95% interval {bounds})." if bounds else ".")
            )
    if note := unscored_note(run, summary):
        headline.append(escape_markdown(note))
    if run.kind == TRAINING:
        headline[:0] = ["Over the whole training:"] * bool(headline)
        headline.append(
            "Metrics named `overall/` cover the whole training. The others are curves, and "
            "their listed value is that of the last step."
        )
    if run.status == "running":
        headline.insert(0, "Still running.")
    points = [f"- {escape_markdown(verdict)}" for verdict in verdicts[:_MAX_VERDICTS]]
    if replayed := replayed_steps(run):
        points.append(
            f"- Steps {replayed} were replayed after a resume, and the charts here may have two "
            "points for each. The later one is correct."
        )
    where = f"Open `{REPORT}` among the artifacts, or run" if verdicts else "Run"
    if stop := run.early_stop:
        headline.append(f"Stopped early, after {stop.tasks:,} of {stop.baseline_tasks:,} tasks.")
    note = escape_markdown(run.tags.get(NOTE, ""))
    sample = (
        f"The {trace_count} traces are a chosen sample (the best, the worst, errors and fixed "
        "tasks), so the rates on the Traces tab are not this run's."
    )
    paragraphs = [
        note,
        " ".join(headline),
        f"**[Open its episodes in the explorer]({_explorer(home)}runs/{run.run_id})**",
        "\n".join(points),
        sample * (0 < trace_count < summary.count("episode_count")),
        f"{where} `rollbook show {run.run_id}`.",
    ]
    return "\n\n".join(filter(None, paragraphs))


def _explorer(home: Home) -> str:
    """Beside MLflow if `rollbook ui` serves both, and else where it serves the explorer alone."""
    is_apart = remote_address(home) is not None
    default = f"http://{HOST}:{DEFAULT_PORT}" * is_apart + "/rollbook"
    return quote(home.explorer_url or default, safe=":/%").rstrip("/") + "/"


def replayed_steps(run: Run) -> str:
    """The steps that a resumed training ran twice, as in `11-13, 21`."""
    spans = run.provenance.get("replayed_steps", [])
    return ", ".join(f"{first}-{last}" if last > first else f"{first}" for first, last in spans)


def _audit_report(store: Store, run: Run, columns: Frame, folder: Path) -> list[str]:
    from rollbook.reports.html.run_report import run_report  # Matplotlib loads slowly

    loaded = {run.run_id: columns}
    audit = audit_runs(store, [run], at_hand=loaded)
    (folder / REPORT).write_bytes(run_report(store, audit, loaded).encode())
    return _audit_verdicts(audit)


def _audit_verdicts(audit: Audit) -> list[str]:
    findings = [
        f"{finding.kind}{' (weaker)' * finding.weaker}: {finding.evidence}"
        for finding in audit.findings
    ]
    return [f"Reward audit: {audit_headline(audit)}", *findings]


def _training_report(
    store: Store, run: Run, folder: Path, evidence: Written | None
) -> tuple[list[str], bool]:
    from rollbook.reports.evidence import words
    from rollbook.results.training import Training

    training = Training(store, run)
    if evidence is None:  # otherwise its writer has already warned of any failure
        evidence = write_folder(training, folder / EVIDENCE, "all")
        for name, reason in evidence.failed.items():
            warn_of_missing(run, name, reason)
    if (report := folder / EVIDENCE / REPORT).exists():
        shutil.copy(report, folder)
    verdicts = [words.verdict(training), NOT_HELD_OUT if training.held_out is False else None]
    audit = _audit_verdicts(audit_runs(store, [run]))
    return [*filter(None, verdicts), *audit], not evidence.failed


def _comparison_report(store: Store, parent: Run, folder: Path) -> list[str]:
    from rollbook.reports.html.comparison_report import comparison_report
    from rollbook.results.comparison import compare_runs

    if len(list_checkpoints(store, parent)) < 2:
        return []
    try:
        result = compare_runs(store, [parent])
    except InputError as error:  # trying again would not make them comparable
        log.warning("run %s is published without its report (%s)", parent.run_id, error)
        return []
    page = comparison_report(store, result)
    (folder / REPORT).write_bytes(page.encode())
    return list(reversed(result.headlines))
