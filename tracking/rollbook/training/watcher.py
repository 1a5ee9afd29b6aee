"""Keeps a training run's evidence folder and MLflow run up to date, from a subprocess.

There, plots, the audit and MLflow take none of the trainer's time, and cannot make it fail. The
trainer only signals that the store has changed, and gets back only warnings.
"""

import logging
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np

from rollbook.errors import RollbookError, first_line
from rollbook.redaction import redact
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.reader import count_episodes, read_frame
from rollbook.store.selection import Selection
from rollbook.subprocesses import Subprocess, outliving_parent

_NICENESS = 10
_IDLE_S = 0.2
_LARGE_ROLLOUT_COUNT, _LARGE_CHARACTER_COUNT = 5_000, 5_000_000
_LONGEST_WAIT_S = 3.0
"""How long a large training waits at its end."""

log = logging.getLogger("rollbook")


class Watcher:
    def __init__(self, home: Home, run_id: str, folder: Path, mlflow: bool) -> None:
        self._process = Subprocess(f"{__name__}:_Updater", home, run_id, folder, mlflow)
        self._deadline = 0.0

    def start_countdown(self) -> None:
        """Call it as the training ends, so that summarising the run counts towards its wait."""
        self._deadline = time.monotonic() + _LONGEST_WAIT_S

    def nudge(self) -> None:
        """Signal that the store has new data."""
        self._process.send("nudge")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        is_done = True
        try:
            if kind is not KeyboardInterrupt:
                is_done = self._process.call("finish", self._deadline - time.monotonic())
        except Exception as error:
            log.warning(
                "the evidence folder and MLflow may be out of date (%s). The run is stored: "
                "update them with 'rollbook evidence' and 'rollbook sync'",
                redact(first_line(error)),
            )
        finally:
            if is_done:
                self._process.close()
        if not is_done:
            log.warning(
                "the run is stored, and a background process is finishing its report and its "
                "MLflow run. If the machine stops first: 'rollbook evidence' and 'rollbook sync'"
            )


class _Updater:
    """Runs in the subprocess. The work has a thread of its own, so that calls return at once."""

    def __init__(self, home: Home, run_id: str, folder: Path, mlflow: bool) -> None:
        os.nice(_NICENESS)
        self._home, self._run_id = home, run_id
        self._has_changed, self._is_finishing = threading.Event(), threading.Event()
        self._is_large = False
        self._work = ThreadPoolExecutor(1).submit(self._run, folder, mlflow)

    def nudge(self) -> None:
        self._has_changed.set()

    def finish(self, timeout: float) -> bool:
        """Return whether all is done. The report of a large training reads all its text, so the
        trainer does not wait for that: this process goes on alone, and then ends itself."""
        deadline = time.monotonic() + timeout
        self._is_large = _is_large(self._home, self._run_id)
        self._is_finishing.set()
        self._has_changed.set()
        if not self._is_large or wait([self._work], deadline - time.monotonic()).done:
            self._work.result()
            return True
        outliving_parent.acquire()
        threading.Thread(target=self._end_when_done).start()
        return False

    def _end_when_done(self) -> None:
        if error := self._work.exception():
            log.warning("the report could not be finished (%s)", redact(first_line(error)))
        os.killpg(0, signal.SIGKILL)

    def _run(self, folder: Path, mlflow: bool) -> None:
        from rollbook.training.background import BackgroundJobs

        self._has_changed.wait()  # until then the store may not exist
        with BackgroundJobs(self._home, self._run_id, folder, mlflow) as jobs:
            while not self._is_finishing.is_set():
                if self._has_changed.is_set():
                    self._has_changed.clear()
                    jobs.mark_stale()
                if not jobs.do_next_job():
                    self._is_finishing.wait(_IDLE_S)
            jobs.finish(publish_first=self._is_large)


def _is_large(home: Home, run_id: str) -> bool:
    selection = Selection.of_run(run_id)
    # There is no store if the training could not start.
    with suppress(RollbookError), Store(home) as store:
        if count_episodes(store, selection) > _LARGE_ROLLOUT_COUNT:
            return True
        return bool(np.nansum(read_frame(store, selection).characters) > _LARGE_CHARACTER_COUNT)
    return False
