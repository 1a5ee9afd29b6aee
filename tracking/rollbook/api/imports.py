"""Importing other tools' files, and Rollbook's own exports."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import monotonic, sleep

from tqdm import tqdm

from rollbook.errors import InputError, first_line
from rollbook.importing.finding import find_sources
from rollbook.importing.matching import ImportIndex, ImportOptions, source_folders
from rollbook.importing.results import ImportedRun, ImportFailedError, ImportResult
from rollbook.importing.storing import SourceImport
from rollbook.publish.publisher import LivePublisher, Publisher, publishing_failure
from rollbook.records.run import TRAINING, checked_tags, new_run
from rollbook.results.training import Training
from rollbook.runs.alerts import Alerts, check_webhook
from rollbook.settings import Home, StrPath
from rollbook.store.database import Store
from rollbook.store.runs import find_run
from rollbook.text import one_line

_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 1.0, 30.0
_PAUSE_FACTOR = 10  # so that watching a large folder takes a small share of a core

log = logging.getLogger("rollbook")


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
    options = ImportOptions(
        Home.locate(home), label, env, checked_tags(tags), columns or {}, watch, skip_bad, dry_run
    )
    run_import = _watch if watch else _import_once
    result = run_import(list(map(Path, paths)), options, mlflow and not dry_run)
    if result.failures:
        raise ImportFailedError(result)
    return result


def _import_once(paths: Sequence[Path], options: ImportOptions, mlflow: bool) -> ImportResult:
    search, index = find_sources(paths, options.home, options.skip_bad), ImportIndex(options.home)
    result = ImportResult([], search.failures, search.passed_over, options.dry_run)
    with ExitStack() as stack:
        publisher = None
        for source, form in search.sources():
            try:
                with SourceImport(source, form, options, index) as one:
                    one.update()
                    imported = one.finish()
            except InputError as error:
                result.failures.append(str(error))
                continue
            result.runs.extend(imported)
            if mlflow and not publisher and any(run.is_new for run in imported):
                publisher = stack.enter_context(Publisher(options.home))
                publisher.connect()  # MLflow starts while the other sources are read
        if publisher:
            _publish(result.runs, options.home, publisher)
    return result


@dataclass
class _WatchedJob:
    engine: SourceImport
    seen: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Each part's size and modification time at the last poll."""
    taken: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The same, when the part was last read."""

    def poll(self) -> bool:
        """Store the parts that have stopped changing, and return whether the job is complete."""
        known = self.engine.known
        progress = known.form.load(known.form.parts)(known.source)
        before, self.seen = self.seen, {}
        for name, file in progress.parts.items():
            stat = file.stat()
            state = self.seen[name] = stat.st_size, stat.st_mtime_ns
            # A metrics file never stops changing, and is read again whenever it has grown.
            is_log = name in progress.logs
            if (is_log or before.get(name) == state) and self.taken.get(name) != state:
                self.taken[name] = state
                is_stored = (name, known.source.hash_part(file)) in known.parts
                if not is_stored and self.engine.update(name) and not is_log:
                    log.info("Stored %s", one_line(name))
        return bool(progress.has_ended) and self.seen.items() <= self.taken.items()


class _WatchedTrainings:
    """Diagnoses the trainings among the watched runs, and tells of each problem once."""

    def __init__(self, home: Home) -> None:
        self._home, self._due_at = home, 0.0
        self._alerts: dict[str, Alerts] = {}

    def check_if_due(self, run_ids: Iterable[str]) -> None:
        if (began := monotonic()) >= self._due_at:
            self.check(run_ids)
            self._due_at = monotonic() + _PAUSE_FACTOR * (monotonic() - began)

    def check(self, run_ids: Iterable[str]) -> None:
        for run_id in run_ids:
            try:
                with Store(self._home) as store:
                    if (run := find_run(store, run_id)).kind == TRAINING:
                        alerts = self._alerts.setdefault(run_id, Alerts(self._home, run_id))
                        alerts.check(Training(store, run), with_text=True)
            except Exception as error:  # the import matters more
                log.warning("run %s could not be diagnosed (%s)", run_id, first_line(error))


def _watch(paths: Sequence[Path], options: ImportOptions, mlflow: bool) -> ImportResult:
    """Poll the folders until their jobs end, or until Ctrl-C."""
    for path in paths:
        if path.is_file() and path.name[0].isdigit():
            raise InputError(f"--watch follows folders: give {path.parent}")
    check_webhook()
    log.info("Watching %s. Ctrl-C stops.", ", ".join(map(str, paths)))
    jobs: list[_WatchedJob] = []
    index, alerts = ImportIndex(options.home), _WatchedTrainings(options.home)

    def current_jobs() -> list[_WatchedJob]:
        # The search's failures are files that are still being written.
        search = find_sources(paths, options.home, options.skip_bad, with_console_logs=False)
        for source, form in search.sources():
            if not (form.parts and source.path.is_dir()):  # a metrics file waits for its dumps
                continue
            folders = set(source_folders(source))
            for known in (job.engine.known for job in jobs):
                if folders.intersection(source_folders(known.source)):
                    source.warnings, source.columns = known.source.warnings, options.columns
                    known.source = source
                    break
            else:
                engine = SourceImport(source, form, options, index)
                jobs.append(_WatchedJob(stack.enter_context(engine)))
        return jobs

    with ExitStack() as stack:
        publisher = stack.enter_context(Publisher(options.home)) if mlflow else None
        with suppress(KeyboardInterrupt), LivePublisher(options.home, publisher) as live:
            while True:
                began = monotonic()
                with suppress(FileNotFoundError):  # a file was replaced meanwhile: poll again
                    ended = [job.poll() for job in current_jobs()]
                    # A folder of jobs may get another.
                    if (
                        ended
                        and all(ended)
                        and all(job.engine.known.source.path in paths for job in jobs)
                    ):
                        for job in jobs:
                            job.engine.update()  # for killed trials, and to check the job's mean
                        break
                live.publish_soon(run_id for job in jobs for run_id in job.engine.writers)
                alerts.check_if_due(run_id for job in jobs for run_id in job.engine.writers)
                pause = _PAUSE_FACTOR * (monotonic() - began)
                sleep(min(max(pause, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S))
        found = [run for job in jobs for run in job.engine.finish()]
        alerts.check(one.run.run_id for one in found)
        if publisher and found:
            _publish(found, options.home, publisher)
    failures = [] if found else [f"no verl dump or Harbor trial appeared in {paths[0]}"]
    return ImportResult(found, failures, [], dry_run=False)


def _publish(imported: list[ImportedRun], home: Home, publisher: Publisher) -> None:
    from rollbook.publish.sync import sync  # slow to import, and not needed with --no-mlflow

    with Store(home, write=True) as store:
        try:
            publisher.experiment_id()  # fails early if the server is down
            for index, one in enumerate(tqdm(imported, "Publishing", disable=None, leave=False)):
                if one.is_new:
                    imported[index] = replace(one, run=sync(store, one.run, publisher, one.summary))
        except Exception as error:  # whatever went wrong, the caller must still get the runs
            why = publishing_failure(error)
            log.warning("%s. The runs are stored: 'rollbook sync' publishes them later", why)
