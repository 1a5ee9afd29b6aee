"""The description on a run's page in MLflow, which renders it as Markdown."""

import re
from collections.abc import Sequence

from rollbook.analysis.summary import Summary
from rollbook.records.run import Run
from rollbook.reports.terminal import episode_counts
from rollbook.text import interval, number, one_line

REPORT = "report.html"
_MAX_VERDICTS = 10
# All that could begin a tag, a link, an image or emphasis. An underscore inside a word cannot.
_MARKUP = re.compile(r"[<>&\[\]*`\\~|#@!]|:(?=\S)|(?<=www)\.|(?<![^\W_])_|_(?![^\W_])")


def describe(run: Run, summary: Summary, verdicts: Sequence[str]) -> str:
    """The headline figures, then the verdicts of the report."""
    headline = [f"{episode_counts(summary)}."] if summary.count("episode_count") else []
    for title, name in (("Mean reward", "mean_total_reward"), ("Success rate", "success_rate")):
        if summary.metrics[name] is not None:
            bounds = interval(summary.intervals.get(name))
            headline.append(
                f"{title} **{number(summary.metrics[name])}**"
                + (f" (95% interval {bounds})." if bounds else ".")
            )
    points = [f"- {as_text(verdict)}" for verdict in verdicts[:_MAX_VERDICTS]]
    if replayed := replayed_steps(run):
        points.append(
            f"- Steps {replayed} were replayed after a resume, and the charts here may have two "
            "points for each. The later one holds."
        )
    where = f"Open `{REPORT}` among the artifacts, or run" if verdicts else "Run"
    paragraphs = [" ".join(headline), "\n".join(points), f"{where} `rollbook show {run.run_id}`."]
    return "\n\n".join(filter(None, paragraphs))


def replayed_steps(run: Run) -> str:
    """Those that a training did twice, as in `11-13, 21`."""
    spans = run.provenance.get("replayed_steps", [])
    return ", ".join(f"{first}-{last}" if last > first else f"{first}" for first, last in spans)


def as_text(text: str) -> str:
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", one_line(text, 500))
