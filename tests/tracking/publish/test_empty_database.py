"""A new home's MLflow database begins as a copy, and the cache can never cost a run."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from filelock import FileLock

from rollbook.publish import empty_database, local
from rollbook.publish.publisher import Publisher
from rollbook.settings import Home


def sql(database, statement):
    with closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(statement).fetchall()


def open_with_mlflow(home):
    with Publisher(Home.locate(home)) as publisher:
        return publisher.experiment_id()


@pytest.fixture(scope="module")
def real_empty(tmp_path_factory):
    if not empty_database.kept_path().exists():
        open_with_mlflow(tmp_path_factory.mktemp("first"))
    return empty_database.kept_path()


@pytest.fixture
def kept(real_empty, monkeypatch):
    """The place of the empty database in a cache of the test's own."""
    monkeypatch.setenv("ROLLBOOK_CACHE_DIR", "cache")
    empty_database.kept_path().parent.mkdir(parents=True)
    return empty_database.kept_path()


@pytest.fixture
def open_new(real_empty):
    """Open a new home, and say whether it got a copy. If not, put there what MLflow would make."""

    def open_new(name):
        home = Path(name).resolve()
        home.mkdir()
        was_there = []

        def migrate(uri):
            draft = local.sqlite_file(uri)
            was_there.append(draft.exists())
            if not draft.exists():
                shutil.copy(real_empty, draft)

        local.create_database(home / "mlflow.db", home, migrate)
        [is_copy] = was_there
        locations = sql(home / "mlflow.db", "SELECT artifact_location FROM experiments")
        assert locations == [((home / "artifacts").as_uri(),)]
        return is_copy

    return open_new


def test_the_first_home_fills_the_cache_and_the_next_copies_it(kept, open_new):
    kept.with_suffix(".draft").write_text("left by a process that was killed")
    assert [open_new("first"), open_new("second")] == [False, True]
    assert not kept.with_suffix(".draft").exists()
    assert sql(kept, "SELECT * FROM experiment_tags") == []


@pytest.mark.parametrize("share", [0, 0.001, 0.5])
def test_a_damaged_copy_is_replaced(kept, real_empty, open_new, share):
    whole = real_empty.read_bytes()
    kept.write_bytes(whole[: int(len(whole) * share)])
    assert [open_new("first"), open_new("second")] == [False, True]


def test_a_busy_or_unwritable_cache_is_passed_over(kept, open_new, monkeypatch):
    with FileLock(kept.with_suffix(".lock")):
        assert not open_new("first")
    assert not kept.exists()
    Path("file").touch()
    monkeypatch.setenv("ROLLBOOK_CACHE_DIR", "file/cache")
    assert [open_new("second"), open_new("third")] == [False, False]


def test_a_copy_that_mlflow_refuses_is_dropped_and_the_home_recovers(kept, real_empty):
    shutil.copy(real_empty, kept)
    sql(kept, "UPDATE alembic_version SET version_num = 'another'")
    assert open_with_mlflow("home") == "1"
    version = "SELECT version_num FROM alembic_version"
    assert sql(kept, version) == sql("home/mlflow.db", version) == sql(real_empty, version)
