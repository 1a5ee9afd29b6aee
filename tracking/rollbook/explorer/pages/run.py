"""One run: its summary, curves, slices, findings and patterns."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from starlette.responses import Response

from rollbook.analysis.estimates import Estimate, is_binary
from rollbook.analysis.summary import SCORED_SUCCESS, SUCCESS_RATE, UNSCORED_COUNT, summarize
from rollbook.api.runs import summary_metrics
from rollbook.errors import InputError
from rollbook.explorer import charts, results
from rollbook.explorer.charts import Curve, Point
from rollbook.explorer.visit import Visit, url
from rollbook.records.annotation import PREFIX
from rollbook.records.frame import Frame, numbered
from rollbook.records.run import TRAINING, Run
from rollbook.reports.terminal import slices_cells
from rollbook.results.slices import sliceable, summarize_slices
from rollbook.store.runs import find_run, list_checkpoints, read_metrics
from rollbook.text import number

Link = Callable[..., str]
_MOST_CURVES = 8
_LOGGED = ("reward", "loss", "kl", "entropy", "grad_norm", "completions/mean_length")


def run_page(visit: Visit) -> Response:
    [run], store = visit.runs, visit.store
    columns = results.columns(visit, run)
    summary = visit.remember("summary", [run], lambda: summarize(columns, run.env_traits))
    link = partial(url, "/episodes", run=run.run_id, trained=1 if run.kind == TRAINING else None)
    checkpoints = [(one, summary_metrics(store, one)) for one in list_checkpoints(store, run)]
    by, slices, problem = visit.get("by"), [], None
    try:
        slices = summarize_slices(store, run, columns, by) if by else []
    except InputError as error:
        problem = str(error).removeprefix("--by")
    return visit.render(
        "run.html",
        is_live=run.status == "running" or bool(checkpoints),
        run=run,
        parent=find_run(store, run.parent_run_id) if run.parent_run_id else None,
        summary=summary,
        link=link,
        metric_links=dict(_metric_links(columns, link)),
        bars=charts.histogram(
            columns.reward, columns.success, lambda low, high: link(**{"from": low, "below": high})
        ),
        curves=[
            *_rollout_curves(columns, link),
            *_checkpoint_curves(checkpoints),
            *_logged_curves(visit, run, columns, link),
        ],
        has_steps=not np.isnan(columns.train_step).all(),
        checkpoints=checkpoints,
        columns=sliceable(store, [columns]),
        slices=slices,
        slice_table=slices_cells(slices) if slices else None,
        problem=problem,
    )


def findings(visit: Visit) -> Response:
    """A part of the run's page that is fetched afterwards, since it takes seconds for a large
    run."""
    [run] = visit.runs
    audit, scan = results.audit(visit, run), results.scan(visit, run)
    link = partial(url, "/episodes", run=[one.run_id for one in audit.runs])
    return visit.render("findings.html", audit=audit, scan=scan, link=link)


def _metric_links(columns: Frame, link: Link) -> Iterator[tuple[str, str]]:
    """A rate opens the episodes that it counts. Any other metric opens them all."""
    yield from ((name, link(result="succeeded")) for name in (SUCCESS_RATE, SCORED_SUCCESS))
    yield UNSCORED_COUNT, link(result="unscored")
    for name in columns.flags:
        if name in columns.annotations:
            yield name, link(annotation=name.removeprefix(PREFIX))
        else:
            yield f"{name}_rate", link(outcome=f"{name}=1")


def _rollout_curves(columns: Frame, link: Link) -> Iterator[Curve]:
    if len(np.unique(columns.train_step[~np.isnan(columns.train_step)])) < 2:
        return
    tasks = numbered(columns.tasks)[1]
    series = {"reward": columns.reward, "success": columns.success}
    if columns.unscored.any():
        series["unscored"] = columns.unscored.astype(np.float64)
    series |= {name: columns.outcomes[name] for name in sorted(columns.annotations)}
    series |= {
        f"term/{name}": sums for name, sums in columns.terms.items() if len(columns.terms) > 1
    }
    known = [
        (name, values)
        for name, values in (series | columns.outcomes).items()
        if not np.isnan(values).all()
    ]
    for name, values in known[:_MOST_CURVES]:
        points = charts.by_step(columns.train_step, values, tasks, lambda steps: link(step=steps))
        yield Curve(name, points, is_binary(values))


def _checkpoint_curves(checkpoints: list[tuple[Run, dict[str, float | None]]]) -> Iterator[Curve]:
    for title, name in (("reward", "mean_total_reward"), ("success", "success_rate")):
        points = [
            Point(
                run.checkpoint_step or 0,
                Estimate(metrics.get(name)),
                url("/episodes", run=run.run_id),
                f"{run.name}: {number(metrics.get(name))}",
            )
            for run, metrics in checkpoints
        ]
        if len((curve := Curve(f"checkpoints' {title}", points, title == "success")).points) > 1:
            yield curve


def _logged_curves(visit: Visit, run: Run, columns: Frame, link: Link) -> Iterator[Curve]:
    """What the trainer logged. A point opens the rollouts of its steps."""
    logged: dict[str, list[tuple[int, float]]] = {}
    for name, value, step in read_metrics(visit.store, run.run_id):
        if step is not None and value is not None and math.isfinite(value):
            logged.setdefault(name, []).append((step, value))
    usual = _LOGGED[bool(len(columns.ids)) :]
    for name in (
        usual if run.kind == TRAINING else list(logged)[:_MOST_CURVES] * (run.kind == "log")
    ):
        if len(logged.get(name, ())) > 1:
            steps, values = np.array(logged[name]).T
            points = charts.by_step(
                steps, values, np.zeros(len(steps), np.int64), lambda own: link(step=own)
            )
            yield Curve(
                name, [point._replace(title=point.title.rpartition(", ")[0]) for point in points]
            )
