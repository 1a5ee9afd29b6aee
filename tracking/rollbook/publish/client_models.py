"""A checkpoint as a logged model, which MLflow's registry can take, and a dataset as an input."""

import json
import tempfile
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelOutput, Run

from rollbook.publish.messages import DatasetRecord, ModelRecord


def log_model(client: MlflowClient, run: Run, model: ModelRecord) -> str:
    """Returns its id. The weights stay where they are, and its tag `rollbook.path` says where."""
    if known := model_ids(run):
        return known[0]
    # As `mlflow.create_external_model`, which takes a second to import all of MLflow's flavors.
    tags = model["tags"] | {"mlflow.model.isExternal": "true"}
    made = client.create_logged_model(run.info.experiment_id, model["name"], run.info.run_id, tags)
    with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
        described = {"model_id": made.model_id, "flavors": {}, "metadata": tags}
        Path(folder, "MLmodel").write_text(json.dumps(described))  # JSON is YAML
        client.log_model_artifacts(made.model_id, folder)
    client.finalize_logged_model(made.model_id, "READY")
    client.log_outputs(run.info.run_id, [LoggedModelOutput(made.model_id, model["step"])])
    return str(made.model_id)


def model_ids(run: Run) -> list[str]:
    return [output.model_id for output in run.outputs.model_outputs] if run.outputs else []


def log_dataset(client: MlflowClient, run: Run, record: DatasetRecord) -> None:
    source = json.dumps({"uri": record["name"]})
    dataset = Dataset(record["name"], record["digest"], "local", source)
    context = [InputTag("mlflow.data.context", record["context"])]
    client.log_inputs(run.info.run_id, [DatasetInput(dataset, context)])
