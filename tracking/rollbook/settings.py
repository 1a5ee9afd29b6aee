"""Where things are kept."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from rollbook.errors import InputError, writing_to

StrPath = str | os.PathLike[str]
MAX_TRACES = 500
_MAX_PLAIN_BYTES = {"auto": 5_000_000, "compressed": 0, "plain": math.inf}


@dataclass(frozen=True)
class Home:
    """The folder of databases and artifacts, and the services that stand in for parts of it."""

    path: Path
    database_url: str | None = field(default=None, repr=False)
    tracking_uri: str | None = field(default=None, repr=False)
    experiment: str = "rollbook"
    trace_count: int = 20
    """How many episodes of a run become MLflow traces."""
    experiment_id: str | None = None
    """If it is set, it counts in place of the name."""
    explorer_url: str | None = None
    """Where MLflow's links to the explorer lead."""
    max_plain_bytes: float = _MAX_PLAIN_BYTES["auto"]
    """A run with more text than this has its episodes compressed in MLflow's artifacts."""

    @classmethod
    def locate(cls, path: StrPath | None = None) -> Self:
        """Read the settings from the environment. Nothing is created."""
        return cls(
            path=Path(path or os.environ.get("ROLLBOOK_HOME") or ".rollbook")
            .expanduser()
            .resolve(),
            database_url=os.environ.get("ROLLBOOK_DATABASE_URL") or None,
            tracking_uri=os.environ.get("MLFLOW_TRACKING_URI") or None,
            experiment=os.environ.get("MLFLOW_EXPERIMENT_NAME") or cls.experiment,
            trace_count=_trace_count(os.environ.get("ROLLBOOK_TRACES") or str(cls.trace_count)),
            experiment_id=os.environ.get("MLFLOW_EXPERIMENT_ID") or None,
            explorer_url=os.environ.get("ROLLBOOK_EXPLORER_URL") or None,
            max_plain_bytes=_max_plain_bytes(os.environ.get("ROLLBOOK_ARTIFACTS") or "auto"),
        )

    @property
    def store_file(self) -> Path:
        return self.path / "rollbook.db"

    def run_folder(self, run_id: str) -> Path:
        return self.path / "runs" / run_id

    def create(self) -> None:
        with writing_to(self.path, "--home"):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            # A folder that already holds files may be the user's own, and must stay in git.
            if not any(self.path.iterdir()):
                (self.path / ".gitignore").write_text("*\n")


def cache_folder() -> Path:
    """What all of a user's homes share, and can be made again."""
    import platformdirs  # few commands need it

    chosen = os.environ.get("ROLLBOOK_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("rollbook")


def _max_plain_bytes(text: str) -> float:
    if text not in _MAX_PLAIN_BYTES:
        raise InputError(f"ROLLBOOK_ARTIFACTS is {text!r}: give auto, plain or compressed")
    return _MAX_PLAIN_BYTES[text]


def _trace_count(text: str) -> int:
    if not (text.isdecimal() and int(text) <= MAX_TRACES):
        raise InputError(f"ROLLBOOK_TRACES is {text!r}: give a number from 0 to {MAX_TRACES}")
    return int(text)
