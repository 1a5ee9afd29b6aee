"""`sync` does each piece of work once."""

import pytest

import rollbook
from rollbook.api.maintenance import delete_run
from rollbook.publish import report
from rollbook.publish.publisher import Publisher
from rollbook.publish.sync import sync, sync_all
from rollbook.settings import Home
from rollbook.store.database import Store
from tests.toys import record

pytestmark = pytest.mark.slow


@pytest.fixture
def sync_each(monkeypatch):
    """Sync runs through one publisher. Returns them, and what was asked of MLflow."""
    monkeypatch.setenv("ROLLBOOK_TRACES", "0")

    class Recording(Publisher):
        def published(self):
            requests.append("list")
            return super().published()

        def publish(self, publication):
            requests.append(publication["name"])
            return super().publish(publication)

    def sync_each(given):
        requests.clear()
        with Recording(Home.locate()) as publisher, Store(Home.locate(), write=True) as store:
            return [sync(store, run, publisher) for run in given], list(requests)

    requests = []
    return sync_each


def checkpoints(*steps):
    return [record([{"task": "a", "total_reward": n}], "sft", checkpoint_step=n).run for n in steps]


def test_a_parent_is_published_once_and_mlflow_is_listed_at_most_once(sync_each):
    published, requests = sync_each(checkpoints(1, 2) * 2)
    assert requests == ["sft", "sft@1", "sft@2"]
    assert published[:2] == published[2:]
    assert sync_each(published) == (published, ["list"])
    assert sync_each([*published, *checkpoints(3)])[1] == ["list", "sft", "sft@3"]


def test_a_parent_that_lacks_a_file_is_not_tried_again_for_each_checkpoint(sync_each, monkeypatch):
    monkeypatch.setattr(report, "write_report", lambda *_: ([], False))
    published, requests = sync_each(checkpoints(1, 2))
    assert requests == ["sft", "sft@1", "sft@2"]
    assert sync_each(published[:1])[1] == ["list", "sft", "sft@1"]


def test_changes_before_and_during_a_publication_are_not_undone(monkeypatch):
    monkeypatch.setenv("ROLLBOOK_TRACES", "0")
    given = {name: record([{"task": "a"}], name).run for name in "abcde"}
    published = {}
    meanwhile = {
        "a": lambda: rollbook.tag("a", {"k": "during"}, mlflow=False),
        "b": lambda: rollbook.rename("b", "b2", mlflow=False),
    }

    class Slow(Publisher):
        def publish(self, publication):
            meanwhile.pop(publication["name"], list)()
            published[publication["run_id"]] = publication["name"], publication["tags"].get("k")
            return super().publish(publication)

    def write_report(store, run, *rest, usual=report.write_report):
        if run.label == "d":
            delete_run("d", mlflow=False)
        return usual(store, run, *rest)

    monkeypatch.setattr(report, "write_report", write_report)
    rollbook.tag("e", {"k": "before"}, mlflow=False)
    delete_run("c", mlflow=False)
    with Slow(Home.locate()) as publisher, Store(Home.locate(), write=True) as store:
        sync(store, given.pop("a"), publisher)
        assert [run.label for run in sync_all(store, given.values(), publisher)] == ["b2", "e"]
    assert list(published.values()) == [("a", "during"), ("b2", None), ("e", "before")]
