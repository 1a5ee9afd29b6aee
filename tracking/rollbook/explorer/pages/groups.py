"""The rollouts of one group side by side, and one task over a training."""

from dataclasses import replace
from functools import partial

import numpy as np
from starlette.responses import Response

from rollbook.analysis.estimates import Estimate, is_binary, mean
from rollbook.errors import InputError
from rollbook.explorer import charts
from rollbook.explorer.charts import Curve, Point
from rollbook.explorer.filters import listing
from rollbook.explorer.pages.episodes import described
from rollbook.explorer.pages.transcript import split
from rollbook.explorer.visit import Visit, url
from rollbook.store.reader import read_episodes, read_frame, read_page
from rollbook.store.runs import find_run, list_checkpoints
from rollbook.store.selection import Page, Selection
from rollbook.text import number

_SIDE_BY_SIDE, _LISTED = 16, 200


def group_page(visit: Visit) -> Response:
    """A trainer's group or, without one, the samples of a task."""
    if not (visit.runs and (visit.get("group") or visit.get("task"))):
        raise InputError("a group needs its run, and its name or its task")
    columns = read_frame(visit.store, listing(visit).asked)
    centre, start = mean(columns.reward), visit.integer("page") * _SIDE_BY_SIDE
    best_first = np.argsort(-columns.reward, kind="stable")[start : start + _SIDE_BY_SIDE]
    shown = read_episodes(visit.store, Selection.of_ids(columns.ids[best_first].tolist()))
    has_own = bool(visit.get("group")) and not np.isnan(columns.advantage).all()
    advantages = columns.advantage if has_own else columns.reward - (centre or 0)
    rollouts = [
        (episode_id, episode, list(split(episode)), None if np.isnan(advantage) else advantage)
        for (episode_id, episode), advantage in zip(
            shown, advantages[best_first].tolist(), strict=True
        )
    ]
    openings = [
        [b for call, _ in parts[0].entries[:1] if call for b in call.inputs]
        for _, _, parts, _ in rollouts
    ]
    return visit.render(
        "group.html",
        rollouts=rollouts,
        total=len(columns.ids),
        centre=centre,
        has_own=has_own,
        has_more=start + _SIDE_BY_SIDE < len(columns.ids),
        is_shared=bool(openings and openings[0]) and all(own == openings[0] for own in openings),
    )


def task_page(visit: Visit) -> Response:
    if not (visit.runs and (task := visit.get("task"))):
        raise InputError("a task's history needs its run and its id")
    store, run = visit.store, visit.runs[0]
    run = find_run(store, run.parent_run_id) if run.parent_run_id else run
    checkpoints = list_checkpoints(store, run)
    wanted = Selection([one.run_id for one in (run, *checkpoints)], tasks=[task])
    link = partial(url, "/group", task=task)

    own = read_frame(store, replace(wanted, run_ids=[run.run_id]))
    at_steps = partial(charts.by_step, own.train_step, tasks=np.zeros(len(own.ids), np.int64))
    curves = [
        Curve(
            name,
            at_steps(values, link=lambda steps: link(run=run.run_id, step=steps)),
            is_binary(values),
        )
        for name, values in (("reward", own.reward), ("success", own.success))
    ]
    evaluated = []
    for one in checkpoints:
        value = mean(read_frame(store, replace(wanted, run_ids=[one.run_id])).reward)
        title = f"{one.name}: {number(value)}"
        evaluated.append(
            Point(one.checkpoint_step or 0, Estimate(value), link(run=one.run_id), title)
        )
    rows = read_page(store, wanted, Page(_LISTED + 1))
    return visit.render(
        "task.html",
        is_live=run.status == "running",
        run=run,
        task=task,
        curves=[
            curve for curve in (*curves, Curve("checkpoints' reward", evaluated)) if curve.points
        ],
        rows=described(visit, rows[:_LISTED]),
        has_more=len(rows) > _LISTED,
        everything=url("/episodes", run=wanted.run_ids, task=task),
        steps={one.run_id: one.checkpoint_step for one in checkpoints},
    )
