"""The report of a comparison."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from rollbook.analysis.comparison.candidates import Candidate, ComparedRun
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.sampling import task_order
from rollbook.analysis.slices import slice_name
from rollbook.analysis.summary import summarize
from rollbook.reports.figures import charts
from rollbook.reports.figures.by_step import Curve, Panel, Point, curve_panels
from rollbook.reports.html.page import MAX_POINTS, MAX_TERMS, Chart, EpisodeList, chart, render
from rollbook.reports.html.recipe_charts import recipe_charts
from rollbook.reports.html.side_by_side import Pair, choose_tasks, read_pair
from rollbook.results.comparison import ComparisonResult
from rollbook.store.database import Store
from rollbook.store.reader import read_frame
from rollbook.store.search import read_prompt_starts
from rollbook.store.selection import Selection, episodes_where, of_tasks, term_total

_SAMPLE_SIZE, _MIN_TASKS_EACH = 60, 6
_CURVES = {
    "mean reward": "mean_total_reward",
    "success rate": "success_rate",
    "mean score": "mean_score",
}


def comparison_report(store: Store, result: ComparisonResult) -> str:
    """Only the last candidate is broken down by slice, by task and by term."""
    baseline, candidates = result.baseline, result.candidates
    size, last = max(_SAMPLE_SIZE // len(candidates), _MIN_TASKS_EACH), candidates[-1]
    pairs = [
        read_pair(store, each, task) for each in candidates for task in choose_tasks(each, size)
    ]

    def query(runs: Sequence[ComparedRun], *conditions: str) -> str:
        ids = [run.run_id for each in (baseline, *runs) for run in each.runs]
        return episodes_where(ids, *conditions)

    lists = []
    for number, each in enumerate(candidates):
        shown = [index for index, pair in enumerate(pairs) if pair.candidate is each]
        key, total = f"candidate-{number}", len(each.tasks)
        lists.append(EpisodeList(key, each.name, shown, query([each]), total, "paired task"))
    keys = [each.key for each in lists]
    last_pairs = {index: pairs[index] for index in lists[-1].members}

    terms = [term for term in last.terms if term.difference][:MAX_TERMS]
    terms.sort(key=lambda term: -(term.difference or 0))
    rows = [
        charts.Row(term.term, Estimate(term.difference, term.low, term.high), f"term-{index}")
        for index, term in enumerate(terms)
    ]
    for row in rows:
        shown = [index for index, pair in last_pairs.items() if pair.differs_in(row.name)]
        lists.append(EpisodeList(row.key, row.name, shown, query([last], term_total(row.name))))
    for index, one in enumerate(last.slices):
        shown = [at for at, pair in last_pairs.items() if pair.task.task in one.tasks]
        title, count = f"{one.by}: {slice_name(one.value)}", one.result.tasks
        sql = query([last], of_tasks(sorted(one.tasks)))
        lists.append(EpisodeList(f"slice-{index}", title, shown, sql, count, "paired task"))
    return render(
        "comparison.html",
        baseline=baseline,
        candidates=candidates,
        warnings=result.warnings,
        prompts=read_prompt_starts(store, [pair.ids[0] for pair in pairs]),
        charts=[
            *overview_charts(store, result),
            _task_chart(baseline, last, last_pairs, keys[-1]),
            _term_chart(last, rows),
        ],
        pairs=pairs,
        total=sum(len(candidate.tasks) for candidate in candidates),
        all_sql=query(candidates),
        lists=lists,
    )


def overview_charts(store: Store, result: ComparisonResult) -> list[Chart | None]:
    sides = [result.baseline, *result.candidates]
    keys = [f"candidate-{number}" for number in range(len(result.candidates))]
    found = [_difference_chart(result.candidates, keys), _slice_chart(result.candidates[-1])]
    if result.is_across_runs:
        return [*found, *recipe_charts(store, sides, result.metric, ["everything", *keys])]
    return [*found, _checkpoint_chart(store, sides, ["everything", *keys])]


def _slice_chart(candidate: Candidate) -> Chart | None:
    rows = [
        charts.Row(
            slice_name(one.value),
            Estimate(one.result.difference, one.result.low, one.result.high),
            f"slice-{index}",
            one.result.verdict,
        )
        for index, one in enumerate(candidate.slices)
        if one.verdict
    ]
    if not rows:
        return None
    return chart(
        f"By {candidate.slices[0].by}, for {candidate.name}",
        "Candidate minus baseline in each slice, with 95% intervals. Verdicts are adjusted for the "
        "number of slices, and intervals are not.",
        partial(charts.difference_panels, {candidate.deciding.metric: rows}),
    )


def _difference_chart(candidates: Sequence[Candidate], keys: Sequence[str]) -> Chart | None:
    by_metric: dict[str, list[charts.Row]] = {}
    for candidate, key in zip(candidates, keys, strict=True):
        for metric, result in candidate.metrics.items():
            if result.difference is not None:
                estimate = Estimate(result.difference, result.low, result.high)
                row = charts.Row(candidate.name, estimate, key, result.verdict)
                by_metric.setdefault(metric, []).append(row)
    if not by_metric:
        return None
    caption = "Candidate minus baseline, with 95% intervals. Click a point for its tasks."
    return chart("Differences", caption, partial(charts.difference_panels, by_metric))


def _checkpoint_chart(
    store: Store, sides: Sequence[ComparedRun], keys: Sequence[str]
) -> Chart | None:
    """Only if the runs are different checkpoints of one label."""
    by_step = {
        side.run.checkpoint_step: (side.run, key)
        for side, key in zip(sides, keys, strict=True)
        if side.run.checkpoint_step is not None and side.run.label == sides[0].run.label
    }
    if len(by_step) < len(sides):
        return None
    points: dict[str, list[Point]] = {name: [] for name in _CURVES}
    for step, (run, key) in sorted(by_step.items()):
        summary = summarize(read_frame(store, Selection.for_metrics(run.run_id)), run.env_traits)
        for name, metric in _CURVES.items():
            if (value := summary.metrics[metric]) is not None:
                estimate = Estimate(value, *summary.intervals.get(metric, ()))
                points[name].append(Point(step, estimate, key))
    panels = [Panel(name, [Curve(name, own)]) for name, own in points.items() if own]
    if not panels:
        return None
    return chart(
        "Along the training run",
        "Each checkpoint's mean and 95% interval. Intervals can overlap even when the paired "
        "difference is significant. Click a point for its tasks.",
        partial(curve_panels, panels),
    )


def _task_chart(
    baseline: ComparedRun, candidate: Candidate, pairs: dict[int, Pair], others_key: str
) -> Chart | None:
    result = candidate.deciding
    drawn = sorted(candidate.tasks, key=lambda task: task_order(task.task))[:MAX_POINTS]
    if not (drawn := [task for task in drawn if task.difference is not None]):
        return None
    means = [(task.baseline_mean, task.candidate_mean, task.difference) for task in drawn]
    before, after, difference = np.array(means, dtype=np.float64).T
    gain = -difference if result.lower_is_better else difference
    listed = {pair.task.task: f"item-{index}" for index, pair in pairs.items()}
    keys = [listed.get(task.task, others_key) for task in drawn]
    names = [f"{result.metric} of {side.name}" for side in (baseline, candidate)]
    which = "each task" if result.tasks <= MAX_POINTS else f"{MAX_POINTS} randomly sampled tasks"
    if_here = "" if result.tasks == len(listed) else ", if they are in this report"
    return chart(
        "Task by task",
        f"A point for {which}. Click one to see its episodes side by side{if_here}.",
        partial(charts.task_scatter, before, after, gain, keys, names),
    )


def _term_chart(candidate: Candidate, rows: Sequence[charts.Row]) -> Chart | None:
    if not rows:
        return None
    return chart(
        f"Difference by reward term, for {candidate.name}",
        "Candidate minus baseline, with 95% intervals. Click a term for tasks where it differs.",
        partial(charts.term_bars, rows, "difference in reward per episode"),
    )
