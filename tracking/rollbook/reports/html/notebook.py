"""Results as a notebook shows them: the terminal's tables in HTML, and the reports' charts."""

import base64
from collections.abc import Iterable, Sequence

from rollbook.analysis.audit import Audit
from rollbook.analysis.comparison.headlines import notes
from rollbook.analysis.summary import Summary
from rollbook.records.run import Run
from rollbook.reports import audit_text, comparison_text, leaderboard, terminal
from rollbook.reports.html.comparison_report import overview_charts
from rollbook.reports.html.leaderboard_report import leaderboard_charts
from rollbook.reports.html.page import Chart, render
from rollbook.reports.html.run_report import reward_charts
from rollbook.reports.leaderboard import LeaderboardResult
from rollbook.results.comparison import ComparisonResult
from rollbook.store.database import Store
from rollbook.text import Table


def cell_html(
    lines: Sequence[str],
    tables: Sequence[Table],
    notes: Iterable[str] = (),
    charts: Iterable[Chart | None] = (),
    board: LeaderboardResult | None = None,
) -> str:
    # As images, since a chart's own styles and links would act on the whole notebook.
    images = [(one.title, base64.b64encode(one.svg.encode()).decode()) for one in charts if one]
    parts = {"lines": lines, "tables": tables, "notes": list(notes), "images": images}
    return render("notebook.html", board=board, words=leaderboard, **parts)


def run_html(store: Store, run: Run, summary: Summary) -> str:
    lines = terminal.run_heading(run).split("\n")
    if not summary.count("episode_count"):
        return cell_html(lines, [])
    tables = [terminal.summary_table(summary)]
    tables += [terminal.pass_table(summary)] * bool(summary.short_tasks)
    lines.append(terminal.episode_counts(summary))
    return cell_html(
        lines, tables, terminal.summary_notes(run, summary), reward_charts(store, [run])
    )


def comparison_html(store: Store, result: ComparisonResult) -> str:
    tables = []
    for candidate in result.candidates:
        tables.append(comparison_text.metrics_table(candidate))
        tables += [comparison_text.slices_table(candidate)] if candidate.slices else []
    last = result.candidates[-1]
    tasks = comparison_text.tasks_table(last, result.tasks_shown, result.prompts)
    lines = [*result.headlines, *comparison_text.setting_lines(result.baseline, last)]
    lines += [*(f"Warning: {warning}" for warning in result.warnings)]
    tables += [tasks] * bool(tasks[1])
    return cell_html(lines, tables, notes(last), overview_charts(store, result))


def leaderboard_html(board: LeaderboardResult) -> str:
    warnings = (f"Warning: {warning}" for warning in board.warnings)
    return cell_html([], [], warnings, leaderboard_charts(board), board)


def audit_html(store: Store, audit: Audit) -> str:
    lines = [audit_text.audit_headline(audit), *(f"Warning: {text}" for text in audit.warnings)]
    lines += [f"{finding.kind}: {finding.evidence}" for finding in audit.findings]
    rows = [(check.kind, "passed") for check in audit.passed]
    rows += [(check.kind, "skipped") for check in audit.skipped]
    notes = [f"{check.kind}: {check.missing}" for check in audit.skipped]
    tables: list[Table] = [(("check", "result"), rows, ())]
    return cell_html(lines, tables, notes, reward_charts(store, audit.runs))
