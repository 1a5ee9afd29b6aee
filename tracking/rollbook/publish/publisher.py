"""MLflow, reached through a process of its own.

There its seconds of start-up overlap with the rollout, its global state stays apart from the
caller's, and a failure of any kind is only an answer that does not come.
"""

import json
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self, cast

from rollbook.errors import RollbookError
from rollbook.publish.local import mlflow_environment
from rollbook.publish.messages import Destination, Publication, Published
from rollbook.redaction import redact
from rollbook.settings import Home

_REST_S = 120
_hangs: dict[tuple[Path, str | None], tuple[float, str]] = {}
"""Until when to leave an MLflow alone, and why: a command of many runs waits for it only once."""


class PublishError(RollbookError):
    """MLflow could not be reached, or refused. The store is not affected."""


class Publisher:
    """Any thread may use it. After a hang its process is started again, but not at once."""

    _is_connected: bool

    def __init__(self, home: Home) -> None:
        """Begin to load MLflow. Nothing is touched until `connect` or a request."""
        self._home = home
        self._place = (home.path, home.tracking_uri)
        self._is_closed = False
        self._turn = threading.RLock()
        self._start()

    def connect(self) -> None:
        """Have the database and the experiment opened or made, without waiting for it."""
        with self._turn:
            if not self._is_connected:
                self._is_connected = True
                home = self._home
                home.create()
                destination = Destination(
                    home=str(home.path), tracking_uri=home.tracking_uri, experiment=home.experiment
                )
                self._send("connect", destination)

    def forget_hang(self) -> None:
        """Ask MLflow even if it hung a moment ago."""
        _hangs.pop(self._place, None)

    def experiment_id(self) -> str:
        return cast(str, self._ask("experiment_id"))

    def published(self) -> dict[str, Published]:
        return cast(dict[str, Published], self._ask("published"))

    def publish(self, publication: Publication) -> str:
        return cast(str, self._ask("publish", publication))

    def attach(self, mlflow_run_id: str, file: Path, folder: str) -> None:
        """Add a file to a run's artifacts, in place of any of the same name."""
        self._ask("attach", mlflow_run_id, str(file), folder)

    def reopen(self, run_id: str) -> None:
        """Have a run that goes on shown as running again, without waiting for it."""
        with self._turn:
            self.connect()
            self._send("reopen", run_id)

    def delete(self, run_id: str) -> list[str]:
        """Remove our run of this id, if it is there. Returns the URIs of artifacts that stay."""
        return cast(list[str], self._ask("delete", run_id))

    def close(self) -> None:
        self._is_closed = True
        self._process.kill()  # which ends another thread's wait for an answer
        with self._turn:
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self) -> None:
        self._is_connected = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rollbook.publish.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # With MLflow's own defaults a dead server holds up one call for four minutes.
            env=mlflow_environment(MLFLOW_HTTP_REQUEST_MAX_RETRIES="0"),
            start_new_session=True,
        )

    def _stop(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()
            self._process.wait()
        self._log.close()

    def _send(self, call: str, *arguments: Any) -> None:
        requests = cast(IO[bytes], self._process.stdin)
        with suppress(BrokenPipeError):  # the missing answer reports it
            requests.write(json.dumps([call, arguments]).encode() + b"\n")
            requests.flush()

    def _ask(self, call: str, *arguments: Any) -> Any:
        with self._turn:
            answer = self._refusal() or self._exchange(call, arguments)
        if "error" in answer:
            where = self._home.tracking_uri or self._home.path
            raise PublishError(redact(f"MLflow at {where} failed ({answer['error']})"))
        return answer["result"]

    def _refusal(self) -> dict[str, Any] | None:
        until, reason = _hangs.get(self._place, (0.0, ""))
        if self._is_closed:
            return {"error": "publishing was stopped"}
        return {"error": reason} if time.monotonic() < until else None

    def _exchange(self, call: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
        if self._process.poll() is not None:
            self._stop()
            self._start()
        try:
            self.connect()
            self._send(call, *arguments)
            line = cast(IO[bytes], self._process.stdout).readline()
        except BaseException:  # its late answer must not be taken for that to the next request
            self._stop()
            raise
        if line.endswith(b"\n"):
            return cast(dict[str, Any], json.loads(line))
        reason = self._last_words()
        self._stop()
        if not self._is_closed:
            _hangs[self._place] = (time.monotonic() + _REST_S, reason)
        return {"error": reason}

    def _last_words(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2] or "it died"
