import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import text

from rollbook import InputError, RollbookError, evaluate, query
from rollbook.settings import Home
from rollbook.store import tables
from rollbook.store.database import NoStoreError, Store
from rollbook.store.runs import find_run, list_checkpoints
from tests.postgres import free_port
from tests.toys import Counter, add_one, record

ONE = [{"task": "a", "total_reward": 1}]


def test_the_migrations_make_exactly_the_tables(store):
    with store.reading() as connection:
        options = {"version_table": tables.VERSION_TABLE}
        context = MigrationContext.configure(connection, opts=options)
        assert compare_metadata(context, tables.metadata) == []


def test_the_stated_revision_is_the_newest():
    scripts = ScriptDirectory(str(resources.files("rollbook.migrations")))
    assert scripts.get_current_head() == tables.REVISION


def test_opening_to_read_creates_nothing(home):
    with pytest.raises(NoStoreError):
        Store(home)
    assert not home.path.exists()


@pytest.mark.parametrize("write", [False, True])
def test_a_newer_store_is_refused(store, home, write):
    with store.writing() as connection:
        connection.execute(text("UPDATE rb_version SET version_num = '9999'"))
    store.close()
    files = {path: path.read_bytes() for path in home.path.iterdir()}
    with pytest.raises(RollbookError, match="newer Rollbook"):
        Store(home, write=write)
    assert {path: path.read_bytes() for path in home.path.iterdir()} == files
    with store.reading() as connection:
        assert connection.scalar(text("SELECT version_num FROM rb_version")) == "9999"


@pytest.mark.slow
def test_processes_can_create_the_store_together(home):
    script = "from tests.toys import record; record([{'task': 'a'}], checkpoint_step=1, env='e')"
    root = Path(__file__).parents[3]
    command = [sys.executable, "-c", f"import sys; sys.path[0] = {str(root)!r}; {script}"]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(subprocess.call, [command] * 3)) == [0] * 3
    assert query("SELECT kind, count(*) AS n FROM runs GROUP BY kind ORDER BY kind") == [
        {"kind": "checkpoints", "n": 1},
        {"kind": "log", "n": 3},
    ]


def test_the_home_hides_from_git_unless_it_holds_the_users_files(tmp_path):
    record(ONE)
    assert Path(".rollbook/.gitignore").read_text() == "*\n"
    record(ONE, home=tmp_path)
    assert not Path(".gitignore").exists()


def test_a_new_home_is_its_owners_alone_and_a_folder_that_exists_keeps_its_mode():
    Path("shared").mkdir()
    Path("shared").chmod(0o770)
    for home in ("new/home", "shared"):
        record(ONE, home=home)
    evaluate(Counter, add_one, home="other", output_dir="other/files", mlflow=False)
    modes = [Path(home).stat().st_mode & 0o777 for home in ("new/home", "other", "shared")]
    assert modes == [0o700, 0o700, 0o770]


def test_a_home_may_have_any_name():
    record(ONE, home="a b/50% #1?")
    assert query("SELECT task FROM episodes", home="a b/50% #1?") == [{"task": "a"}]


def test_a_damaged_store_is_named_and_left_alone():
    Home.locate().create()
    Home.locate().store_file.write_text("not a database" * 100)
    with pytest.raises(RollbookError, match=r"rollbook\.db \(file is not a database\)"):
        record(ONE)
    assert Home.locate().store_file.read_text() == "not a database" * 100


@pytest.mark.parametrize(
    "url", ["nonsense hunter22", "mysql://me:hunter22@127.0.0.1/x", "sqlite://"]
)
def test_a_bad_url_is_not_repeated(monkeypatch, url):
    monkeypatch.setenv("ROLLBOOK_DATABASE_URL", url)
    with pytest.raises(InputError, match="ROLLBOOK_DATABASE_URL") as caught:
        record(ONE)
    assert "hunter22" not in str(caught.value)


def test_a_dead_server_is_named_without_its_password(monkeypatch):
    monkeypatch.setenv("ROLLBOOK_DATABASE_URL", f"postgresql://me:pw1@127.0.0.1:{free_port()}/x")
    with pytest.raises(RollbookError, match="cannot use the store at") as caught:
        record(ONE)
    assert "pw1" not in str(caught.value)


def test_every_way_to_name_a_run(store):
    old, new = (record(ONE, "model", run_id=run_id) for run_id in ("abc111", "abc222"))
    late, early, again = (record(ONE, "sft", env="e", checkpoint_step=n) for n in (200, 0, 200))
    odd = record(ONE, "me@5")
    expected = {"model": new, "abc111": old, "abc2": new, "sft@0": early, "sft@200": again}
    for reference, result in (expected | {"me@5": odd, "latest": odd}).items():
        assert find_run(store, reference).run_id == result.run_id
    trained = record(ONE, "seeds")
    children = [
        record(ONE, "seeds", parent_run_id=trained.run_id, checkpoint_step=n) for n in (0, 9)
    ]
    assert find_run(store, f"{trained.run_id}@0").run_id == children[0].run_id
    parent = find_run(store, "sft")
    assert (parent.kind, parent.run_id) == ("checkpoints", late.run.parent_run_id)
    assert [run.run_id for run in list_checkpoints(store, parent)] == [early.run_id, again.run_id]
    with pytest.raises(InputError, match="several run ids"):
        find_run(store, "abc")
    for unknown in ("", "%", "sft@7", "sft@" + "9" * 30, "a\0\ud800"):
        with pytest.raises(InputError, match="there is no run"):
            find_run(store, unknown)
