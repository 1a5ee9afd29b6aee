"""An annotation's summary, and a rescoring's, for the terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rollbook.analysis.annotations import Agreement, AnnotationSummary, Rescored
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.scan import Trend, advantage_text
from rollbook.reports.terminal import uncorrected_note
from rollbook.text import MISSING, interval, number, one_line, paragraphs, percent, plural, table

_LISTED, _EXAMPLES = 20, 3


def annotation_text(summary: AnnotationSummary) -> str:
    texts = [(one_line(text, 80), f"{count:,}") for text, count in summary.texts.items()]
    which = "True in" if summary.is_flag else "Highest in"
    return paragraphs(
        rates_text(summary),
        table(("text", "episodes"), texts, {1}) if texts and not summary.kinds else "",
        f"{which} episodes such as {_ids(summary.examples)}." if summary.examples else "",
        *(_trend(summary.trend, summary.runs[0].judge_rate is not None) if summary.trend else ()),
        _agreement(summary.agreement) if summary.agreement else "",
    )


def rates_text(summary: AnnotationSummary, with_examples: bool = True) -> str:
    """A row for each run, or for each of a judge's choices in each run."""
    shares = [kind.share for kind in summary.kinds] or summary.runs
    is_rate = summary.is_flag or bool(summary.kinds) or any(one.label_count for one in shares)
    columns = {"run": [one_line(one.run.name, 40) for one in shares]}
    if summary.kinds:
        columns["kind"] = [one_line(kind.choice, 60) for kind in summary.kinds]
        columns["episodes"] = [f"{len(kind.episode_ids):,}" for kind in summary.kinds]
    else:
        columns["episodes"] = [f"{one.episode_count:,}" for one in shares]
        columns["annotated"] = [f"{one.annotated_count:,}" for one in shares]
    columns["rate" if is_rate else "mean"] = [number(one.mean.value) for one in shares]
    columns["95% interval"] = [_cells(one.mean)[1] for one in shares]
    notes = []
    if any(one.label_count for one in shares):
        columns["labels"] = [f"{one.label_count:,}" for one in shares]
        columns["judge's rate"] = [number(one.judge_rate) for one in shares]
        notes.append("A rate that has labels is corrected by them.")
    if any(one.judge_rate is not None and not one.label_count for one in shares):
        notes.append(uncorrected_note("One that has none" if notes else "This", is_rate))
    right = range(2 if summary.kinds else 1, len(columns))
    if summary.kinds and with_examples:
        columns["such as"] = [_ids(kind.episode_ids[:_EXAMPLES]) for kind in summary.kinds]
    definitions = {kind.choice: kind.definition for kind in summary.kinds if kind.definition}
    return paragraphs(
        table(list(columns), zip(*columns.values(), strict=True), right),
        "\n".join(one_line(f"{choice}: {what}") for choice, what in definitions.items()),
        " ".join(notes),
    )


def confusion_text(agreement: Agreement) -> str:
    counts = Counter(tuple(map(answer_text, pair)) for pair in agreement.answers.values())
    names = sorted({name for pair in counts for name in pair}, reverse=True)
    rows = [(f"judge: {one}", *(f"{counts[one, other]:,}" for other in names)) for one in names]
    header = ("", *(f"label: {name}" for name in names))
    return paragraphs(table(header, rows, range(1, len(header))), _agreement(agreement))


def answer_text(result: bool | float | str | None) -> str:
    if isinstance(result, str):
        return one_line(result, 60)
    if result is None or result in (0, 1):
        return number(None if result is None else bool(result))
    return f"{result:.12g}"  # a review's file is read back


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


def _trend(trend: Trend, is_judged: bool) -> Iterator[str]:
    has_missing = any(window.no_verdict_count for window in trend.windows)
    header = ["steps", "episodes", "judge's rate" if is_judged else "rate"]
    rows = [
        [str(first) if first == last else f"{first}-{last}", f"{count:,}"]
        + [MISSING if rate is None else percent(rate)]
        + [f"{missing:,}"] * has_missing
        for first, last, count, rate, missing in trend.windows
    ]
    yield table(header + ["no verdict"] * has_missing, rows, range(4))
    before, after = trend.rate_before, trend.rate_after
    beyond = "what chance and the missing verdicts could explain" if has_missing else "chance"
    change = f"No onset: the rate did not move by 10 points or more, beyond {beyond}."
    if before is not None and after is not None:
        change = f"Onset at step {trend.onset_step}: from {percent(before)} to {percent(after)}."
    gain = advantage_text(trend.advantage, trend.group_count)
    yield f"{change}\n{gain.capitalize() or 'No advantage can be given: no group has both kinds'}."


def _agreement(agreement: Agreement) -> str:
    count, wrong = len(agreement.answers), agreement.disagreements
    [(usual, times)] = Counter(mark for _, mark in agreement.answers.values()).most_common(1)
    return (
        f"The judge agrees with a person on {count - len(wrong):,} of {plural(count, 'episode')}, "
        f"and always answering {answer_text(usual)} would on {times:,}."
        + (f" They disagree on {_ids(wrong)}." if wrong else "")
    )


def _cells(estimate: Estimate) -> tuple[str, str]:
    value, low, high = estimate
    return number(value), "" if low is None or high is None else interval((low, high))


def _ids(ids: Sequence[int]) -> str:
    more = f" and {len(ids) - _LISTED:,} more" if len(ids) > _LISTED else ""
    return ", ".join(map(str, ids[:_LISTED])) + more
