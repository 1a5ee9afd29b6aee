"""An import from start to end: find the sources, read and store each, then publish."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Never

from tqdm import tqdm

from rollbook.analysis.summary import (
    MEAN_REWARD,
    SCORED_REWARD,
    SCORED_SUCCESS,
    SUCCESS_RATE,
    UNSCORED_COUNT,
    Summary,
)
from rollbook.errors import InputError, RollbookError
from rollbook.formats import Format
from rollbook.formats.source import Source, is_claim_wrong
from rollbook.importing.finding import Search
from rollbook.importing.following import Follower
from rollbook.importing.options import ImportOptions
from rollbook.importing.recognition import EarlierImports, changed_fields
from rollbook.importing.results import ImportedRun, ImportResult, logged_rewards
from rollbook.importing.staging import Staged, choose_columns, runs_to_store, stage
from rollbook.importing.writing import Placed, Writer, place
from rollbook.publish.publisher import Publisher, PublishError
from rollbook.records.run import TRAINING, Run
from rollbook.runs.results import summarize_run
from rollbook.settings import Home
from rollbook.store.database import NoStoreError, Store
from rollbook.store.tags import tag_runs
from rollbook.text import one_line, plural

_MAX_DIFFERENCES_SHOWN = 4
_Stored = dict[str, tuple[Run, Summary]]

log = logging.getLogger("rollbook")


@dataclass(frozen=True)
class Importer(ImportOptions):
    _earlier: EarlierImports = field(default_factory=EarlierImports)

    def import_paths(self, paths: Iterable[Path]) -> ImportResult:
        search = Search(self.skip_bad, self.home.path)
        for path in paths:
            search.add(path)
        result = ImportResult([], search.failures, search.passed_over, self.dry_run)
        with ExitStack() as stack:
            publisher = None
            for source, form in search.sources():
                try:
                    imported = self._import(source, form)
                except InputError as error:
                    result.failures.append(str(error))
                    continue
                result.runs.extend(imported)
                has_new = any(one.is_new for one in imported)
                if self.mlflow and has_new and not (self.dry_run or publisher):
                    publisher = stack.enter_context(Publisher(self.home))
                    publisher.connect()
            if publisher:
                self.publish(result.runs, publisher)
        return result

    def _import(self, source: Source, form: Format) -> list[ImportedRun]:
        choose_columns(source, form, self.columns)
        if form.parts and not self.dry_run:
            with closing(Follower(self, form)) as follower:
                if follower.can_continue(source):
                    follower.catch_up(source)
                    return follower.finish(source)
        with _scratch() as scratch, tempfile.TemporaryFile(dir=scratch) as spool:
            with _progress(f"Reading {source.name}") as bar:
                staged = stage(source, form, spool, bar.update)
            runs = runs_to_store(staged, source, form, self.label, self.env)
            for _, run in runs:
                run.tags = run.tags | dict(self.tags)
            placed, stored = self._look_up(source, runs)
            if self.tags and not self.dry_run and (known := [one for one, _ in stored.values()]):
                with Store(self.home, write=True) as store:
                    tag_runs(store, known, self.tags)
            if any(one.is_new for one in placed):
                stored |= self._write(source, placed, scratch)
        return [_report(source, form, one, *stored[one.run.run_id]) for one in placed]

    def _look_up(
        self, source: Source, runs: list[tuple[Staged, Run]]
    ) -> tuple[list[Placed], _Stored]:
        """Give each run its id, and summarise those that the store already has."""
        is_relabelled = self.label is not None
        with suppress(NoStoreError), Store(self.home) as store:
            self._earlier.recognise(store, runs)
            placed, stored = place(runs, store, is_relabelled=is_relabelled), {}
            for staged, run, _ in (one for one in placed if not one.is_new):
                stored[run.run_id] = run, summarize_run(store, run)
                if fields := changed_fields(store, run, staged):
                    source.warn(
                        f"{source.path} is stored as run {run.run_id}, which an earlier version of "
                        f"Rollbook read differently ({', '.join(fields)}). To replace it, run "
                        f"'rollbook delete {run.run_id}' and import it again; to keep both, give "
                        "another --label"
                    )
            return placed, stored
        return place(runs, None, is_relabelled=is_relabelled), {}

    def _write(self, source: Source, placed: list[Placed], scratch: Path) -> _Stored:
        home = self.home
        if self.dry_run:  # summaries are computed from a store, so use a temporary one
            home, placed = Home(scratch), list(map(_as_new, placed))
        total = sum(one.staged.episode_count for one in placed if one.is_new)
        with _progress(f"Storing {source.name}", total) as bar:
            writer = Writer(home, bar.update)
            writer.write(placed)
        return writer.written

    def publish(self, imported: list[ImportedRun], publisher: Publisher) -> None:
        from rollbook.publish.sync import sync  # slow to import, and not needed with --no-mlflow

        with Store(self.home, write=True) as store:
            try:
                publisher.experiment_id()  # fails early if the server is down
                for index, one in enumerate(
                    tqdm(imported, "Publishing", disable=None, leave=False)
                ):
                    if one.is_new:
                        run = sync(store, one.run, publisher, one.summary)
                        imported[index] = replace(one, run=run)
            except Exception as error:  # whatever went wrong, the caller must still get the runs
                why = error if isinstance(error, PublishError) else f"publishing failed ({error!r})"
                log.warning("%s. The runs are stored: 'rollbook sync' publishes them later", why)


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
            f"cannot write the episodes to a temporary file ({error.strerror or error}): "
            "free some disk space, or set TMPDIR to another folder"
        ) from error


def _progress(activity: str, total: int | None = None) -> "tqdm[Never]":
    return tqdm(desc=one_line(activity, 40), total=total, unit="episode", disable=None, leave=False)


def _report(
    source: Source, form: Format, placed: Placed, run: Run, summary: Summary
) -> ImportedRun:
    _check(source, placed, summary)
    steps, reward = logged_rewards(placed.staged.draft.metrics if run.kind == TRAINING else [])
    return ImportedRun(
        run=run,
        summary=summary,
        path=source.path,
        format=form.name,
        is_new=placed.is_new,
        logged_steps=steps,
        mean_logged_reward=reward,
        skipped=source.skipped,
        warnings=source.warnings,
    )


def _check(source: Source, placed: Placed, summary: Summary) -> None:
    """Warn if the file's task ids or its own summary do not fit its episodes."""
    run, count = placed.run, placed.staged.episode_count
    if several := summary.several_prompts:
        # Computing the summary has already logged a warning if the ids are mixed up.
        note = source.warnings.append if several.is_mixed_up else source.warn
        note(f"{source.path}: {several.describe()}")
    if not placed.is_new and count != summary.count("episode_count"):
        source.warn(
            f"{source.path} has {plural(count, 'episode')} of run {run.run_id}, which is stored "
            f"with {summary.count('episode_count'):,}: give a --label to import it as another run"
        )
        return
    # Many tools leave out the episodes that have no score.
    scored = {MEAN_REWARD: SCORED_REWARD, SUCCESS_RATE: SCORED_SUCCESS}
    scored = scored if summary.count(UNSCORED_COUNT) else {}
    differences = [
        f"{name} is {claimed:.6g} in the file and {summary.metrics[name]:.6g} from the episodes"
        for name, claimed in placed.staged.draft.claims.items()
        if is_claim_wrong(claimed, summary.metrics.get(name))
        and (name not in scored or is_claim_wrong(claimed, summary.metrics[scored[name]]))
    ]
    if differences:
        more = len(differences) - _MAX_DIFFERENCES_SHOWN
        source.warn(
            f"{source.path}: the file's summary disagrees with the episodes of {run.name}, and "
            f"Rollbook uses the episodes: {'; '.join(differences[:_MAX_DIFFERENCES_SHOWN])}"
            + (f"; and {more} more" if more > 0 else "")
        )
