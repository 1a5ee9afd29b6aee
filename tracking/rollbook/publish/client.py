"""Applying publications to the runs of an MLflow experiment."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from posixpath import dirname
from typing import Any, cast
from urllib.parse import urlsplit

from mlflow import MlflowClient, MlflowException
from mlflow.entities import LifecycleStage, Metric, Param, Run, RunTag, ViewType

from rollbook.publish import internals, links, local
from rollbook.publish.client_models import log_dataset, log_model, model_ids
from rollbook.publish.client_traces import set_traces
from rollbook.publish.database import open_database
from rollbook.publish.messages import INCOMPLETE, OWN_TAGS, Destination, Publication, Published
from rollbook.publish.notes import DESCRIPTION_TAG, add_notes, update_description
from rollbook.publish.refusals import RetryingClient, if_supported, with_retry
from rollbook.publish.watchdog import Watchdog
from rollbook.records.run import ROLLOUT_KINDS, TRAINING

_RUN_TAG = "rollbook.run_id"
_REVISION_TAG = "rollbook.revision"
_PARENT_TAG = "mlflow.parentRunId"
_REPLACED_TAG = "rollbook.replaced_run_id"


def is_server(uri: str | None) -> bool:
    return bool(uri) and urlsplit(uri or "").scheme.partition("+")[0] not in local.DATABASES


class Experiment:
    """Rollbook's experiment, created if it is missing."""

    def __init__(self, destination: Destination, watchdog: Watchdog) -> None:
        home, remote = Path(destination["home"]), destination["tracking_uri"]
        # Processes that create the database or a run together would collide.
        self._lock = partial(watchdog.holding, home / "mlflow.lock")
        if remote and is_server(remote):
            client = MlflowClient(remote)
        else:
            with self._lock():
                client = open_database(remote or local.database_uri(home), home)
        self._client = cast(MlflowClient, RetryingClient(client, watchdog))
        self._retrying = partial(with_retry, watchdog)
        # Others may share any database but a SQLite file, and cannot reach this home's artifacts.
        root = home if not remote or local.sqlite_file(remote) else None
        if given := destination["experiment_id"]:
            experiment = self._client.get_experiment(given)
        else:
            experiment = self._find_or_create(destination["experiment"], root)
        self.id = str(experiment.experiment_id)
        if links.VIEW_TAG not in experiment.tags:
            with suppress(MlflowException):  # a user who may only read can still get the link
                self._client.set_experiment_tag(self.id, links.VIEW_TAG, links.saved_view())

    def experiment_id(self) -> str:
        return self.id

    def published(self) -> dict[str, Published]:
        """Every run in the experiment, by its Rollbook id."""
        return {
            run.data.tags[_RUN_TAG]: Published(
                mlflow_run_id=run.info.run_id,
                revision=run.data.tags.get(_REVISION_TAG),
                is_deleted=_is_deleted(run),
            )
            for run in self._search(f"tags.`{_RUN_TAG}` != ''")
        }

    def publish(self, publication: Publication) -> str:
        """Bring one run up to date, and return its MLflow id.

        MLflow cannot remove a metric or change a parameter, so a run with a wrong one is replaced.
        """
        with self._lock():  # or two processes would both add the same missing points
            found, revision = self._runs_of(publication["run_id"]), publication["revision"]
            for known in found:
                is_current = known.data.tags.get(_REVISION_TAG) == revision != INCOMPLETE
                if is_current or _is_deleted(known):
                    return str(known.info.run_id)
            changes = [(run, self._new_points(run, publication)) for run in found]
            run, points = next((c for c in changes if c[1] is not None), (None, None))
            if run is None:
                tags = {_RUN_TAG: publication["run_id"]}
                tags |= {k: v for k, v in publication["tags"].items() if k == "mlflow.user"}
                # A name that was given in MLflow stays, unless the run was renamed here.
                label = publication["params"]["label"]
                is_same = found and found[0].data.params.get("label", label) == label
                name = found[0].info.run_name if is_same else publication["name"]
                run = self._client.create_run(self.id, publication["start_ms"], tags, name)
                points = self._new_points(run, publication)
            for outdated in (other for other in found if other is not run):
                self._replace(outdated, run, publication)
            self._update(run, points or [], publication)
            return str(run.info.run_id)

    def set_status(self, run_id: str, status: str) -> None:
        with self._lock():
            for run in self._runs_of(run_id):
                if not _is_deleted(run):
                    # So that `sync` corrects the status if this process dies.
                    self._set_tags(run, {_REVISION_TAG: INCOMPLETE})
                    self._client.update_run(run.info.run_id, status)

    def attach(self, mlflow_run_id: str, file: str, folder: str) -> None:
        self._client.log_artifact(mlflow_run_id, file, folder)

    def delete(self, run_id: str) -> list[str]:
        """Also empties the runs that it replaced. Returns the artifact URIs that remain."""
        with self._lock():
            found = self._runs_of(run_id)
            runs = [*self._search(f"tags.`{_REPLACED_TAG}` = '{run_id}'"), *found]
            remaining = [
                run.info.artifact_uri
                for run in runs
                if not internals.delete_artifacts(self._client, run, [""], lambda _: True)
            ]
            for run in found:
                if _is_deleted(run):  # MLflow refuses changes to a deleted run
                    self._client.restore_run(run.info.run_id)
                self._remove(run)
            return remaining

    def _new_points(self, run: Run, publication: Publication) -> list[Metric] | None:
        """The points that the run lacks, or None if it has an outdated point or parameter."""
        kind, status = publication["tags"]["rollbook.kind"], publication["status"]
        is_resumable = status == "KILLED" and kind in ROLLOUT_KINDS
        is_loop = kind == "log" and not publication["generated"]  # whose curves are all it has yet
        if is_resumable or (status == "RUNNING" and kind != TRAINING and not is_loop):
            return []  # the summary will change, so for now only the description shows it
        wanted = {(key, step): value for key, value, step in publication["metrics"]}
        withdrawn = {(key, step) for key, step in publication["withdrawn"]}
        existing = {}
        for key in run.data.metrics.keys() & {key for key, _ in (*wanted, *withdrawn)}:
            history = self._client.get_metric_history(run.info.run_id, key)
            for point in sorted(history, key=lambda point: point.timestamp):
                existing[key, point.step] = point.value
        is_wrong = bool(withdrawn & existing.keys()) or any(
            publication["params"].get(key, value) != value for key, value in run.data.params.items()
        )
        has_changed = any(wanted.get(point, value) != value for point, value in existing.items())
        # A training keeps its run while people watch it, and a repeated step gets a second point.
        if (is_wrong and status != "RUNNING") or (has_changed and kind != TRAINING):
            return None
        now_ms = int(time.time() * 1000)
        return [
            Metric(key, value, now_ms, step)
            for (key, step), value in wanted.items()
            if existing.get((key, step)) != value
        ]

    def _update(self, run: Run, points: list[Metric], publication: Publication) -> None:
        run_id, params, tags = run.info.run_id, publication["params"], dict(publication["tags"])
        current = self._read_tags(run)
        if generated := tags.get(DESCRIPTION_TAG):
            tags[DESCRIPTION_TAG] = update_description(current.get(DESCRIPTION_TAG, ""), generated)
        for removed in (_own_tags(current) & current.keys()) - tags.keys():
            self._client.delete_tag(run_id, removed)
        self._set_tags(run, tags)
        new_params = [Param(key, params[key]) for key in params if key not in run.data.params]
        if points and publication["status"] == "FINISHED" and "model" in publication:
            with if_supported():
                model_id = self._retrying(
                    log_model, self._client, self._client.get_run(run_id), publication["model"]
                )
                points = [Metric(p.key, p.value, p.timestamp, p.step, model_id) for p in points]
        if "dataset" in publication and not run.data.params:
            with if_supported():
                log_dataset(self._client, run, publication["dataset"])
        self._client.log_batch(run_id, metrics=points, params=new_params, synchronous=True)
        self._client.log_artifacts(run_id, publication["artifacts"])
        if run.data.params:  # it has been published before
            self._delete_generated(run, publication["generated"], Path(publication["artifacts"]))
        if publication["traces"]:
            with if_supported():
                self._retrying(set_traces, self._client, run, publication["traces"])
        if publication["end_ms"] is not None:
            self._client.set_terminated(run_id, publication["status"], publication["end_ms"])
        elif run.info.status != publication["status"]:
            self._client.update_run(run_id, publication["status"])
        self._set_tags(run, {_REVISION_TAG: publication["revision"]})

    def _replace(self, old: Run, new: Run, publication: Publication) -> None:
        """Move the children, and users' notes and tags. Files that users added stay behind."""
        for child in list(self._search(f"tags.`{_PARENT_TAG}` = '{old.info.run_id}'")):
            if not _is_deleted(child):
                self._set_tags(child, {_PARENT_TAG: new.info.run_id})
        old_tags, new_tags = self._read_tags(old), self._read_tags(new)
        moved = {key: value for key, value in old_tags.items() if not key.startswith("rollbook.")}
        moved = {key: moved[key] for key in moved.keys() - _own_tags(old_tags)}
        notes = add_notes(new_tags.get(DESCRIPTION_TAG, ""), old_tags.get(DESCRIPTION_TAG, ""))
        self._set_tags(new, moved | new_tags | {DESCRIPTION_TAG: notes})
        self._delete_generated(old, publication["generated"])
        self._set_tags(old, {_REPLACED_TAG: publication["run_id"]})
        self._remove(old)

    def _remove(self, run: Run) -> None:
        """MLflow only hides a deleted run, so it first loses its traces and our tag."""
        with if_supported():
            set_traces(self._client, run, [])
        for model_id in model_ids(self._client.get_run(run.info.run_id)):
            with suppress(MlflowException):  # it is gone already
                self._client.delete_logged_model(model_id)
        self._client.delete_tag(run.info.run_id, _RUN_TAG)
        self._client.delete_run(run.info.run_id)

    def _delete_generated(self, run: Run, patterns: list[str], keep: Path | None = None) -> None:
        """Delete the artifacts that match, except those that the folder `keep` has too."""

        def is_outdated(path: str) -> bool:
            is_generated = any(fnmatchcase(path, pattern) for pattern in patterns)
            return is_generated and not (keep and (keep / path).exists())

        internals.delete_artifacts(self._client, run, set(map(dirname, patterns)), is_outdated)

    def _read_tags(self, run: Run) -> dict[str, str]:
        """Read them again just before a write, since a user may be editing them."""
        return dict(self._client.get_run(run.info.run_id).data.tags)

    def _set_tags(self, run: Run, tags: dict[str, str]) -> None:
        entities = [RunTag(key, value) for key, value in tags.items()]
        self._client.log_batch(run.info.run_id, tags=entities, synchronous=True)

    def _find_or_create(self, name: str, home: Path | None) -> Any:
        experiment = self._client.get_experiment_by_name(name)
        if experiment is None:
            # By default MLflow puts artifacts under the working directory.
            root = local.artifact_root(home).as_uri() if home else None
            tags = {"mlflow.experimentKind": "custom_model_development"}
            try:
                tags |= {internals.ROOT_TAG: root} if root else {}
                return self._client.get_experiment(self._client.create_experiment(name, root, tags))
            except MlflowException:  # another process may have been quicker
                experiment = self._client.get_experiment_by_name(name)
                if experiment is None:
                    raise
        if experiment.lifecycle_stage == LifecycleStage.DELETED:
            # A deleted experiment keeps its name, so no new one could take it.
            self._client.restore_experiment(experiment.experiment_id)
        return experiment

    def _runs_of(self, run_id: str) -> list[Run]:
        """At most one, unless a replacement was interrupted."""
        return list(self._search(f"tags.`{_RUN_TAG}` = '{run_id}'"))

    def _search(self, condition: str) -> Iterator[Run]:
        token = None
        while True:
            page = self._client.search_runs([self.id], condition, ViewType.ALL, page_token=token)
            yield from page
            if not (token := page.token):
                return


def _own_tags(tags: dict[str, str]) -> set[str]:
    with suppress(ValueError):  # the list was too long, and is cut
        return {*json.loads(tags.get(OWN_TAGS, "[]")), OWN_TAGS, "rollbook.stopped_early"}
    return set()


def _is_deleted(run: Run) -> bool:
    return bool(run.info.lifecycle_stage == LifecycleStage.DELETED)
