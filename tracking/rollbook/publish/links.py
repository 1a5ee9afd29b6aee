"""Addresses of MLflow's pages, and the saved view that makes its table of runs useful."""

import json
import os
from urllib.parse import quote

VIEW_TAG = "mlflow.sharedViewState.rollbook"
_COLUMNS = ("mean_total_reward", "success_rate")
_CURVES = ("mean_total_reward", "success_rate", "checkpoint/mean_total_reward", "reward", "loss")


def experiment_page(experiment_id: str) -> str:
    query = "workflowType=machine_learning&viewStateShareKey=rollbook"
    return f"/#/experiments/{quote(experiment_id)}/runs?{query}{_workspace('&')}"


def run_page(mlflow_run_id: str) -> str:
    """MLflow finds the run's experiment itself."""
    return f"/#/runs/{quote(mlflow_run_id)}{_workspace('?')}"


def saved_view() -> str:
    """The format is that of the UI's "Share" button, and a browser test guards it."""
    section = {"uuid": "curves", "name": "Training curves", "display": True, "isReordered": True}
    charts = [
        {"uuid": f"curve-{index}", "type": "LINE", "metricSectionId": "curves", "metricKey": name}
        | {"selectedMetricKeys": [name], "xAxisKey": "step", "lineSmoothness": 0, "deleted": False}
        | {"runsCountToCompare": 10, "scaleType": "linear", "xAxisScaleType": "linear"}
        | {"isGenerated": False, "useGlobalLineChartConfig": False}
        for index, name in enumerate(_CURVES)
    ]
    columns = [f"metrics.`{name}`" for name in _COLUMNS] + ["params.`env`", "params.`policy`"]
    state: dict[str, object] = {
        "selectedColumns": columns,
        "compareRunSections": [section],
        "compareRunCharts": charts,
    }
    state |= {"isAccordionReordered": True}  # or the sections are sorted by name
    return json.dumps({"name": "Rollbook", "createdAt": 1, "state": json.dumps(state)})


def _workspace(separator: str) -> str:
    name = os.environ.get("MLFLOW_WORKSPACE")
    return f"{separator}workspace={quote(name)}" if name else ""
