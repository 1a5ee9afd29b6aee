"""Evaluations on a two-node Ray cluster on loopback, with faults, against a local one.

python -m benchmarks.ray_faults [--episodes 1000] [--kills 3]
"""

import argparse
import hashlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import ROLLBOOK, hardware, neutral_environment
from rollbook.api.query import query
from rollbook.api.runs import show_run
from rollbook.errors import InputError
from tests.ray_cluster import running_cluster

_OWN_CONNECTION = """
import sys, ray, rollbook
ray.init(sys.argv[1], log_to_driver=False)
job, kept = ray.get_runtime_context().get_job_id(), ray.put("kept")
rollbook.evaluate("collider", "random", seeds="0-9", ray=sys.argv[1], mlflow=False)
print(ray.get_runtime_context().get_job_id() == job and ray.get(kept) == "kept")
"""


@dataclass
class Bench:
    folder: Path
    episodes: int

    def start(self, *arguments: str) -> subprocess.Popen[bytes]:
        with (self.folder / "stderr").open("ab") as errors:
            return subprocess.Popen(
                [ROLLBOOK, *arguments, "--no-mlflow"],
                cwd=self.folder,
                env=neutral_environment(),
                stdout=subprocess.DEVNULL,
                stderr=errors,
            )

    def evaluate(self, label: str, *options: str) -> subprocess.Popen[bytes]:
        (self.folder / "stderr").write_text("")
        rollout = ("--env", "collider", "--policy", "random", "--seeds", f"0-{self.episodes - 1}")
        return self.start("evaluate", *rollout, "--label", label, *options)

    def wait_for(self, process: subprocess.Popen[bytes], label: str, share: float) -> None:
        """Until that share of the episodes is stored."""
        counting = f"SELECT COUNT(*) AS n FROM episodes WHERE label = '{label}'"
        while process.poll() is None:
            with suppress(InputError):
                if query(counting, home=self.folder / ".rollbook")[0]["n"] >= share * self.episodes:
                    return
            time.sleep(0.3)
        raise SystemExit(f"{label} ended before its fault: {self.errors()}")

    def errors(self) -> str:
        return (self.folder / "stderr").read_text()

    def digests(self, label: str) -> list[str]:
        timings = {"turns": {"__all__": {"latency_s"}}}
        return [
            hashlib.sha256(episode.model_dump_json(exclude=timings).encode()).hexdigest()
            for _, episode in show_run(label, self.folder / ".rollbook").numbered_episodes()
        ]

    def report(self, label: str, code: int, note: str = "") -> bool:
        if code:
            print(f"{label}: exit {code}: {self.errors()}", flush=True)
            return False
        local, found = self.digests("local")[: self.episodes], self.digests(label)
        print(
            f"{label}: exit {code}, {len(found)} episodes, {len(set(local) - set(found))} lost or "
            f"changed, {len(found) - len(set(found))} doubled, "
            f"{self.errors().count('retrying seed')} retried. {note}",
            flush=True,
        )
        return found == local


def _kill_nodes(bench: Bench, cluster: Any, node: int, kills: int) -> bool:
    """Each kill waits for a worker on the new node, and then for a random delay."""
    delays = random.Random(0)
    process = bench.evaluate("nodes-killed", "--ray", cluster.address)
    done = 0
    while done < kills and process.poll() is None:
        if any("Worker.run" in _title(child) for child in psutil.Process(node).children()):
            time.sleep(delays.uniform(0, 0.5))
            cluster.kill_node(node)
            done += process.poll() is None
            node = cluster.add_node()
        time.sleep(0.1)
    return bench.report("nodes-killed", process.wait(), f"{done} kills")


def _title(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def _stop_and_resume(
    bench: Bench, label: str, address: str, fault: Callable[[Any], object], *resuming: str
) -> bool:
    process = bench.evaluate(label, "--ray", address)
    bench.wait_for(process, label, 0.7)
    [driver] = psutil.Process(process.pid).children()
    began = time.monotonic()
    fault(process)
    code = process.wait()
    while _title(driver):
        time.sleep(0.1)
    note = f"Stopped in {time.monotonic() - began:.1f} s with exit {code}: {bench.errors()!r}"
    return bench.report(label, bench.start("resume", label, *resuming).wait(), note)


def _wrong_port(bench: Bench) -> bool:
    with socket.create_server(("127.0.0.1", 0)) as silent:
        began = time.monotonic()
        code = bench.evaluate("wrong", "--ray", f"127.0.0.1:{silent.getsockname()[1]}").wait()
    print(f"a port that is not Ray's: exit {code} in {time.monotonic() - began:.0f} s")
    print(f"  {bench.errors()}", end="")
    return code == 2


def _own_connection(bench: Bench, address: str) -> bool:
    command = [sys.executable, "-c", _OWN_CONNECTION, address]
    done = subprocess.run(
        command, cwd=bench.folder, env=neutral_environment(), capture_output=True, text=True
    )
    print(f"the caller's own connection still works: {done.stdout.strip() or done.stderr}")
    return done.stdout == "True\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=3)
    options = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as name, running_cluster(with_client_server=True) as cluster:
        os.environ.update(cluster.variables)
        bench, address, node = (
            Bench(Path(name), options.episodes),
            cluster.address,
            cluster.add_node(),
        )
        few = Bench(bench.folder, min(100, bench.episodes))  # the client server is slow
        again = ("--ray", address)
        held = [
            bench.report("local", bench.evaluate("local").wait()),
            bench.report("unbroken", bench.evaluate("unbroken", *again).wait()),
            few.report("client", few.evaluate("client", "--ray", cluster.client_address).wait()),
            _kill_nodes(bench, cluster, node, options.kills),
            _stop_and_resume(
                bench, "ctrl-c", address, lambda p: p.send_signal(signal.SIGINT), *again
            ),
            _stop_and_resume(bench, "sigkill", address, lambda p: p.kill(), *again),
            _own_connection(bench, address),
            _wrong_port(bench),
            _stop_and_resume(bench, "cluster-killed", address, lambda _: cluster.kill()),
        ]
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
