"""Runs beside each other: a comparison, its tasks, one task's episodes, and a leaderboard."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from rollbook.analysis.comparison.arms import REWARD
from rollbook.analysis.comparison.candidates import Candidate, TaskDifference
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.sampling import task_order
from rollbook.analysis.slices import slice_name
from rollbook.analysis.summary import TERM_PREFIX
from rollbook.errors import InputError
from rollbook.records.episode import Episode
from rollbook.records.run import RunFilter
from rollbook.reports.leaderboard import LeaderboardResult
from rollbook.reports.pages import charts
from rollbook.reports.pages.charts import Chart, Mark
from rollbook.reports.pages.request import PageRequest, url
from rollbook.reports.pages.transcripts import Transcript, quote
from rollbook.reports.transcript import timeline
from rollbook.results.comparison import (
    ComparisonResult,
    compare_recipes,
    compare_runs,
    read_recipe_curves,
    typical_pair,
)
from rollbook.results.slices import sliceable
from rollbook.store.reader import read_episodes, read_page
from rollbook.store.recipes import find_evaluations
from rollbook.store.runs import with_checkpoints
from rollbook.store.selection import Page, Selection
from rollbook.text import number

_LISTED, _ON_OVERVIEW, _SCATTERED = 50, 15, 300


def compare_page(request: PageRequest) -> str:
    """The overview or, with `show` or `slice`, only the lists of tasks."""
    result, candidate = _comparison(request)
    shown = request.get("show")
    is_overview = not (shown or request.get("slice"))
    size = _LISTED if shown else _ON_OVERVIEW
    if request.site.is_saved:  # where each task brings two transcripts
        size = max(size // len(result.candidates), 2) if is_overview else 1
    start, every = request.integer("page") * size, _task_lists(request, candidate)
    lists = {
        name: own[start : start + size] for name, own in every.items() if shown in (None, name)
    }
    firsts = {
        task.task: (task.baseline_episodes or task.candidate_episodes)[0]
        for own in lists.values()
        for task in own
    }
    episodes = read_episodes(request.store, Selection.of_ids(list(firsts.values())))
    quotes = quote(request, dict(episodes))
    family = [one for run in request.runs for one in with_checkpoints(request.store, run)]
    return request.render(
        "compare.html",
        is_live=any(run.status == "running" for run in family),
        result=result,
        candidate=candidate,
        is_overview=is_overview,
        charts=comparison_charts(request, result, candidate) if is_overview else [],
        counts={name: len(own) for name, own in every.items()},
        lists=lists,
        has_more=start + size < len(every.get(shown or "", ())),
        questions={task: quotes[at].question for task, at in firsts.items()},
        **({} if request.site.is_saved else _choices(request, result, candidate)),
    )


def pair_page(request: PageRequest) -> str:
    (result, candidate), store = _comparison(request), request.store
    name, lists = request.task, _task_lists(request, candidate)
    lists.pop("unpaired")
    tasks = next((own for own in lists.values() if any(one.task == name for one in own)), None)
    if not tasks:
        raise InputError("these runs do not both have a value for this task")
    place = [one.task for one in tasks].index(name or "")
    task, sides = tasks[place], []
    for side, arm, ids, typical in zip(
        ("left", "right"),
        (result.baseline, candidate),
        (task.baseline_episodes, task.candidate_episodes),
        typical_pair(store, candidate.run, candidate.measure, task),
        strict=True,
    ):
        samples = read_page(store, Selection.of_ids(ids), Page(len(ids)))
        if not request.get("slice"):  # then the samples that errored are listed too
            runs, own = [run.run_id for run in arm.runs], [row.task for row in samples]
            wanted = Selection(runs, tasks=own, without_trainer_eval=True)
            samples = read_page(store, wanted, Page(10_000))
        asked = request.integer(side)
        chosen = asked if any(row.episode_id == asked for row in samples) else typical
        [(_, episode)] = read_episodes(store, Selection.of_ids([chosen]))
        sides.append((side, arm, samples, Transcript.of(request, chosen, episode)))
    return request.render(
        "pair.html",
        result=result,
        task=task,
        sides=sides,
        difference=first_difference(*(side[-1].episode for side in sides)),
        neighbours=[tasks[at] if 0 <= at < len(tasks) else None for at in (place - 1, place + 1)],
    )


def first_difference(left: Episode, right: Episode) -> int | None:
    """The first place in the timelines where the model's replies or actions differ."""

    def outputs(episode: Episode) -> Iterator[Any]:
        for call, move in timeline(episode):
            calls = [use[1:] for use in call.reply.tool_calls] if call and call.reply else []
            yield call and call.written, calls, move and repr([move.step.action, move.action])

    pairs = enumerate(zip_longest(outputs(left), outputs(right)))
    return next((index for index, (one, other) in pairs if one != other), None)


def comparison_charts(
    request: PageRequest, result: ComparisonResult, candidate: Candidate
) -> list[Chart | None]:
    arms, metric = [result.baseline, *result.candidates], result.metric
    last = len(result.candidates) - 1
    differences = [
        _difference(
            one.name, one.deciding, request.link(candidate=None if index == last else index)
        )
        for index, one in enumerate(result.candidates)
    ]
    slices = [
        _difference(slice_name(one.value), one.result, request.link(slice=index))
        for index, one in enumerate(candidate.slices)
        if one.verdict
    ]
    terms = [Mark(one.term, Estimate(one.difference, one.low, one.high)) for one in candidate.terms]
    quantity = f"difference in {metric}"
    drawn = [
        charts.intervals("Candidate minus baseline", differences, quantity),
        charts.intervals(f"By {result.by}", slices, quantity),
        charts.intervals("By reward term", terms, "difference in reward per episode"),
        _task_chart(request, result, candidate),
    ]
    if result.is_across_runs:
        runs = [
            Mark(f"{arm.name} {run.run_id}", own, url(f"/runs/{run.run_id}"))
            for arm in arms
            for run, own in zip(arm.runs, arm.run_estimates, strict=True)
        ]
        drawn.append(charts.intervals("Each label's runs", runs, metric))
        caption = "The mean over each label's runs, from the lowest run to the highest."
        for title, curves in read_recipe_curves(request.store, arms).items():
            series = {
                name: [Mark(f"{name}, step {step:.0f}", own, x=step) for step, own in band]
                for name, band in curves.items()
            }
            drawn.append(charts.curve(f"Training curves: {title}", series, caption=caption))
    steps = {arm.run.checkpoint_step: arm for arm in arms if arm.run.label == arms[0].run.label}
    if len(steps) == len(arms) and None not in steps:
        marks = [
            Mark(arm.name, arm.estimate, url(f"/runs/{arm.run.run_id}"), step or 0)
            for step, arm in steps.items()
        ]
        marks.sort(key=lambda mark: mark.x)
        drawn.append(charts.curve(f"Along the training: {metric}", {metric: marks}))
    return drawn


def leaderboard_page(
    request: PageRequest, board: LeaderboardResult | None, problem: str | None = None
) -> str:
    def link(cell: Any) -> str:
        ids = [run.run_id for run in cell.runs]
        is_one = len(ids) == 1 and not request.site.is_saved
        return url(f"/runs/{ids[0]}") if is_one else url("/episodes", run=ids)

    drawn = leaderboard_charts(board) if board else []
    return request.render("leaderboard.html", board=board, problem=problem, link=link, charts=drawn)


def leaderboard_charts(board: LeaderboardResult) -> list[Chart | None]:
    def mark(cell: Any) -> Mark:
        link = url("/episodes", run=[run.run_id for run in cell.runs])
        return Mark(cell.label, cell.estimate, link, verdict="" if cell.tied_with_best else "other")

    caption = "Intervals can overlap even where the paired test decides."
    return [
        charts.intervals(env, [mark(c) for c in board.cells if c.env == env], board.metric, caption)
        for env in board.envs
    ]


def _difference(name: str, result: Any, link: str) -> Mark:
    estimate = Estimate(result.difference, result.low, result.high)
    return Mark(name, estimate, link, verdict=result.verdict)


def _task_chart(
    request: PageRequest, result: ComparisonResult, candidate: Candidate
) -> Chart | None:
    sign = -1 if candidate.deciding.lower_is_better else 1
    marks = [
        Mark(
            f"{task.task}: from {number(task.baseline_mean)} to {number(task.candidate_mean)}",
            Estimate(task.candidate_mean),
            request.link("/compare/task", task=task.task),
            task.baseline_mean,
            "better" if sign * task.difference > 0 else "worse" if task.difference else "",
        )
        for task in sorted(candidate.tasks, key=lambda task: task_order(task.task))[:_SCATTERED]
        if task.baseline_mean is not None and task.difference is not None
    ]
    caption = f"A sample of {_SCATTERED} tasks." if len(candidate.tasks) > _SCATTERED else ""
    names = result.baseline.name, candidate.name
    return charts.scatter(f"Task by task: {result.metric}", marks, names, caption)


def _choices(
    request: PageRequest, result: ComparisonResult, candidate: Candidate
) -> dict[str, list[str]]:
    frame = request.frame(result.baseline.run)
    terms = [TERM_PREFIX + name for name in frame.terms]
    metrics = [*candidate.metrics, *candidate.other_metrics, *frame.outcomes, *terms]
    return {"metrics": metrics, "columns": sliceable(request.store, [frame])}


def _comparison(request: PageRequest) -> tuple[ComparisonResult, Candidate]:
    """Runs that were ticked in the list are compared with the oldest."""
    if not (runs := request.runs):
        raise InputError("tick two or more runs in the list of runs, to compare them")
    if request.get("ticked"):
        runs = sorted(runs, key=lambda run: run.created_at)
    is_across, store = bool(request.get("across")), request.store
    options = request.get("metric") or REWARD, bool(request.get("lower")), request.get("by"), 0

    def compute() -> ComparisonResult:
        if not is_across:
            return compare_runs(store, runs, *options)
        wanted = RunFilter(env=runs[0].env)
        found = {run.label: find_evaluations(store, [run.label], wanted) for run in runs}
        recipes = {label: own for label, (own, _) in found.items()}
        warnings = [warning for _, own in found.values() for warning in own]
        return compare_recipes(store, recipes, *options).with_warnings(warnings)

    # Across runs, any new run of the store may take part.
    key = options, *(run.run_id for run in runs)
    result = request.remember("comparison", [] if is_across else runs, compute, key)
    last = len(result.candidates) - 1
    return result, result.candidates[min(request.integer("candidate", last), last)]


def _task_lists(request: PageRequest, candidate: Candidate) -> dict[str, Sequence[TaskDifference]]:
    tasks: Sequence[TaskDifference] = candidate.tasks
    unpaired: Sequence[TaskDifference] = candidate.left_unpaired
    result = candidate.deciding
    if request.get("slice") and candidate.slices:
        index = min(request.integer("slice"), len(candidate.slices) - 1)
        tasks, unpaired = candidate.slice_tasks[index]
        result = candidate.slices[index].result
    return {
        "lost": tasks[::-1][: result.losses],
        "won": tasks[: result.wins],
        "tied": tasks[result.wins : result.wins + result.ties],
        "unpaired": unpaired,
    }
