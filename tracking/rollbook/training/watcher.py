"""Keeps a training run's evidence folder and MLflow run up to date, from a subprocess.

There, plots, the audit and MLflow take none of the trainer's time, and cannot make it fail. The
trainer only signals that the store has changed, and gets back only warnings.
"""

import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from rollbook.errors import first_line
from rollbook.redaction import redact
from rollbook.settings import Home
from rollbook.subprocesses import Subprocess

_NICENESS = 10
_IDLE_S = 0.2

log = logging.getLogger("rollbook")


class Watcher:
    def __init__(self, home: Home, run_id: str, folder: Path, mlflow: bool) -> None:
        self._process = Subprocess(f"{__name__}:_Updater", home, run_id, folder, mlflow)

    def nudge(self) -> None:
        """Signal that the store has new data."""
        self._process.send("nudge")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._process:
            if kind is KeyboardInterrupt:
                return
            try:
                self._process.call("finish")
            except Exception as error:
                log.warning(
                    "the evidence folder and MLflow may be out of date (%s). The run is stored: "
                    "update them with 'rollbook evidence' and 'rollbook sync'",
                    redact(first_line(error)),
                )


class _Updater:
    """Runs in the subprocess. The work has a thread of its own, so that calls return at once."""

    def __init__(self, home: Home, run_id: str, folder: Path, mlflow: bool) -> None:
        os.nice(_NICENESS)
        self._has_changed, self._is_finishing = threading.Event(), threading.Event()
        self._work = ThreadPoolExecutor(1).submit(self._run, home, run_id, folder, mlflow)

    def nudge(self) -> None:
        self._has_changed.set()

    def finish(self) -> None:
        self._is_finishing.set()
        self._has_changed.set()
        self._work.result()

    def _run(self, home: Home, run_id: str, folder: Path, mlflow: bool) -> None:
        from rollbook.training.background import BackgroundJobs

        self._has_changed.wait()  # until then the store may not exist
        with BackgroundJobs(home, run_id, folder, mlflow) as jobs:
            while not self._is_finishing.is_set():
                if self._has_changed.is_set():
                    self._has_changed.clear()
                    jobs.mark_stale()
                if not jobs.do_next_job():
                    self._is_finishing.wait(_IDLE_S)
            jobs.finish()
