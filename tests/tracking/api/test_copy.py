import json
import shutil
import sqlite3
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import psycopg
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from sqlalchemy import select

from rollbook import Episode, evaluate, query, rename, start_run, tag
from rollbook.api.maintenance import copy_home
from rollbook.errors import InputError, RollbookError
from rollbook.records.run import now
from rollbook.runs.writer import RunWriter
from rollbook.settings import Home
from rollbook.store import copying, runs, tables
from rollbook.store.database import Store
from rollbook.store.episodes import supersede_episodes
from rollbook.store.reader import read_episodes
from rollbook.store.selection import Selection
from tests.conftest import ROOT
from tests.toys import Counter, add_one, record
from tests.tracking import strategies

pytestmark = pytest.mark.slow


@pytest.fixture
def team(postgres):
    """The default home, with its store in an empty PostgreSQL database."""
    return replace(Home.locate(), database_url=postgres.new_database())


@contextmanager
def joined(team):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ROLLBOOK_DATABASE_URL", team.database_url)
        yield


def copy(team, home=None):
    with joined(team):
        return copy_home(home)


def contents(home, label=None):
    """Every row of every table, with each numbered id replaced by its place in its run."""
    with Store(home) as store, store.reading() as connection:
        rows = {
            table.name: [
                dict(row)
                for row in connection.execute(select(table).order_by(*table.primary_key)).mappings()
            ]
            for table in tables.metadata.sorted_tables
        }
    chosen = {row["run_id"] for row in rows["rb_runs"] if label in (None, row["label"])}
    places = {}
    for row in sorted(rows["rb_episodes"], key=lambda row: row["run_id"]):
        if row["run_id"] in chosen:
            places[row["episode_id"]] = len(places)
    return {
        name: sorted(
            repr(row | {"episode_id": places.get(row.get("episode_id")), "metric_id": None})
            for row in table
            if row.get("run_id") in chosen or row.get("episode_id") in places
        )
        for name, table in rows.items()
    }


def go_on(home, run, position, reward):
    """As a resume that plays an episode again."""
    with RunWriter(run, home, None, reopen=True) as recording:
        ids = [number for number, _ in read_episodes(recording.store, Selection.of_run(run.run_id))]
        supersede_episodes(recording.store, [ids[position]])
        recording.add([(position, Episode(seed=position, total_reward=reward))])


def test_any_episodes_arrive_exactly(team, tmp_path_factory):
    @settings(max_examples=4, phases=[Phase.generate])
    @given(st.lists(strategies.episodes | strategies.long_episodes, min_size=5, max_size=5))
    def check(episodes):
        folder = tmp_path_factory.mktemp("home")
        record(episodes, folder.name, folder)
        assert copy(team, folder).episode_count == 5
        assert contents(team, folder.name) == contents(Home(folder))

    check()


def test_every_row_joins_those_of_others_once_and_the_source_is_untouched(team, monkeypatch):
    monkeypatch.setattr(copying, "_AT_ONCE", 2)
    with joined(team):
        record([{"task": "theirs"}] * 4, "theirs")
    theirs = contents(team)
    for step in (1, 2):
        run = evaluate(Counter, add_one, label="sft", checkpoint_step=step, mlflow=False).run
    go_on(Home.locate(), run, 1, 5.0)
    files = {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}

    done = copy(team)
    assert (len(done.copied), done.episode_count) == (3, 7)
    mine = contents(Home.locate())
    unused = {"rb_texts", "rb_media", "rb_leases", "rb_run_tags", "rb_annotations", "rb_tool_calls"}
    assert {name for name, rows in mine.items() if not rows} == unused
    again = copy(team)
    assert (again.copied, len(again.unchanged), again.episode_count) == ([], 3, 0)
    assert (contents(team, "sft"), contents(team, "theirs")) == (mine, theirs)
    assert files == {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}
    with joined(team):
        assert record([{"task": "next"}], "later").summary.count("episode_count") == 1


def test_shared_texts_and_tool_calls_arrive_and_later_annotations_and_tags_follow(team):
    system = {"role": "system", "content": "Rules. " * 100}
    reply = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    episodes = [{"task": task, "messages": [system, reply]} for task in "ab"]
    with joined(team):
        record(episodes[:1], "theirs")
    run_id = record(episodes, "mine").run_id
    copy(team)
    with Store(Home.locate(), write=True) as store, store.writing() as connection:
        mark = {"episode_id": 2, "name": "odd\0", "source": "person", "created_at": now()}
        connection.execute(tables.annotations.insert(), mark | {"value": 1.0})
        connection.execute(tables.run_tags.insert(), {"run_id": run_id, "key": "k", "value": "v"})
    assert (len(copy(team).copied), len(copy(team).copied)) == (1, 0)
    mine = contents(Home.locate())
    assert contents(team, "mine") == mine
    assert [len(mine[name]) for name in ("rb_tool_calls", "rb_annotations", "rb_run_tags")] == [
        2,
        1,
        1,
    ]
    with joined(team):
        assert query("SELECT count(*) AS n FROM rb_texts") == [{"n": 1}]
        assert query("SELECT DISTINCT content FROM messages WHERE position = 0") == [
            {"content": system["content"]}
        ]


def test_an_interrupted_copy_leaves_whole_runs_and_is_finished_by_the_next(team, monkeypatch):
    record([{"task": "a"}], "small")
    record([{"seed": seed} for seed in range(5)], "large")
    monkeypatch.setattr(copying, "_AT_ONCE", 2)
    batches = iter(range(2))

    def interrupt(*_):
        if next(batches, None) is None:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("tqdm.tqdm.update", interrupt)
        with pytest.raises(KeyboardInterrupt):
            copy(team)
    assert contents(team) == contents(Home.locate(), "small")
    assert [run.label for run in copy(team).copied] == ["large"]
    assert contents(team) == contents(Home.locate())


def test_a_run_that_went_on_in_one_place_or_in_both(team, cli):
    here = Home.locate()
    made = {name: evaluate(Counter, add_one, label=name, mlflow=False).run for name in "abc"}
    copy(team)
    go_on(here, made["a"], 0, 1.0)
    go_on(team, made["b"], 0, 2.0)
    go_on(here, made["c"], 0, 3.0)
    go_on(team, made["c"], 0, 4.0)
    before = [contents(team, label) for label in "bc"]

    done = cli("copy", "--json", code=1, ROLLBOOK_DATABASE_URL=team.database_url)
    a, b, c = ([run.run_id] for run in made.values())
    expected = {"copied": a, "unchanged": b, "diverged": c, "running": [], "episode_count": 1}
    assert json.loads(done.stdout) == expected
    assert "changed in both places" in done.stderr
    assert contents(team, "a") == contents(here, "a")
    assert [contents(team, label) for label in "bc"] == before


@pytest.mark.parametrize("has_grown", [False, True])
def test_no_tag_or_label_that_the_team_changed_is_undone(team, has_grown, caplog):
    keys = ["ours", "theirs", "both", "we_remove", "they_remove", "they_go_back"]
    run_id = evaluate(Counter, add_one, tags=dict.fromkeys(keys, 0), mlflow=False).run_id
    copy(team)
    tag(run_id, {"ours": 1, "both": 1, "new": 1, "they_go_back": 1}, remove="we_remove")
    tag(run_id, {"both": 3})
    with joined(team):
        tag(run_id, {"theirs": 2, "both": 2, "they_go_back": 1}, remove="they_remove")
        tag(run_id, {"they_go_back": 0})
        rename(run_id, "the team's")
    if has_grown:
        with Store(Home.locate()) as store:
            go_on(store.home, runs.find_run(store, run_id), 0, 1.0)
    assert (len(copy(team).copied), len(copy(team).unchanged)) == (1, 1)
    with Store(team) as store:
        run = runs.find_run(store, run_id)
    assert run.label == "the team's"
    assert run.tags == {"ours": "1", "theirs": "2", "both": "2", "new": "1", "they_go_back": "0"}
    assert {line.split("own ")[1][:10] for line in caplog.messages} == {"tag 'both'"}


def test_a_tag_removed_while_the_run_was_resumed_stays_removed(team):
    run = evaluate(Counter, add_one, tags={"cite": "yes"}, mlflow=False).run
    copy(team)
    with joined(team), RunWriter(run, team, None, reopen=True):
        tag(run.run_id, remove="cite")
    copy(team)
    assert contents(team)["rb_run_tags"] == []


def test_a_run_that_is_alive_waits_and_mlflow_ids_stay_behind(team):
    with Store(Home.locate(), write=True) as store:
        runs.update_run(store, record([{"task": "a"}]).run, mlflow_run_id="of-the-laptop")
    with start_run("live", mlflow=False) as live:
        live.log_episode({"task": "a"})
        assert [run.label for run in copy(team).running] == ["live"]
    with Store(team) as store:
        assert [(run.label, run.mlflow_run_id) for run in runs.list_runs(store)] == [("run", None)]


def test_rows_that_go_missing_are_noticed_and_the_run_is_undone(team):
    record([{"task": "a", "steps": [{"reward": 1.0}]}])
    Store(team, write=True).close()
    with psycopg.connect(team.database_url) as connection:
        connection.execute(
            "CREATE FUNCTION lose() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';"
            "CREATE TRIGGER lose BEFORE INSERT ON rb_steps FOR EACH ROW EXECUTE FUNCTION lose()"
        )
    with pytest.raises(RollbookError, match="1 rows in rb_steps, but its copy had 0"):
        copy(team)
    assert not any(contents(team).values())


@pytest.mark.parametrize("revision", ["0001", "0002", "0003"])
def test_a_store_of_an_older_schema_is_backed_up_upgraded_and_copied(team, revision):
    saved, mine = ROOT / f"tests/data/stores/{revision}.sqlite", Path("old/rollbook.db")
    mine.parent.mkdir()
    shutil.copy(saved, mine)
    assert len(copy(team, "old").copied) == 4
    with closing(sqlite3.connect(f"{mine}.{revision}.backup")) as backup:
        assert backup.execute("SELECT * FROM rb_version").fetchall() == [(revision,)]
    assert contents(team) == contents(Home.locate("old"))
    assert len(copy(team, "old").unchanged) == 4


def test_both_ends_must_be_there(team):
    with pytest.raises(InputError, match="there are no runs"):
        copy(team)
    assert not Path(".rollbook").exists()
    with pytest.raises(InputError, match="set ROLLBOOK_DATABASE_URL"):
        copy_home()
