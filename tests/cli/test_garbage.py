import gc
import sys
from pathlib import Path

from rollbook.cli.garbage import sparing_imports

POLICY = """
class Log:
    file = open("log.txt", "w")

def play(messages):
    Log.file.write("asked")
    return '{"add": 1}'
"""


def test_the_collector_is_as_usual_once_nothing_is_loading_and_after_the_command(monkeypatch):
    usual, callbacks = gc.get_threshold(), list(gc.callbacks)
    with sparing_imports():
        monkeypatch.setitem(sys.modules, "just_loaded", sys)
        gc.collect(0)
        assert gc.get_threshold()[0] > usual[0]
        gc.collect(0)
        assert (gc.isenabled(), gc.get_threshold()) == (True, usual)
        monkeypatch.setitem(sys.modules, "loaded_last", sys)
        gc.collect(0)
    assert (gc.get_threshold(), gc.callbacks) == (usual, callbacks)


def test_a_file_that_a_policy_leaves_open_is_still_written(cli):
    Path("logging_policy.py").write_text(POLICY)
    players = ("--env", "tests.toys:Counter", "--policy", "logging_policy:play")
    cli("evaluate", *players, "--seeds", "0", "--max-steps", "1", "--no-mlflow")
    assert "asked" in Path("log.txt").read_text()
