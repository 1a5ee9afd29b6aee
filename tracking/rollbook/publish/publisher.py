"""The MLflow client, run in a subprocess.

There, MLflow's slow import overlaps with the rollout, its global state stays separate from the
caller's, and the watchdog can end it when a server hangs.
"""

import gc
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from rollbook.errors import RollbookError, first_line
from rollbook.publish.local import mlflow_environment
from rollbook.publish.messages import Destination, Publication, Published
from rollbook.redaction import redact
from rollbook.settings import Home
from rollbook.subprocesses import Subprocess

if TYPE_CHECKING:
    from rollbook.publish.client import Experiment

_DATABASE_CREATION_S = 180
"""How long to wait for another process that is creating MLflow's tables."""
_BACKOFF_S = 120
_hangs: dict[tuple[Path, str | None], tuple[float, str]] = {}
"""Until when to skip an MLflow that hung, and why, so that a command waits for it only once."""


class PublishError(RollbookError):
    """MLflow could not be reached, or rejected a request. The store is not affected."""


class Publisher:
    """Thread-safe. After a hang, requests fail at once for two minutes."""

    def __init__(self, home: Home) -> None:
        """Start importing MLflow. Nothing is read or written until `connect` or a request."""
        self._home = home
        self._key = (home.path, home.tracking_uri)
        self._is_connected = self._is_closed = False
        self._lock = threading.Lock()
        destination = Destination(
            home=str(home.path),
            tracking_uri=home.tracking_uri,
            experiment=home.experiment,
            experiment_id=home.experiment_id,
        )
        # With MLflow's default retries, a dead server blocks one call for four minutes.
        env = mlflow_environment(MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
        self._process = Subprocess(f"{__name__}:_Client", destination, env=env)

    def connect(self) -> None:
        """Open or create the database and the experiment, in the background."""
        if not self._is_connected:
            self._home.create()
            self._is_connected = True
            self._send("experiment_id")

    def forget_hang(self) -> None:
        """Contact MLflow even if it hung a moment ago."""
        _hangs.pop(self._key, None)

    def experiment_id(self) -> str:
        return cast(str, self._call("experiment_id"))

    def published(self) -> dict[str, Published]:
        return cast(dict[str, Published], self._call("published"))

    def publish(self, publication: Publication) -> str:
        return cast(str, self._call("publish", publication))

    def attach(self, mlflow_run_id: str, file: Path, folder: str) -> None:
        """Add a file to a run's artifacts, replacing any of the same name."""
        self._call("attach", mlflow_run_id, str(file), folder)

    def reopen(self, run_id: str) -> None:
        """Mark a resumed run as running again, in the background."""
        self.connect()
        self._send("set_status", run_id, "RUNNING")

    def mark_interrupted(self, run_id: str) -> None:
        self._call("set_status", run_id, "KILLED")

    def delete(self, run_id: str) -> list[str]:
        """Delete the run, if MLflow has it. Returns the URIs of artifacts that remain."""
        return cast(list[str], self._call("delete", run_id))

    def close(self) -> None:
        self._is_closed = True
        self._process.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, method: str, *args: Any) -> None:
        with suppress(ChildProcessError):  # it is closed
            self._process.send("request", method, *args)

    def _call(self, method: str, *args: Any) -> Any:
        with self._lock:  # so that a thread that queued behind a hang does not wait again
            until, reason = _hangs.get(self._key, (0.0, ""))
            if time.monotonic() < until:
                raise self._error(reason)
            self.connect()
            try:
                return self._process.call("request", method, *args)
            except ChildProcessError as error:
                if self._is_closed:
                    raise self._error("publishing was stopped") from None
                reason = str(error).removeprefix("exit status 1: ")  # the watchdog's message
                _hangs[self._key] = (time.monotonic() + _BACKOFF_S, reason)
                raise self._error(reason) from None
            except Exception as error:
                raise self._error(first_line(error)) from None

    def _error(self, reason: str) -> PublishError:
        where = self._home.tracking_uri or self._home.path
        return PublishError(redact(f"MLflow at {where} failed ({reason})"))


class _Client:
    """Runs in the subprocess, and forwards requests to the `Experiment`."""

    def __init__(self, destination: Destination) -> None:
        # Importing MLflow creates a million objects and no garbage; collecting would only slow it.
        gc.disable()
        if not (uri := destination["tracking_uri"]):
            # MLflow imports these if it can, which takes a second, but works without them. A
            # plug-in for another server might need them, so they are hidden only for a local one.
            sys.modules.update(dict.fromkeys(["pandas", "scipy"]))  # type: ignore[arg-type]
        from rollbook.publish.client import is_server
        from rollbook.publish.watchdog import Watchdog, take_over_timeout

        self._destination = destination
        self._watchdog = Watchdog(take_over_timeout(), is_server(uri))
        self._experiment: Experiment | None = None

    def request(self, method: str, *args: Any) -> Any:
        try:
            if self._experiment is None:  # also after a failure, which may have been hours ago
                self._experiment = self._open_experiment()
                gc.freeze()
            with self._watchdog.watching():
                return getattr(self._experiment, method)(*args)
        except Exception as error:  # unpickling MLflow's own would import it in the parent
            raise PublishError(self._explained(error)) from None
        finally:
            gc.enable()

    def _explained(self, error: Exception) -> str:
        from rollbook.publish.refusals import is_forbidden

        if not is_forbidden(error):
            return first_line(error)
        given = self._destination["experiment_id"]
        name, setting = (given, "ID") if given else (self._destination["experiment"], "NAME")
        return (
            f"403: this user needs the EDIT permission on the experiment {name}; ask its owner "
            f"for it, or set MLFLOW_EXPERIMENT_{setting} to one of your own"
        )

    def _open_experiment(self) -> "Experiment":
        from rollbook.publish.client import Experiment
        from rollbook.publish.database import DatabaseBusyError

        deadline = time.monotonic() + _DATABASE_CREATION_S
        while True:
            try:
                with self._watchdog.watching():
                    return Experiment(self._destination, self._watchdog)
            except DatabaseBusyError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.25)
