"""MLflow's SQLite databases, the home's own or a named one, and the home's artifact folder."""

import os
import sqlite3
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from rollbook.publish import empty_database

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
    return sqlite_uri(_database(home))


def sqlite_uri(file: Path) -> str:
    return f"sqlite:///{quote(str(file))}"


def sqlite_file(uri: str) -> Path | None:
    """The file that a tracking URI names by its path, if it does."""
    from sqlalchemy import make_url  # slow to import

    if not uri.startswith("sqlite"):
        return None
    url = make_url(uri)
    is_path = url.database not in (None, "", ":memory:") and "uri" not in url.query
    return Path(str(url.database)).resolve() if is_path else None


def artifact_root(home: Path) -> Path:
    return home / "artifacts"


def is_empty(database: Path) -> bool:
    if not database.exists():
        return True
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        return connection.execute("SELECT 1 FROM sqlite_master").fetchone() is None


def create_database(database: Path, home: Path, migrate: Callable[[str], object]) -> None:
    """Fill an empty database in one transaction. `migrate` has MLflow open a URI."""
    with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
        draft = Path(folder, "mlflow.db")
        with empty_database.from_cache(draft):
            migrate(sqlite_uri(draft))
        _adopt_default_experiment(draft, home)
        if is_empty(database):  # another program may have begun to use it
            with (
                closing(sqlite3.connect(draft)) as source,
                closing(sqlite3.connect(database, timeout=60)) as target,
            ):
                source.backup(target)


def repair_if_own(database: Path, home: Path) -> None:
    if database != _database(home).resolve():
        return
    # An older Rollbook created the database in place, and left this mark if it was killed.
    if (unfinished := home / "mlflow.db.unfinished").exists():
        empty_database.remove(database)
        unfinished.unlink()
    if not is_empty(database):
        _follow_move(home)


def _database(home: Path) -> Path:
    return home / "mlflow.db"


def _adopt_default_experiment(draft: Path, home: Path) -> None:
    """MLflow puts its artifacts under the working directory of whoever made the database."""
    root = artifact_root(home).as_uri()
    with closing(sqlite3.connect(draft)) as database, database:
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
