"""Running episodes on a Ray cluster that the user names.

Ray's driver (`ray_driver`) runs in a subprocess. Joining a cluster changes a process's signal
handlers and logging, allows only one cluster, and ends the process if the cluster is lost. This way
the caller keeps its own Ray connection, and survives to record what happened.
"""

import os
import socket
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from rollbook.errors import InputError, RollbookError, first_line, require_extra
from rollbook.redaction import redact
from rollbook.rollout.environment import Environment
from rollbook.rollout.loading import EnvLike, PolicyLike, load_env
from rollbook.rollout.settings import RolloutSettings
from rollbook.rollout.workers import Finished, Job
from rollbook.subprocesses import Subprocess

_CLIENT_PORT = 10001
_CONNECT_S = 5
_JOIN_S = 20
_JOIN_AS_CLIENT_S = 90  # the client server first starts a process for us
_STOP_S = 15
_OPENAI_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_KEY")
_DRIVER_VARIABLES = {
    # With this, Ray does not aim a socket at a public DNS server to learn this machine's address.
    # A driver is told its address by the node that it joins.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call without a connection would start a cluster
}


@dataclass(frozen=True)
class WorkerConfig:
    """Everything that a worker needs, in a form that it can unpickle without the user's modules."""

    pickled: bytes = field(repr=False)
    """The environment, policy and completion command as the user gave them."""
    settings: RolloutSettings
    versions: str
    folder: str
    module_path: tuple[list[str], list[str]]
    """The caller's `sys.path`: the entries before the standard library, and the rest."""
    variables: dict[str, str] = field(repr=False)

    @classmethod
    def of(
        cls,
        env: EnvLike,
        policy: PolicyLike | None,
        command: str | None,
        settings: RolloutSettings,
        folder: Path,
    ) -> Self:
        import cloudpickle  # type: ignore[import-untyped]

        with load_env(env).open() as instance:
            versions = describe_versions(instance)
        try:
            pickled = cloudpickle.dumps((env, policy, command))
        except Exception as error:
            raise InputError(
                f"the environment or policy cannot be sent to Ray ({first_line(error)}): "
                "name it as module:name"
            ) from error
        # These name the policy's server. No other variable leaves this machine.
        is_served = isinstance(policy, str) and policy.startswith("openai:")
        variables = {name: os.environ.get(name, "") for name in _OPENAI_VARIABLES if is_served}
        first = list(takewhile(lambda entry: entry != sysconfig.get_path("stdlib"), sys.path))
        module_path = (first, sys.path[len(first) :])
        return cls(pickled, settings, versions, str(folder), module_path, variables)


def describe_versions(env: Environment) -> str:
    return f"Rollbook {version('rollbook')} with version {env.version} of the environment"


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
    """Run every job on the cluster, and pass each episode to `keep` once, from one thread.

    `settings.workers` episodes run at once, or else one for each of the cluster's CPUs. Workers
    run in `directory`, by default the working directory, if their node has it. On Ctrl-C or a
    fatal error, finished episodes are still stored and those in progress are dropped.
    """
    address = check_address(address)
    config = WorkerConfig.of(env, policy, completion_command, settings, directory or Path.cwd())
    variables = _DRIVER_VARIABLES | dict(os.environ)
    stopped = threading.Event()
    with (
        tempfile.TemporaryDirectory() as empty,
        ThreadPoolExecutor(1) as thread,
        Subprocess("rollbook.rollout.ray_driver:Driver", empty, env=variables) as driver,
    ):
        workers = _join(driver, address, config)
        # Ctrl-C is raised in this thread, so it only waits, and no write is interrupted.
        running = thread.submit(_run_jobs, driver, address, workers, iter(jobs), keep, stopped)
        try:
            running.result()
        finally:
            stopped.set()
            wait([running], _STOP_S)


def check_address(address: str) -> str:
    """Return the address of a running cluster. For some other values, Ray would start one."""
    require_extra("ray", "ray", "--ray")
    address = address.strip()
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address == "auto":
        return address
    is_client = address.startswith("ray://")
    host = port = None
    with suppress(ValueError):
        url = urlsplit(address if is_client else f"//{address}")
        if not (url.path or url.query or url.fragment or "@" in url.netloc):
            host, port = url.hostname, url.port or (_CLIENT_PORT if is_client else None)
    if not (host and port):
        raise InputError(
            f"--ray {redact(address)!r} is not the address of a cluster, and Rollbook does not "
            "start one: pass HOST:PORT as 'ray start --head' prints it, ray://HOST:PORT or auto"
        )
    try:
        socket.create_connection((host, port), _CONNECT_S).close()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise InputError(
            f"no Ray cluster answers at {address} ({reason}): start it, or correct --ray"
        ) from None
    return address


def _join(driver: Subprocess, address: str, config: WorkerConfig) -> int:
    """Connect the driver, and return the number of workers. Ray itself would retry for minutes."""
    is_client = "://" in address
    limit = _JOIN_AS_CLIENT_S if is_client else _JOIN_S
    try:
        return int(driver.call("join", address, config, timeout=limit))
    except Exception as error:
        reason = redact(" ".join(str(error).split()))
        hint = "" if is_client else ". From outside the cluster, use ray://HOST:PORT"
        raise InputError(
            f"cannot join the Ray cluster at {address} ({reason}): check --ray{hint}"
        ) from None


def _run_jobs(
    driver: Subprocess,
    address: str,
    workers: int,
    jobs: Iterator[Job],
    keep: Callable[[list[Finished]], None],
    stopped: threading.Event,
) -> None:
    """A job counts as pending until it is stored, so a kill costs at most one episode a worker."""

    def call(method: str, *args: object) -> Any:
        try:
            return driver.call(method, *args)
        except ChildProcessError:
            raise RollbookError(
                f"lost the Ray cluster at {address}: check its head node and this machine's node"
            ) from None

    pending = 0
    try:
        while not stopped.is_set():
            new_jobs = list(islice(jobs, workers - pending))
            if not (pending or new_jobs):
                return
            finished: list[Finished] = call("poll", new_jobs)
            for _, episode in finished:
                # The node masked the secrets that it knows of, which may not be all of ours.
                episode.error = episode.error and redact(episode.error)
            if finished:
                keep(finished)
            pending += len(new_jobs) - len(finished)
    finally:
        with suppress(RollbookError):
            call("close")
