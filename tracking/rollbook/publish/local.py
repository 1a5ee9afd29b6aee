"""Where MLflow's local files are, and the environment variables to run it with."""

import os
from pathlib import Path
from urllib.parse import quote

DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
"""The schemes of tracking URIs that name a database, and not a server."""
# MLflow sends telemetry and fetches a model catalogue unless it is told not to.
_QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
}


def mlflow_environment(**defaults: str) -> dict[str, str]:
    """The variables for a process that imports MLflow. The user's own settings win."""
    return _QUIET | defaults | dict(os.environ)


def database_file(home: Path) -> Path:
    return home / "mlflow.db"


def database_uri(home: Path) -> str:
    return sqlite_uri(database_file(home))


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
