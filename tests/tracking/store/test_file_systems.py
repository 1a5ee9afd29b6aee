"""A SQLite store on a network file system, on a full disk and in a read-only folder."""

import json
import resource
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from rollbook import InputError, query, start_run
from rollbook.settings import Home
from tests.conftest import ROLLBOOK
from tests.toys import record

ONE = [{"task": "a", "total_reward": 1}]


@pytest.fixture
def mount(monkeypatch, tmp_path):
    """Have the mount table list the working directory as another file system."""

    def pretend(fstype, opts="rw", place=tmp_path):
        entry = SimpleNamespace(mountpoint=str(place.resolve()), fstype=fstype, opts=opts)
        mounts = [*psutil.disk_partitions(all=True), entry]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)

    return pretend


def journal():
    with closing(sqlite3.connect(Home.locate().store_file)) as connection:
        return connection.execute("PRAGMA journal_mode").fetchone()[0]


def test_a_local_disk_has_the_write_ahead_log(mount, tmp_path):
    mount("nfs4", place=tmp_path / ".roll")  # not a parent, though the names begin alike
    record(ONE)
    assert journal() == "wal"


@pytest.mark.parametrize("fstype", ["nfs4", "lustre", "cifs", "gpfs"])
def test_a_network_file_system_has_none(mount, fstype):
    mount(fstype, "rw,vers=4.2,local_lock=none")
    record(ONE)
    assert journal() == "delete"


def test_a_store_that_had_the_log_loses_it_for_good(mount):
    record(ONE)
    mount("nfs")
    assert query("SELECT task FROM episodes") == [{"task": "a"}]
    assert journal() == "wal", "reading changes nothing"
    record(ONE)
    assert journal() == "delete"
    mount("ext4")  # as the file server sees it
    record(ONE)
    assert journal() == "delete"
    assert query("SELECT count(*) AS n FROM episodes") == [{"n": 3}]


def test_runs_and_readers_share_a_store_without_the_log(mount):
    def log_and_read(label):
        with start_run(label, mlflow=False) as run:
            for task in range(10):
                run.log_episode({"task": task})
                mine = query(f"SELECT * FROM episodes WHERE label = '{label}'")
                assert len(mine) == task + 1

    mount("nfs4")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(log_and_read, "abc"))
    assert query("SELECT count(*) AS n FROM episodes") == [{"n": 30}]


@pytest.mark.parametrize(
    ("fstype", "opts"), [("nfs", "rw,nolock"), ("lustre", "localflock"), ("fuse.sshfs", "rw")]
)
def test_without_shared_locks_it_is_read_but_not_written(
    mount, monkeypatch, tmp_path_factory, fstype, opts
):
    record(ONE)
    mount(fstype, opts)
    with pytest.raises(InputError, match=f"{fstype}.*ROLLBOOK_DATABASE_URL"):
        record(ONE)
    assert query("SELECT count(*) AS n FROM episodes") == [{"n": 1}]
    monkeypatch.setenv("ROLLBOOK_DATABASE_URL", f"sqlite:///{tmp_path_factory.mktemp('local')}/db")
    assert record(ONE).metrics["episode_count"] == 1


@pytest.mark.parametrize("was_killed", [False, True])
@pytest.mark.slow
def test_a_store_on_a_full_disk_can_be_read_and_exported(was_killed):
    ending = "os._exit(0)" if was_killed else "run.finish()"
    script = f"import os, rollbook; run = rollbook.start_run(mlflow=False); run.log_episode({ONE[0]}); {ending}"  # noqa: E501
    subprocess.run([sys.executable, "-c", script], check=True)

    def without_room(*arguments):
        def forbid_growth():
            resource.setrlimit(resource.RLIMIT_FSIZE, (8, 8))

        done = subprocess.run([ROLLBOOK, *arguments], capture_output=True, preexec_fn=forbid_growth)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert json.loads(without_room("show", "latest", "--json"))["summary"]["episode_count"] == 1
    assert b'"task":"a"' in without_room("export", "latest").replace(b": ", b":")
    assert record(ONE).metrics["episode_count"] == 1
