"""One pass of an annotator over stored episodes. Whatever stops it, what it has made is kept."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice

from tqdm import tqdm

from rollbook.errors import InputError, RollbookError
from rollbook.records.annotation import FAILED, Annotation
from rollbook.redaction import redact
from rollbook.rollout.concurrency import Workers
from rollbook.rollout.user_code import describe_failure
from rollbook.scoring.annotators import Annotator, Group, Mark
from rollbook.store.annotations import Annotated, add_annotations, read_annotations
from rollbook.store.database import Store
from rollbook.store.selection import Selection

_STORE_EVERY_S = 0.5
_FAILURES_IN_A_ROW = 20
"""After so many, a costly annotator is taken to be down."""


@dataclass
class Tally:
    new_count: int = 0
    earlier_count: int = 0
    """Episodes that the same scorer had already annotated."""
    failed_count: int = 0
    first_failure: str | None = None


def run_pass(
    store: Store, selection: Selection, ids: Sequence[int], name: str, annotator: Annotator
) -> Tally:
    """Annotate those of the selection's `ids` that this scorer has not."""
    earlier = read_annotations(store, selection, name)
    todo = [one for one in ids if not _is_done(earlier.get(one, ()), annotator)]
    todo.sort(key=lambda one: one in earlier)  # or those that always fail could stop every pass
    work = _Pass(store, todo, name, annotator)
    work.tally.earlier_count = len(ids) - len(todo)
    work.run()
    return work.tally


def _is_done(earlier: Sequence[Annotation], annotator: Annotator) -> bool:
    newest = next((one for one in reversed(earlier) if one.source != "person"), None)
    is_same = newest and (newest.source, newest.scorer) == (annotator.source, annotator.scorer)
    return bool(newest and is_same and not newest.has_failed)


class _Pass:
    def __init__(self, store: Store, ids: Sequence[int], name: str, annotator: Annotator) -> None:
        self._store, self._name, self._annotator = store, name, annotator
        self._ids, self._wanted = ids, set(ids)
        self._bar = tqdm(total=len(ids), unit="episode", disable=None, leave=False)
        self._lock, self._storing = threading.Lock(), threading.Lock()
        self._pending: list[Annotated] = []
        self._stored_at = time.monotonic()
        self._failures_in_a_row = 0
        self._is_stopped = False
        self.tally = Tally()

    def run(self) -> None:
        annotator, batches = self._annotator, self._batches()
        try:
            if annotator.workers > 1 or annotator.is_costly:
                workers = Workers(batches, annotator.worker_count)
                workers.run(partial(self._work, workers.take))
            else:  # only on the main thread does Ctrl-C end a regex search, or an alarm ring
                self._work(partial(next, batches, None))
        finally:
            with self._lock:
                self._is_stopped = True
            with self._bar:
                self._store_pending()

    def _batches(self) -> Iterator[list[Group]]:
        groups = self._annotator.groups(self._ids)
        episodes = self._annotator.read(self._store, list(chain.from_iterable(groups)))
        read = (list(islice(episodes, len(group))) for group in groups)
        while batch := list[Group](islice(read, self._annotator.batch_size())):
            yield batch

    def _work(self, take: Callable[[], list[Group] | None]) -> None:
        while batch := take():
            ids = [episode_id for group in batch for episode_id, _ in group]
            for episode_id, mark in zip(ids, self._marks(batch), strict=True):
                if isinstance(mark, Exception):
                    mark = Mark(None, FAILED + redact(describe_failure(mark)))
                if episode_id in self._wanted:
                    self._keep(episode_id, mark)
            if self._annotator.is_costly or time.monotonic() - self._stored_at > _STORE_EVERY_S:
                self._store_pending()

    def _marks(self, batch: list[Group]) -> Sequence[Mark | Exception]:
        try:
            return self._annotator.mark_groups(batch)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            if len(batch) > 1:  # so that only the group at fault fails
                return [mark for group in batch for mark in self._marks([group])]
            return [RollbookError(describe_failure(error))] * len(batch[0])

    def _keep(self, episode_id: int, mark: Mark) -> None:
        annotator, tally, result = self._annotator, self.tally, mark.result
        annotation = Annotation(
            name=self._name,
            source=annotator.source,
            value=None if isinstance(result, str) else result,
            text=result if isinstance(result, str) else None,
            explanation=mark.explanation,
            scorer=annotator.scorer,
        )
        with self._lock:
            if self._is_stopped:
                return
            self._pending.append((episode_id, annotation))
            self._bar.update()
            if not annotation.has_failed:
                tally.new_count, self._failures_in_a_row = tally.new_count + 1, 0
                return
            reason = f"episode {episode_id}: {str(mark.explanation).removeprefix(FAILED)}"
            tally.failed_count, tally.first_failure = (
                tally.failed_count + 1,
                tally.first_failure or reason,
            )
            self._failures_in_a_row += 1
            if annotator.is_costly and self._failures_in_a_row >= _FAILURES_IN_A_ROW:
                raise RollbookError(
                    f"the {annotator.source} failed {_FAILURES_IN_A_ROW} times in a row ({reason})."
                    " The annotations so far are kept: run the command again to go on"
                )

    def _store_pending(self) -> None:
        """Whoever waited for another worker's commit stores all that gathered meanwhile."""
        with self._storing:
            with self._lock:
                pending, self._pending = self._pending, []
            if pending:
                add_annotations(self._store, pending)
            self._stored_at = time.monotonic()
