"""A file that an earlier version imported is recognised, however the readers have changed since."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from rollbook.formats import hashing
from rollbook.importing import staging
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.deletion import delete_run
from tests.data.tools.make_first_release import city_lookup, write_sources
from tests.tracking.formats.common import TOOLS, Read, agents_log, bring, lines, write

STALE = "an earlier version of Rollbook read differently"


@pytest.fixture
def released():
    """The runs that the first release made of the folder `moved`, when it was elsewhere."""
    write_sources(Path("moved"))
    return bring(TOOLS / "first-release.jsonl.gz")


def change_the_readers(monkeypatch):
    """Any change in what they produce gives every run another id."""
    monkeypatch.setattr(staging, "short_id", lambda *parts: hashing.short_id("changed", parts))


def test_what_the_first_release_imported_is_recognised(released, monkeypatch):
    change_the_readers(monkeypatch)
    Path("moved/plain.jsonl").rename("moved/renamed.jsonl")
    again = bring("moved")
    assert sorted(one.run_id for one in again) == sorted(one.run_id for one in released)
    assert not any(one.is_new for one in again)
    stale = {one.path.name for one in again if STALE in "".join(one.warnings)}
    assert stale == {"acts.eval", "results.jsonl"}


def test_a_run_that_was_misread_says_how_to_import_it_again(released):
    [old] = bring("moved/inspect-agents")
    [warning] = [one for one in old.warnings if STALE in one]
    assert "input_tokens" in warning
    assert f"'rollbook delete {old.run_id}'" in warning
    [beside] = bring("moved/inspect-agents", label="beside")
    [again] = bring("moved/inspect-agents", label="beside")
    assert (beside.is_new, again.run_id, again.warnings) == (True, beside.run_id, [])
    with Store(Home.locate(), write=True) as store:
        for one in (old, beside):
            delete_run(store, one.run_id)
    [new] = bring("moved/inspect-agents")
    assert (new.is_new, new.warnings) == (True, [])
    assert (old.metrics["mean_scored_reward"], new.metrics["mean_scored_reward"]) == (0.4, 2 / 6)


def test_files_that_only_resemble_those_of_the_first_release_are_new(released):
    rescored, other_call = agents_log(), agents_log()
    rescored["samples"][1]["scores"]["judged"]["value"] = "I"
    other_call = json.dumps(other_call).replace('{"a": 3, "b": 2}', '{"a": 2, "b": 3}')
    write("moved/evidence/pre_eval.jsonl", '{"seed": 1, "total_reward": 2, "cumulative_reward": 1}')
    others = [
        json.dumps(rescored),
        other_call,
        lines(city_lookup("Bern")),
        lines(city_lookup("Oslo", reward=0.0)),
        lines(city_lookup("Oslo"), city_lookup("Oslo")),
        lines({"task": "a", "reward": 0}, {"task": "b", "reward": 1}),
        lines({"task": "a", "reward": 1}),
        "step,loss\n1,0.25\n2,nan\n",
        "step,loss\n1,0.5\n2,nan\n3,1\n",
    ]
    paths = [write(f"other-{index}", text) for index, text in enumerate(others)]
    assert [one.is_new for one in bring(*paths, "moved/evidence")] == [True] * (len(paths) + 2)


@pytest.mark.slow
def test_what_is_imported_now_is_recognised_after_the_readers_change(monkeypatch):
    write_sources(Path("first"))
    before = bring("first")
    change_the_readers(monkeypatch)
    shutil.copytree("first", "second")
    text = Path("second/calls.jsonl").read_text().replace("\n", "\r\n")
    write("second/calls.jsonl", gzip.compress(text.encode("utf-16")))
    after = bring("second")
    assert [(one.run_id, one.is_new) for one in after] == [(one.run_id, False) for one in before]
    assert [len(one.warnings) for one in after] == [len(one.warnings) for one in before]
    assert bring(write("other", lines(city_lookup("Bern"))))[0].is_new


@pytest.mark.parametrize(
    "change",
    [{"tool_calls": [{"id": "c", "name": "find", "arguments": "{}"}]}, {"role": "user"}, {"x": 1}],
)
def test_any_difference_in_a_message_makes_another_run(change):
    row = city_lookup("Oslo")
    key = Read(write("file", lines(row))).key
    for index in (0, 2):
        changed = [one | change if at == index else one for at, one in enumerate(row["completion"])]
        assert Read(write("file", lines(row | {"completion": changed}))).key != key
