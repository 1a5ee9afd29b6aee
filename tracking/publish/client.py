"""Experiments and runs in MLflow. Only the publisher's process imports this module."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.entities import LifecycleStage, Metric, Param, Run, RunTag, ViewType
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from tracking.publish import local
from tracking.publish.client_traces import log_traces
from tracking.publish.messages import REVISION_TAG, RUN_TAG, Destination, Publication, Published


class Experiment:
    """Our experiment, made if need be."""

    def __init__(self, destination: Destination) -> None:
        home, remote = Path(destination["home"]), destination["tracking_uri"]
        # Processes that create the database or a run together would collide.
        self._lock = FileLock(home / "mlflow.lock")
        if remote:
            self._client = MlflowClient(remote)
        else:
            with self._lock, local.opening_database(home):
                self._client = MlflowClient(local.database_uri(home))
        is_server = (remote or "").startswith(("http", "databricks"))
        self.id = self._find_or_create(destination["experiment"], None if is_server else home)

    def experiment_id(self) -> str:
        return self.id

    def published(self) -> dict[str, Published]:
        """What is there, by our run id."""
        return {
            run.data.tags[RUN_TAG]: Published(
                mlflow_run_id=run.info.run_id,
                revision=run.data.tags.get(REVISION_TAG),
                is_deleted=run.info.lifecycle_stage == LifecycleStage.DELETED,
            )
            for run in self._search(f"tags.`{RUN_TAG}` != ''")
        }

    def publish(self, publication: Publication) -> str:
        """Bring one run up to date, and return its MLflow id. What is there already is left."""
        with self._lock:  # or two processes would each add the points that neither found there
            return self._update(self._find_or_create_run(publication), publication)

    def attach(self, mlflow_run_id: str, file: str, folder: str) -> None:
        self._client.log_artifact(mlflow_run_id, file, folder)

    def delete(self, run_id: str) -> None:
        """MLflow only hides a deleted run, so it is emptied first, and loses our tag."""
        with self._lock:
            for run in list(self._search(f"tags.`{RUN_TAG}` = '{run_id}'")):
                its_id = run.info.run_id
                if run.info.lifecycle_stage == LifecycleStage.DELETED:  # which takes no changes
                    self._client.restore_run(its_id)
                log_traces(self._client.tracking_uri, self.id, its_id, 0, [])
                with suppress(Exception):  # not every artifact store lets us delete
                    self._artifacts(run).delete_artifacts()
                self._client.delete_tag(its_id, RUN_TAG)
                self._client.delete_run(its_id)

    def _artifacts(self, run: Run) -> ArtifactRepository:
        return get_artifact_repository(run.info.artifact_uri, self._client.tracking_uri)

    def _update(self, run: Run, publication: Publication) -> str:
        run_id: str = run.info.run_id
        is_deleted = run.info.lifecycle_stage == LifecycleStage.DELETED
        if is_deleted or run.data.tags.get(REVISION_TAG) == publication["revision"]:
            return run_id
        params, tags = publication["params"], publication["tags"]
        self._client.log_batch(
            run_id,
            metrics=list(self._new_metrics(run, publication)),
            params=[Param(key, params[key]) for key in params if key not in run.data.params],
            tags=[RunTag(key, value) for key, value in tags.items()],
            synchronous=True,
        )
        self._client.log_artifacts(run_id, publication["artifacts"])
        if publication["traces"]:
            uri, start_ms = self._client.tracking_uri, publication["start_ms"]
            log_traces(uri, self.id, run_id, start_ms, publication["traces"])
        if publication["end_ms"] is not None:
            self._client.set_terminated(run_id, publication["status"], publication["end_ms"])
        self._client.set_tag(run_id, REVISION_TAG, publication["revision"], synchronous=True)
        return run_id

    def _new_metrics(self, run: Run, publication: Publication) -> Iterator[Metric]:
        """MLflow would keep a value that is sent again as a second point."""
        stamp = int(time.time() * 1000)
        known: dict[str, dict[int, float]] = {}
        for key, value, step in publication["metrics"]:
            if key not in known:
                is_there = key in run.data.metrics
                history = self._client.get_metric_history(run.info.run_id, key) if is_there else []
                known[key] = {m.step: m.value for m in sorted(history, key=lambda m: m.timestamp)}
            if known[key].get(step) != value:
                yield Metric(key, value, stamp, step)

    def _find_or_create(self, name: str, home: Path | None) -> str:
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            # Left to itself, MLflow puts artifacts under whatever the working directory is.
            root = local.artifact_root(home).as_uri() if home else None
            tags = {"mlflow.experimentKind": "custom_model_development"}
            try:
                created: str = self._client.create_experiment(
                    name, root, tags | ({local.ROOT_TAG: root} if root else {})
                )
                return created
            except MlflowException:  # another process may have been quicker
                experiment = self._client.get_experiment_by_name(name)
                if experiment is None:
                    raise
        if experiment.lifecycle_stage == LifecycleStage.DELETED:
            # A deleted experiment keeps its name, so no new one could take it.
            self._client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)

    def _find_or_create_run(self, publication: Publication) -> Run:
        run_id = publication["run_id"]
        return next(self._search(f"tags.`{RUN_TAG}` = '{run_id}'"), None) or (
            self._client.create_run(
                self.id, publication["start_ms"], {RUN_TAG: run_id}, publication["name"]
            )
        )

    def _search(self, condition: str) -> Iterator[Run]:
        token = None
        while True:
            page = self._client.search_runs([self.id], condition, ViewType.ALL, page_token=token)
            yield from page
            if not (token := page.token):
                return
