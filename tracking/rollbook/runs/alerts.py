"""Telling of each problem of a running training once: in the log, and to a webhook."""

import json
import logging
import os
import subprocess
import sys
import threading
from contextlib import suppress
from urllib.parse import urlencode, urlsplit

from rollbook.analysis.diagnosis import Diagnosis, Event
from rollbook.errors import InputError
from rollbook.publish.local import DEFAULT_PORT, HOST, explorer_address
from rollbook.redaction import WEBHOOK_VARIABLE, redact
from rollbook.results.diagnosis import diagnose_run
from rollbook.results.training import Training
from rollbook.runs import webhook
from rollbook.settings import Home
from rollbook.text import one_line

_POSTED_FILE = "alerts.json"

log = logging.getLogger("rollbook")


class Alert(Event):
    """A problem of a training that is running."""

    run_id: str
    label: str
    url: str
    """The explorer's page of its episodes, or of the run if it has none."""

    def __repr__(self) -> str:
        return one_line(f"{self.kind} from step {self.onset_step}: {self.sentence}")


def check_webhook() -> None:
    """The message leaves the address out, since it is a secret."""
    if address := os.environ.get(WEBHOOK_VARIABLE, "").strip():
        with suppress(ValueError):
            parts = urlsplit(address)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
                return
        raise InputError(
            f"{WEBHOOK_VARIABLE} is no web address: give one that begins with https://"
        )


class Alerts:
    """The problems of one run that have been told so far. Any thread may add to them."""

    def __init__(self, home: Home, run_id: str) -> None:
        self._home, self._file = home, home.run_folder(run_id) / _POSTED_FILE
        self._lock = threading.Lock()
        self._told: dict[str, Alert] = {}
        self.last_step = {False: 0, True: 0}
        """How far the latest diagnosis reached, without the model's text and with it."""

    def so_far(self) -> list[Alert]:
        with self._lock:
            return list(self._told.values())

    def check(self, training: Training, with_text: bool) -> None:
        """Diagnose the training as it stands, and tell of the problems that are new."""
        diagnosis = diagnose_run(training.store, training.run, training.scan if with_text else None)
        with self._lock:
            for covered in {False, with_text}:
                self.last_step[covered] = diagnosis.last_step or 0
            for event in diagnosis.problems:
                key = f"{event.kind} {event.metric}" if event.kind == "dead_term" else event.kind
                if key not in self._told:
                    self._told[key] = alert = self._alert(diagnosis, event)
                    log.warning(
                        "%r Try: %s More: rollbook diagnose %s", alert, alert.advice, alert.run_id
                    )
                    if os.environ.get(WEBHOOK_VARIABLE, "").strip() and self._is_news(key, event):
                        _post(alert)

    def forget_after(self, step: int) -> None:
        """A training that resumes from before a problem began may run into it again."""
        if posted := self._posted():
            self._file.write_text(json.dumps({k: at for k, at in posted.items() if at <= step}))

    def _posted(self) -> dict[str, int]:
        """The onset of each problem that this process or an earlier one has posted."""
        with suppress(OSError, ValueError):
            return dict(json.loads(self._file.read_text()))
        return {}

    def _is_news(self, key: str, event: Event) -> bool:
        if key in (posted := self._posted()):
            return False
        with suppress(OSError):  # better twice than never
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_text(json.dumps(posted | {key: event.onset_step}))
        return True

    def _alert(self, diagnosis: Diagnosis, event: Event) -> Alert:
        root = explorer_address(self._home)
        if root.startswith("/"):
            root = f"http://{HOST}:{DEFAULT_PORT}{root}"
        query = {"run": diagnosis.run_id, "event": event.kind, "of": event.metric}
        page = f"episodes?{urlencode(query, errors='backslashreplace')}"
        url = f"{root}/{page if event.episodes else f'runs/{diagnosis.run_id}'}"
        return Alert(**vars(event), run_id=diagnosis.run_id, label=diagnosis.label, url=url)


def _post(alert: Alert) -> None:
    """From a process of its own, which nobody waits for, and which outlives a trainer's crash."""

    def inert(text: str) -> str:  # with `<`, a model's text could call a whole channel
        return (
            redact(one_line(text)).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
        )

    lines = [
        inert(f"Rollbook: {alert.label} ({alert.run_id}) has a problem"),
        inert(repr(alert)),
        inert(f"Try: {alert.advice}"),
        f"<{alert.url}|{'Its episodes' if alert.episodes else 'The run'}>",
    ]
    body = json.dumps({"text": "\n".join(lines), "unfurl_links": False, "unfurl_media": False})
    sender = subprocess.Popen(
        [sys.executable, "-I", webhook.__file__, WEBHOOK_VARIABLE],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert sender.stdin
    with sender.stdin:
        sender.stdin.write(body.encode())

    def warn_of_failure() -> None:
        with sender:
            if sender.stdout and (reason := sender.stdout.read().decode().strip()):
                log.warning("%s did not take an alert (%s)", WEBHOOK_VARIABLE, reason)

    threading.Thread(target=warn_of_failure, daemon=True).start()
