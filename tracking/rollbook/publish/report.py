"""What MLflow shows of a run's results: its description, its HTML report and its reward chart."""

import logging
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rollbook.analysis.audit import Audit
from rollbook.analysis.summary import (
    MEAN_REWARD,
    NOT_HELD_OUT,
    SCORED_REWARD,
    SCORED_SUCCESS,
    SUCCESS_RATE,
    Summary,
)
from rollbook.errors import InputError, first_line
from rollbook.publish.local import explorer_address
from rollbook.publish.protocol import MAX_TAG, truncate
from rollbook.records.frame import Frame
from rollbook.records.run import CHECKPOINTS, NOTE, TRAINING, Run
from rollbook.reports.diagnosis_text import audit_headline
from rollbook.reports.evidence.folder import REPORT, Written, write_folder
from rollbook.reports.terminal import episode_counts, unscored_note
from rollbook.results.diagnosis import audit_runs
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.reader import read_step_rewards, read_step_terms
from rollbook.store.runs import list_checkpoints
from rollbook.text import escape_markdown, interval, number, paragraphs

EVIDENCE = "evidence"
FIGURE = "reward_by_step.png"
_MAX_VERDICTS = 10
_HEADLINE = {
    "Mean reward": MEAN_REWARD,
    "Success rate": SUCCESS_RATE,
    "Mean reward of the scored episodes": SCORED_REWARD,
    "Success rate of the scored episodes": SCORED_SUCCESS,
}
_SAMPLE_NOTE = (
    "The traces are a chosen sample (the best, the worst, errors and fixed tasks), so the rates on "
    "the Traces tab are not this run's."
)

log = logging.getLogger("rollbook")


def describe(home: Home, run: Run, summary: Summary, verdicts: Sequence[str]) -> str:
    """The run's description, in Markdown.

    The link comes first, because MLflow fades a long description out, and the fade takes clicks.
    """
    points = [f"- {escape_markdown(verdict)}" for verdict in verdicts[:_MAX_VERDICTS]]
    if replayed := replayed_steps(run):
        points.append(
            f"- Steps {replayed} were replayed after a resume, and the charts here may have two "
            "points for each. The later one is correct."
        )
    where = f"Open `{REPORT}` among the artifacts, or run" if verdicts else "Run"
    is_sample = run.status != "running" and 0 < home.trace_count < summary.count("episode_count")
    text = paragraphs(
        f"**[Open its episodes in the explorer]({explorer_address(home)}/runs/{run.run_id})**",
        escape_markdown(run.tags.get(NOTE, "")),
        _headline(run, summary),
        "\n".join(points),
        _SAMPLE_NOTE if is_sample else None,
        f"{where} `rollbook show {run.run_id}`.",
    )
    return truncate(text, MAX_TAG)


def replayed_steps(run: Run) -> str:
    """The steps that a resumed training ran twice, as in `11-13, 21`."""
    spans = run.provenance.get("replayed_steps", [])
    return ", ".join(f"{first}-{last}" if last > first else f"{first}" for first, last in spans)


def write_report(
    store: Store, run: Run, frame: Frame, folder: Path | None, evidence: Written | None
) -> tuple[list[str], bool]:
    """Write the run's report, if there is a `folder`. Returns its verdicts, and whether every file
    was written. One that failed is tried again by the next `sync`."""
    try:
        if run.kind == TRAINING:
            return _write_training_report(store, run, folder, evidence)
        verdicts, render = _analyze(store, run, frame)
        if folder and render:
            (folder / REPORT).write_bytes(render().encode())
    except Exception as error:  # the metrics and episodes are still worth publishing
        _warn_of_missing(run, "its report", first_line(error))
        return [], False
    return verdicts, True


def write_figure(store: Store, run: Run, summary: Summary, folder: Path) -> bool:
    """Chart the reward by step and term, if the run has either. Returns False if that failed."""
    try:
        rewards, terms = read_step_rewards(store, run.run_id), read_step_terms(store, run.run_id)
        if rewards or terms:
            from rollbook.reports.reward_by_step import reward_by_step

            summed = summary.count("episode_count") - summary.count("error_episode_count")
            reward_by_step(run.name, summed, rewards, terms).save(folder / FIGURE)
    except Exception as error:
        _warn_of_missing(run, FIGURE, first_line(error))
        return False
    return True


def _headline(run: Run, summary: Summary) -> str:
    sentences = ["Still running."] if run.status == "running" else []
    if summary.count("episode_count"):
        scope = "Over the whole training: " if run.kind == TRAINING else ""
        sentences.append(f"{scope}{episode_counts(summary)}.")
    for title, name in _HEADLINE.items():
        if summary.metrics.get(name) is not None:
            bounds = interval(summary.intervals.get(name))
            ending = f" (95% interval {bounds})." if bounds else "."
            sentences.append(f"{title} **{number(summary.metrics[name])}**{ending}")
    if note := unscored_note(run, summary):
        sentences.append(escape_markdown(note))
    if run.kind == TRAINING:
        sentences.append(
            "Metrics named `overall/` cover the whole training. The others are curves, and "
            "their listed value is that of the last step."
        )
    if stop := run.early_stop:
        sentences.append(f"Stopped early, after {stop.tasks:,} of {stop.baseline_tasks:,} tasks.")
    return " ".join(sentences)


def _analyze(store: Store, run: Run, frame: Frame) -> tuple[list[str], Callable[[], str] | None]:
    """Audit a run, or compare the checkpoints of a series.

    Returns the verdicts as sentences, and a function that builds the HTML report if there is one.
    """
    from rollbook.reports.pages.saved import comparison_report, run_report  # slow to load

    if run.kind != CHECKPOINTS:
        loaded = {run.run_id: frame}
        audit = audit_runs(store, [run], at_hand=loaded)
        return _audit_verdicts(audit), partial(run_report, store, audit, loaded)
    from rollbook.results.comparison import compare_runs

    if len(list_checkpoints(store, run)) < 2:
        return [], None
    try:
        result = compare_runs(store, [run])
    except InputError as error:  # trying again would not make them comparable
        log.warning("run %s is published without its report (%s)", run.run_id, error)
        return [], None
    return list(reversed(result.headlines)), partial(comparison_report, store, result)


def _write_training_report(
    store: Store, run: Run, folder: Path | None, evidence: Written | None
) -> tuple[list[str], bool]:
    from rollbook.reports.evidence import words
    from rollbook.results.training import Training

    training = Training(store, run)
    if folder and not evidence:  # otherwise its writer has already warned of any failure
        evidence = write_folder(training, folder / EVIDENCE, "all")
        for name, reason in evidence.failed.items():
            _warn_of_missing(run, name, reason)
    if folder and (report := folder / EVIDENCE / REPORT).exists():
        shutil.copy(report, folder)
    verdicts = [words.verdict(training), NOT_HELD_OUT if training.held_out is False else None]
    audit = _audit_verdicts(audit_runs(store, [run]))
    return [*filter(None, verdicts), *audit], not (evidence and evidence.failed)


def _audit_verdicts(audit: Audit) -> list[str]:
    findings = [
        f"{finding.kind}{' (weaker)' if finding.weaker else ''}: {finding.evidence}"
        for finding in audit.findings
    ]
    return [f"Reward audit: {audit_headline(audit)}", *findings]


def _warn_of_missing(run: Run, artifact: str, reason: str) -> None:
    message = "run %s is published without %s (%s): 'rollbook sync' tries again"
    log.warning(message, run.run_id, artifact, reason)
