"""Removing a run's artifacts. Only the publisher's process imports this module."""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from posixpath import dirname

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.store.artifact.artifact_repo import ArtifactRepository
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository


def delete_all(client: MlflowClient, run: Run) -> bool:
    """Say whether they are gone: not every artifact store lets us delete."""
    try:
        artifacts = get_artifact_repository(run.info.artifact_uri, client.tracking_uri)
        if artifacts.list_artifacts():
            _delete(artifacts, "")
        return not artifacts.list_artifacts()
    except Exception:
        return False


def delete_matching(
    client: MlflowClient, run: Run, patterns: Sequence[str], unless_in: Path | None = None
) -> None:
    """Delete the files that match, if the artifact store allows it, but for those of a folder."""
    with suppress(Exception):
        artifacts = get_artifact_repository(run.info.artifact_uri, client.tracking_uri)
        for folder in dict.fromkeys(map(dirname, patterns)):
            for file in artifacts.list_artifacts(folder or None):
                is_current = unless_in and (unless_in / file.path).exists()
                if not is_current and any(fnmatchcase(file.path, each) for each in patterns):
                    _delete(artifacts, file.path)


def _delete(artifacts: ArtifactRepository, path: str) -> None:
    if not isinstance(artifacts, LocalArtifactRepository):
        artifacts.delete_artifacts(path or None)  # type: ignore[no-untyped-call]
    # MLflow would decode the path twice, and for `a%20b` delete in `a b`.
    elif path:
        Path(artifacts.artifact_dir, path).unlink()
    else:
        shutil.rmtree(artifacts.artifact_dir)
