"""Completion, asked for as each shell's script asks."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.conftest import ROLLBOOK, ROOT
from tests.toys import record

EPISODES = [{"task": "t", "total_reward": 1}]


@pytest.fixture
def offers(call, monkeypatch):
    def ask(line, shell="bash"):
        words = f"rollbook {line}".split(" ")
        monkeypatch.setenv("_ROLLBOOK_COMPLETE", f"{shell}_complete")
        monkeypatch.setenv("COMP_WORDS", " ".join(words))
        monkeypatch.setenv("COMP_CWORD", words[-1] if shell == "fish" else str(len(words) - 1))
        result = call()
        assert result.stderr == ""
        return re.findall(r"(?m)^plain[,\n]([^\t\n]*)", result.stdout)

    return ask


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_commands_options_and_labels_complete(offers, shell):
    record(EPISODES, "base")
    for step in (0, 200):
        record(EPISODES, "sft", checkpoint_step=step)
    assert offers("ev", shell) == ["evaluate", "evidence"]
    assert offers("compare --fa", shell) == ["--fail-if-worse"]
    assert offers("export base --format c", shell) == ["chat", "collector", "csv"]
    assert offers("show ", shell) == ["sft", "base", "latest"]
    assert offers("show sft@", shell) == ["sft@200", "sft@0"]


def test_every_run_argument_completes_from_the_home_that_is_named(offers):
    record(EPISODES, "base", "other")
    places = ("show", "resume", "compare", "compare a", "audit a", "evidence", "export", "delete")
    for place in (*places, "train --resume"):
        assert offers(f"--home other {place} b") == ["base"], place
    assert offers("show --home other b") == ["base"]


def test_a_label_that_a_shell_would_act_on_is_not_offered(offers):
    for label in ("a b", "a;b", "$(a)", "a*", "a\nplain,b", "--yes", "a\x1b[2J", "org/modèle-1.5"):
        record(EPISODES, label)
    assert offers("delete ") == ["org/modèle-1.5", "latest"]


def test_a_missing_or_broken_store_offers_nothing_and_stays_as_it_is(offers):
    assert (offers("show "), list(Path().iterdir())) == ([], [])
    Path(".rollbook").mkdir()
    store = Path(".rollbook/rollbook.db")
    store.write_text("not a database")
    assert (offers("show "), store.read_text()) == ([], "not a database")


def test_the_manuals_line_works_in_a_real_bash():
    record(EPISODES, "base")
    [line] = re.findall(r"`(eval .*bash_source.*)`", (ROOT / "docs" / "commands.md").read_text())
    press_tab = "COMP_WORDS=(rollbook show b); COMP_CWORD=2; _rollbook_completion rollbook"
    done = subprocess.run(
        ["bash", "--norc", "-c", f'{line}; {press_tab}; echo "${{COMPREPLY[@]}}"'],
        env=os.environ | {"PATH": f"{Path(ROLLBOOK).parent}:{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert (done.stdout, done.stderr) == ("base\n", "")
