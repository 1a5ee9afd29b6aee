"""The real parts that some tests need. Without one they are skipped, but in CI they fail."""

import importlib.util
import os
import shutil
from pathlib import Path

import pytest


def require(found, name):
    if not found:
        if os.environ.get("CI"):
            pytest.fail(f"{name} is missing, and CI must run every test")
        pytest.skip(name)
    return found


def require_module(name):
    require(importlib.util.find_spec(name), name)


def postgres_folder():
    # Debian keeps the server's programs off the PATH.
    initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=shutil.which("initdb"))
    return Path(require(initdb, "PostgreSQL")).parent


def git():
    return [
        require(shutil.which("git"), "git"),
        "-c",
        "user.name=t",
        "-c",
        "user.email=t@localhost",
    ]


def chromium():
    names = ("chromium", "chromium-browser", "google-chrome")
    return require(next(filter(None, map(shutil.which, names)), None), "Chromium")


def docker_compose():
    """Only to read the file, which needs no container engine."""
    return require(shutil.which("docker-compose"), "docker-compose")
