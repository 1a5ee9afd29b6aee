"""Turning each of very many episodes into text, on several cores."""

import gc
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

from sqlalchemy import func, select

from rollbook.errors import RollbookError
from rollbook.records.episode import Episode
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.episodes import load_episodes
from rollbook.store.reader import read_ids
from rollbook.store.selection import Selection
from rollbook.store.tables import episodes
from rollbook.store.totals import total_columns
from rollbook.subprocesses import Subprocess

T = TypeVar("T")
Work = Callable[[int, int, Episode], T]
"""Given an episode's place in the selection, its id, and the episode. It must be picklable."""

FEWEST_EPISODES = 10_000
"""Below this, starting the processes takes longer than they save."""
_MOST_WORKERS, _MOST_TURNS, _AT_ONCE = 4, 32, 100


def map_episodes(store: Store, selection: Selection, work: Work[T]) -> Iterator[T]:
    """In the order of `read_ids`. Long episodes stay in this process, one in memory at a time."""
    ids, count = read_ids(store, selection), min(os.cpu_count() or 1, _MOST_WORKERS)
    if len(ids) < FEWEST_EPISODES or count < 2 or _most_turns(store, selection) > _MOST_TURNS:
        yield from _apply(store, work, 0, ids)
        return
    with ThreadPoolExecutor(2 * count) as threads, ExitStack() as stack:
        workers = [
            stack.enter_context(Subprocess(f"{__name__}:_Worker", store.home)) for _ in range(count)
        ]
        pending: deque[Future[list[T]]] = deque()
        try:
            for number, start in enumerate(range(0, len(ids), _AT_ONCE)):
                batch = work, start, ids[start : start + _AT_ONCE]
                pending.append(threads.submit(workers[number % count].call, "apply", *batch))
                if len(pending) >= 2 * count:
                    yield from pending.popleft().result()
            for last in pending:
                yield from last.result()
        except ChildProcessError as error:
            raise RollbookError(
                f"a process that reads episodes ended ({error}): try again"
            ) from None


class _Worker:
    def __init__(self, home: Home) -> None:
        self._store = Store(home)
        gc.set_threshold(100_000)

    def apply(self, work: Work[Any], start: int, ids: Sequence[int]) -> list[Any]:
        return list(_apply(self._store, work, start, ids))


def _apply(store: Store, work: Work[T], start: int, ids: Sequence[int]) -> Iterator[T]:
    for place, (episode_id, episode) in enumerate(load_episodes(store, ids), start):
        yield work(place, episode_id, episode)


def _most_turns(store: Store, selection: Selection) -> int:
    with store.reading() as connection:
        turns = func.max(total_columns(connection)["turn_count"])
        return (
            connection.scalar(select(turns).select_from(episodes).where(selection.condition())) or 0
        )
