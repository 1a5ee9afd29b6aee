"""A comparison: its verdict, the tasks that flipped, and both sides of each."""

from collections.abc import Sequence

import numpy as np
from starlette.responses import Response

from rollbook.analysis.comparison.arms import REWARD
from rollbook.analysis.comparison.candidates import Candidate, TaskDifference
from rollbook.analysis.summary import TERM_PREFIX
from rollbook.api.compare import compare
from rollbook.errors import InputError
from rollbook.explorer import results
from rollbook.explorer.pages.transcript import split
from rollbook.explorer.visit import Visit
from rollbook.results.comparison import typical_pair
from rollbook.results.slices import sliceable
from rollbook.runs.reporting import Comparison
from rollbook.store.reader import read_episodes, read_page
from rollbook.store.search import read_prompt_starts
from rollbook.store.selection import Page, Selection

_LISTED = 50


def compare_page(visit: Visit) -> Response:
    result, candidate = _comparison(visit)
    lists, start = _task_lists(visit, candidate), visit.integer("page") * _LISTED
    shown = visit.get("show") or next((name for name, own in lists.items() if own), "lost")
    tasks = lists.get(shown, ())[start : start + _LISTED]
    columns = results.columns(visit, result.baseline.run)
    outcomes = [name for name, values in columns.outcomes.items() if not np.isnan(values).all()]
    terms = [TERM_PREFIX + name for name in columns.terms]
    return visit.render(
        "compare.html",
        result=result,
        candidate=candidate,
        counts={name: len(own) for name, own in lists.items()},
        shown=shown,
        tasks=tasks,
        has_more=start + _LISTED < len(lists.get(shown, ())),
        prompts=read_prompt_starts(visit.store, [task.baseline_episodes[0] for task in tasks]),
        metrics=list(
            dict.fromkeys([*candidate.metrics, *candidate.other_metrics, *outcomes, *terms])
        ),
        columns=sliceable(visit.store, [columns]),
    )


def pair_page(visit: Visit) -> Response:
    result, candidate = _comparison(visit)
    if not (task := next((one for one in candidate.tasks if one.task == visit.get("task")), None)):
        raise InputError("these runs do not both have a value for this task")
    typical = typical_pair(visit.store, candidate.run, candidate.measure, task)
    sides = []
    for name, side, ids, usual in zip(
        ("left", "right"),
        (result.baseline, candidate),
        (task.baseline_episodes, task.candidate_episodes),
        typical,
        strict=True,
    ):
        # By their tasks, so that the samples which errored are listed too.
        tasks = [row.task for row in read_page(visit.store, Selection.of_ids(ids), Page(len(ids)))]
        wanted = Selection(
            [run.run_id for run in side.runs], tasks=tasks, without_trainer_eval=True
        )
        samples = read_page(visit.store, wanted, Page(10_000))
        asked = visit.integer(name)
        chosen = asked if any(row.episode_id == asked for row in samples) else usual
        [(_, episode)] = read_episodes(visit.store, Selection.of_ids([chosen]))
        sides.append((name, side, samples, chosen, episode, list(split(episode))))
    listed = list(_task_lists(visit, candidate).get(visit.get("show") or "", candidate.tasks))
    place = listed.index(task) if task in listed else -2
    neighbours = [
        listed[at].task if 0 <= at < len(listed) else None for at in (place - 1, place + 1)
    ]
    return visit.render("pair.html", result=result, task=task, sides=sides, neighbours=neighbours)


def _comparison(visit: Visit) -> tuple[Comparison, Candidate]:
    """The runs are given oldest first when they were ticked in the list."""
    if not visit.runs:
        raise InputError("tick two or more runs in the list of runs, to compare them")
    runs = sorted(visit.runs, key=lambda run: run.created_at) if visit.get("ticked") else visit.runs
    metric, by, is_across = (
        visit.get("metric") or REWARD,
        visit.get("by"),
        bool(visit.get("across")),
    )
    names = list(dict.fromkeys(run.label if is_across else run.run_id for run in runs))
    env = runs[0].env if is_across else None
    result = visit.remember(
        ("compare", *names, metric, by, is_across),
        [] if is_across else runs,
        lambda: compare(
            *names, metric=metric, by=by, across_runs=is_across, env=env, home=visit.site.home.path
        ),
    )
    last = len(result.candidates) - 1
    return result, result.candidates[min(visit.integer("candidate", last), last)]


def _task_lists(visit: Visit, candidate: Candidate) -> dict[str, Sequence[TaskDifference]]:
    wins, ties = candidate.deciding.wins, candidate.deciding.ties
    lists = {
        "lost": candidate.lost(),
        "won": candidate.gained(),
        "tied": candidate.tasks[wins : wins + ties],
    }
    if visit.get("slice") is None or not candidate.slices:
        return dict(lists)
    inside = candidate.slices[min(visit.integer("slice"), len(candidate.slices) - 1)].tasks
    return {name: [task for task in own if task.task in inside] for name, own in lists.items()}
