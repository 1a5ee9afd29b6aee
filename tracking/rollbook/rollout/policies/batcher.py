"""Gathering the calls of many threads into batches, for one thread to work on."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Generic, TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")

# The callers that one batch releases come back a moment apart.
_GATHER_S = 0.02


class Batcher(Generic[Item, Answer]):
    """`work` answers each item of a batch, with an exception for one that failed alone."""

    def __init__(self, work: Callable[[list[Item]], Sequence[Answer | Exception]]) -> None:
        self._work = work
        self._waiting: queue.SimpleQueue[tuple[Item, Future[Answer]]] = queue.SimpleQueue()
        # Not a daemon, as the callers are: Python aborts if it exits with one inside PyTorch.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="rollbook-batcher")

    def ask(self, item: Item) -> Answer:
        future: Future[Answer] = Future()
        self._waiting.put((item, future))
        self._thread.submit(self._answer_waiting)
        return future.result()

    def close(self) -> None:
        """Wait until every caller has its answer."""
        self._thread.shutdown()

    def _answer_waiting(self) -> None:
        if self._waiting.empty():
            return
        batch = []
        with suppress(queue.Empty):
            while True:
                batch.append(self._waiting.get(timeout=_GATHER_S))
        try:
            answers = self._work([item for item, _ in batch])
        except Exception as error:
            answers = [error] * len(batch)
        for (_, future), answer in zip(batch, answers, strict=True):
            if isinstance(answer, Exception):
                future.set_exception(answer)
            else:
                future.set_result(answer)
