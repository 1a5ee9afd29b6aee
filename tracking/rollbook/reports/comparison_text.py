"""A comparison as text: its headlines, notes and tables."""

from collections.abc import Mapping, Sequence

from rollbook.analysis.comparison.candidates import Candidate, ComparedRun, TaskDifference
from rollbook.analysis.comparison.headlines import (
    _SETTINGS_SHOWN,
    METHOD_NAMES,
    TERMS_SHOWN,
    decimal_places,
    headline,
    notes,
    p_text,
)
from rollbook.analysis.comparison.verdicts import MetricComparison
from rollbook.analysis.slices import slice_name
from rollbook.results.comparison import ComparisonResult
from rollbook.text import (
    MISSING,
    Table,
    interval,
    number,
    one_line,
    paragraphs,
    plural,
    table,
)


def setting_lines(baseline: ComparedRun, candidate: Candidate) -> list[str]:
    """What the two runs were evaluated on, and the settings in which they differ."""
    runs = baseline.run, candidate.run
    kind = "Dataset" if any("dataset_hash" in run.params for run in runs) else "Environment"
    names = " and ".join(dict.fromkeys(run.source for run in runs))
    lines = [f"{kind if any(run.env for run in runs) else 'Dataset'}: {names}"]
    if changes := list(map(str, candidate.settings)):
        if (more := len(changes) - _SETTINGS_SHOWN) > 0:
            changes[_SETTINGS_SHOWN:] = [f"and {more} more, which --json lists"]
        lines.append(f"Settings that differ, baseline first: {'; '.join(changes)}.")
    return lines


def comparison_text(result: ComparisonResult) -> str:
    """With several candidates, only the last is broken down by term and by task."""
    baseline, candidates = result.baseline, result.candidates
    parts = []
    for candidate in candidates:
        counts = [task_counts(candidate.deciding)] if candidate.deciding.tasks else []
        parts += [
            "\n".join(
                map(one_line, [headline(baseline, candidate), *setting_lines(baseline, candidate)])
            ),
            table(*metrics_table(candidate)),
            "\n".join(map(one_line, [*counts, *notes(candidate)])),
            table(*slices_table(candidate)) if candidate.slices else "",
        ]
    if len(baseline.runs) > 1:
        parts.append(table(*recipes_table([baseline, *candidates])))
    last = candidates[-1]
    tasks = tasks_table(last, result.tasks_shown, result.prompts)
    is_cut = len(tasks[1]) < last.deciding.wins + last.deciding.losses
    listed = table(*tasks) + ("\n--all-tasks lists every task that changed." if is_cut else "")
    terms = terms_table(last, TERMS_SHOWN)
    is_split = len(last.terms) > 1 or bool(last.unexplained)  # or the one term is the reward
    details = paragraphs(table(*terms) if terms[1] and is_split else "", listed if tasks[1] else "")
    if details and len(candidates) > 1:
        parts.append(f"Breakdown by reward term and task, for {one_line(last.name)}:")
    return paragraphs(*parts, details)


def task_counts(result: MetricComparison) -> str:
    unpaired = f", {result.unpaired_tasks:,} left unpaired" if result.unpaired_tasks else ""
    return f"Tasks: {result.wins:,} won, {result.losses:,} lost, {result.ties:,} tied{unpaired}."


def metrics_table(candidate: Candidate) -> Table:
    def verdict(result: MetricComparison) -> str:
        if result.difference is None:
            return MISSING
        # More tokens or tool calls are only worse for a reader who asked to compare on them.
        is_usage = result.metric in candidate.other_metrics and result.lower_is_better
        if is_usage and result.verdict in ("better", "worse"):
            return "higher" if result.difference > 0 else "lower"
        return result.verdict.replace("_", " ")

    results = [*candidate.metrics.values(), *candidate.other_metrics.values()]
    p_name = "adjusted p" if any(each.p_adjusted != each.p_value for each in results) else "p"
    header = ("metric", "baseline", "candidate", "difference", "95% interval", p_name, "test")
    rows = [
        (
            *(one_line(result.metric, 40), *_values(result, decimal_places(result))),
            interval(result.interval, signed=True, places=decimal_places(result)),
            *(p_text(result.p_adjusted), METHOD_NAMES[result.method], verdict(result)),
        )
        for result in results
    ]
    return (*header, "verdict"), rows, {1, 2, 3, 4, 5}


def slices_table(candidate: Candidate) -> Table:
    places = decimal_places(candidate.deciding)
    rows = [
        (
            *(slice_name(one.value), f"{one.result.tasks:,}", *_values(one.result, places)),
            interval(one.result.interval, signed=True, places=places),
            p_text(one.result.p_adjusted),
            one.verdict.replace("_", " ") if one.verdict else "too few paired tasks",
        )
        for one in candidate.slices
    ]
    header = ("tasks", "baseline", "candidate", "difference", "95% interval", "adjusted p")
    return (one_line(candidate.slices[0].by, 40), *header, "verdict"), rows, set(range(1, 7))


def recipes_table(arms: Sequence[ComparedRun]) -> Table:
    rows = [
        (one_line(arm.name, 40), run.run_id, number(run.checkpoint_step), number(own.value))
        for arm in arms
        for run, own in zip(arm.runs, arm.run_estimates, strict=True)
    ]
    return ("label", "run", "step", "mean"), rows, {2, 3}


def terms_table(candidate: Candidate, limit: int | None = None) -> Table:
    changed = [term for term in candidate.terms if term.difference]
    rows = [
        (
            *(one_line(term, 40), number(before), number(after), number(gap, signed=True)),
            "" if low is None or high is None else interval((low, high), signed=True),
        )
        for term, before, after, gap, low, high in changed[:limit]
    ]
    rest = changed[len(rows) :]
    sums = {
        f"({plural(len(rest), 'other')})": sum(term.difference or 0 for term in rest),
        "(unexplained)": candidate.unexplained,
    }
    rows += [(name, "", "", number(gap, signed=True), "") for name, gap in sums.items() if gap]
    header = ("reward term", "baseline", "candidate", "difference", "95% interval")
    return header, rows, {1, 2, 3, 4}


def tasks_table(candidate: Candidate, limit: int | None, prompts: Mapping[str, str]) -> Table:
    def row(change: str, task: TaskDifference) -> tuple[str, ...]:
        return (
            *(change, one_line(task.task, 40)),
            *_values(task, decimal_places(candidate.deciding)),
            f"{_ids(task.baseline_episodes)} vs {_ids(task.candidate_episodes)}",
            one_line(prompts.get(task.task, MISSING), 60),
        )

    has_prompts = len(set(prompts.values())) > (len(prompts) > 1)  # or they tell nothing apart

    rows = [row("gain", task) for task in candidate.gained(limit)]
    rows += [row("loss", task) for task in candidate.lost(limit)]
    header = ("largest", "task", "baseline", "candidate", "difference", "episode ids")
    if has_prompts:
        return (*header, "prompt"), rows, {2, 3, 4}
    return header, [row[:-1] for row in rows], {2, 3, 4}


def _values(result: MetricComparison | TaskDifference, places: int | None) -> tuple[str, ...]:
    means = (number(mean, places=places) for mean in (result.baseline_mean, result.candidate_mean))
    return *means, number(result.difference, signed=True, places=places)


def _ids(ids: Sequence[int]) -> str:
    return ",".join(map(str, ids[:2])) + (",…" if len(ids) > 2 else "")
