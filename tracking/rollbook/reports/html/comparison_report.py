"""The report of a comparison."""

from collections.abc import Iterator, Sequence
from functools import partial

from rollbook.analysis.comparison.candidates import Candidate, ComparedRun
from rollbook.analysis.comparison.sides import REWARD, SCORE, SUCCESS
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.sampling import task_order
from rollbook.analysis.summary import summarize
from rollbook.reports import comparison_text as words
from rollbook.reports.figures import differences as figures
from rollbook.reports.figures.rewards import Row, term_bars
from rollbook.reports.html import side_by_side
from rollbook.reports.html.page import MAX_POINTS, MAX_TERMS, Chart, EpisodeList, chart, render
from rollbook.reports.html.side_by_side import Pair
from rollbook.store import sql_text
from rollbook.store.database import Store
from rollbook.store.reader import read_columns
from rollbook.store.selection import Selection
from rollbook.text import plural

SAMPLE_SIZE = 60
_MIN_TASKS_EACH = 6
_CURVES = {REWARD: "mean_total_reward", SUCCESS: "success_rate", SCORE: "mean_score"}


def comparison_report(
    store: Store, baseline: ComparedRun, candidates: Sequence[Candidate], warnings: Sequence[str]
) -> str:
    each = max(SAMPLE_SIZE // len(candidates), _MIN_TASKS_EACH)
    pairs = [
        side_by_side.read_pair(store, candidate, task)
        for candidate in candidates
        for task in side_by_side.choose_tasks(candidate, each)
    ]
    last = candidates[-1]
    terms = [term for term in last.terms if term.difference][:MAX_TERMS]
    terms.sort(key=lambda term: -(term.difference or 0))
    term_rows = [
        Row(term.term, Estimate(term.difference, term.low, term.high), f"#term-{index}")
        for index, term in enumerate(terms)
    ]
    charts = [
        *_difference_chart(candidates),
        *_checkpoint_chart(store, baseline, candidates),
        *_task_chart(baseline, last, pairs, f"#candidate-{len(candidates) - 1}"),
    ]
    if term_rows:
        charts += chart(
            f"What makes the difference for {last.name}",
            "Each reward term's share, with 95% intervals. Click one for tasks where it differs.",
            partial(term_bars, term_rows, "difference in reward per episode"),
        )
    return render(
        "comparison.html",
        baseline=baseline,
        candidates=candidates,
        warnings=warnings,
        words=words,
        charts=charts,
        pairs=pairs,
        pair_count=sum(len(candidate.tasks) for candidate in candidates),
        sample_rule=side_by_side.RULE,
        all_sql=sql_text.episodes_where(run.run.run_id for run in (baseline, *candidates)),
        selections=list(_selections(baseline, candidates, term_rows, pairs)),
    )


def _selections(
    baseline: ComparedRun,
    candidates: Sequence[Candidate],
    term_rows: Sequence[Row],
    pairs: Sequence[Pair],
) -> Iterator[EpisodeList]:
    def pairs_of(candidate: Candidate) -> dict[int, Pair]:
        return {index: pair for index, pair in enumerate(pairs) if pair.candidate is candidate}

    def query(candidate: Candidate, *conditions: str) -> str:
        return sql_text.episodes_where([baseline.run.run_id, candidate.run.run_id], *conditions)

    for number, candidate in enumerate(candidates):
        shown = list(pairs_of(candidate))
        note = (
            f"{len(shown)} of {plural(len(candidate.tasks), 'paired task')}; the query lists all."
        )
        yield EpisodeList(f"candidate-{number}", candidate.name, shown, note, query(candidate))
    for row in term_rows:
        shown = [
            index
            for index, pair in pairs_of(candidates[-1]).items()
            if len({episode.paid_by(row.name) for episode in pair.episodes}) > 1
        ]
        note = f"{plural(len(shown), 'pair')} here; the query lists every episode that it paid."
        sql = query(candidates[-1], sql_text.paid_by(row.name))
        yield EpisodeList(row.link[1:], row.name, shown, note, sql)


def _difference_chart(candidates: Sequence[Candidate]) -> list[Chart]:
    by_metric: dict[str, list[figures.Mark]] = {}
    for number, candidate in enumerate(candidates):
        for metric, result in candidate.metrics.items():
            if result.difference is not None:
                estimate = Estimate(result.difference, result.low, result.high)
                mark = figures.Mark(
                    candidate.name, estimate, result.verdict, f"#candidate-{number}"
                )
                by_metric.setdefault(metric, []).append(mark)
    if not by_metric:
        return []
    caption = "Candidate minus baseline, with 95% intervals. Click one for its tasks."
    return chart("Differences", caption, partial(figures.difference_panels, by_metric))


def _checkpoint_chart(
    store: Store, baseline: ComparedRun, candidates: Sequence[Candidate]
) -> list[Chart]:
    links = ["#everything", *(f"#candidate-{number}" for number in range(len(candidates)))]
    by_step = {
        side.run.checkpoint_step: (side.run, link)
        for side, link in zip((baseline, *candidates), links, strict=True)
        if side.run.checkpoint_step is not None and side.run.label == baseline.run.label
    }
    if len(by_step) < len(links):
        return []
    steps = sorted(by_step)
    runs = [by_step[step][0] for step in steps]
    summaries = [
        summarize(read_columns(store, Selection.for_metrics(run.run_id)), run.env_traits)
        for run in runs
    ]
    curves = {
        name: [Estimate(s.metrics[metric], *s.intervals.get(metric, ())) for s in summaries]
        for name, metric in _CURVES.items()
        if any(summary.metrics[metric] is not None for summary in summaries)
    }
    if not curves:
        return []
    return chart(
        "Along the training",
        "Each checkpoint's own mean and 95% interval. Intervals can overlap where the paired "
        "difference is clear. Click one for its tasks.",
        partial(figures.checkpoint_curves, steps, curves, [by_step[step][1] for step in steps]),
    )


def _task_chart(
    baseline: ComparedRun, candidate: Candidate, pairs: Sequence[Pair], others_link: str
) -> list[Chart]:
    result = candidate.deciding
    sign = -1 if result.lower_is_better else 1
    links = {p.task.task: f"#item-{n}" for n, p in enumerate(pairs) if p.candidate is candidate}
    drawn = sorted(candidate.tasks, key=lambda task: task_order(task.task))[:MAX_POINTS]
    points = [
        figures.TaskPoint(before, after, sign * gap, links.get(task, others_link))
        for task, before, after, gap, _, _ in drawn
        if before is not None and after is not None and gap is not None
    ]
    if not points:
        return []
    which = "each task" if result.tasks <= MAX_POINTS else f"{MAX_POINTS} tasks drawn at random"
    if_here = "" if result.tasks == len(links) else ", if they are in this report"
    names = (f"{result.metric} of {side.name}" for side in (baseline, candidate))
    return chart(
        "Task by task",
        f"A point for {which}. Click one to see its episodes side by side{if_here}.",
        partial(figures.task_scatter, points, *names),
    )
