"""What `annotate`, `rescore` and `scan --save` share: the runs to annotate, and publishing them."""

import logging
import math
import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, cast

from rollbook.analysis.comparison.arms import USUAL_METRICS
from rollbook.analysis.sampling import task_order
from rollbook.api.episodes import check_annotation
from rollbook.errors import InputError
from rollbook.publish.publisher import Publisher
from rollbook.records.annotation import REVIEW, SAMPLE_PREFIX, Annotation, deciding, newest_answer
from rollbook.records.episode import MAX_INTEGER
from rollbook.records.frame import Frame
from rollbook.records.run import Run
from rollbook.records.values import plain
from rollbook.runs.results import RunResult, locate_runs, resolve_runs
from rollbook.scoring.annotators import Counts
from rollbook.settings import StrPath
from rollbook.store.annotations import add_annotations, read_annotations
from rollbook.store.database import Store
from rollbook.store.reader import read_frame, read_outcome_names, read_page
from rollbook.store.runs import list_checkpoints
from rollbook.store.selection import Page, Selection
from rollbook.text import one_line, plural

_NAME = re.compile(r"\w[\w. /-]{0,99}")
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}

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
            is_other = kept.result is not None and kept.scorer not in (None, REVIEW, scorer)
            if is_other and episode_id not in ids:
                raise InputError(
                    f"{name!r} would mix two scorers, since episodes left out here have it from "
                    f"{one_line(str(kept.scorer), 100)}: give another --name, or annotate them all"
                )

    def choose(self, limit: int | None, filters: Selection | None = None) -> dict[int, Run]:
        """The episodes that pass the filters, by id, with their runs.

        A limit takes the same tasks of every run, so that they can be paired, and one episode of
        each before any second. A higher limit keeps the episodes of a lower one.
        """
        if limit is not None and not (isinstance(limit, int) and limit > 0):
            raise InputError(f"--limit is {limit!r}: give a positive number of episodes")
        wanted = replace(filters or Selection(), run_ids=self.selection.run_ids)
        check_annotation(self.store, wanted)
        if not (rows := read_page(self.store, wanted, Page(MAX_INTEGER))):
            if wanted != self.selection:
                raise InputError("no episode passes the filters: loosen them")
            raise InputError(f"{self.runs[0].name!r} has no episodes: name another run")
        if limit is not None:
            random.Random(0).shuffle(rows)
            taken: defaultdict[object, Iterator[int]] = defaultdict(count)
            rows.sort(key=lambda row: (next(taken[row.run_id, row.task]), task_order(row.task)))
        runs = {run.run_id: run for run in self.runs}
        return {row.episode_id: runs[row.run_id] for row in rows[:limit]}

    @contextmanager
    def alone(self, name: str) -> Iterator[None]:
        """Wait for any other pass over this annotation of these runs, so as not to repeat it."""
        waiting = partial(log.info, "Waiting for another command that is annotating %s.", name)
        with ExitStack() as stack:
            for run_id in sorted(run.run_id for run in self.runs):
                stack.enter_context(self.store.exclusively(f"{run_id} {name}", waiting))
            yield

    def sample_places(self, name: str) -> dict[int, int]:
        """Each episode that `review` has drawn, with its place in its run's sample. The place is
        0 for one that has left the sample since."""
        rows = read_annotations(self.store, self.selection, SAMPLE_PREFIX + name)
        return {episode_id: int(own[-1].value or 0) for episode_id, own in rows.items()}

    def draw_sample(self, name: str, size: int = 0, upcoming: Collection[int] = ()) -> None:
        """Share `size` out among the runs. No run's sample gets smaller.

        A run's sample is the start of one fixed shuffle of its judged episodes, among which the
        `upcoming` ones count already. So it stays random, and keeps what labels it can, when the
        judge goes on to more episodes.
        """
        if not ((earlier := self.sample_places(name)) or size):
            return
        judged = set(upcoming)
        for episode_id, own in read_annotations(self.store, self.selection, name).items():
            if (answer := newest_answer(own)) and (answer.result is not None or answer.explanation):
                judged.add(episode_id)
        orders = [[at for at in _shuffled(frame) if at in judged] for _, frame in self.frames()]
        places = dict.fromkeys(earlier, 0)
        for index, order in enumerate(orders := sorted(filter(None, orders), key=len)):
            share = min(size // (len(orders) - index), len(order))
            size -= share
            length = max(share, *(earlier.get(at, 0) for at in order))
            places |= {at: place for place, at in enumerate(order[:length], start=1)}
        drawn = partial(Annotation, name=SAMPLE_PREFIX + name, source="sample")
        changed = [(at, place) for at, place in places.items() if earlier.get(at) != place]
        add_annotations(self.store, [(at, drawn(value=place or None)) for at, place in changed])


def _shuffled(frame: Frame) -> list[int]:
    """The episodes' ids, in an order that is the same in a copy or an export of the run."""
    seen: defaultdict[str, Iterator[int]] = defaultdict(count)
    keys = [task_order(f"review {next(seen[task])} {task}") for task in frame.tasks.tolist()]
    return [episode_id for _, episode_id in sorted(zip(keys, frame.ids.tolist(), strict=True))]


def read_value(given: Any, choices: Collection[str] = ()) -> bool | float | str:
    """A person's mark, as one of the choices if there are any. Other text stays as it is."""
    text = str(given).strip().casefold()
    if choices:
        return next((one for one in choices if one.casefold() == text), str(given))
    if not isinstance(given, str):
        return cast(bool | float, plain(given))
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    return _FLAGS.get(text, given)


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
