"""Importing other tools' files, and Rollbook's own exports."""

from pathlib import Path

from rollbook.errors import InputError
from rollbook.importing.importer import Importer
from rollbook.importing.results import ImportFailedError, ImportResult
from rollbook.records.run import new_run
from rollbook.settings import Home, StrPath


def import_runs(
    *paths: StrPath,
    label: str | None = None,
    env: str | None = None,
    skip_bad: bool = False,
    dry_run: bool = False,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> ImportResult:
    """Store and publish the runs in these files and folders, unless they are already stored.

    Each file is imported completely or not at all. If one fails, the others are still imported,
    and then an `InputError` is raised whose `result` lists both. The arguments are the options of
    `rollbook import`.
    """
    if not paths:
        raise InputError("nothing to import: give a file or a folder")
    if label is not None:
        new_run(label, "import")  # rejects an invalid label before any file is read
    importer = Importer(Home.locate(home), label, env, skip_bad, dry_run, mlflow)
    result = importer.import_paths(map(Path, paths))
    if result.failures:
        raise ImportFailedError(result)
    return result
