import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import select

from rollbook import Episode, InputError, RollbookError, query
from rollbook.api.evaluate import resume
from rollbook.api.runs import list_runs, show_run
from rollbook.store import schema, tables
from rollbook.store.database import Store
from rollbook.store.query import FIRST_VIEWS, VIEWS
from rollbook.store.totals import total_columns
from tests.conftest import ROOT
from tests.toys import record
from tests.tracking.store.saved_stores import EPISODES, FOLDER, TOOL_EPISODES

REVISIONS = [f"{number:04}" for number in range(1, int(schema.REVISION) + 1)]


def restore(home, name):
    if home.database_url:
        with psycopg.connect(home.database_url) as connection:
            connection.execute((FOLDER / f"{name}.sql").read_text())
    else:
        home.create()
        shutil.copy(FOLDER / f"{name}.sqlite", home.store_file)


def stored_revision():
    return query("SELECT version_num FROM rb_version")[0]["version_num"]


def contents():
    names = FIRST_VIEWS.split(", ")
    views = {view: sorted(map(repr, query(f"SELECT * FROM {view}"))) for view in names}
    return views, list_runs(), list(map(repr, show_run("odd").episodes()))


def files(home):
    return {path: path.read_bytes() for path in home.path.glob("*")}


@pytest.mark.parametrize("revision", REVISIONS)
@pytest.mark.slow
def test_a_saved_store_of_each_schema_opens_whole(home, revision):
    restore(home, revision)
    untouched = files(home)
    before = views, _, episodes = contents()
    assert all(views.values())
    assert episodes == [repr(Episode(**episode)) for episode in EPISODES]
    assert (stored_revision(), files(home)) == (revision, untouched)

    with Store(home, write=True) as store, store.reading() as connection:
        options = {"version_table": schema.VERSION_TABLE}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, tables.metadata) == []
    assert (stored_revision(), contents()) == (schema.REVISION, before)
    assert resume("half", mlflow=False).metrics["episode_count"] == 6


def totals(home):
    with Store(home) as store, store.reading() as connection:
        columns = [column.label(name) for name, column in total_columns(connection).items()]
        rows = select(*columns).select_from(tables.episodes).order_by(tables.episodes.c.episode_id)
        return [dict(row) for row in connection.execute(rows).mappings()]


def test_the_conversations_of_an_old_store_reach_the_new_views(home):
    def rows(view, label):
        found = query(f"SELECT * FROM {view} WHERE label = '{label}' ORDER BY episode_id, position")
        return [tuple(row.values())[3:] for row in found]

    restore(home, "0002-tools")
    for view in set(VIEWS.split(", ")) - set(FIRST_VIEWS.split(", ")):
        with pytest.raises(InputError, match=f"no view {view} yet: run 'rollbook sync'"):
            query(f"SELECT * FROM {view}")
    released = [query(f"SELECT * FROM {view} ORDER BY 1, 4") for view in ("turns", "steps")]
    before = totals(home)
    Store(home, write=True).close()

    assert [query(f"SELECT * FROM {view} ORDER BY 1, 4") for view in ("turns", "steps")] == released
    assert list(show_run("tools").episodes()) == [Episode(**one) for one in TOOL_EPISODES]
    unknown = dict.fromkeys(["tool_call_count", "tool_error_count"])
    assert [row | unknown for row in totals(home)] == before
    assert tuple(totals(home)[0].values()) == (2, 2, 1, 30, 7, None, 2, 1)
    assert rows("tool_calls", "tools") == [
        (0, 0, "find", '{"city": "Oslo"}', "cold \0", None),
        (1, 1, "book", "{not json", "bad arguments", 1),
    ]
    assert [row[1:] for row in rows("messages", "tools")[5:]] == [
        *[(0, "system", "Count."), (0, "user", "go"), (0, "assistant", "0")],
        *[(1, "user", "go"), (1, "assistant", "1"), (2, "user", "go"), (2, "assistant", "2")],
        *[(0, "user", "2 + 2?"), (0, "assistant", "4")],
    ]
    record(TOOL_EPISODES, "again")
    for view in ("messages", "tool_calls"):
        assert rows(view, "again") == rows(view, "tools")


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


def test_an_upgrade_that_fails_changes_nothing(home, monkeypatch):
    def upgrade_and_stop(*arguments, upgrade=command.upgrade):
        upgrade(*arguments)
        raise KeyboardInterrupt

    restore(home, "0001")
    before = contents()
    with monkeypatch.context() as patch:
        patch.setattr(command, "upgrade", upgrade_and_stop)
        with pytest.raises(KeyboardInterrupt):
            Store(home, write=True)
    assert (stored_revision(), contents()) == ("0001", before)
    Store(home, write=True).close()
    assert stored_revision() == schema.REVISION


@pytest.mark.parametrize("home", ["sqlite"], indirect=True)
def test_without_a_backup_there_is_no_upgrade(home):
    restore(home, "0001")
    (home.path / "rollbook.db.0001.backup").mkdir()
    with pytest.raises(RollbookError, match=r"0001\.backup"):
        Store(home, write=True)
    assert stored_revision() == "0001"
