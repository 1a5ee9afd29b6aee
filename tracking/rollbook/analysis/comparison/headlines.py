"""A candidate's verdict in one sentence, and the notes that explain it."""

from collections.abc import Iterator

from rollbook.analysis.comparison.candidates import Candidate, ComparedRun
from rollbook.analysis.comparison.significance import ALPHA
from rollbook.analysis.comparison.verdicts import MetricComparison
from rollbook.analysis.summary import COST, COST_PLACES, how_to_complete
from rollbook.records.annotation import PREFIX
from rollbook.text import (
    MISSING,
    interval,
    number,
    plural,
)

TASKS_SHOWN = 3
TERMS_SHOWN, _SETTINGS_SHOWN = 8, 12
_VERDICTS = {
    "better": "is better than",
    "worse": "is worse than",
    "not_distinguishable": "cannot be told apart from",
}
METHOD_NAMES = {
    "paired_t": "paired t",
    "mcnemar": "McNemar",
    "sign": "sign",
    "within_tasks": "t within tasks",
    "permutation": "permutation",
    "welch": "Welch",
    "across_runs": "t across runs",
    "betting": "betting sequence",
    "post_stratified": "post-stratified",
    "none": MISSING,
}


def headline(baseline: ComparedRun, candidate: Candidate) -> str:
    """The verdict on the deciding metric, in one sentence."""
    result = candidate.deciding
    metric = result.metric + (" (lower is better)" if result.lower_is_better else "")
    if result.difference is None:
        return (
            f"{candidate.name} cannot be compared with {baseline.name} on {metric}: "
            f"{_why_no_difference(baseline, candidate)}. {_fixes(baseline, candidate)}"
        ).rstrip()
    if result.verdict == "inconclusive":
        return (
            f"Inconclusive: {candidate.name} against {baseline.name} on {metric}. "
            f"{_why_inconclusive(baseline, candidate)}"
        )
    if result.method == "post_stratified":
        metric += ", corrected by labels"
    elif candidate.is_judged:
        metric += f", by the judge's {'rate' if candidate.measure.is_flag else 'mean'}"
    places = decimal_places(result)
    statistics = [f"p {_p_relation(result.p_value)}"] if result.p_value is not None else []
    if result.interval:
        statistics.insert(
            0, f"95% interval {interval(result.interval, signed=True, places=places)}"
        )
    if result.p_adjusted is not None and result.p_adjusted != result.p_value:
        statistics.append(f"adjusted p {_p_relation(result.p_adjusted)}")
    where = {
        "across_tasks": f"over {plural(result.tasks, 'paired task')}",
        "these_tasks": f"on the environment's {plural(result.tasks, 'task')}",
        "unpaired": "with no task in common",
        "sequential": f"over {plural(result.tasks, 'paired task')}",
        "across_runs": f"over {len(candidate.runs)} and {len(baseline.runs)} runs on "
        + plural(result.tasks, "paired task"),
    }[result.scope]
    for change in candidate.match.changes:
        if change.part == "user" and result.tasks:
            where += f", {min(change.tasks, result.tasks):,} of them with different prompts"
    ending = "."
    if result.unscored:
        ending = f", whatever {_unscored_episodes(baseline, candidate)} would have got."
    if not statistics:
        statistics.append("one task gives no interval" if result.tasks < 2 else "no interval")
    return (
        f"{candidate.name} {_VERDICTS[result.verdict]} {baseline.name} on {metric}: "
        f"{number(result.difference, signed=True, places=places)} {where} "
        f"({', '.join(statistics)}){ending}"
    )


def _why_inconclusive(baseline: ComparedRun, candidate: Candidate) -> str:
    result = candidate.deciding
    if obstacle := candidate.obstacle:
        return f"There is no verdict, since {obstacle.reason}. {obstacle.fix}"
    if result.p_value is None and result.scope == "sequential":
        stopped = (candidate if candidate.run.early_stop else baseline).run
        return (
            "No test of this metric holds for a run that stopped early: "
            f"'rollbook resume {stopped.run_id}' runs the rest."
        )
    bounds = result.unscored
    assert bounds is not None
    low, high = (
        number(gap, signed=True, places=decimal_places(result))
        for gap in sorted([bounds.worst_case or 0, bounds.best_case or 0])
    )
    return (
        f"The difference lies between {low} and {high}, and the verdict depends on what "
        f"{_unscored_episodes(baseline, candidate)} would have got. {_fixes(baseline, candidate)}"
    ).rstrip()


def _fixes(baseline: ComparedRun, candidate: Candidate) -> str:
    """How to give the unscored episodes a value on the deciding metric."""
    runs, metric = (*candidate.incomplete_runs, *baseline.incomplete_runs), candidate.measure.name
    if runs and metric.startswith(PREFIX):
        name = metric.removeprefix(PREFIX).partition("=")[0]
        return (
            "Annotate or rescore the runs again, with a scorer that gives every episode a value, "
            "or mark those episodes with 'rollbook annotate "
            f"{runs[0].run_id} --name {name} --episode ID --value V'."
        )
    return " ".join(map(how_to_complete, runs))


def _unscored_episodes(baseline: ComparedRun, candidate: Candidate) -> str:
    bounds = candidate.deciding.unscored
    assert bounds is not None
    counts = (candidate, bounds.candidate_episodes), (baseline, bounds.baseline_episodes)
    parts = [f"the {plural(n, 'unscored episode')} of {arm.name}" for arm, n in counts if n]
    return " and ".join(parts) or "the other candidates' unscored episodes"


def notes(candidate: Candidate) -> Iterator[str]:
    """What explains the verdict, and any values that might seem to contradict it."""
    result = candidate.deciding
    if candidate.obstacle:
        return
    if result.unscored:
        yield (
            f"In {result.metric}, an unscored episode counts as the worst value, "
            f"{result.unscored.worst:g}. Reward terms, scores and usage are of the scored episodes."
        )
    if result.method == "post_stratified":
        yield "Labels correct each run's rate. Single tasks are shown by the judge's answers."
    elif candidate.is_judged and candidate.measure.is_flag:
        yield (
            "A judge's errors can differ between runs, and so make a difference that is not there. "
            "'rollbook review' corrects both runs with a few labels."
        )
    if result.scope == "sequential":
        yield _sequence_note(candidate)
    if result.scope == "across_runs":
        yield "The interval covers both the choice of runs and the choice of tasks."
    if result.tasks_needed and not result.closed_tasks:
        each = " in each run" if result.scope == "unpaired" else ""
        yield _power_note(plural(result.tasks_needed, "task") + each)
    elif result.samples_needed:
        yield _power_note(f"{plural(result.samples_needed, 'sample')} per task")
    elif result.closed_tasks and candidate.measure.pass_rate:
        yield (
            f"The environment has no other tasks, but {result.metric} has one value per task, so "
            "its interval is across tasks. Use --metric success for a verdict on exactly these."
        )
    elif result.closed_tasks and result.scope == "across_tasks":
        yield (
            "The environment has no other tasks. Evaluate with --samples 2 or more to get a "
            "verdict on exactly these tasks."
        )
    if result.scope == "these_tasks":
        yield "The environment has no other tasks, so the verdict applies to these tasks only."
        other, where = result.across_tasks, "On new tasks like these"
    else:
        other, where = result.on_these_tasks, "On these tasks only, from sampling noise alone"
    if other and other.low is not None and other.high is not None:
        bounds = interval((other.low, other.high), signed=True, places=decimal_places(result))
        yield f"{where}, the interval is {bounds}. The verdict does not use it."
    for each_metric in candidate.metrics.values():
        yield from _metric_notes(each_metric)
    others = candidate.other_metrics.values()
    if fewer := [
        f"{each.metric} in {each.tasks:,}" for each in others if each.tasks < result.tasks
    ]:
        yield f"Not every paired task has every metric: both runs have {', '.join(fewer)}."
    if unknown := candidate.unknown_terms:
        listed = [f"{name} in {plural(count, 'episode')}" for name, count in unknown.items()]
        yield (
            "A term's means exclude episodes where it has no value, so the terms need not "
            f"add up to the reward: {', '.join(listed[:TERMS_SHOWN])}"
            + (", and more." if len(listed) > TERMS_SHOWN else ".")
        )


def _sequence_note(candidate: Candidate) -> str:
    stop, bounds = candidate.run.early_stop, candidate.deciding.interval
    text = "The intervals are confidence sequences, which hold whenever a run is stopped."
    if stop is None:
        return f"The baseline stopped early. {text}"
    if not stop.is_decided:
        return f"The tasks ran out before --stop-early could decide. {text}"
    is_ours = stop.margin and bounds and stop.metric == candidate.deciding.metric
    if is_ours and max(map(abs, bounds or ())) <= (stop.margin or 0):
        text = f"The difference is within the margin of {stop.margin:g}. {text}"
    return (
        f"Stopped early, after {stop.tasks:,} of {plural(stop.baseline_tasks, 'task')}. {text} "
        "A difference tends to look larger than it is at the moment of stopping."
    )


def _metric_notes(result: MetricComparison) -> Iterator[str]:
    if result.p_value is None or result.verdict == "inconclusive":
        return
    if result.verdict == "not_distinguishable" and result.p_value < ALPHA:
        yield (
            f"The difference in {result.metric} is significant only before correcting for several "
            "candidates or checkpoints. Holm's adjustment decides the verdict."
        )
    if result.interval is None:
        same = (
            "differs by the same amount on every task"
            if result.method == "sign"
            else "never varies"
        )
        where = {"these_tasks": " within a task", "unpaired": " within a run"}.get(result.scope, "")
        yield (
            f"{result.metric} {same}{where}, so it has no interval: "
            f"the verdict is from the {METHOD_NAMES[result.method]} test."
        )


def _why_no_difference(baseline: ComparedRun, candidate: Candidate) -> str:
    result = candidate.deciding
    means = (baseline, result.baseline_mean), (candidate, result.candidate_mean)
    empty = [run.name for run, mean in means if mean is None]
    if result.tasks or not empty:
        return "the values are too large to compute with"
    return (
        "neither has a value, so give another --metric"
        if len(empty) == 2
        else f"{empty[0]} has no value"
    )


def decimal_places(result: MetricComparison) -> int | None:
    return COST_PLACES if result.metric == COST else None


def _power_note(needed: str) -> str:
    return f"If the difference is real, about {needed} would detect it with 80% power."


def p_text(value: float | None) -> str:
    if value is None:
        return MISSING
    # Rounded up to 0.05, a p-value would seem to contradict its verdict.
    shown = min(value, ALPHA - 1e-3) if value < ALPHA else value
    return "< 0.0001" if shown < 1e-4 else number(float(shown))


def _p_relation(value: float) -> str:
    return p_text(value) if value < 1e-4 else f"= {p_text(value)}"
