"""The built package, outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests import programs
from tests.conftest import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.fixture
def checkout(tmp_path):
    junk = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    return shutil.copytree(ROOT, tmp_path / "checkout", ignore=junk)


def wheel(checkout):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", "dist", checkout], check=True)
    [built] = Path("dist").glob("*.whl")
    names = zipfile.ZipFile(built).namelist()
    packages = {name.partition("/")[0] for name in names if ".dist-info" not in name}
    assert packages == {"collider_lab", "fusion_lab", "rollbook"}
    installed_as = {"tracking": "", "cli": "rollbook/cli/", "migrations": "rollbook/migrations/"}
    for folder in ("collider_lab", "fusion_lab", *installed_as):
        for path in (checkout / folder).rglob("*.*"):
            prefix = installed_as.get(folder, f"{folder}/")
            assert prefix + str(path.relative_to(checkout / folder)) in names
    return built


def git_url(checkout):
    git = programs.git()
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        subprocess.run([*git, *command], cwd=checkout, check=True, capture_output=True)
    return f"git+{checkout.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
@pytest.mark.slow
def test_an_installed_rollbook_evaluates_and_publishes(source, checkout, plan, tmp_path):
    venv.create("env", symlinks=True)
    python = tmp_path / "env" / "bin" / "python"
    # The dependencies are borrowed as a plain folder, which leaves the editable install inactive.
    [site] = Path("env/lib").glob("*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    install = [python, *PIP[1:], "install", *OFFLINE, "--ignore-installed", source(checkout)]
    subprocess.run(install, check=True)
    shutil.rmtree(checkout)
    for name in ("tracking", "cli"):
        Path(f"{name}.py").write_text("raise SystemExit('a module of the user, never named')")

    origin = subprocess.check_output([python, "-c", "import rollbook.cli as c; print(c.__file__)"])
    assert origin.decode().startswith(str(tmp_path))
    command = ["env/bin/rollbook", "evaluate", "--completion-command", "cat plan.json", "--json"]
    done = subprocess.run(command, check=True, capture_output=True)
    run = json.loads(done.stdout)
    assert run["summary"]["mean_total_reward"] == pytest.approx(5.916, abs=0.01)
    assert (bool(run["mlflow_run_id"]), done.stderr) == (True, b"")
