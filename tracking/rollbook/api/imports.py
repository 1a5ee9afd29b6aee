"""Bringing other tools' files, and our own exports, into the store."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Never

import numpy as np
from tqdm import tqdm

from rollbook.analysis import estimates
from rollbook.analysis.summary import Summary
from rollbook.errors import InputError, RollbookError
from rollbook.formats.detection import Format
from rollbook.formats.shared.source import Source, is_claim_wrong
from rollbook.importing.finding import Search
from rollbook.importing.recognition import EarlierImports, changed_fields
from rollbook.importing.records import run_record
from rollbook.importing.results import ImportedRun, ImportFailedError, ImportResult
from rollbook.importing.staging import stage
from rollbook.importing.writing import Placed, Writer, place
from rollbook.publish.publisher import Publisher, PublishError
from rollbook.records.run import TRAINING, Run, new_run
from rollbook.runs.results import summarize_run
from rollbook.settings import Home, StrPath
from rollbook.store.database import NoStoreError, Store
from rollbook.text import one_line, plural

_MAX_CLAIMS_SHOWN = 4

log = logging.getLogger("rollbook")


def import_runs(
    *paths: StrPath,
    label: str | None = None,
    env: str | None = None,
    skip_bad: bool = False,
    dry_run: bool = False,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> ImportResult:
    """Store the runs in these files and folders, and publish them. What is there is not added.

    Each file comes in whole or not at all. If any is refused, the others still come in, and then
    an `InputError` is raised whose `result` tells which. The arguments are the options of
    `rollbook import`.
    """
    if not paths:
        raise InputError("say what to import: give a file or a folder")
    if label is not None:
        new_run(label, "import")
    job = _Import(Home.locate(home), label, env, dry_run)
    search = Search(skip_bad, job.home.path)
    for path in paths:
        search.add(Path(path))
    result = ImportResult([], search.failures, search.passed_over, dry_run)
    with ExitStack() as stack:
        publisher = None
        for source, form in search.sources():
            try:
                imported = job.run(source, form)
            except InputError as error:
                result.failures.append(str(error))
                continue
            result.runs.extend(imported)
            if mlflow and not (dry_run or publisher) and any(one.is_new for one in imported):
                publisher = stack.enter_context(Publisher(job.home))
                publisher.connect()
        if publisher:
            _publish(result.runs, job.home, publisher)
    if result.failures:
        raise ImportFailedError(result)
    return result


@dataclass(frozen=True)
class _Import:
    home: Home
    label: str | None
    env: str | None
    dry_run: bool
    earlier: EarlierImports = field(default_factory=EarlierImports)

    def run(self, source: Source, form: Format) -> list[ImportedRun]:
        with _scratch() as scratch, tempfile.TemporaryFile(dir=scratch) as spool:
            with _progress(f"Reading {source.name}") as bar:
                staged = stage(source, form, spool, bar.update)
            records = [
                (one, run_record(one.draft, source, form.name, self.label, self.env))
                for one in staged
            ]
            with self._store_if_any() as store:
                if store:
                    self.earlier.recognise(store, records)
                placed = place(records, store, is_relabelled=self.label is not None)
                known = {}
                for one in placed:
                    if store and not one.is_new:
                        known[one.run.run_id] = one.run, summarize_run(store, one.run)
                        _check_stored(source, one, store)
            known |= self._write(source, placed, scratch)
        for one in placed:
            _check(source, one, known[one.run.run_id][1])
        return [_imported(one, *known[one.run.run_id], source, form) for one in placed]

    @contextmanager
    def _store_if_any(self) -> Iterator[Store | None]:
        with ExitStack() as stack:
            store = None
            with suppress(NoStoreError):
                store = stack.enter_context(Store(self.home))
            yield store

    def _write(
        self, source: Source, placed: list[Placed], scratch: Path
    ) -> dict[str, tuple[Run, Summary]]:
        if not any(one.is_new for one in placed):
            return {}
        home = self.home
        if self.dry_run:  # summaries come from a store, so it gets one that is thrown away
            home, placed = Home(scratch), list(map(_as_new, placed))
        total = sum(one.staged.episode_count for one in placed if one.is_new)
        with _progress(f"Storing {source.name}", total) as bar:
            writer = Writer(home, bar.update)
            writer.write(placed)
        return writer.written


def _imported(
    placed: Placed, run: Run, summary: Summary, source: Source, form: Format
) -> ImportedRun:
    logged = placed.staged.draft.metrics if run.kind == TRAINING else []
    rewards = np.array([m.value for m in logged if m.name == "reward"], dtype=np.float64)
    return ImportedRun(
        run=run,
        summary=summary,
        path=source.path,
        format=form.name,
        is_new=placed.is_new,
        logged_steps=len({metric.step for metric in logged}),
        mean_logged_reward=estimates.mean(rewards[np.isfinite(rewards)]),
        skipped=source.skipped,
        warnings=source.warnings,
    )


def _as_new(placed: Placed) -> Placed:
    parent_id = placed.staged.draft.parent and placed.run.parent_run_id
    return Placed(placed.staged, placed.run.model_copy(update={"parent_run_id": parent_id}), True)


@contextmanager
def _scratch() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
            yield Path(folder)
    except OSError as error:
        raise RollbookError(
            f"cannot keep the episodes in a temporary file ({error.strerror or error}): "
            "make room, or set TMPDIR to another folder"
        ) from error


def _progress(activity: str, total: int | None = None) -> "tqdm[Never]":
    return tqdm(desc=one_line(activity, 40), total=total, unit="episode", disable=None, leave=False)


def _check_stored(source: Source, placed: Placed, store: Store) -> None:
    if fields := changed_fields(store, placed.run, placed.staged):
        source.warn(
            f"{source.path} is stored as run {placed.run.run_id}, which an earlier Rollbook read "
            f"differently ({', '.join(fields)}). To replace it, run 'rollbook delete "
            f"{placed.run.run_id}' and import it again; to keep both, give another --label"
        )


def _check(source: Source, placed: Placed, summary: Summary) -> None:
    """Warn where the file's task ids or its own summary do not fit its episodes."""
    run, count = placed.run, placed.staged.episode_count
    if several := summary.several_prompts:
        # Making the summary has logged the worse case already.
        note = source.warnings.append if several.is_mixed_up else source.warn
        note(f"{source.path}: {several.describe()}")
    if not placed.is_new and count != summary.count("episode_count"):
        source.warn(
            f"{source.path} has {plural(count, 'episode')} of run {run.run_id}, which is stored "
            f"with {summary.count('episode_count'):,}: give a --label to import it as another run"
        )
        return
    wrong = [
        f"{name} is {claimed:.6g} there and {summary.metrics[name]:.6g} here"
        for name, claimed in placed.staged.draft.claims.items()
        if is_claim_wrong(claimed, summary.metrics.get(name))
    ]
    if wrong:
        more = len(wrong) - _MAX_CLAIMS_SHOWN
        errors = summary.count("error_episode_count")
        source.warn(
            f"{source.path}: its own summary disagrees with the episodes of {run.name}, which are "
            f"what counts: {'; '.join(wrong[:_MAX_CLAIMS_SHOWN])}"
            + (f"; and {more} more" if more > 0 else "")
            + (f". Rollbook's means leave out {plural(errors, 'failed episode')}" if errors else "")
        )


def _publish(imported: list[ImportedRun], home: Home, publisher: Publisher) -> None:
    from rollbook.publish.sync import sync  # slow to load, which --no-mlflow spares

    with Store(home, write=True) as store:
        try:
            publisher.experiment_id()  # so that a dead server is known before any report is made
            for index, one in enumerate(tqdm(imported, "Publishing", disable=None, leave=False)):
                if one.is_new:
                    run = sync(store, one.run, publisher, one.summary)
                    imported[index] = replace(one, run=run)
        except Exception as error:  # whatever went wrong, the caller must still get the runs
            reason = error if isinstance(error, PublishError) else f"publishing failed ({error!r})"
            log.warning("%s. The runs are stored: 'rollbook sync' publishes them later", reason)
