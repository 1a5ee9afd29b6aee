"""A run that another process deletes between any two of a command's transactions."""

from itertools import count
from pathlib import Path

import pytest
from click.testing import CliRunner
from rollbook.cli import main

import rollbook
from rollbook.errors import RollbookError
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.deletion import delete_run
from tests.toys import record
from tests.tracking.scoring.test_annotate import said

COMMANDS = [
    "export run --output out",
    "export run --format csv --output out",
    "show run --json",
    "episodes run",
    "compare other run --json",
    "audit run --json",
    "leaderboard other run",
    "scan other run",
    "annotate run --name mark --regex a",
    "rescore run --reward exact",
    "tag run k=v",
]


def delete(run_id):
    with Store(Home.locate(), write=True) as store:
        delete_run(store, run_id)


@pytest.mark.slow
@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_gives_its_whole_result_or_says_that_the_run_is_gone(command, monkeypatch):
    episodes, usual = said(*"abc", truth="a"), Store._transaction
    record(episodes, "other")
    monkeypatch.setattr("signal.signal", lambda *_: None)
    outputs, refusals = set(), 0
    for moment in count(2):
        run_id, begun = record(episodes, run_id="abcdef").run_id, count()

        def transaction(store, *, write, begun=begun, moment=moment, run_id=run_id):
            if next(begun) == moment:
                delete(run_id)
            return usual(store, write=write)

        with monkeypatch.context() as patch:
            patch.setattr(Store, "_transaction", transaction)
            result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
        if result.exit_code:
            refusals += 1
            last = result.stderr.splitlines()[-1]
            assert "was deleted" in last or "there is no run" in last
        else:
            outputs.add(len(result.stdout.splitlines()))
        if Path("out").exists():
            assert len(Path("out").read_text().splitlines()) >= len(episodes)
            Path("out").unlink()
        if next(begun) <= moment:
            break
    assert (result.exit_code, len(outputs), refusals > 0) == (0, 1, True)


def test_episodes_that_are_read_later_are_not_silently_missing(home):
    result = record(said("a", "b"))
    listed = rollbook.episodes(result)
    delete(result.run_id)
    for read in (result.episodes, result.to_pandas, lambda: listed):
        with pytest.raises(RollbookError, match="was deleted"):
            list(read())


def test_a_pass_whose_run_is_deleted_says_so(home):
    result = record(said("a"))
    with pytest.raises(RollbookError, match=f"run {result.run_id} was deleted"):
        rollbook.annotate(result, name="mark", function=lambda _: delete(result.run_id))
