"""The services of docker-compose.yml, run without containers and on loopback."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import psycopg
import yaml
from psycopg import sql

from tests import programs
from tests.conftest import ROOT
from tests.postgres import free_port, running_postgres

PASSWORDS = {
    "POSTGRES_PASSWORD": "admin 'Zq81'",
    "ROLLBOOK_DB_PASSWORD": "Xk7@w/ri:te%r #$Vb3'\\",
    "MLFLOW_DB_PASSWORD": 'Jm4"@ml/flow?&Tn6',
    "ANALYST_DB_PASSWORD": "r;9Q",
}


def compose_config(variables):
    """Every variable is given, so a developer's own .env has no say in the passwords."""
    command = [programs.docker_compose(), "-f", ROOT / "docker-compose.yml", "config"]
    environment = {"PATH": os.environ["PATH"], **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def read_services():
    done = compose_config(PASSWORDS)
    assert done.returncode == 0, done.stderr
    return yaml.safe_load(done.stdout.replace("$$", "$"))["services"]


@dataclass
class Team:
    postgres_port: int
    mlflow_uri: str
    folder: Path
    """Holds the MLflow server's log and artifacts."""

    def url(self, role, database="rollbook"):
        password = quote(PASSWORDS[f"{role.upper()}_DB_PASSWORD"], safe="")
        return f"postgresql://{role}:{password}@127.0.0.1:{self.postgres_port}/{database}"


@contextmanager
def running_services(folder):
    services = read_services()
    with running_postgres(programs.postgres_folder()) as server:
        _set_up_databases(server, services["postgres"])
        port = free_port()
        # Only the addresses differ from those in a container.
        places = {
            "0.0.0.0": "127.0.0.1",
            "--port=5000": f"--port={port}",
            "127.0.0.1:5000": f"127.0.0.1:{port}",
            "postgres:5432": f"127.0.0.1:{server.port}",
            "=/mlflow/": f"={folder}/",
        }
        with _running_mlflow(services["mlflow"], places, folder):
            yield Team(server.port, f"http://127.0.0.1:{port}", folder)


def _moved(command, places):
    for old, new in places.items():
        command = [word.replace(old, new) for word in command]
    return command


def _set_up_databases(server, service):
    """As the image does: an administrator called postgres, who runs the mounted script."""
    password = service["environment"]["POSTGRES_PASSWORD"]
    with psycopg.connect(server.url("postgres")) as connection:
        creating = sql.SQL("CREATE ROLE postgres SUPERUSER LOGIN PASSWORD {}")
        connection.execute(creating.format(password))
    login = {"PGHOST": "127.0.0.1", "PGPORT": str(server.port), "PGUSER": "postgres"}
    environment = os.environ | service["environment"] | login | {"PGPASSWORD": password}
    [script] = [
        volume["source"] if isinstance(volume, dict) else volume.partition(":")[0]
        for volume in service["volumes"]
        if "/docker-entrypoint-initdb.d/" in str(volume)
    ]
    psql = [server.programs / "psql", "--quiet", "--no-psqlrc"]
    subprocess.run(
        [*psql, "-c", "ALTER ROLE rollbook RENAME TO first"], env=environment, check=True
    )
    subprocess.run([*psql, "-f", script], env=environment, check=True)
    _, program, *options = _moved(service["healthcheck"]["test"], {"5432": str(server.port)})
    subprocess.run([server.programs / program, *options], check=True, capture_output=True)


@contextmanager
def _running_mlflow(service, places, folder):
    command = _moved(service["command"], places)
    _, *health_check = _moved(service["healthcheck"]["test"], places)
    assert "--host=127.0.0.1" in command
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = dict(
        zip(service["environment"], _moved(service["environment"].values(), places), strict=True)
    )
    options = {"env": {"PATH": path, "HOME": str(folder)} | variables, "cwd": folder}
    log = folder / "server.log"
    with log.open("wb") as output:
        server = subprocess.Popen(
            command, stdout=output, stderr=output, start_new_session=True, **options
        )
    try:
        deadline = time.monotonic() + 300
        while subprocess.run(health_check, capture_output=True, **options).returncode:
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(1)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
