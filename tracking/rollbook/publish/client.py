"""Applying publications to the runs of an MLflow experiment, in the publisher's subprocess."""

import hashlib
import json
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import groupby, takewhile
from pathlib import Path
from posixpath import dirname
from typing import Any, cast

from mlflow import MlflowClient, MlflowException
from mlflow.entities import (
    Dataset,
    DatasetInput,
    InputTag,
    LifecycleStage,
    LoggedModelOutput,
    Metric,
    Param,
    Run,
    RunTag,
    ViewType,
)

from rollbook.publish import internals, local
from rollbook.publish.database import ROOT_TAG, open_database
from rollbook.publish.protocol import (
    DESCRIPTION_TAG,
    LABEL_TAG,
    MAX_TAG,
    OWN_TAGS,
    PARENT_TAG,
    PART_LIST,
    Artifacts,
    DatasetRecord,
    Destination,
    ModelRecord,
    Part,
    Publication,
    Published,
    RetryingClient,
    Watchdog,
    if_supported,
)
from rollbook.records.run import ROLLOUT_KINDS, TRAINING

_RUN_TAG = "rollbook.run_id"
_REVISION_TAG = "rollbook.revision"
"""Lists the digests of what MLflow has of a run. It is set last, so each of those is complete."""
_REPLACED_TAG = "rollbook.replaced_run_id"
_COMMENT = "<!-- Rollbook updates its own lines and keeps yours: {} -->"
_CHECKSUMS = re.compile(_COMMENT.format("([0-9a-f ]*)"))


class Experiment:
    """Rollbook's experiment, created if it is missing."""

    def __init__(self, destination: Destination, watchdog: Watchdog) -> None:
        home, remote = Path(destination["home"]), destination["tracking_uri"]
        # Processes that create the database or a run together would collide.
        self._lock = partial(watchdog.holding, home / "mlflow.lock")
        if remote and local.is_server(remote):
            client = MlflowClient(remote)
        else:
            with self._lock():
                client = open_database(remote or local.database_uri(home), home)
        self._client = cast(MlflowClient, RetryingClient(client, watchdog))
        self._with_retry = watchdog.with_retry
        # Others may share any database but a SQLite file, and cannot reach this home's artifacts.
        root = home if not remote or local.sqlite_file(remote) else None
        if given := destination["experiment_id"]:
            experiment = self._client.get_experiment(given)
        else:
            experiment = self._find_or_create(destination["experiment"], root)
        self.id = str(experiment.experiment_id)
        if local.VIEW_TAG not in experiment.tags:
            with suppress(MlflowException):  # a user who may only read can still get the link
                self._client.set_experiment_tag(self.id, local.VIEW_TAG, local.saved_view())

    def experiment_id(self) -> str:
        return self.id

    def published(self) -> dict[str, Published]:
        """Every run in the experiment, by its Rollbook id."""
        return {
            run.data.tags[_RUN_TAG]: Published(
                mlflow_run_id=run.info.run_id,
                digests=_digests(run),
                is_deleted=_is_deleted(run),
            )
            for run in self._search(f"tags.`{_RUN_TAG}` != ''")
        }

    def publish(self, publication: Publication) -> str | None:
        """Update one run and return its MLflow id, or None if MLflow lacks an assumed piece.

        MLflow cannot remove a metric or change a parameter, so a run with a wrong one is replaced.
        """
        artifacts, assumed = publication["artifacts"], set(publication["assumed"])
        with self._lock():  # otherwise two processes would add the same missing points
            found = self._runs_of(publication["run_id"])
            for known in found:
                if publication["revision"] in _digests(known) or _is_deleted(known):
                    return str(known.info.run_id)
            changes = [(run, self._new_points(run, publication)) for run in found]
            run, points = next((c for c in changes if c[1] is not None), (None, None))
            if not assumed.issubset(_digests(run)) or not self._has_kept_parts(found, artifacts):
                return None
            if run is None:
                run = self._create_run(publication, found)
                points, kept = self._new_points(run, publication), artifacts["kept_files"]
                if kept and not internals.move_artifacts(found[0], run, kept):
                    return None
            for outdated in (other for other in found if other is not run):
                self._replace(outdated, run, publication)
            self._update(run, points or [], publication)
            return str(run.info.run_id)

    def parts(self, run_id: str) -> list[Part]:
        with self._lock():
            return self._read_parts(self._runs_of(run_id))

    def add_parts(self, run_id: str, artifacts: Artifacts) -> bool:
        with self._lock():
            found = self._runs_of(run_id)
            is_open = len(found) == 1 and not _is_deleted(found[0])
            if not (is_open and self._has_kept_parts(found, artifacts)):
                return False
            self._upload(found[0], artifacts)
            return True

    def set_status(self, run_id: str, status: str) -> None:
        with self._lock():
            for run in self._runs_of(run_id):
                if not _is_deleted(run):
                    # Clear the revision, so that `sync` corrects the status if this process dies.
                    self._set_tags(run, {_REVISION_TAG: ""})
                    self._client.update_run(run.info.run_id, status)

    def attach(self, mlflow_run_id: str, file: str, folder: str) -> None:
        self._client.log_artifact(mlflow_run_id, file, folder)

    def delete(self, run_id: str) -> list[str]:
        """Delete a run and empty those that it replaced. Returns the artifact URIs that remain."""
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

    def _create_run(self, publication: Publication, replaced: list[Run]) -> Run:
        """Create the MLflow run. It keeps the name of one that it replaces, unless the label
        changed."""
        tags, name = publication["tags"], publication["name"]
        if replaced and not _is_renamed(replaced[0], publication):
            name = replaced[0].info.run_name
        first_tags = {key: tags[key] for key in (LABEL_TAG, "mlflow.user") if key in tags}
        first_tags[_RUN_TAG] = publication["run_id"]
        return self._client.create_run(self.id, publication["start_ms"], first_tags, name)

    def _new_points(self, run: Run, publication: Publication) -> list[Metric] | None:
        """The points that the run lacks, or None if it has an outdated point or parameter."""
        kind, status = publication["tags"]["rollbook.kind"], publication["status"]
        is_resumable = status == "KILLED" and kind in ROLLOUT_KINDS
        # a user's live loop, which has only curves so far
        is_loop = kind == "log" and not publication["digests"]
        if is_resumable or (status == "RUNNING" and kind != TRAINING and not is_loop):
            return []  # the summary will change, so for now only the description shows it
        wanted = {(key, step): value for key, value, step in publication["metrics"]}
        withdrawn = {(key, step) for key, step in publication["withdrawn"]}
        existing = {}
        for key in run.data.metrics.keys() & {key for key, _ in (*wanted, *withdrawn)}:
            history = self._client.get_metric_history(run.info.run_id, key)
            for point in sorted(history, key=lambda point: point.timestamp):
                existing[key, point.step] = point.value
        params = publication["params"]
        is_wrong = bool(withdrawn & existing.keys()) or any(
            params.get(key, value) != value for key, value in run.data.params.items()
        )
        has_changed = any(wanted.get(point, value) != value for point, value in existing.items())
        # A second point corrects a training's repeated step, or the mean of an annotation.
        takes_second_points = kind == TRAINING or bool(publication["assumed"])
        if (is_wrong and status != "RUNNING") or (has_changed and not takes_second_points):
            return None
        now_ms = int(time.time() * 1000)
        return [
            Metric(key, value, now_ms, step)
            for (key, step), value in wanted.items()
            if existing.get((key, step)) != value
        ]

    def _update(self, run: Run, points: list[Metric], publication: Publication) -> None:
        run_id, status, params = run.info.run_id, publication["status"], publication["params"]
        if _is_renamed(run, publication):
            self._client.update_run(run_id, name=publication["name"])
        self._update_tags(run, publication)
        if points and status == "FINISHED" and "model" in publication:
            with if_supported():
                model_id = self._log_model(run, publication["model"])
                points = [Metric(p.key, p.value, p.timestamp, p.step, model_id) for p in points]
        if "dataset" in publication and not run.data.params:
            with if_supported():
                self._log_dataset(run, publication["dataset"])
        new_params = [Param(key, params[key]) for key in params if key not in run.data.params]
        self._client.log_batch(run_id, metrics=points, params=new_params, synchronous=True)
        self._upload(run, publication["artifacts"])
        if publication["traces"]:
            with if_supported():
                self._with_retry(internals.set_traces, self._client, run, publication["traces"])
        if publication["end_ms"] is not None:
            self._client.set_terminated(run_id, status, publication["end_ms"])
        elif run.info.status != status:
            self._client.update_run(run_id, status)
        digests = filter(None, [publication["revision"], *publication["digests"]])
        self._set_tags(run, {_REVISION_TAG: " ".join(digests)})

    def _update_tags(self, run: Run, publication: Publication) -> None:
        """Update the tags, and withdraw the digests of the pieces that are about to be
        overwritten."""
        current = self._read_tags(run)
        tags = publication["tags"] | {_REVISION_TAG: " ".join(publication["assumed"])}
        if generated := tags.get(DESCRIPTION_TAG):
            tags[DESCRIPTION_TAG] = update_description(current.get(DESCRIPTION_TAG, ""), generated)
        for removed in (_own_tags(current) & current.keys()) - tags.keys():
            self._client.delete_tag(run.info.run_id, removed)
        self._set_tags(run, {key: tags[key] for key in tags if current.get(key) != tags[key]})

    def _upload(self, run: Run, artifacts: Artifacts) -> None:
        """The list of parts is deleted first and uploaded last, so that it is never wrong."""
        folder, run_id = Path(artifacts["folder"]), run.info.run_id
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        kept = {file.relative_to(folder).as_posix() for file in files} | {*artifacts["kept_files"]}
        if _REVISION_TAG in run.data.tags:  # it has been published before
            self._delete_artifacts(run, artifacts["patterns"], kept - {PART_LIST})
        for file in sorted(files, key=lambda file: file.name == PART_LIST):
            subfolder = dirname(file.relative_to(folder).as_posix())
            self._client.log_artifact(run_id, str(file), subfolder or None)

    def _read_parts(self, found: list[Run]) -> list[Part]:
        """The parts that are listed, up to the first whose file is gone."""
        if len(found) != 1:
            return []
        run_id = found[0].info.run_id
        if PART_LIST not in (file.path for file in self._client.list_artifacts(run_id)):
            return []
        with tempfile.TemporaryDirectory(prefix="rollbook-") as folder, suppress(ValueError):
            listed = Path(self._client.download_artifacts(run_id, PART_LIST, folder)).read_text()
            present = {file.path for file in self._client.list_artifacts(run_id, "traces")}
            return list(takewhile(lambda part: part["path"] in present, json.loads(listed)))
        return []

    def _has_kept_parts(self, found: list[Run], artifacts: Artifacts) -> bool:
        kept = artifacts["kept_parts"]
        return not kept or self._read_parts(found)[: len(kept)] == kept

    def _log_model(self, run: Run, model: ModelRecord) -> str:
        """Return the id of the checkpoint's logged model. Its weights are not copied."""
        client, run_id = self._client, run.info.run_id
        if known := self._model_ids(run):
            return known[0]
        # Do as `mlflow.create_external_model` does, without its slow import of all MLflow's
        # flavors.
        tags = model["tags"] | {"mlflow.model.isExternal": "true"}
        model_id = str(client.create_logged_model(self.id, model["name"], run_id, tags).model_id)
        with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
            manifest = {"model_id": model_id, "flavors": {}, "metadata": tags}
            Path(folder, "MLmodel").write_text(json.dumps(manifest))  # JSON is YAML
            client.log_model_artifacts(model_id, folder)
        client.finalize_logged_model(model_id, "READY")
        client.log_outputs(run_id, [LoggedModelOutput(model_id, model["step"])])
        return model_id

    def _model_ids(self, run: Run) -> list[str]:
        outputs = self._client.get_run(run.info.run_id).outputs
        return [output.model_id for output in outputs.model_outputs] if outputs else []

    def _log_dataset(self, run: Run, record: DatasetRecord) -> None:
        source = json.dumps({"uri": record["name"]})
        dataset = Dataset(record["name"], record["digest"], "local", source)
        context = [InputTag("mlflow.data.context", record["context"])]
        self._client.log_inputs(run.info.run_id, [DatasetInput(dataset, context)])

    def _replace(self, old: Run, new: Run, publication: Publication) -> None:
        """Move the children, and users' notes and tags. Files that users added stay behind."""
        for child in list(self._search(f"tags.`{PARENT_TAG}` = '{old.info.run_id}'")):
            if not _is_deleted(child):
                self._set_tags(child, {PARENT_TAG: new.info.run_id})
        old_tags, new_tags = self._read_tags(old), self._read_tags(new)
        moved = {key: value for key, value in old_tags.items() if not key.startswith("rollbook.")}
        moved = {key: moved[key] for key in moved.keys() - _own_tags(old_tags)}
        notes = add_notes(new_tags.get(DESCRIPTION_TAG, ""), old_tags.get(DESCRIPTION_TAG, ""))
        self._set_tags(new, moved | new_tags | {DESCRIPTION_TAG: notes})
        self._delete_artifacts(old, publication["artifacts"]["patterns"], set())
        self._set_tags(old, {_REPLACED_TAG: publication["run_id"]})
        self._remove(old)

    def _remove(self, run: Run) -> None:
        """Delete a run. MLflow only hides it, so its traces, models and id tag are deleted
        first."""
        with if_supported():
            internals.set_traces(self._client, run, [])
        for model_id in self._model_ids(run):
            with suppress(MlflowException):  # it is gone already
                self._client.delete_logged_model(model_id)
        self._client.delete_tag(run.info.run_id, _RUN_TAG)
        self._client.delete_run(run.info.run_id)

    def _delete_artifacts(self, run: Run, patterns: list[str], kept: set[str]) -> None:
        def is_outdated(path: str) -> bool:
            return path not in kept and any(fnmatchcase(path, pattern) for pattern in patterns)

        internals.delete_artifacts(self._client, run, set(map(dirname, patterns)), is_outdated)

    def _read_tags(self, run: Run) -> dict[str, str]:
        """Read the tags again just before a write, since a user may be editing them."""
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
                tags |= {ROOT_TAG: root} if root else {}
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
        """The MLflow runs of a Rollbook run: at most one, unless a replacement was interrupted."""
        return list(self._search(f"tags.`{_RUN_TAG}` = '{run_id}'"))

    def _search(self, condition: str) -> Iterator[Run]:
        token = None
        while True:
            page = self._client.search_runs([self.id], condition, ViewType.ALL, page_token=token)
            yield from page
            if not (token := page.token):
                return


def update_description(current: str, generated: str) -> str:
    """Replace Rollbook's lines of a description, and keep the notes that users typed into it.

    A closing comment, which MLflow does not display, holds a checksum of each of our lines. Kept in
    a tag, they would no longer match when a user saves an editor that was opened long ago. If the
    result is too long, our last lines are left out.
    """
    before, after = _notes_around(current)
    lines = generated.splitlines()
    for count in range(len(lines), 0, -1):
        ours = "\n".join(lines[:count]).strip()
        comment = _COMMENT.format(" ".join(map(_checksum, filter(None, lines[:count]))))
        if len(text := _paragraphs(before, ours, comment, after)) <= MAX_TAG:
            return text
    return _paragraphs(before, after)


def add_notes(current: str, other: str) -> str:
    """`current`, followed by any notes of another description that it lacks."""
    return _paragraphs(current, *(note for note in _notes_around(other) if note not in current))


def _notes_around(description: str) -> tuple[str, str]:
    """What users wrote before Rollbook's first line, and after it."""
    checksums = " ".join(_CHECKSUMS.findall(description)).split()

    def is_ours(line: str) -> bool:
        return bool(line.strip()) and _checksum(line) in checksums

    lines = _CHECKSUMS.sub("", description).split("\n")
    first, *rest = (
        "" if is_generated else "\n".join(group).strip("\r\n")
        for is_generated, group in groupby(lines, is_ours)
    )
    return first, _paragraphs(*rest)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text.strip())


def _checksum(line: str) -> str:
    return hashlib.sha256(line.strip().encode()).hexdigest()[:8]


def _digests(run: Run | None) -> list[str]:
    return list(run.data.tags.get(_REVISION_TAG, "").split()) if run else []


def _is_renamed(run: Run, publication: Publication) -> bool:
    label = publication["tags"][LABEL_TAG]
    return bool(run.data.tags.get(LABEL_TAG, run.data.params.get("label", label)) != label)


def _own_tags(tags: dict[str, str]) -> set[str]:
    with suppress(ValueError):  # a list that was too long is truncated
        return {*json.loads(tags.get(OWN_TAGS, "[]")), OWN_TAGS, "rollbook.stopped_early"}
    return set()


def _is_deleted(run: Run) -> bool:
    return bool(run.info.lifecycle_stage == LifecycleStage.DELETED)
