"""A Ray cluster of the tests' own, which reaches nothing beyond loopback."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


class Cluster:
    """The head has one CPU, and so has each node that is added."""

    def __init__(self, process, home, client_port):
        self.variables = {"RAY_AUTH_TOKEN_PATH": f"{home}/.ray/auth_token", "RAY_TMPDIR": home}
        """What a process needs in its environment to join."""
        self._process = process
        self.address = self._answer().strip()
        self.client_address = f"ray://127.0.0.1:{client_port}" if client_port else None

    def add_node(self):
        """Start a node, and return its raylet's process id."""
        print(file=self._process.stdin, flush=True)
        return int(self._answer())

    def kill_node(self, pid):
        """As when its machine loses power: the raylet and its workers, with no warning."""
        _kill_tree(pid)

    def kill(self):
        _kill_tree(self._process.pid)

    def _answer(self):
        line = self._process.stdout.readline()
        assert line, "the Ray cluster died"
        return line


@contextmanager
def running_cluster(with_client_server=False):
    client_port = _free_port() if with_client_server else 0
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as home:  # sockets' paths are short
        # Without this file a head node asks the cloud providers' metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        environment = {name: os.environ[name] for name in ("PATH", "SHELL") if name in os.environ}
        environment |= {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            # A head node still reports that they are off. This is no URL, so no socket is opened.
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",
            "DASHBOARD_METRIC_PORT": "0",
            # Or Ray finds its own address by aiming a socket at a public DNS server. 'ray start'
            # refuses a second node with this setting, so Ray's class for tests starts them.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_enable_metrics_collection": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "500",
            "OMP_NUM_THREADS": "1",
        }
        with subprocess.Popen(
            [sys.executable, "-P", __file__, str(client_port)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=home,
            env=environment,
            start_new_session=True,
        ) as process:
            try:
                yield Cluster(process, home, client_port)
            finally:
                _kill_tree(process.pid)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        root.suspend()  # so that it starts no more
        for process in [*root.children(recursive=True), root]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _add_worker_node(cluster, options):
    """Ray gives a node a fixed 30 seconds to start, which a very busy machine can miss."""
    for _ in range(3):
        before = psutil.Process().children()
        try:
            return cluster.add_node(**options)
        except Exception as error:
            print(error, file=sys.stderr)
            for child in set(psutil.Process().children()) - set(before):
                _kill_tree(child.pid)
    raise SystemExit("no Ray node could be started")


def _serve(client_port):
    from ray import cluster_utils

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    node = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
    cluster = cluster_utils.Cluster()
    cluster.add_node(
        **node,
        include_dashboard=False,
        no_monitor=True,
        include_log_monitor=False,
        ray_client_server_port=client_port,
    )
    print(cluster.address, file=answers, flush=True)
    for _ in sys.stdin:
        [raylet] = _add_worker_node(cluster, node).all_processes["raylet"]
        print(raylet.process.pid, file=answers, flush=True)


if __name__ == "__main__":
    _serve(int(sys.argv[1]) or None)
