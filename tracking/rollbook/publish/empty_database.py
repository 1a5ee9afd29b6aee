"""An empty MLflow database, kept for each release: its migrations take seconds, a copy none."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from rollbook.settings import cache_folder


@contextmanager
def from_cache(database: Path) -> Iterator[None]:
    """Begin a new database as a copy. If there is none to copy, keep the one made inside."""
    kept = kept_path()
    is_copy = _copy(kept, database)
    try:
        yield
    except Exception:
        if is_copy:  # or every new home would fail in the same way
            with suppress(OSError):
                kept.unlink()
        raise
    if not is_copy:
        _keep(database, kept)


def kept_path() -> Path:
    from importlib.metadata import version  # slow to import, and needed once in a home's life

    return cache_folder() / "mlflow" / f"empty-{version('mlflow')}.db"


def remove(database: Path) -> None:
    for suffix in ("", "-journal"):
        database.with_name(database.name + suffix).unlink(missing_ok=True)


def _keep(database: Path, kept: Path) -> None:
    """The cache only saves time, so one that is busy or cannot be written is passed over."""
    from filelock import FileLock

    draft = kept.with_suffix(".draft")
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(kept.with_suffix(".lock"), blocking=False):
            remove(draft)
            if _copy(database, draft):
                draft.replace(kept)


def _copy(source: Path, target: Path) -> bool:
    """Whether the source was sound and is now on the disk as the target too."""
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(f"{source.absolute().as_uri()}?mode=ro", uri=True)) as original,
    ):
        is_whole = original.execute("PRAGMA quick_check").fetchall() == [("ok",)]
        if is_whole and original.execute("SELECT count(*) FROM experiments").fetchone() == (1,):
            with closing(sqlite3.connect(target)) as copy:
                original.backup(copy)
            return True
    remove(target)
    return False
