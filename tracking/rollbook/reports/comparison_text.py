"""A comparison in words: its headlines and warnings, and the tables for a terminal."""

from collections.abc import Iterator, Sequence

import numpy as np

from rollbook.analysis.comparison.breakdown import TaskDifference
from rollbook.analysis.comparison.candidates import Candidate, ComparedRun
from rollbook.analysis.comparison.formulas import ALPHA
from rollbook.analysis.comparison.pairing import line_up
from rollbook.analysis.comparison.sides import REWARD, SUCCESS, Side
from rollbook.analysis.comparison.verdicts import MetricComparison
from rollbook.analysis.estimates import is_binary
from rollbook.analysis.summary import count_overflows
from rollbook.analysis.task_ids import several_prompts
from rollbook.reports.task_warnings import task_warnings
from rollbook.reports.terminal import overflow_text
from rollbook.text import MISSING, interval, number, one_line, percent, plural, table

TASKS_SHOWN = 3
_TERMS_SHOWN = 8
_VERDICTS = {
    "better": "is better than",
    "worse": "is worse than",
    "not_distinguishable": "cannot be told apart from",
}
_METHODS = {
    "paired_t": "paired t",
    "mcnemar": "McNemar",
    "sign": "sign",
    "within_tasks": "t within tasks",
    "permutation": "permutation",
    "welch": "Welch",
    "none": MISSING,
}


def headline(baseline: ComparedRun, candidate: Candidate) -> str:
    """The verdict on the deciding metric, in one sentence."""
    result = candidate.deciding
    metric = result.metric + (" (lower is better)" if result.lower_is_better else "")
    if result.difference is None:
        return (
            f"{candidate.name} cannot be compared with {baseline.name} on {metric}: "
            f"{_why_no_difference(baseline, candidate)}."
        )
    figures = [f"p {_p_relation(result.p_value)}"] if result.p_value is not None else []
    if result.interval:
        figures.insert(0, f"95% interval {interval(result.interval, signed=True)}")
    if result.p_adjusted is not None and result.p_adjusted != result.p_value:
        figures.append(f"Holm-adjusted p {_p_relation(result.p_adjusted)}")
    where = {
        "across_tasks": f"over {plural(result.tasks, 'paired task')}",
        "these_tasks": f"on the environment's {plural(result.tasks, 'task')}",
        "unpaired": "with no task in common",
    }[result.scope]
    for change in candidate.match.changes:
        if change.part == "user" and result.tasks:
            where += f", {min(change.tasks, result.tasks):,} of them with different prompts"
    errors = " and ".join(
        f"{percent(run.error_share)} of {run.name}"
        for run in (candidate, baseline)
        if run.error_share
    )
    return (
        f"{candidate.name} {_VERDICTS[result.verdict]} {baseline.name} on {metric}: "
        f"{number(result.difference, signed=True)} {where} "
        f"({', '.join(figures) or 'one task gives no interval'})"
        + (f", leaving out the {errors} that errored." if errors else ".")
    )


def notes(candidate: Candidate) -> Iterator[str]:
    """What explains the verdict, and whatever in the figures might seem to contradict it."""
    result = candidate.deciding
    if result.tasks_needed and not result.closed_tasks:
        each = " in each run" if result.scope == "unpaired" else ""
        yield f"{_about(result.tasks_needed, 'task')}{each} would detect it with 80% power."
    elif result.samples_needed:
        yield f"{_about(result.samples_needed, 'sample')} a task would detect it with 80% power."
    elif result.closed_tasks and result.scope == "across_tasks":
        yield "These are all the tasks there are: with --samples 2 or more, they alone decide."
    if result.scope == "these_tasks":
        yield "The tasks are a closed set, so the verdict is about these tasks only."
        other, where = result.across_tasks, "Across tasks like these"
    else:
        other, where = result.on_these_tasks, "On these tasks only"
    if other and other.low is not None and other.high is not None:
        bounds = interval((other.low, other.high), signed=True)
        yield f"{where}, which does not decide the verdict, the interval is {bounds}."
    for each_metric in candidate.metrics.values():
        yield from _metric_notes(each_metric)
    if unknown := candidate.unknown_terms:
        listed = [f"{name} in {plural(count, 'episode')}" for name, count in unknown.items()]
        yield (
            "A term's means leave out the episodes where it has no value, so the terms need not "
            f"add up to the reward: {', '.join(listed[:_TERMS_SHOWN])}"
            + (", and more." if len(listed) > _TERMS_SHOWN else ".")
        )


def _metric_notes(result: MetricComparison) -> Iterator[str]:
    if result.p_value is None:
        return
    if result.verdict == "not_distinguishable" and result.p_value < ALPHA:
        yield (
            f"Taken alone, {result.metric} would differ; among several candidates that happens "
            "by chance, and Holm's adjustment decides."
        )
    if result.interval is None:
        same = "differs alike on every task" if result.method == "sign" else "never varies"
        where = {"these_tasks": " within a task", "unpaired": " within a run"}.get(result.scope, "")
        yield (
            f"{result.metric} {same}{where}, so it has no interval: "
            f"the {_METHODS[result.method]} test decides."
        )


def run_warnings(side: Side) -> Iterator[str]:
    """What makes one run's figures less than they seem."""
    errored = side.columns.errored
    if errored.any():
        yield (
            f"{side.name}: {errored.sum():,} of {plural(errored.size, 'episode')} errored, "
            "and the figures leave those out."
        )
    if overflows := count_overflows(side.columns):
        yield f"{side.name}: {overflow_text(overflows)}"
    if (found := several_prompts(side.columns, side.task_codes)) and found.is_mixed_up:
        yield f"{side.name}: {found.describe()}"
    if side.run.status != "finished":
        yield f"{side.name} did not finish: its status is {side.run.status}."


def pair_warnings(baseline: Side, side: Side, candidate: Candidate) -> Iterator[str]:
    """What makes two runs less comparable than they seem."""
    both, result = f"{baseline.name} and {side.name}", candidate.deciding
    ours, theirs = baseline.run, side.run
    if ours.run_id == theirs.run_id:
        yield f"{side.name} is compared with itself."
    if ours.env and theirs.env and ours.env != theirs.env:
        yield f"{both} are of different environments: {ours.env} and {theirs.env}."
    elif ours.env_version and theirs.env_version and ours.env_version != theirs.env_version:
        versions = f"{ours.env_version} and {theirs.env_version}"
        yield f"{both} are of different versions of the environment: {versions}."
    yield from task_warnings(baseline, side)
    yield from _overflows_as_failures(baseline, side)
    if lost := len(_only_errors(baseline, side) | _only_errors(side, baseline)):
        yield f"Errors removed {plural(lost, 'task')} from the pairs of {both}, which can bias it."
    if result.difference is None:
        return
    if result.scope == "unpaired":
        yield (
            f"{both} have no task in common, so they are compared unpaired (Welch), "
            "and a difference may come from the tasks."
        )
    if result.p_value is None:
        yield f"One task is too few to tell {both} apart, whatever the difference."
    reward, success = (
        candidate.metrics[name].difference or 0 if name in candidate.metrics else 0
        for name in (REWARD, SUCCESS)
    )
    if min(reward, success) < 0 < max(reward, success):
        yield (
            f"Reward and success point opposite ways for {side.name}: reward changes by "
            f"{number(reward, signed=True)} and the success rate by {number(success, signed=True)}."
        )


def comparison_text(baseline: ComparedRun, candidates: Sequence[Candidate]) -> str:
    """With several candidates, only the last is broken down by term and by task."""
    parts = []
    for candidate in candidates:
        parts += [one_line(headline(baseline, candidate)), _metrics_table(candidate)]
        lines = [*_pair_counts(candidate.deciding), *notes(candidate)]
        parts.append("\n".join(map(one_line, lines)))
    last = candidates[-1]
    details = [part for part in (_terms_table(last), _tasks_table(last)) if part]
    if details and len(candidates) > 1:
        parts.append(f"By term and task, for {one_line(last.name)}:")
    return "\n\n".join(part for part in (*parts, *details) if part)


def _why_no_difference(baseline: ComparedRun, candidate: Candidate) -> str:
    result = candidate.deciding
    means = (baseline, result.baseline_mean), (candidate, result.candidate_mean)
    empty = [run.name for run, mean in means if mean is None]
    if result.tasks or not empty:
        return "the values are too large to compute with"
    return "neither has a value" if len(empty) == 2 else f"{empty[0]} has no value"


def _overflows_as_failures(baseline: Side, side: Side) -> Iterator[str]:
    both = baseline, side
    metric = SUCCESS if all(run.has(SUCCESS) for run in both) else REWARD
    is_rate = all(run.has(metric) and is_binary(run.values(metric)) for run in both)
    if not (is_rate and any(run.columns.overflowed.any() for run in both)):
        return
    values = (np.where(run.columns.overflowed, 0.0, run.values(metric)) for run in both)
    found = line_up(baseline, side, *values).weigh(is_flag=True)
    bounds = f" (95% interval {interval(found.interval, signed=True)})" if found.interval else ""
    yield (
        f"With context overflows as failures, {metric} changes by "
        f"{number(found.difference, signed=True)} from {baseline.name} to {side.name}{bounds}."
    )


def _only_errors(side: Side, other: Side) -> set[str]:
    """The tasks that both played, and of which every episode in `side` errored."""
    tasks = side.columns.tasks
    survived = tasks[~side.columns.errored]
    return set(tasks).intersection(other.columns.tasks).difference(survived)


def _pair_counts(result: MetricComparison) -> Iterator[str]:
    if result.tasks:
        yield (
            f"Tasks: {result.wins:,} won, {result.losses:,} lost, {result.ties:,} tied, "
            f"{result.unpaired_tasks:,} left unpaired."
        )


def _metrics_table(candidate: Candidate) -> str:
    is_adjusted = any(each.p_adjusted != each.p_value for each in candidate.metrics.values())
    p_name = "adjusted p" if is_adjusted else "p"
    header = ("metric", "baseline", "candidate", "difference", "95% interval", p_name, "test")
    rows = [
        (
            *(one_line(name, 40), number(result.baseline_mean), number(result.candidate_mean)),
            *(number(result.difference, signed=True), interval(result.interval, signed=True)),
            *(p_text(result.p_adjusted), _METHODS[result.method]),
            MISSING if result.difference is None else result.verdict.replace("_", " "),
        )
        for name, result in candidate.metrics.items()
    ]
    return table((*header, "verdict"), rows, right={1, 2, 3, 4, 5})


def _terms_table(candidate: Candidate) -> str:
    changed = [term for term in candidate.terms if term.difference]
    rows = [
        (
            *(one_line(term, 40), number(before), number(after), number(gap, signed=True)),
            "" if low is None or high is None else interval((low, high), signed=True),
        )
        for term, before, after, gap, low, high in changed[:_TERMS_SHOWN]
    ]
    rest = changed[_TERMS_SHOWN:]
    sums = {
        f"({plural(len(rest), 'other')})": sum(term.difference or 0 for term in rest),
        "(unexplained)": candidate.unexplained,
    }
    rows += [(name, "", "", number(gap, signed=True), "") for name, gap in sums.items() if gap]
    header = ("reward term", "baseline", "candidate", "difference", "95% interval")
    return table(header, rows, right={1, 2, 3, 4}) if rows else ""


def _tasks_table(candidate: Candidate) -> str:
    def row(change: str, task: TaskDifference) -> tuple[str, ...]:
        return (
            *(change, one_line(task.task, 40)),
            *(number(task.baseline_mean), number(task.candidate_mean)),
            number(task.difference, signed=True),
            f"{_ids(task.baseline_episodes)} vs {_ids(task.candidate_episodes)}",
        )

    rows = [row("gained", task) for task in candidate.gained(TASKS_SHOWN)]
    rows += [row("lost", task) for task in candidate.lost(TASKS_SHOWN)]
    header = ("most", "task", "baseline", "candidate", "difference", "episodes")
    return table(header, rows, right={2, 3, 4}) if rows else ""


def _ids(ids: Sequence[int]) -> str:
    return ",".join(map(str, ids[:2])) + (",…" if len(ids) > 2 else "")


def _about(count: int, noun: str) -> str:
    return f"If the difference is real, about {plural(count, noun)}"


def p_text(value: float | None) -> str:
    if value is None:
        return MISSING
    # Rounded up to 0.05, a p-value would seem to contradict its verdict.
    shown = min(value, ALPHA - 1e-4) if value < ALPHA else value
    return "< 0.0001" if shown < 1e-4 else f"{shown:.4f}"


def _p_relation(value: float) -> str:
    return p_text(value) if value < 1e-4 else f"= {p_text(value)}"
