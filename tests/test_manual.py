"""The manual's commands are real ones, and those that need nothing else run."""

import re
import shlex
import shutil
import sys
from contextlib import chdir
from itertools import takewhile
from pathlib import Path

import click
import pytest
from rollbook.cli import main

import rollbook
from docs import commands
from tests.conftest import ROOT
from tests.manual import BLOCK, GUIDES, PAGES, README, SAVED_AS, page_name
from tests.sample_home import add_checkpoints, played
from tests.toys import Counter, add_one, record

# Their examples rest on the solver or a trained model, and have tests of their own.
ONLY_PARSED = ("stellarator.md", "train.md")
NEEDS_MORE = re.compile(
    r"^(copy|demo|sync|train|ui)\b|--(completion-command|publish|ray)|(hf|openai|openenv|\$\w+):"
)


def examples(page):
    """The arguments of each `rollbook` line in the page's shell blocks."""
    for language, block in BLOCK.findall(page.read_text()):
        if language in ("", "sh"):
            for line in re.findall(r"(?m)^[ $]*rollbook (.*)", block.replace("\\\n", " ")):
                words = shlex.split(line, comments=True)
                yield list(takewhile(lambda word: word not in (">", "|", "&", "&&", "||"), words))


def runnable(page):
    """The README and the guides are run whole, by test_readme.py."""
    found = [] if page in (README, *GUIDES) or page.name in ONLY_PARSED else examples(page)
    return [words for words in found if not NEEDS_MORE.search(shlex.join(words))]


def flags(name):
    command = main.commands[name]
    return {"--help", *(flag for parameter in command.params for flag in parameter.opts)}


def test_the_command_reference_is_current():
    assert commands.PAGE.read_text() == commands.page(), "run: python -m docs.commands"


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_every_example_parses_and_every_mention_exists(page):
    root = click.Context(main)
    root.params["home"] = None
    for name, *arguments in examples(page):
        main.commands[name].make_context(name, arguments, root)
    spans = re.findall(r"`([^`]+)`", BLOCK.sub("", page.read_text()))
    for span in spans:
        if mention := re.match(r"rollbook\s+([a-z]+)", span):
            assert set(re.findall(r"--[a-z-]+", span)) <= flags(mention[1]), span
    names = re.findall(r"(?<![\w./\"])rollbook\.(\w+)\(", page.read_text())
    assert set(names) <= set(dir(rollbook))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with the runs and the files that the examples name."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(ROOT / "examples", folder, dirs_exist_ok=True)
    with chdir(folder):
        for label in (
            "my-model",
            "honest",
            "garbled",
            "heuristic",
            "base",
            "tuned",
            "agent",
            *"abc",
        ):
            record(played(3), label)
        add_checkpoints()
        result = rollbook.evaluate(Counter, add_one, label="RUN", mlflow=False)
        rollbook.save_episodes_jsonl(result.episodes(), "episodes.jsonl")
        old = ROOT / "tests" / "data" / "formats"
        shutil.copy(old / "llm_evaluate.json", "llm_evaluate_20260308T141500Z.json")
        for name in ("old-runs", "training/artifacts"):
            shutil.copytree(old, name)
        Path("evidence").mkdir()
        Path("evidence/training_log.csv").write_text("step,loss,reward\n1,0.2,0.5\n")
        Path("evidence/reward_components.csv").write_text("step,n,mean_cumulative\n1,8,0.5\n")
    return folder


@pytest.fixture
def _own_modules(project, tmp_path, monkeypatch):
    """Work in a copy, and forget the modules that the examples load from it."""
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for file in tmp_path.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.usefixtures("_own_modules")
@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=page_name)
@pytest.mark.slow
def test_the_examples_run(page, call):
    for _, block in BLOCK.findall(page.read_text()):
        if named := SAVED_AS.match(block):
            Path(named[1]).write_text(block)
    for words in runnable(page):
        result = call(*words, *sorted(flags(words[0]) & {"--no-mlflow", "--yes"}))
        assert result.stdout or Path(words[words.index("--output") + 1]).stat().st_size, words
