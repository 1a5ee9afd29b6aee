"""Experiments and runs in MLflow. Only the publisher's process imports this module."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from mlflow import MlflowClient, MlflowException
from mlflow.entities import LifecycleStage, Metric, Param, Run, RunTag, ViewType

from rollbook.publish import client_artifacts, local
from rollbook.publish.client_metrics import new_points
from rollbook.publish.client_traces import log_traces
from rollbook.publish.database import open_database
from rollbook.publish.messages import REVISION_TAG, RUN_TAG, Destination, Publication, Published
from rollbook.publish.notes import DESCRIPTION_TAG, add_notes, update_description
from rollbook.publish.watchdog import Watchdog

_PARENT_TAG = "mlflow.parentRunId"
_REPLACED_TAG = "rollbook.replaced_run_id"


def is_server(uri: str | None) -> bool:
    return (uri or "").startswith(("http", "databricks"))


class Experiment:
    """Our experiment, made if need be."""

    def __init__(self, destination: Destination, watchdog: Watchdog) -> None:
        home, remote = Path(destination["home"]), destination["tracking_uri"]
        # Processes that create the database or a run together would collide.
        self._lock = partial(watchdog.holding, home / "mlflow.lock")
        if remote and is_server(remote):
            self._client = MlflowClient(remote)
        else:
            with self._lock():
                self._client = open_database(remote or local.database_uri(home), home)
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

        MLflow cannot take back a metric or a parameter, so a run with a wrong one is replaced.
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
                name = found[0].info.run_name if found else publication["name"]
                run = self._client.create_run(self.id, publication["start_ms"], tags, name)
                points = new_points(self._client, run, publication)
            for outdated in (other for other in found if other is not run):
                self._replace(outdated, run, publication)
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

    def delete(self, run_id: str) -> list[str]:
        """Also empty the runs that it replaced. Returns the URIs of artifacts that had to stay."""
        with self._lock():
            found = self._runs_of(run_id)
            runs = [*self._search(f"tags.`{_REPLACED_TAG}` = '{run_id}'"), *found]
            left = [run for run in runs if not client_artifacts.delete_all(self._client, run)]
            for run in found:
                if _is_deleted(run):  # in which state it takes no changes
                    self._client.restore_run(run.info.run_id)
                self._remove(run)
            return [run.info.artifact_uri for run in left]

    def _replace(self, old: Run, new: Run, publication: Publication) -> None:
        """Move the children, and users' notes and tags. Files that users added stay behind."""
        old_id, new_id = old.info.run_id, new.info.run_id
        for child in list(self._search(f"tags.`{_PARENT_TAG}` = '{old_id}'")):
            if not _is_deleted(child):
                self._client.set_tag(child.info.run_id, _PARENT_TAG, new_id, synchronous=True)
        had, has = self._tags(old_id), self._tags(new_id)
        tags = {key: value for key, value in had.items() if not key.startswith("rollbook.")} | has
        tags[DESCRIPTION_TAG] = add_notes(
            has.get(DESCRIPTION_TAG, ""), had.get(DESCRIPTION_TAG, "")
        )
        self._client.log_batch(new_id, tags=_as_entities(tags), synchronous=True)
        client_artifacts.delete_matching(self._client, old, publication["generated"])
        self._client.set_tag(old_id, _REPLACED_TAG, publication["run_id"], synchronous=True)
        self._remove(old)

    def _remove(self, run: Run) -> None:
        """MLflow only hides a deleted run, so it first loses its traces and our tag."""
        log_traces(self._client.tracking_uri, self.id, run.info.run_id, 0, [])
        self._client.delete_tag(run.info.run_id, RUN_TAG)
        self._client.delete_run(run.info.run_id)

    def _tags(self, mlflow_run_id: str) -> dict[str, str]:
        """Read anew just before a write, since a user may be editing them."""
        return dict(self._client.get_run(mlflow_run_id).data.tags)

    def _update(self, run: Run, points: list[Metric], publication: Publication) -> None:
        run_id, params, tags = run.info.run_id, publication["params"], dict(publication["tags"])
        generated = tags.pop(DESCRIPTION_TAG, None)
        self._client.log_batch(
            run_id,
            metrics=points,
            params=[Param(key, params[key]) for key in params if key not in run.data.params],
            tags=_as_entities(tags),
            synchronous=True,
        )
        if generated:
            description = update_description(self._tags(run_id).get(DESCRIPTION_TAG, ""), generated)
            self._client.set_tag(run_id, DESCRIPTION_TAG, description, synchronous=True)
        self._client.log_artifacts(run_id, publication["artifacts"])
        if run.data.params:  # it has been published before
            folder = Path(publication["artifacts"])
            client_artifacts.delete_matching(self._client, run, publication["generated"], folder)
        if publication["traces"]:
            uri, start_ms = self._client.tracking_uri, publication["start_ms"]
            log_traces(uri, self.id, run_id, start_ms, publication["traces"])
        if publication["end_ms"] is not None:
            self._client.set_terminated(run_id, publication["status"], publication["end_ms"])
        elif run.info.status != publication["status"]:
            self._client.update_run(run_id, publication["status"])
        self._client.set_tag(run_id, REVISION_TAG, publication["revision"], synchronous=True)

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


def _as_entities(tags: dict[str, str]) -> list[RunTag]:
    return [RunTag(key, value) for key, value in tags.items()]


def _is_deleted(run: Run) -> bool:
    return bool(run.info.lifecycle_stage == LifecycleStage.DELETED)
