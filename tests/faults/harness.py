"""Real `rollbook` processes to do harm to, and what a run must look like afterwards.

They are forked from a server that has done the imports. That makes each cheap, and lets a kill
land in the work and not in Python's start-up.
"""

import json
import multiprocessing
import os
import resource
import time
from contextlib import chdir, suppress
from dataclasses import dataclass, field
from itertools import count
from multiprocessing import forkserver
from pathlib import Path

import psutil
from rollbook.cli import main

from rollbook.runs.writer import RunWriter
from rollbook.settings import Home
from rollbook.store import run_store
from rollbook.store.database import NoStoreError, Store
from rollbook.store.query import run_query
from rollbook.store.reader import read_episodes
from rollbook.store.runs import list_runs, read_metrics
from rollbook.store.selection import Selection
from tests.toys import add_one

_FORKS = multiprocessing.get_context("forkserver")
PRELOADED = [
    *(__name__, "rollbook.api.evaluate", "rollbook.runs.resuming", "alembic.command", "psycopg"),
    "tests.faults.process_faults",
    *("tqdm", "filelock", "sqlalchemy.dialects.postgresql", "sqlalchemy.dialects.sqlite"),
]
_FORKS.set_forkserver_preload(PRELOADED)
_NUMBERS = count()


def policy(messages, seed, sample):
    """Takes a moment, as a model does. While the file `hold` exists, seeds from 20 wait."""
    time.sleep(0.002)
    while seed >= 20 and Path("hold").exists():
        time.sleep(0.02)
    return "no idea" if (seed + sample + len(messages)) % 7 == 0 else add_one(messages)


def evaluation(seeds):
    toy = ("--env", "tests.toys:Counter", "--policy", f"{__name__}:policy")
    return ("evaluate", *toy, "--seeds", f"0-{seeds - 1}", "--samples", "2", "--output-dir", "out")


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


@dataclass
class Place:
    """A working directory, with its home and its settings."""

    folder: Path
    database_url: str | None = None
    variables: dict = field(default_factory=dict)

    def __post_init__(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self.home = Home(self.folder.resolve() / ".rollbook", self.database_url)

    def start(self, *arguments, **limits):
        return Command(self, arguments, limits)

    def environment(self):
        variables = {k: v for k, v in os.environ.items() if k != "ROLLBOOK_DATABASE_URL"}
        database = {"ROLLBOOK_DATABASE_URL": self.database_url} if self.database_url else {}
        return variables | self.variables | database

    def run(self, *arguments, code=0, **limits):
        return self.start(*arguments, **limits).wait(code)

    def runs(self):
        with suppress(NoStoreError), Store(self.home) as store:
            return list_runs(store)
        return []

    def sql(self, query):
        with suppress(NoStoreError), Store(self.home) as store, run_query(store, query) as answer:
            return list(answer.rows)
        return []

    def stored(self):
        return set(self.sql("SELECT episode_id, seed, sample FROM episodes"))

    def reported(self):
        """The episodes that any process here was told were stored."""
        path = self.folder / "reported"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return {tuple(json.loads(line)) for line in lines}

    def wait_for(self, episodes):
        wait_until(lambda: len(self.reported()) >= episodes)

    def outcome(self):
        """All that its one run left, but for ids and times."""
        [run], [path] = self.runs(), (self.folder / "out").iterdir()
        with Store(self.home) as store:
            episodes = [
                episode for _, episode in read_episodes(store, Selection.of_run(run.run_id))
            ]
            metrics = sorted(read_metrics(store, run.run_id))
        file = json.loads(path.read_text())
        del file["run_id"], file["created_at_utc"]
        for entry in file["episodes"]:
            del entry["trace"]["episode_id"]
        return {
            "run": run.model_dump(exclude={"run_id", "mlflow_run_id", "created_at", "finished_at"}),
            "episodes": [
                e.model_dump(exclude={"turns": {"__all__": {"latency_s"}}}) for e in episodes
            ],
            "rows": self.sql("SELECT count(*) FROM rb_episodes"),
            "metrics": metrics,
            "file": file,
        }


def start_process(**options):
    with chdir(Path(__file__).parents[2]):  # where the server finds `tests`
        forkserver.ensure_running()
    process = _FORKS.Process(**options)
    process.start()
    return process


class Command:
    def __init__(self, place, arguments, limits):
        self._log = place.folder.resolve() / f"stderr-{next(_NUMBERS)}"
        work = (self._log, list(map(str, arguments)), place.environment())
        self.process = start_process(target=_run, args=work, kwargs=limits, daemon=True)

    @property
    def stderr(self):
        return self._log.read_text() if self._log.exists() else ""

    def let_work(self, seconds):
        """Wait until it has had this much CPU, or has ended, and return what it has had."""
        used = 0
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.process.pid)
            while self.process.is_alive() and (used := sum(process.cpu_times()[:2])) < seconds:
                time.sleep(0.01)
        return used

    def wait(self, *codes):
        self.process.join(900)
        self.process.kill()
        assert self.process.exitcode in codes, (self.process.exitcode, self.stderr)
        assert "Traceback" not in self.stderr, self.stderr
        return self


def _run(log, arguments, variables, patience=None, file_size=None):
    os.chdir(log.parent)
    os.environ.clear()
    os.environ.update(variables)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    reported = os.open("reported", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    add = RunWriter.add

    def add_and_report(recording, batch):
        ids = add(recording, batch)
        lines = [f"[{n}, {e.seed}, {e.sample}]\n" for n, (_, e) in zip(ids, batch, strict=True)]
        for line in lines:
            os.write(reported, line.encode())
        return ids

    RunWriter.add = add_and_report
    if patience is not None:
        run_store.PATIENCE_S = patience
    if file_size is not None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, resource.RLIM_INFINITY))
    main(arguments, "rollbook")
