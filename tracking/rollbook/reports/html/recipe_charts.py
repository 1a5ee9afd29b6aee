"""The charts of a comparison across runs."""

import math
from collections.abc import Sequence
from functools import partial

from rollbook.analysis.comparison.candidates import ComparedRun
from rollbook.records.run import TRAINING
from rollbook.reports.figures import recipes
from rollbook.reports.figures.charts import Row
from rollbook.reports.html.page import Chart, chart
from rollbook.store.database import Store
from rollbook.store.deletion import CHECKPOINT_PREFIX
from rollbook.store.runs import find_run, read_metrics, with_checkpoints

_REWARD = "mean_total_reward"


def recipe_charts(
    store: Store, sides: Sequence[ComparedRun], metric: str, keys: Sequence[str]
) -> list[Chart | None]:
    rows = [Row(side.name, side.estimate, key) for side, key in zip(sides, keys, strict=True)]
    means = chart(
        "Each label's runs",
        "A ring for each run. The line is the 95% interval of the mean, over runs and tasks.",
        partial(recipes.run_means, rows, [side.run_estimates for side in sides], metric),
    )
    panels: dict[str, dict[str, list[dict[int, float]]]] = {}
    for side in sides:
        for title, curves in _curves(store, side).items():
            panels.setdefault(title, {each.name: [] for each in sides})[side.name] = curves
    if not panels:
        return [means]
    caption = "The mean over each label's runs. The band is from the lowest run to the highest."
    return [means, chart("Training curves", caption, partial(recipes.curve_bands, panels))]


def _curves(store: Store, side: ComparedRun) -> dict[str, list[dict[int, float]]]:
    found: dict[str, list[dict[int, float]]] = {}
    for parent_id in dict.fromkeys(run.parent_run_id for run in side.runs if run.parent_run_id):
        parent = find_run(store, parent_id)
        if parent.kind == TRAINING:
            logged = _by_name(store, parent_id)
            own = {
                "training reward": [logged.get("reward") or logged.get(_REWARD)],
                "checkpoint reward": [logged.get(CHECKPOINT_PREFIX + _REWARD)],
            }
        else:
            own = {"checkpoint reward": [*_series_curves(store, parent_id)]}
        for title, curves in own.items():
            if drawn := [curve for curve in curves if curve and len(curve) > 1]:
                found.setdefault(title, []).extend(drawn)
    return found


def _series_curves(store: Store, series_id: str) -> list[dict[int, float]]:
    """A series does not say which seed a checkpoint is of. The band needs only each step's
    values."""
    curves: list[dict[int, float]] = []
    for run in with_checkpoints(store, find_run(store, series_id))[1:]:
        value = _by_name(store, run.run_id).get(_REWARD, {}).get(-1)
        if run.status == "finished" and run.checkpoint_step is not None and value is not None:
            if not (free := [curve for curve in curves if run.checkpoint_step not in curve]):
                curves += (free := [{}])
            free[0][run.checkpoint_step] = value
    return curves


def _by_name(store: Store, run_id: str) -> dict[str, dict[int, float]]:
    """A value of the whole run is at step -1, and is kept only where there are no others."""
    stepped: dict[str, dict[int, float]] = {}
    whole = {}
    for name, value, step in read_metrics(store, run_id):
        if value is not None and math.isfinite(value):
            if step is None:
                whole[name] = {-1: value}
            else:
                stepped.setdefault(name, {})[step] = value
    return whole | stepped
