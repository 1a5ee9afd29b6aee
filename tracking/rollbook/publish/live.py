"""Showing runs in MLflow while they are being written, without holding up their writer."""

import threading
import time
from collections.abc import Iterable
from typing import Self

from rollbook.publish.publisher import Publisher
from rollbook.settings import Home

FIRST_AFTER_S = 2.0
"""A run that ends sooner is published only once."""
_SHORTEST_PAUSE_S, _PAUSE_FACTOR = 10.0, 20


class LivePublisher:
    """While its `with` block lasts, only its own thread uses the publisher."""

    def __init__(self, home: Home, publisher: Publisher | None) -> None:
        self._home, self._publisher = home, publisher
        self._run_ids: list[str] = []
        self.has_published = False
        self._is_ending = threading.Event()
        self._thread = threading.Thread(target=self._keep_publishing, daemon=True)

    def publish_soon(self, run_ids: Iterable[str]) -> None:
        self._run_ids = list(run_ids)

    def __enter__(self) -> Self:
        if self._publisher:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_ending.set()
        if self._thread.is_alive():
            self._thread.join()

    def _keep_publishing(self) -> None:
        pause = FIRST_AFTER_S
        while not self._is_ending.wait(pause):
            if self._run_ids:
                began = time.monotonic()
                try:
                    self._publish()
                except Exception:
                    return  # the run's end tries again, and warns
                self.has_published = True
                is_first = pause == FIRST_AFTER_S  # and mostly spent in starting MLflow
                busy = 0.0 if is_first else time.monotonic() - began
                pause = max(_SHORTEST_PAUSE_S, _PAUSE_FACTOR * busy)

    def _publish(self) -> None:
        from rollbook.publish.sync import sync  # slow to load
        from rollbook.store.database import Store
        from rollbook.store.runs import find_run, with_checkpoints

        assert self._publisher
        with Store(self._home, write=True) as store:
            for run_id in self._run_ids:
                for run in with_checkpoints(store, find_run(store, run_id)):
                    if not self._is_ending.is_set():
                        sync(store, run, self._publisher, is_live=True)
