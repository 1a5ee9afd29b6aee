"""The home's own MLflow database and artifact folder."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote

from tracking.publish import empty_database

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
    database, unfinished = _database(home), home / "mlflow.db.unfinished"
    if unfinished.exists():
        empty_database.remove(database)
    if database.exists():
        _follow_move(home)
        yield
        return
    unfinished.touch()
    with empty_database.from_cache(database):
        yield
    _adopt_default_experiment(home)
    unfinished.unlink()


def _database(home: Path) -> Path:
    return home / "mlflow.db"


def _adopt_default_experiment(home: Path) -> None:
    """MLflow puts its artifacts under the working directory of whoever made the database."""
    root = artifact_root(home).as_uri()
    with closing(sqlite3.connect(_database(home), timeout=60)) as database, database:
        database.execute(
            "UPDATE experiments SET artifact_location = :root, creation_time = :now, "
            "last_update_time = :now WHERE experiment_id = 0",
            {"root": root, "now": time.time_ns() // 1_000_000},
        )
        database.execute(
            "INSERT INTO experiment_tags (experiment_id, key, value) VALUES (0, ?, ?)",
            (ROOT_TAG, root),
        )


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
