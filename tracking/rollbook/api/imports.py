"""Importing other tools' files, and Rollbook's own exports."""

from collections.abc import Mapping
from pathlib import Path

from rollbook.errors import InputError
from rollbook.importing.importer import Importer
from rollbook.importing.results import ImportFailedError, ImportResult
from rollbook.importing.watching import watch_folders
from rollbook.records.run import new_run
from rollbook.records.tags import checked_tags
from rollbook.settings import Home, StrPath


def import_runs(
    *paths: StrPath,
    label: str | None = None,
    env: str | None = None,
    tags: Mapping[str, object] | None = None,
    columns: Mapping[str, str] | None = None,
    watch: bool = False,
    skip_bad: bool = False,
    dry_run: bool = False,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> ImportResult:
    """Store and publish the runs in these files and folders, unless they are already stored.

    Each file is imported completely or not at all. If one fails, the others are still imported,
    and then an `InputError` is raised whose `result` lists both. The arguments are the options of
    `rollbook import`. With `watch`, it returns when the job has ended, or at Ctrl-C.
    """
    if not paths:
        raise InputError("nothing to import: give a file or a folder")
    if label is not None:
        new_run(label, "import")  # rejects an invalid label before any file is read
    if watch and dry_run:
        raise InputError("give either --watch or --dry-run")
    options = label, env, skip_bad, dry_run, mlflow, checked_tags(tags), columns or {}
    importer, places = Importer(Home.locate(home), *options), list(map(Path, paths))
    result = watch_folders(importer, places) if watch else importer.import_paths(places)
    if result.failures:
        raise ImportFailedError(result)
    return result
