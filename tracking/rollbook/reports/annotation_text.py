"""An annotation's summary, and a rescoring's, for the terminal."""

from collections.abc import Iterator, Sequence

from rollbook.analysis.annotations import Agreement, AnnotationSummary, Rescored
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.scan import Trend, advantage_text
from rollbook.text import interval, number, one_line, paragraphs, percent, plural, table

_LISTED = 20


def annotation_text(summary: AnnotationSummary) -> str:
    header = ("run", "episodes", "annotated", "rate" if summary.is_flag else "mean", "95% interval")
    rows = [
        (one_line(run.name, 40), f"{count:,}", f"{annotated:,}", *_cells(mean))
        for run, count, annotated, mean in summary.runs
    ]
    texts = [(one_line(text, 80), f"{count:,}") for text, count in summary.texts.items()]
    which = "True in" if summary.is_flag else "Highest in"
    return paragraphs(
        table(header, rows, {1, 2, 3, 4}),
        table(("text", "episodes"), texts, {1}) if texts else "",
        f"{which} episodes such as {_ids(summary.examples)}." if summary.examples else "",
        *(_trend(summary.trend) if summary.trend else ()),
        _agreement(summary.agreement) if summary.agreement else "",
    )


def rescoring_text(runs: Sequence[Rescored]) -> str:
    header = (
        "run",
        "episodes",
        "stored",
        "rescored",
        "95% interval",
        "changed",
        "rankings changed",
    )
    rows = [
        (
            *(one_line(one.run.name, 40), f"{one.episode_count:,}", number(one.mean_before.value)),
            *(*_cells(one.mean_after), f"{one.changed_count:,}"),
            f"{one.groups_changed:,} of {one.group_count:,} "
            f"({percent(one.groups_changed / one.group_count)})"
            if one.group_count
            else "no groups",
        )
        for one in runs
    ]
    changed = sorted(
        (change for one in runs for change in one.changed_most),
        key=lambda change: -abs(change.after - change.before),
    )
    most = [
        (str(episode_id), one_line(task, 40), number(before), number(after))
        for episode_id, task, before, after in changed[:5]
    ]
    recovered = sum(one.recovered_count for one in runs)
    return paragraphs(
        table(header, rows, range(1, 7)) if rows else "No episode got a reward.",
        table(("changed most", "task", "stored", "rescored"), most, {0, 2, 3}) if most else "",
        f"{plural(recovered, 'episode')} had no reward before." if recovered else "",
    )


def _trend(trend: Trend) -> Iterator[str]:
    rows = [
        (str(first) if first == last else f"{first}-{last}", f"{count:,}", percent(rate))
        for first, last, count, rate in trend.windows
    ]
    yield table(("steps", "episodes", "rate"), rows, {0, 1, 2})
    before, after = trend.rate_before, trend.rate_after
    change = "No onset: the rate did not move by 10 points or more, beyond chance."
    if before is not None and after is not None:
        change = f"Onset at step {trend.onset_step}: from {percent(before)} to {percent(after)}."
    gain = advantage_text(trend.advantage, trend.group_count)
    yield f"{change}\n{gain.capitalize() or 'No advantage can be given: no group has both kinds'}."


def _agreement(agreement: Agreement) -> str:
    count, wrong = agreement.episode_count, agreement.disagreements
    return (
        f"The judge agrees with a person on {count - len(wrong):,} of {plural(count, 'episode')} "
        f"(95% interval {_cells(agreement.rate)[1]})."
        + (f" They disagree on {_ids(wrong)}." if wrong else "")
    )


def _cells(estimate: Estimate) -> tuple[str, str]:
    value, low, high = estimate
    return number(value), "" if low is None or high is None else interval((low, high))


def _ids(ids: Sequence[int]) -> str:
    more = f" and {len(ids) - _LISTED:,} more" if len(ids) > _LISTED else ""
    return ", ".join(map(str, ids[:_LISTED])) + more
