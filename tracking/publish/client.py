"""Experiments and runs in MLflow. Only the publisher's process imports this module."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from mlflow import MlflowClient, MlflowException
from mlflow.entities import LifecycleStage, Metric, Param, Run, RunTag, ViewType
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from tracking.publish import local
from tracking.publish.client_metrics import new_points
from tracking.publish.client_traces import log_traces
from tracking.publish.messages import REVISION_TAG, RUN_TAG, Destination, Publication, Published
from tracking.publish.watchdog import Watchdog

_PARENT_TAG = "mlflow.parentRunId"


def is_server(uri: str | None) -> bool:
    return (uri or "").startswith(("http", "databricks"))


class Experiment:
    """Our experiment, made if need be."""

    def __init__(self, destination: Destination, watchdog: Watchdog) -> None:
        home, remote = Path(destination["home"]), destination["tracking_uri"]
        # Processes that create the database or a run together would collide.
        self._lock = partial(watchdog.holding, home / "mlflow.lock")
        if remote:
            self._client = MlflowClient(remote)
        else:
            with self._lock(), local.opening_database(home):
                self._client = MlflowClient(local.database_uri(home))
        root = None if is_server(remote) else home
        self.id = self._find_or_create(destination["experiment"], root)

    def experiment_id(self) -> str:
        return self.id

    def published(self) -> dict[str, Published]:
        """What is there, by our run id."""
        return {
            run.data.tags[RUN_TAG]: Published(
                mlflow_run_id=run.info.run_id,
                revision=run.data.tags.get(REVISION_TAG),
                is_deleted=_is_deleted(run),
            )
            for run in self._search(f"tags.`{RUN_TAG}` != ''")
        }

    def publish(self, publication: Publication) -> str:
        """Bring one run up to date, and return its MLflow id.

        MLflow cannot take a metric back, so a run with one that no longer holds is replaced.
        """
        with self._lock():  # or two processes would each add the points that neither found there
            found = self._runs_of(publication["run_id"])
            for known in found:
                is_current = known.data.tags.get(REVISION_TAG) == publication["revision"]
                if is_current or _is_deleted(known):
                    return str(known.info.run_id)
            changes = [(run, new_points(self._client, run, publication)) for run in found]
            run, points = next((c for c in changes if c[1] is not None), (None, None))
            if run is None:
                tags = {RUN_TAG: publication["run_id"]}
                run = self._client.create_run(
                    self.id, publication["start_ms"], tags, publication["name"]
                )
                points = new_points(self._client, run, publication)
            for outdated in (other for other in found if other is not run):
                for child in list(self._search(f"tags.`{_PARENT_TAG}` = '{outdated.info.run_id}'")):
                    if not _is_deleted(child):
                        self._client.set_tag(child.info.run_id, _PARENT_TAG, run.info.run_id)
                self._remove(outdated)
            self._update(run, points or [], publication)
            return str(run.info.run_id)

    def reopen(self, run_id: str) -> None:
        with self._lock():
            for run in self._runs_of(run_id):
                if not _is_deleted(run):
                    # Without its revision, `sync` mends the status if this process dies.
                    self._client.set_tag(run.info.run_id, REVISION_TAG, "", synchronous=True)
                    self._client.update_run(run.info.run_id, "RUNNING")

    def attach(self, mlflow_run_id: str, file: str, folder: str) -> None:
        self._client.log_artifact(mlflow_run_id, file, folder)

    def delete(self, run_id: str) -> None:
        with self._lock():
            for run in self._runs_of(run_id):
                if _is_deleted(run):  # in which state it takes no changes
                    self._client.restore_run(run.info.run_id)
                with suppress(Exception):  # not every artifact store lets us delete
                    self._artifacts(run).delete_artifacts()  # type: ignore[no-untyped-call]
                self._remove(run)

    def _remove(self, run: Run) -> None:
        """MLflow only hides a deleted run, so it first loses its traces and our tag."""
        log_traces(self._client.tracking_uri, self.id, run.info.run_id, 0, [])
        self._client.delete_tag(run.info.run_id, RUN_TAG)
        self._client.delete_run(run.info.run_id)

    def _artifacts(self, run: Run) -> ArtifactRepository:
        return get_artifact_repository(run.info.artifact_uri, self._client.tracking_uri)

    def _update(self, run: Run, points: list[Metric], publication: Publication) -> None:
        run_id, params, tags = run.info.run_id, publication["params"], publication["tags"]
        self._client.log_batch(
            run_id,
            metrics=points,
            params=[Param(key, params[key]) for key in params if key not in run.data.params],
            tags=[RunTag(key, value) for key, value in tags.items()],
            synchronous=True,
        )
        self._client.log_artifacts(run_id, publication["artifacts"])
        if run.data.params:  # it has been published before
            self._drop_old_episode_files(run, Path(publication["artifacts"]))
        if publication["traces"]:
            uri, start_ms = self._client.tracking_uri, publication["start_ms"]
            log_traces(uri, self.id, run_id, start_ms, publication["traces"])
        if publication["end_ms"] is not None:
            self._client.set_terminated(run_id, publication["status"], publication["end_ms"])
        elif run.info.status != publication["status"]:
            self._client.update_run(run_id, publication["status"])
        self._client.set_tag(run_id, REVISION_TAG, publication["revision"], synchronous=True)

    def _drop_old_episode_files(self, run: Run, folder: Path) -> None:
        if (folder / "traces").is_dir():
            with suppress(Exception):  # not every artifact store lets us delete
                artifacts = self._artifacts(run)
                for file in artifacts.list_artifacts("traces"):
                    if (
                        file.path.startswith("traces/episode-")
                        and not (folder / file.path).exists()
                    ):
                        artifacts.delete_artifacts(file.path)  # type: ignore[no-untyped-call]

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

    def _runs_of(self, run_id: str) -> list[Run]:
        """At most one, unless replacing it was cut short."""
        return list(self._search(f"tags.`{RUN_TAG}` = '{run_id}'"))

    def _search(self, condition: str) -> Iterator[Run]:
        token = None
        while True:
            page = self._client.search_runs([self.id], condition, ViewType.ALL, page_token=token)
            yield from page
            if not (token := page.token):
                return


def _is_deleted(run: Run) -> bool:
    return bool(run.info.lifecycle_stage == LifecycleStage.DELETED)
