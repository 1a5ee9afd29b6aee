"""What the benchmarks share."""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ROLLBOOK = str(Path(sys.executable).with_name("rollbook"))


def hardware() -> str:
    return f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}"


def neutral_environment() -> dict[str, str]:
    """None of the user's settings, and bytecode kept as after an ordinary install."""
    dropped = ("ROLLBOOK_", "MLFLOW_", "INSPECT_", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.startswith(dropped)}


def timed(command: Sequence[str], cwd: Path, **variables: str) -> tuple[float, str]:
    """The seconds that a whole command takes, and what it printed."""
    inherited = neutral_environment()
    began = time.perf_counter()
    done = subprocess.run(
        command, cwd=cwd, env=inherited | variables, check=True, stdout=subprocess.PIPE, text=True
    )
    return time.perf_counter() - began, done.stdout
