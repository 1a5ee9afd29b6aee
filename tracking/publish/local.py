"""The home's own MLflow database and artifact folder."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote

ROOT_TAG = "rollbook.artifact_root"
_PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("experiment_tags", "value"),
    ("runs", "artifact_uri"),
    ("trace_tags", "value"),
)
# MLflow sends telemetry and fetches a model catalogue unless it is told not to.
_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
}


def mlflow_environment(**defaults: str) -> dict[str, str]:
    """The variables for a process that imports MLflow. The user's own settings win."""
    return _QUIET | defaults | dict(os.environ)


def database_uri(home: Path) -> str:
    return f"sqlite:///{quote(str(_database(home)))}"


def artifact_root(home: Path) -> Path:
    return home / "artifacts"


@contextmanager
def opening_database(home: Path) -> Iterator[None]:
    """Guard MLflow's first use of the database, which creates it in many separate steps."""
    unfinished = home / "mlflow.db.unfinished"
    if unfinished.exists():
        for leftover in (_database(home), home / "mlflow.db-journal"):
            leftover.unlink(missing_ok=True)
    if _database(home).exists():
        _follow_move(home)
    else:
        unfinished.touch()
    yield
    unfinished.unlink(missing_ok=True)


def _database(home: Path) -> Path:
    return home / "mlflow.db"


def _follow_move(home: Path) -> None:
    """MLflow keeps absolute artifact paths and has no call to change them, so after the home is
    moved or copied it would read and write in the old place."""
    root = artifact_root(home).as_uri()
    with closing(sqlite3.connect(_database(home), timeout=60)) as database, database:
        moved = database.execute(
            "SELECT DISTINCT value FROM experiment_tags WHERE key = ? AND value <> ?",
            (ROOT_TAG, root),
        ).fetchall()
        for (old,) in moved:
            for table, column in _PATH_COLUMNS:
                database.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"old": old, "new": root},
                )
