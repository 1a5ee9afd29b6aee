"""What `annotate`, `rescore` and `scan --save` share: the runs to annotate, and publishing them."""

import logging
import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from rollbook.analysis.comparison.arms import USUAL_METRICS
from rollbook.analysis.sampling import task_order
from rollbook.errors import InputError
from rollbook.publish.publisher import Publisher
from rollbook.records.annotation import deciding
from rollbook.records.episode import MAX_INTEGER
from rollbook.records.frame import Frame
from rollbook.records.run import Run
from rollbook.runs.results import RunResult, locate_runs, resolve_runs
from rollbook.scoring.annotators import Counts
from rollbook.settings import StrPath
from rollbook.store.annotations import read_annotations
from rollbook.store.database import Store
from rollbook.store.reader import read_frame, read_outcome_names, read_page
from rollbook.store.runs import list_checkpoints
from rollbook.store.selection import Page, Selection
from rollbook.text import one_line, plural

_NAME = re.compile(r"\w[\w. /-]{0,99}")

log = logging.getLogger("rollbook")


@dataclass(frozen=True)
class RunsToAnnotate:
    store: Store
    runs: list[Run]
    """Each parent is followed by its checkpoints."""

    @property
    def selection(self) -> Selection:
        return Selection([run.run_id for run in self.runs])

    def frames(self) -> list[tuple[Run, Frame]]:
        return [(r, read_frame(self.store, Selection.for_metrics(r.run_id))) for r in self.runs]

    def check_name(self, name: str) -> None:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise InputError(f"--name is {name!r:.60}: use up to 100 letters, digits and _ . / -")
        if name in (*USUAL_METRICS, *read_outcome_names(self.store, self.selection)):
            raise InputError(f"these runs already have an outcome {name!r}: give another --name")

    def check_scorer(self, name: str, ids: Collection[int], scorer: str) -> None:
        """Refuse a pass over `ids` that would leave other episodes with another scorer's result."""
        for episode_id, own in read_annotations(self.store, self.selection, name).items():
            kept = deciding(own)[name]
            is_other = kept.result is not None and kept.scorer not in (None, scorer)
            if is_other and episode_id not in ids:
                raise InputError(
                    f"{name!r} would mix two scorers, since episodes beyond --limit have it from "
                    f"{one_line(str(kept.scorer), 100)}: give another --name, or a higher --limit"
                )

    def sample(self, limit: int | None) -> dict[int, Run]:
        """Episodes by id, with their runs.

        A limit takes the same tasks of every run, so that they can be paired, and one episode of
        each before any second. A higher limit keeps the episodes of a lower one.
        """
        if limit is not None and not (isinstance(limit, int) and limit > 0):
            raise InputError(f"--limit is {limit!r}: give a positive number of episodes")
        if not (rows := read_page(self.store, self.selection, Page(MAX_INTEGER))):
            raise InputError(f"{self.runs[0].name!r} has no episodes: name another run")
        if limit is not None:
            random.Random(0).shuffle(rows)
            taken: defaultdict[object, Iterator[int]] = defaultdict(count)
            rows.sort(key=lambda row: (next(taken[row.run_id, row.task]), task_order(row.task)))
        runs = {run.run_id: run for run in self.runs}
        return {row.episode_id: runs[row.run_id] for row in rows[:limit]}


@contextmanager
def annotating(
    runs: Sequence[str | RunResult], home: StrPath | None, mlflow: bool
) -> Iterator[RunsToAnnotate]:
    """Afterwards the runs that are in MLflow are brought up to date there."""
    if not runs:
        raise InputError("name at least one run")
    place, references = locate_runs(runs, home)
    with Store(place) as store:  # so that a wrong name creates no home
        found, warnings = resolve_runs(store, references)
        members = {r.run_id: r for run in found for r in (run, *list_checkpoints(store, run))}
    for warning in warnings:
        log.warning("%s", warning)
    with Store(place, write=True) as store:
        store.used_run_ids.update(members)
        yield RunsToAnnotate(store, list(members.values()))
        store.check_runs()
        published = [r for r in members.values() if r.mlflow_run_id and r.status != "running"]
        if mlflow and published:
            from rollbook.publish.sync import sync_or_warn  # slow to load

            with Publisher(place) as publisher:
                for run in published:
                    sync_or_warn(store, run, None, publisher)


def counts_text(counts: Counts) -> str:
    earlier = f"; {counts.earlier_count:,} had it already" if counts.earlier_count else ""
    failed = f"; {counts.failed_count:,} failed" if counts.failed_count else ""
    return f"{plural(counts.new_count, 'episode')} scored{earlier}{failed}"
