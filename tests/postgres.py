"""A PostgreSQL server of the tests' own, on loopback."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg

_USER = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@dataclass
class Server:
    port: int
    password: str
    programs: Path
    folder: Path
    settings: str

    def url(self, database):
        return f"postgresql://rollbook:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self):
        name = f"test_{secrets.token_hex(6)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder} {self.settings}"
        self.run("pg_ctl", "start", "-w", "-l", self.folder / "log", "-o", options)

    def stop(self, mode="immediate"):
        """By default as in a crash, from which the next start has to recover."""
        self.run("pg_ctl", "stop", "-m", mode)

    def run(self, program, *arguments):
        command = [self.programs / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, check=True, user=_USER, cwd=self.folder, stdout=subprocess.DEVNULL)


@contextmanager
def running_postgres(programs, settings=""):
    with tempfile.TemporaryDirectory() as name:
        server = Server(free_port(), secrets.token_hex(12), programs, Path(name), settings)
        (server.folder / "password").write_text(server.password)
        if _USER:
            shutil.chown(server.folder, _USER)
        account = ("-U", "rollbook", "--pwfile=password", "-A", "scram-sha-256")
        server.run("initdb", *account, "-E", "UTF8", "-N")
        server.start()
        try:
            yield server
        finally:
            server.stop()
