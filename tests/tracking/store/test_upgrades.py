import gzip
import os
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from rollbook import Episode, InputError, RollbookError, query
from rollbook.api.evaluate import resume
from rollbook.api.runs import list_runs, show_run
from rollbook.store import machine, tables
from rollbook.store.database import Store
from rollbook.store.numbers import Totals
from rollbook.store.query import VIEWS
from tests.conftest import ROOT
from tests.toys import record
from tests.tracking.store.saved_stores import EPISODES, FOLDER, TOOL_EPISODES

REVISIONS = [f"{number:04}" for number in range(1, int(tables.REVISION) + 1)]
FIRST_VIEWS = VIEWS.split(", ")[:8]


def restore(home, name):
    if home.database_url:
        with psycopg.connect(home.database_url) as connection:
            connection.execute((FOLDER / f"{name}.sql").read_text())
    else:
        home.create()
        shutil.copy(FOLDER / f"{name}.sqlite", home.store_file)


def stored_revision(home):
    return raw(home, "SELECT version_num FROM rb_version")[0][0]


def raw(home, sql):
    """Straight from the database, which is then not upgraded."""
    if home.database_url:
        connection = psycopg.connect(home.database_url)
    else:
        connection = sqlite3.connect(home.store_file)
    with closing(connection), connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else None


def views(home, revision):
    names = VIEWS.split(", ") if revision >= "0003" else FIRST_VIEWS
    return {view: sorted(map(repr, raw(home, f"SELECT * FROM {view}"))) for view in names}


@pytest.mark.parametrize("revision", REVISIONS)
@pytest.mark.slow
def test_a_saved_store_of_each_schema_opens_whole(home, revision):
    restore(home, revision)
    before = views(home, revision)
    assert all(before[view] for view in FIRST_VIEWS)

    with Store(home, write=True) as store, store.reading() as connection:
        options = {"version_table": tables.VERSION_TABLE}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, tables.metadata) == []
    assert (stored_revision(home), views(home, revision)) == (tables.REVISION, before)
    episodes = [repr(Episode(**episode)) for episode in EPISODES]
    assert list(map(repr, show_run("odd").episodes())) == episodes
    # Another user saved it, from an environment that was patched to stop half way.
    resumed = resume("half", yes=True, allow_changes=True, mlflow=False)
    assert resumed.metrics["episode_count"] == 6


def test_the_conversations_of_an_old_store_reach_the_new_views(home):
    def rows(view, label):
        found = query(f"SELECT * FROM {view} WHERE label = '{label}' ORDER BY episode_id, position")
        return [tuple(row.values())[3:] for row in found]

    restore(home, "0002-tools")
    before = views(home, "0002")
    Store(home, write=True).close()

    assert views(home, "0002") == before
    moved = {"last_messages": TOOL_EPISODES[0]["metadata"]["last_messages"]}
    expected = [TOOL_EPISODES[0] | moved, *TOOL_EPISODES[1:]]
    assert list(show_run("tools").episodes()) == [Episode(**one) for one in expected]
    totals = raw(home, f"SELECT {', '.join(Totals._fields)} FROM rb_episodes ORDER BY episode_id")
    assert totals[0] == (2, 2, 1, 30, 7, None, 2, 1)
    assert rows("tool_calls", "tools") == [
        (0, 0, "find", '{"city": "Oslo"}', "cold \0", None),
        (1, 1, "book", "{not json", "bad arguments", 1),
    ]
    assert [row[1:] for row in rows("messages", "tools")[5:]] == [
        *[(0, "system", "Count."), (0, "user", "go"), (0, "assistant", "0")],
        *[(1, "user", "go"), (1, "assistant", "1"), (2, "user", "go"), (2, "assistant", "2")],
        *[(0, "user", "2 + 2?"), (0, "assistant", "4")],
    ]
    record(expected, "again")
    for view in ("messages", "tool_calls"):
        assert rows(view, "again") == rows(view, "tools")


def test_a_reader_upgrades_sqlite_and_names_the_command_for_postgresql(home, call):
    restore(home, "0003")
    if home.database_url:
        with pytest.raises(InputError, match="run 'rollbook upgrade'"):
            list_runs()
        assert stored_revision(home) == "0003"
        assert "is up to date" in call("upgrade").stdout
    assert len(list_runs()) == 4
    assert stored_revision(home) == tables.REVISION


@pytest.mark.slow
def test_an_upgrade_waits_for_a_live_writer(home, caplog):
    restore(home, "0003")
    holder = f"'{machine.this_machine()}', {os.getpid()}, {machine.start_time(os.getpid())!r}"
    lease = f"SELECT min(run_id), 'token', {holder}, CURRENT_TIMESTAMP, NULL FROM rb_runs"
    raw(home, f"INSERT INTO rb_leases {lease}")
    with ThreadPoolExecutor(1) as pool:
        opening = pool.submit(Store, home, write=True)
        try:
            while f"until process {os.getpid()}" not in caplog.text and not opening.done():
                time.sleep(0.05)
            assert stored_revision(home) == "0003"
        finally:
            raw(home, "DELETE FROM rb_leases")
        opening.result().close()
    assert stored_revision(home) == tables.REVISION


@pytest.mark.slow
@pytest.mark.parametrize("home", ["postgresql"], indirect=True)
def test_the_backup_of_postgresql_fills_an_empty_store(home, postgres):
    restore(home, "0003")
    Store(home, write=True).close()
    other = replace(home, database_url=postgres.new_database())
    restore(other, "0003")
    before = views(other, "0003")
    raw(other, "TRUNCATE rb_runs, rb_texts RESTART IDENTITY CASCADE")
    script = gzip.decompress((home.path / "postgresql.0003.backup.sql.gz").read_bytes())
    psql = [postgres.programs / "psql", "-q", "-v", "ON_ERROR_STOP=1", other.database_url]
    subprocess.run(psql, input=script, check=True)
    assert views(other, "0003") == before
    [(newest,)] = raw(other, "SELECT max(episode_id) FROM rb_episodes")
    assert raw(other, "SELECT nextval('rb_episodes_episode_id_seq')") == [(newest + 1,)]


@pytest.mark.slow
def test_processes_upgrade_together_after_one_backup(home):
    restore(home, "0001")
    script = "from tests.toys import record; import sys; record([{'task': 'a'}], home=sys.argv[1])"
    with ThreadPoolExecutor(2) as pool:
        start = [sys.executable, "-c", script, home.path]
        assert list(pool.map(lambda _: subprocess.call(start, cwd=ROOT), range(2))) == [0, 0]
    assert len(list_runs()) == 6
    if not home.database_url:
        [backup] = home.path.glob("*.backup*")
        saved = f"{(FOLDER / '0001.sqlite').as_uri()}?immutable=1"
        with (
            closing(sqlite3.connect(backup)) as ours,
            closing(sqlite3.connect(saved, uri=True)) as it,
        ):
            assert list(ours.iterdump()) == list(it.iterdump())


@pytest.mark.slow
def test_an_upgrade_that_is_killed_changes_nothing(home):
    restore(home, "0001")
    before = views(home, "0001")
    script = """
import os, sys
from rollbook.migrations import earlier_episodes
from tests.toys import record
earlier_episodes.remove_unused_texts = lambda _: os.kill(os.getpid(), 9)
record([{'task': 'a'}], home=sys.argv[1])"""
    assert subprocess.call([sys.executable, "-c", script, home.path], cwd=ROOT) == -9
    assert (stored_revision(home), views(home, "0001")) == ("0001", before)
    Store(home, write=True).close()
    assert (stored_revision(home), views(home, "0001")) == (tables.REVISION, before)


@pytest.mark.parametrize("home", ["sqlite"], indirect=True)
def test_without_a_backup_there_is_no_upgrade_and_a_copy_is_read(home):
    restore(home, "0001")
    (home.path / "rollbook.db.0001.backup").mkdir()
    with pytest.raises(RollbookError, match=r"0001\.backup"):
        Store(home, write=True)
    assert len(list(show_run("odd").episodes())) == len(EPISODES)
    assert stored_revision(home) == "0001"
