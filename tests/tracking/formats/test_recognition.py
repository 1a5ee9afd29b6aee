"""What an earlier release imported or watched is recognised, however the readers have changed."""

import gzip
from pathlib import Path

import pytest

import rollbook
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.deletion import delete_run
from tests.data.tools.make_earlier_imports import city_lookup, write_dump, write_jobs, write_sources
from tests.tracking.formats.common import TOOLS, bring, lines, stored_runs, write

STALE = "an earlier version of Rollbook read differently"


@pytest.fixture
def earlier():
    """The runs that release 3bc011c made, by their names. Its `sources` are now in `moved`."""
    write_sources(Path("moved"))
    write_jobs()
    text = gzip.decompress((TOOLS / "earlier-imports.jsonl.gz").read_bytes()).decode()
    runs = bring(write("earlier", text.replace("FOLDER", str(Path.cwd().resolve()))))
    return {one.run.name: one.run_id for one in runs}


def test_files_are_known_by_their_hash_and_a_misread_one_can_be_replaced(earlier):
    before = stored_runs()
    Path("moved/plain.jsonl").rename("moved/renamed.jsonl")
    text = Path("moved/calls.jsonl").read_text().replace("\n", "\r\n")
    write("moved/calls.jsonl", gzip.compress(text.encode("utf-16")))
    again = bring("moved")
    assert (len(again), any(one.is_new for one in again), stored_runs()) == (13, False, before)
    [stale] = [one for one in again if STALE in "".join(one.warnings)]
    assert f"(kind). To replace it, run 'rollbook delete {earlier['steps']}'" in stale.warnings[0]
    with Store(Home.locate(), write=True) as store:
        delete_run(store, stale.run_id)
    [new] = bring("moved/steps.jsonl")
    assert (new.is_new, new.run.kind, new.warnings) == (True, "train", [])
    assert bring(write("other", lines(city_lookup("Bern"))))[0].is_new


def test_a_watched_job_and_a_grown_folder_go_on_in_their_runs(earlier, watch):
    write_dump(Path("watched/rollouts"), 2)
    write_dump(Path("watched/val"), 2)
    write_dump(Path("grown/rollouts"), 3)
    training, first, second = watch("watched")
    [grown] = bring("grown")
    assert [one.run_id for one in (training, first, grown)] == [
        earlier[name] for name in ("watched", "watched@0", "grown")
    ]
    assert [one.metrics["episode_count"] for one in (training, first, second, grown)] == [
        4,
        2,
        2,
        4,
    ]
    Path("grown").rename("elsewhere")
    assert [(one.run_id, one.is_new) for one in bring("elsewhere")] == [(grown.run_id, False)]


def test_two_copies_of_a_source_in_one_import_are_one_run():
    for folder in "ab":
        write_dump(Path(folder, "rollouts"), 1)
        write(f"{folder}/calls.jsonl", lines(city_lookup("Oslo")))
    assert [one.is_new for one in bring("a", "b")] == [True, True, False, False]
    assert rollbook.query("SELECT COUNT(*) AS n FROM episodes") == [{"n": 3}]


def test_held_out_lines_are_not_added_again_to_a_run_that_was_stored_as_one(monkeypatch):
    line = {"task": "a", "reward": 1, "split": "eval"}
    write("file", lines(*(line | {"train_step": step} for step in (1, 2))))
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("rollbook.importing.finding._may_be_training", lambda _: False)
        bring("file")
    [again] = bring("file")
    assert (again.is_new, STALE in again.warnings[0], len(stored_runs())) == (False, True, 1)
