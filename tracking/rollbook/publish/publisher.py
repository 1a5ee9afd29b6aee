"""`Publisher`, which runs MLflow's client in a subprocess, and `LivePublisher` for live runs.

There, MLflow's slow import overlaps with the rollout, its global state stays separate from the
caller's, and the watchdog can end it when a server hangs.
"""

import gc
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

from rollbook.errors import InputError, RollbookError, first_line
from rollbook.publish.local import is_server, mlflow_environment
from rollbook.publish.protocol import Artifacts, Destination, Part, Publication, Published
from rollbook.records.run import Run
from rollbook.redaction import redact
from rollbook.settings import Home
from rollbook.subprocesses import Subprocess

if TYPE_CHECKING:
    from rollbook.publish.client import Experiment

MLFLOW_PARENT = "mlflow_parent_run_id"
"""The key of a nested run's provenance that names its parent in MLflow."""
_FIRST_LIVE_AFTER_S = 2.0
"""A run that ends sooner is published only once."""
_SHORTEST_PAUSE_S, _PAUSE_FACTOR = 10.0, 20
_DATABASE_CREATION_S = 180
"""How long to wait for another process that is creating MLflow's tables."""
_BACKOFF_S = 120
_hangs: dict[tuple[Path, str | None], tuple[float, str]] = {}
"""Until when to skip an MLflow that hung, and why, so that a command waits for it only once."""


class PublishError(RollbookError):
    """MLflow could not be reached, or rejected a request. The store is not affected."""


def publishing_failure(error: Exception) -> str:
    return str(error) if isinstance(error, PublishError) else f"publishing failed ({error!r})"


class Publisher:
    """A thread-safe sender of MLflow requests. After a hang, they fail at once for two minutes."""

    def __init__(self, home: Home) -> None:
        """Start importing MLflow. Nothing is read or written until `connect` or a request."""
        self.known: dict[str, Published] = {}
        """The runs that this publisher has listed or published, by their Rollbook ids."""
        self._home = home
        self._key = (home.path, home.tracking_uri)
        self._is_connected = self._is_closed = self._has_listed = False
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

    def list_once(self) -> None:
        """Add all of the experiment's runs to `known`, unless that has been done."""
        if not self._has_listed:
            self.known, self._has_listed = self.published() | self.known, True

    def published(self) -> dict[str, Published]:
        return cast(dict[str, Published], self._call("published"))

    def publish(self, publication: Publication) -> str | None:
        """Return the run's MLflow id, or None if MLflow lacks what the publication left out."""
        return cast(str | None, self._call("publish", publication))

    def parts(self, run_id: str) -> list[Part]:
        """The parts of the run's episodes that MLflow has."""
        return cast(list[Part], self._call("parts", run_id))

    def add_parts(self, run_id: str, artifacts: Artifacts) -> bool:
        """Upload parts alone. Returns False if MLflow lacks the run, or the parts before these."""
        return cast(bool, self._call("add_parts", run_id, artifacts))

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


class LivePublisher:
    """Publishes runs from a thread while they are being written, using about 5% of its time.

    While its `with` block lasts, nothing else may use the publisher.
    """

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
        pause = _FIRST_LIVE_AFTER_S
        while not self._is_ending.wait(pause):
            if self._run_ids:
                began = time.monotonic()
                try:
                    self._publish()
                except Exception:
                    return  # the run's end tries again, and warns
                self.has_published = True
                # the first pass mostly waits for MLflow to start
                is_first = pause == _FIRST_LIVE_AFTER_S
                busy = 0.0 if is_first else time.monotonic() - began
                pause = max(_SHORTEST_PAUSE_S, _PAUSE_FACTOR * busy)

    def _publish(self) -> None:
        from rollbook.publish.sync import sync, sync_parts  # slow to load
        from rollbook.store.database import Store
        from rollbook.store.runs import find_run, with_checkpoints

        assert self._publisher
        with Store(self._home, write=True) as store:
            for run_id in self._run_ids:
                for run in with_checkpoints(store, find_run(store, run_id)):
                    if not self._is_ending.is_set():
                        published = sync(store, run, self._publisher, is_live=True)
                        sync_parts(store, published, self._publisher)


def nest(run: Run, home: Home) -> Home:
    """Put the run under the user's active MLflow run, and return a home that publishes there."""
    mlflow = sys.modules.get("mlflow")  # a program that has not imported it has no active run
    if not (mlflow and (active := mlflow.active_run())):
        raise InputError(
            "nested=True needs an active MLflow run: call it within mlflow.start_run()"
        )
    run.provenance[MLFLOW_PARENT] = active.info.run_id
    return replace(
        home, tracking_uri=mlflow.get_tracking_uri(), experiment_id=active.info.experiment_id
    )


class _Client:
    """Runs in the subprocess, and forwards requests to the `Experiment`."""

    def __init__(self, destination: Destination) -> None:
        # Importing MLflow creates a million objects and no garbage; collecting would only slow it.
        gc.disable()
        if not (uri := destination["tracking_uri"]):
            # MLflow imports these if it can, which takes a second, but works without them. A
            # plug-in for another server might need them, so they are hidden only for a local one.
            sys.modules.update(dict.fromkeys(["pandas", "scipy"]))  # type: ignore[arg-type]
        import rollbook.publish.client  # noqa: F401 (now, while the rollout runs)
        from rollbook.publish.protocol import Watchdog, take_over_timeout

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
        except Exception as error:  # unpickling MLflow's errors would import it in the parent
            raise PublishError(self._explain(error)) from None
        finally:
            gc.enable()

    def _explain(self, error: Exception) -> str:
        from rollbook.publish.protocol import is_forbidden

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
