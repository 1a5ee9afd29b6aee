"""The README's commands work, and the manual leads nowhere that is not there."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
def test_its_commands_run(cli):
    shutil.copytree(ROOT / "examples", "examples")
    commands = re.findall(r"^rollbook (.*)$", README, re.MULTILINE)
    assert {command.split()[0] for command in commands} >= {"evaluate", "compare", "audit", "sql"}
    for command in commands:
        unpublished = ["--no-mlflow"] if command.startswith("evaluate") else []
        assert cli(*shlex.split(command), *unpublished).stdout
    [script] = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    subprocess.run([sys.executable, "-c", script], check=True)
    assert "ckpt-200" in cli("runs").stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert page.name == "README.md" or f"docs/{page.name}" in README
