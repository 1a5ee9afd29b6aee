"""What made a run: the packages, and the state of the user's code."""

import getpass
import os
import platform
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

_PACKAGES = (
    *("rollbook", "mlflow", "numpy", "scipy", "vmecpp", "gymnasium", "openenv"),
    *("openai", "torch", "transformers", "peft", "trl"),
)


def collect_provenance() -> dict[str, Any]:
    packages = {"python": platform.python_version()}
    for name in _PACKAGES:
        with suppress(PackageNotFoundError):
            packages[name] = version(name)
    user = current_user()
    return {"packages": packages, **_git_state(), **({"user": user} if user else {})}


def current_user() -> str | None:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    return None


def _git_state() -> dict[str, Any]:
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch"]
    try:
        output = subprocess.run(command, capture_output=True, check=True, timeout=10).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    lines = output.decode(errors="replace").splitlines()
    commit = next((line.split()[2] for line in lines if line.startswith("# branch.oid ")), None)
    if commit in (None, "(initial)"):
        return {}
    return {"git_commit": commit, "git_clean": all(line.startswith("#") for line in lines)}
