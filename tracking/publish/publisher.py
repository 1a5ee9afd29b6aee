"""MLflow, reached through a process of its own.

There its seconds of start-up overlap with the rollout, its global state stays apart from the
caller's, and a failure of any kind is only an answer that does not come.
"""

import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self, cast

from tracking.errors import RollbookError
from tracking.publish.local import mlflow_environment
from tracking.publish.messages import Destination, Publication, Published
from tracking.redaction import redact
from tracking.settings import Home


class PublishError(RollbookError):
    """MLflow could not be reached, or refused. The store is not affected."""


class Publisher:
    def __init__(self, home: Home) -> None:
        """Begin to load MLflow. Nothing is touched until `connect` or a request."""
        self._home = home
        self._is_connected = False
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tracking.publish.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            # With MLflow's own defaults a dead server holds up one call for four minutes.
            env=mlflow_environment(
                MLFLOW_HTTP_REQUEST_MAX_RETRIES="0", MLFLOW_HTTP_REQUEST_TIMEOUT="10"
            ),
            start_new_session=True,
        )

    def connect(self) -> None:
        """Have the database and the experiment opened or made, without waiting for it."""
        if not self._is_connected:
            self._is_connected = True
            home = self._home
            home.create()
            self._send(
                "connect",
                Destination(
                    home=str(home.path), tracking_uri=home.tracking_uri, experiment=home.experiment
                ),
            )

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

    def delete(self, run_id: str) -> None:
        """Remove our run of this id, if it is there, so that the id can be published anew."""
        self._ask("delete", run_id)

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()
        self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, call: str, *arguments: Any) -> None:
        requests = cast(IO[bytes], self._process.stdin)
        with suppress(BrokenPipeError):  # the missing answer reports it
            requests.write(json.dumps([call, arguments]).encode() + b"\n")
            requests.flush()

    def _ask(self, call: str, *arguments: Any) -> Any:
        self.connect()
        self._send(call, *arguments)
        line = cast(IO[bytes], self._process.stdout).readline()
        answer = json.loads(line) if line.endswith(b"\n") else {"error": self._last_words()}
        if "error" in answer:
            where = self._home.tracking_uri or self._home.path
            raise PublishError(redact(f"MLflow at {where} failed ({answer['error']})"))
        return answer["result"]

    def _last_words(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2] or "it died"
