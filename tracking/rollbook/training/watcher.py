"""Keeps a training run's evidence folder and MLflow run up to date, from a subprocess.

There, plots, the audit and MLflow take none of the trainer's time, and cannot make it fail. The
trainer only signals that the store has changed, and gets back only warnings and alerts.
"""

import logging
import os
import pkgutil
import signal
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from rollbook.analysis.diagnosis import KINDS
from rollbook.errors import InputError, RollbookError, first_line
from rollbook.redaction import redact
from rollbook.results.training import Training
from rollbook.runs.alerts import Alert, Alerts, check_webhook
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.reader import count_episodes, read_frame
from rollbook.store.runs import find_run
from rollbook.store.selection import Selection
from rollbook.subprocesses import Subprocess, outliving_parent

_STOP_VARIABLE, _CALLBACK_VARIABLE = "ROLLBOOK_STOP_ON", "ROLLBOOK_ON_ALERT"
_NICENESS = 10
_IDLE_S = 0.2
_LARGE_ROLLOUT_COUNT, _LARGE_CHARACTER_COUNT = 5_000, 5_000_000
_LONGEST_WAIT_S = 3.0
"""How long a large training waits at its end."""

_OF_TEXT = frozenset({"answer_collapse", "rewarded_pattern"})
_MOST_LAG = 5
"""In steps; or a tenth of the steps so far, if that is more."""

log = logging.getLogger("rollbook")


class AlertRules(NamedTuple):
    """What to do when the diagnosis finds a problem."""

    on_alert: Callable[[Alert], object] | None
    stop_on: frozenset[str]

    @classmethod
    def check(cls, on_alert: object = None, stop_on: object = None) -> Self:
        """What is None comes from the environment, for trainers that start from a command line."""
        check_webhook()
        option = "stop_on" if stop_on is not None else _STOP_VARIABLE
        if stop_on is None:
            stop_on = os.environ.get(_STOP_VARIABLE, "")
        if isinstance(stop_on, str):
            stop_on = stop_on.replace(",", " ").split()
        kinds = list(stop_on) if isinstance(stop_on, Iterable) else [stop_on]
        if unknown := [kind for kind in kinds if kind not in KINDS]:
            raise InputError(f"{option} has {unknown[0]!r:.60}: give some of {', '.join(KINDS)}")
        if on_alert is None and (name := os.environ.get(_CALLBACK_VARIABLE)):
            try:
                on_alert = pkgutil.resolve_name(name)
            except (ImportError, AttributeError, ValueError) as error:
                raise InputError(
                    f"{_CALLBACK_VARIABLE} is {name!r} ({first_line(error)}): give module:function"
                ) from None
        if not (on_alert is None or callable(on_alert)):
            raise InputError(f"on_alert is {on_alert!r:.60}: give a function that takes an alert")
        return cls(on_alert, frozenset(map(str, kinds)))

    def call_back(self, alert: Alert) -> None:
        try:
            if self.on_alert:
                self.on_alert(alert)
        except Exception as error:
            log.warning("on_alert failed (%s). Training continues", redact(first_line(error)))


class Watcher:
    def __init__(
        self, home: Home, run_id: str, folder: Path, mlflow: bool, rules: AlertRules
    ) -> None:
        self._process = Subprocess(f"{__name__}:_Updater", home, run_id, folder, mlflow)
        self._rules, self._seen = rules, set[tuple[str, str]]()
        self._has_failed = False
        self.stopping_alert: Alert | None = None
        self._deadline = 0.0

    def start_countdown(self) -> None:
        """Call it as the training ends, so that summarising the run counts towards its wait."""
        self._deadline = time.monotonic() + _LONGEST_WAIT_S

    def nudge(self) -> None:
        """Signal that the store has new data."""
        self._process.send("nudge")

    def take_alerts(self, step: int | None) -> None:
        """Act on the problems that were found. At a `step`, first wait for a diagnosis if the last
        one is far behind, as it is only in a training whose steps are quick."""
        if not (self._rules.on_alert or self._rules.stop_on):
            return
        needs_text = not _OF_TEXT.isdisjoint(self._rules.stop_on)
        try:
            alerts: list[Alert] = self._process.call("alerts", step, needs_text)
        except Exception as error:  # if the process died, the next call starts it again
            if not self._has_failed:
                self._has_failed = True
                log.warning("the training could not be diagnosed (%s)", redact(first_line(error)))
            return
        for alert in alerts:
            if (key := (alert.kind, alert.metric)) not in self._seen:
                self._seen.add(key)
                self._rules.call_back(alert)
                if alert.kind in self._rules.stop_on:
                    self.stopping_alert = self.stopping_alert or alert

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        is_done = True
        try:
            if kind is not KeyboardInterrupt:
                is_done = self._process.call("finish", self._deadline - time.monotonic())
                self.take_alerts(None)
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
                "the run is stored, and a background process is finishing its report and any "
                "publishing. If the machine stops first: 'rollbook evidence' and 'rollbook sync'"
            )


class _Updater:
    """Runs in the subprocess. The work has a thread of its own, so that calls return at once."""

    def __init__(self, home: Home, run_id: str, folder: Path, mlflow: bool) -> None:
        os.nice(_NICENESS)
        self._home, self._run_id = home, run_id
        self._has_changed, self._is_finishing = threading.Event(), threading.Event()
        self._is_large, self._alerts = False, Alerts(home, run_id)
        self._work = ThreadPoolExecutor(1).submit(self._run, folder, mlflow)

    def nudge(self) -> None:
        self._has_changed.set()

    def alerts(self, step: int | None, with_text: bool) -> list[Alert]:
        if step is not None and step - self._alerts.last_step[with_text] >= max(
            _MOST_LAG, step / 10
        ):
            with Store(self._home) as store:
                self._alerts.check(Training(store, find_run(store, self._run_id)), with_text)
            self._alerts.last_step[with_text] = step
        return self._alerts.so_far()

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
        with BackgroundJobs(self._home, self._run_id, folder, mlflow, self._alerts) as jobs:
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
