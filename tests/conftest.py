"""Every test gets an empty working directory and home, and none of the developer's settings."""

import logging
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from rollbook.publish.local import mlflow_environment
from rollbook.settings import Home
from rollbook.store.database import Store
from tests import programs
from tests.postgres import running_postgres

ROOT = Path(__file__).parent.parent
ROLLBOOK = str(Path(sys.executable).with_name("rollbook"))

# Each worker takes the next file when it is free, so a long one must not come last.
SLOWEST_FIRST = (
    *("test_grpo", "test_track", "test_verl", "test_mlflow", "test_browser", "test_faults"),
    *("test_audit", "test_team", "test_ray", "test_demo", "test_storing", "test_rollouts"),
    *("test_episodes", "test_solver_pool", "test_packaging", "test_database_password"),
    *("test_readme", "test_hf", "test_versions", "test_slime", "test_grpo_env", "test_active"),
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws the literals of every local module that has been imported, so a seeded
# test's examples would depend on which tests ran before it.
providers._get_local_constants = lambda: providers._local_constants


def pytest_configure():
    for name in list(os.environ):
        if name.startswith(("ROLLBOOK_", "MLFLOW_", "OPENAI_")):
            del os.environ[name]
    # `nohup` and a script's `&` leave these ignored, and the tests' processes would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, lambda *_: None)
    # Or each of the hundreds of processes would compile what it imports all over again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # PyTorch's threads spin as they wait for one another, and each core has a test already.
    os.environ.update(mlflow_environment(), SHELL="/bin/sh", OMP_NUM_THREADS="1")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(SLOWEST_FIRST)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if missing := sorted({report.longrepr[2].removeprefix("Skipped: ") for report in skipped}):
        terminalreporter.write_line(f"Left out, for want of: {', '.join(missing)}")


@pytest.fixture(scope="session", autouse=True)
def solver_cache(tmp_path_factory):
    """Solved designs and MLflow's empty database: none at the start of a test run, and shared
    by all its processes."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "solver-cache"
    os.environ["ROLLBOOK_CACHE_DIR"] = str(folder)
    return folder


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _plain_logger():
    """A command that ran in this process has set the logger to print."""
    logger = logging.getLogger("rollbook")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def plan(tmp_path):
    """plan.json, the first plan of the reference episodes."""
    return Path(shutil.copy(ROOT / "examples" / "plan.json", tmp_path))


def run_cli(*arguments, code=0, cwd=None, **variables):
    """Run the installed command, and check its exit code. It can import `tests`."""
    done = subprocess.run(
        [ROLLBOOK, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT)} | variables,
        timeout=600,
    )
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def modules_loaded_by(*arguments):
    """Python's log omits a package that is loaded lazily, as SciPy's are, but has its modules."""
    lines = run_cli(*arguments, PYTHONPROFILEIMPORTTIME="1").stderr.splitlines()
    names = (line.rpartition("|")[2].strip() for line in lines if line.startswith("import time"))
    return {name.rsplit(".", up)[0] for name in names for up in range(name.count(".") + 1)}


@pytest.fixture
def cli():
    return run_cli


def call_cli(*arguments, code=0):
    """The same within this process, which spares a second. Not for what only a real process
    shows: its imports, signals, encodings or a user's modules."""
    from rollbook.cli import main

    logger = logging.getLogger("rollbook")
    printing, level = (logger.handlers, logger.propagate), logger.level
    stops = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        result = CliRunner().invoke(
            main, list(map(str, arguments)), catch_exceptions=False, prog_name="rollbook"
        )
    finally:
        logger.handlers, logger.propagate = printing
        logger.setLevel(level)
        for number, handler in stops.items():
            signal.signal(number, handler)
    assert result.exit_code == code, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


@pytest.fixture
def call():
    return call_cli


@pytest.fixture(scope="session")
def postgres():
    """It never waits for the disk. The tests of crashes start a server of their own."""
    with running_postgres(programs.postgres_folder(), "-c fsync=off") as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgresql", marks=pytest.mark.slow)])
def home(request, monkeypatch):
    """The default home, with its store in each of the two databases in turn."""
    if request.param == "postgresql":
        url = request.getfixturevalue("postgres").new_database()
        monkeypatch.setenv("ROLLBOOK_DATABASE_URL", url)
    return Home.locate()


@pytest.fixture
def store(home):
    with Store(home, write=True) as opened:
        yield opened
