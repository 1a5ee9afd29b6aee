"""A new home's MLflow database is copied from the cache, which can never cost a run."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient

from rollbook.publish import database, local
from rollbook.publish.publisher import Publisher
from rollbook.settings import Home

pytestmark = pytest.mark.slow


def sql(file, statement):
    with closing(sqlite3.connect(file)) as connection, connection:
        return connection.execute(statement).fetchall()


@pytest.fixture(scope="module")
def real_empty(tmp_path_factory):
    if not database.cached_database().exists():
        with Publisher(Home.locate(tmp_path_factory.mktemp("first"))) as publisher:
            publisher.experiment_id()
    return database.cached_database()


@pytest.fixture
def cached(real_empty, monkeypatch):
    """The path of the empty database in a cache of the test's own."""
    monkeypatch.setenv("ROLLBOOK_CACHE_DIR", "cache")
    database.cached_database().parent.mkdir(parents=True)
    return database.cached_database()


@pytest.fixture
def is_copied(real_empty, monkeypatch):
    """Open a new home, and return whether it got a copy. The slow migrations are left out."""
    migrated = []

    def client(uri):
        if not (file := local.sqlite_file(uri)).exists():
            migrated.append(shutil.copy(real_empty, file))
        return MlflowClient(uri)

    def is_copied(name):
        home = Path(name).resolve()
        home.mkdir()
        migrated.clear()
        opened = database.open_database(local.database_uri(home), home)
        assert opened.get_experiment("0").artifact_location == (home / "artifacts").as_uri()
        return not migrated

    monkeypatch.setattr(database, "MlflowClient", client)
    return is_copied


def test_the_first_home_fills_the_cache_and_the_next_copies_it(cached, is_copied):
    assert [is_copied("first"), is_copied("second")] == [False, True]
    assert list(cached.parent.iterdir()) == [cached]
    assert sql(cached, "SELECT * FROM experiment_tags") == []


@pytest.mark.parametrize("share", [0, 0.001, 0.5])
def test_a_damaged_copy_is_replaced(cached, real_empty, is_copied, share):
    whole = real_empty.read_bytes()
    cached.write_bytes(whole[: int(len(whole) * share)])
    assert [is_copied("first"), is_copied("second")] == [False, True]


def test_a_copy_that_mlflow_refuses_is_replaced(cached, real_empty, is_copied):
    shutil.copy(real_empty, cached)
    sql(cached, "UPDATE alembic_version SET version_num = 'another'")
    assert [is_copied("first"), is_copied("second")] == [False, True]


def test_an_unwritable_cache_is_ignored(is_copied, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("ROLLBOOK_CACHE_DIR", "file/cache")
    assert [is_copied("first"), is_copied("second")] == [False, False]
