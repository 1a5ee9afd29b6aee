"""The README and the guides print what they show, and no link of the manual leads nowhere."""

import re
import shutil
from pathlib import Path

import pytest

import rollbook
from tests.conftest import ROOT
from tests.manual import BLOCK, GUIDES, PAGES, README, follow, page_name, shows

TEAM, LEADERBOARD = (ROOT / "docs" / "guides" / f"{name}.md" for name in ("team", "leaderboard"))


@pytest.fixture
def _in_examples(monkeypatch):
    for folder in ("examples", "tests/data/tools"):
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns(".*"))
    monkeypatch.chdir("examples")


@pytest.mark.slow
def test_the_start_works_in_an_empty_folder():
    text = README.read_text()
    used = set(re.findall(r"(?m)^rollbook (\w+)", text))
    assert used >= {"evaluate", "compare", "tasks", "probe", "import", "diagnose", "ui"}
    follow(text)
    runs = rollbook.query("SELECT label, run_id, mlflow_run_id FROM runs ORDER BY label")
    assert [run["label"] for run in runs] == ["after", "before", "grpo", "probe"]
    assert len(Path("hard.jsonl").read_text().splitlines()) == 35
    for run in runs:
        assert run["mlflow_run_id"]
        assert run["run_id"] in Path("explorer.html").read_text()


@pytest.mark.usefixtures("_in_examples")
@pytest.mark.parametrize("page", sorted(set(GUIDES) - {TEAM, LEADERBOARD}), ids=page_name)
@pytest.mark.slow
def test_a_guide_prints_what_it_shows(page):
    follow(page.read_text())


@pytest.mark.usefixtures("_in_examples")
@pytest.mark.slow
def test_the_leaderboard_guide_gives_its_table():
    follow(LEADERBOARD.read_text())
    assert r"\textbf{0.911}" in Path("table.tex").read_text()


@pytest.mark.usefixtures("_in_examples")
@pytest.mark.slow
def test_the_team_guide_copies_into_postgresql(postgres, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", postgres.password)
    address = postgres.new_database().partition("@")[2]
    follow(TEAM.read_text().replace("127.0.0.1:5432/rollbook", address))


@pytest.mark.parametrize("page", GUIDES, ids=page_name)
def test_a_guide_opens_with_a_command_and_its_output(page):
    assert [language for language, _ in BLOCK.findall(page.read_text())][:2] == ["sh", "text"]


@pytest.mark.parametrize(
    ("block", "is_shown"),
    [
        *[("a 1\nb 2\nc 3\n", True), ("...\nb 2\n...\n", True), ("a ...\n...\nc 3\n", True)],
        *[("a 1\nc 3\n", False), ("...\nb 2\n", False), ("...\nb 3\n...\n", False)],
        *[("...\nb\n...\n", False), ("...\nc 3\n...\na 1\n...\n", False)],
    ],
)
def test_only_what_is_marked_may_be_left_out_of_an_output(block, is_shown):
    assert shows(block, "a 1\nb 2\nc 3\n") == is_shown


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_every_link_leads_to_a_file_and_its_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    assert page == README or f"({page_name(page)})" in README.read_text()
