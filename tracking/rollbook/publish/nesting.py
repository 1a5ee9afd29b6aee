"""Putting a run under the MLflow run that the user has active."""

import sys
from dataclasses import replace

from rollbook.errors import InputError
from rollbook.records.run import Run
from rollbook.settings import Home

PARENT = "mlflow_parent_run_id"
"""A key of a run's provenance."""


def nest(run: Run, home: Home) -> Home:
    """Note the parent in the run, and return a home that publishes where the parent is."""
    mlflow = sys.modules.get("mlflow")  # a program that has not imported it has no active run
    if not (mlflow and (active := mlflow.active_run())):
        raise InputError(
            "nested=True needs an active MLflow run: call it within mlflow.start_run()"
        )
    run.provenance[PARENT] = active.info.run_id
    return replace(
        home, tracking_uri=mlflow.get_tracking_uri(), experiment_id=active.info.experiment_id
    )
