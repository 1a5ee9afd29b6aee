"""Ending the publisher's process when MLflow hangs, but never while work is getting done.

A time-out for each request would not do: a server that trickles never trips it, and fifty slow
answers add up. So the process has a few seconds in hand. Waiting spends them, and progress earns
them back: a request begun, bytes sent, or time on the CPU.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

LIMIT_S = 8.0
LIMIT_SETTING = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_TICK_S = 0.1
_REQUESTS_PER_LIMIT = 16
_SLOWEST_UPLOAD = 50_000
_SLOWEST_FILING = 10_000_000
"""In bytes a second: a server may pass an upload on to its artifact store before it answers."""
_METHODS = (b"GET ", b"POST ", b"PUT ", b"PATCH ", b"DELETE ", b"HEAD ")


class Watchdog:
    def __init__(self, limit_s: float, is_server: bool) -> None:
        self._limit = self._in_hand = limit_s
        # A database's answers cannot be counted from here, but each takes a little CPU.
        self._cpu_worth = 2 if is_server else 100
        self._request_bytes = 0
        self._is_armed = False
        self._beacon: Path | None = None
        self._has_lock = False
        sys.addaudithook(self._hear)
        threading.Thread(target=self._watch, daemon=True).start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._is_armed = True
        try:
            yield
        finally:
            self._is_armed = False

    @contextmanager
    def holding(self, lock: Path) -> Iterator[None]:
        """Take turns with other publishers. Waiting for one that is getting on costs nothing."""
        self._beacon = lock.with_suffix(".busy")
        try:
            with FileLock(lock).acquire(poll_interval=0.25):
                self._has_lock = True
                yield
        finally:
            self._beacon, self._has_lock = None, False

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "http.client.send" and isinstance(data := arguments[1], bytes):
            if data.startswith(_METHODS):
                self._request_bytes = 0
                self._earn(self._limit / _REQUESTS_PER_LIMIT)
            self._request_bytes += len(data)
            self._earn(len(data) / _SLOWEST_UPLOAD)

    def _earn(self, seconds: float) -> None:
        most = self._limit + self._request_bytes / _SLOWEST_FILING
        self._in_hand = min(self._in_hand + seconds, most)

    def _watch(self) -> None:
        worked, signalled = 0.0, 0
        while self._in_hand > 0:
            time.sleep(_TICK_S)
            before, worked = worked, time.process_time() - time.thread_time()
            # Ticks, and not the clock, so that a suspended or overloaded machine is no hang.
            self._earn((worked - before) * self._cpu_worth - _TICK_S if self._is_armed else _TICK_S)
            with suppress(OSError):
                if (beacon := self._beacon) is None:
                    continue
                if self._has_lock:
                    if self._in_hand > 0.8 * self._limit:
                        beacon.touch()
                elif (stamp := beacon.stat().st_mtime_ns) != signalled:
                    signalled, self._in_hand = stamp, self._limit
        reason = f"it kept us waiting for {self._limit:g} s; raise {LIMIT_SETTING} if it is slow"
        os.write(2, f"\n{reason}\n".encode())
        os._exit(1)
