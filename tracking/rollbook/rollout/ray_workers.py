"""Playing episodes on a Ray cluster that the user names.

Ray's driver runs in a process of its own (`ray_driver`). Joining a cluster changes a process's
signal handlers and logging, allows one cluster only, and ends the process if the cluster is lost.
This way the caller keeps its own Ray connection, and lives to record what happened.
"""

import logging
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from urllib.parse import urlsplit

from rollbook.errors import InputError, RollbookError, first_line, require_extra
from rollbook.redaction import redact
from rollbook.rollout.loading import EnvLike, PolicyLike
from rollbook.rollout.ray_player import Assignment
from rollbook.rollout.settings import RolloutSettings
from rollbook.rollout.workers import Finished, Job

_CLIENT_PORT = 10001
_CONNECT_S = 5
_LEAVE_S = 15
_JOBS_AT_ONCE = 256

log = logging.getLogger("rollbook")


def run_on_ray(
    address: str,
    env: EnvLike,
    policy: PolicyLike | None,
    completion_command: str | None,
    settings: RolloutSettings,
    jobs: Iterable[Job],
    keep: Callable[[list[Finished]], None],
    *,
    directory: Path | None = None,
) -> None:
    """Play every job on the cluster, calling `keep` from one thread with each episode once.

    `settings.workers` episodes are played at once, or else one for each of the cluster's CPUs.
    Workers work in `directory`, by default the working directory, if their node has it.
    On Ctrl-C or a fatal error, finished episodes are still kept and those under way are dropped.
    """
    address = check_address(address)
    assignment = Assignment.of(env, policy, completion_command, settings, directory or Path.cwd())
    ours, theirs = Pipe()

    def serve() -> bool:
        with ours:  # so that the driver never waits for a reader that has failed
            return _serve(ours, assignment, iter(jobs), keep)

    # Ctrl-C lands in this thread, so it only waits: a write is never torn.
    with ours, tempfile.TemporaryDirectory() as empty, ThreadPoolExecutor(1) as thread:
        with theirs:
            driver = _start_driver(address, theirs, empty)
        try:
            is_done = thread.submit(serve).result()
        finally:
            _stop(driver)
    if not is_done:
        raise RollbookError(
            f"lost the Ray cluster at {address}: check its head node, and this machine's own"
        )


def check_address(address: str) -> str:
    """The address of a cluster that is running. Given some others, Ray would start one."""
    require_extra("ray", "ray", "--ray")
    address = address.strip()
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address == "auto":
        return address
    is_client = address.startswith("ray://")
    host = port = None
    with suppress(ValueError):
        place = urlsplit(address if is_client else f"//{address}")
        if not (place.path or place.query or place.fragment or "@" in place.netloc):
            host, port = place.hostname, place.port or (_CLIENT_PORT if is_client else None)
    if not (host and port):
        raise InputError(
            f"--ray {redact(address)!r} names no running cluster, and Rollbook starts none: "
            "give HOST:PORT as 'ray start --head' prints it, ray://HOST:PORT or auto"
        )
    try:
        socket.create_connection((host, port), _CONNECT_S).close()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(
            f"no Ray cluster answers at {address} ({reason}): start it, or correct --ray"
        ) from None
    return address


def _start_driver(address: str, line: Connection, empty: str) -> subprocess.Popen[bytes]:
    environment = {
        # With this, Ray does not aim a socket at a public DNS server to learn this machine's
        # address. A driver is told its address by the node that it joins.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        **os.environ,
    }
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "rollbook.rollout.ray_driver", address, str(line.fileno())],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,  # Ray keeps its own logs
        pass_fds=[line.fileno()],
        env=environment,
        # Ray puts this folder first on the workers' module path, where a file could hide ours.
        cwd=empty,
        start_new_session=True,
    )


def _stop(driver: subprocess.Popen[bytes]) -> None:
    """The end of its input tells the driver to leave, so it also does if this process is killed."""
    try:
        with suppress(subprocess.TimeoutExpired):
            driver.communicate(timeout=_LEAVE_S)
    finally:
        driver.kill()
        driver.wait()


def _serve(
    line: Connection,
    assignment: Assignment,
    jobs: Iterator[Job],
    keep: Callable[[list[Finished]], None],
) -> bool:
    """Answer the driver until it ends, and say whether it played every job."""

    def answer(value: object) -> None:
        with suppress(ConnectionError):  # the next read reports it
            line.send(value)

    batch: list[Finished] = []
    while True:
        try:
            kind, value = line.recv()
        except (EOFError, OSError):
            kind, value = "lost", None
        if kind == "finished":
            _, episode = value
            # The node masked the secrets that it knows of, which may not be all of ours.
            episode.error = episode.error and redact(episode.error)
            batch.append(value)
        elif kind == "warning":
            log.warning("%s", value)
        elif kind == "stored":
            keep(batch)
            batch = []
            answer(True)
        elif kind in ("assignment", "jobs"):
            answer(list(islice(jobs, _JOBS_AT_ONCE)) if kind == "jobs" else assignment)
        else:
            if batch:
                keep(batch)
            if kind == "failed":
                raise value
            return bool(kind == "done")
