"""Ends the publisher's process when MLflow hangs, but not while it is making progress.

A time-out for each request is not enough: a server that sends a byte at a time never triggers it,
and fifty slow responses add up. So the process has a time budget of a few seconds. Waiting uses it
up, and progress refills it: a request started, bytes sent, or CPU time.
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

_TIMEOUT_VARIABLE = "MLFLOW_HTTP_REQUEST_TIMEOUT"
_DEFAULT_LIMIT_S = 8.0
_TICK_S = 0.1
_REQUESTS_PER_LIMIT = 16
_MIN_UPLOAD_BYTES_PER_S = 50_000
_MIN_STORAGE_BYTES_PER_S = 10_000_000
"""A server may copy an upload to its artifact store before it responds."""
_HTTP_METHODS = (b"GET ", b"POST ", b"PUT ", b"PATCH ", b"DELETE ", b"HEAD ")


def take_over_timeout() -> float:
    """Return the user's limit, and lift MLflow's own, which takes a large upload for a hang."""
    limit = _DEFAULT_LIMIT_S
    with suppress(KeyError, ValueError):
        limit = max(float(os.environ[_TIMEOUT_VARIABLE]), 1)
    os.environ[_TIMEOUT_VARIABLE] = "86400"
    return limit


class Watchdog:
    def __init__(self, limit_s: float, is_server: bool) -> None:
        self._limit = self._budget = limit_s
        # A database's responses cannot be counted from here, but each takes a little CPU.
        self._cpu_weight = 2 if is_server else 100
        self._request_bytes = 0
        self._is_armed = False
        self._heartbeat: Path | None = None
        self._has_lock = False
        sys.addaudithook(self._on_audit_event)
        threading.Thread(target=self._watch, daemon=True).start()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._is_armed = True
        try:
            yield
        finally:
            self._is_armed = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_armed, self._is_armed = self._is_armed, False
        try:
            yield
        finally:
            self._is_armed = was_armed

    @contextmanager
    def holding(self, lock: Path) -> Iterator[None]:
        """Hold a lock that publishers share. Waiting is free while its holder makes progress."""
        self._heartbeat = lock.with_suffix(".busy")
        try:
            with FileLock(lock).acquire(poll_interval=0.25):
                self._has_lock = True
                yield
        finally:
            self._heartbeat, self._has_lock = None, False

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "http.client.send" and isinstance(data := arguments[1], bytes):
            if data.startswith(_HTTP_METHODS):
                self._request_bytes = 0
                self._add_time(self._limit / _REQUESTS_PER_LIMIT)
            self._request_bytes += len(data)
            self._add_time(len(data) / _MIN_UPLOAD_BYTES_PER_S)

    def _add_time(self, seconds: float) -> None:
        most = self._limit + self._request_bytes / _MIN_STORAGE_BYTES_PER_S
        self._budget = min(self._budget + seconds, most)

    def _watch(self) -> None:
        cpu_s, last_beat = 0.0, 0
        while self._budget > 0:
            time.sleep(_TICK_S)
            before, cpu_s = cpu_s, time.process_time() - time.thread_time()
            # Count ticks, not clock time, so that a suspended or overloaded machine is no hang.
            change = (cpu_s - before) * self._cpu_weight - _TICK_S
            self._add_time(change if self._is_armed else _TICK_S)
            with suppress(OSError):
                if (heartbeat := self._heartbeat) is None:
                    continue
                if self._has_lock:
                    if self._budget > 0.8 * self._limit:
                        heartbeat.touch()
                elif (beat := heartbeat.stat().st_mtime_ns) != last_beat:
                    last_beat, self._budget = beat, self._limit
        reason = f"no progress for {self._limit:g} s; if it is only slow, raise {_TIMEOUT_VARIABLE}"
        os.write(2, f"\n{reason}\n".encode())
        os._exit(1)
