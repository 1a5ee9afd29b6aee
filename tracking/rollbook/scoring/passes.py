"""One pass of an annotator over stored episodes. Whatever stops it, what it has made is kept."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tqdm import tqdm

from rollbook.errors import InputError, RollbookError
from rollbook.records.annotation import FAILED, Annotation
from rollbook.records.episode import Episode
from rollbook.redaction import redact
from rollbook.rollout.concurrency import Supervisor
from rollbook.rollout.user_code import describe_failure
from rollbook.scoring.annotators import Annotator, Mark
from rollbook.store.annotations import Annotated, add_annotations, read_annotations
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes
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
        self._episodes = read_episodes(store, Selection.of_ids(ids))
        self._bar = tqdm(total=len(ids), unit="episode", disable=None, leave=False)
        self._lock = threading.Lock()
        self._pending: list[Annotated] = []
        self._stored_at = time.monotonic()
        self._failures_in_a_row = 0
        self._is_stopped = False
        self.tally = Tally()

    def run(self) -> None:
        try:
            if self._annotator.workers > 1 or self._annotator.is_costly:
                Supervisor().run(self._work, self._annotator.workers)
            else:  # only on the main thread does Ctrl-C end a regex search, or an alarm ring
                self._work()
        finally:
            with self._lock, self._bar:
                self._is_stopped = True
                self._store_pending()

    def _work(self) -> None:
        while item := self._next():
            try:
                mark = self._annotator.mark(*item)
            except InputError:
                raise
            except (Exception, SystemExit) as error:
                mark = Mark(None, FAILED + redact(describe_failure(error)))
            self._keep(item[0], mark)

    def _next(self) -> tuple[int, Episode] | None:
        with self._lock:
            return None if self._is_stopped else next(self._episodes, None)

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
            if annotator.is_costly or time.monotonic() - self._stored_at > _STORE_EVERY_S:
                self._store_pending()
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
        pending, self._pending = self._pending, []
        add_annotations(self._store, pending)
        self._stored_at = time.monotonic()
