"""Solved designs on disk, shared by every process of a user."""

import json
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import platformdirs

from fusion_lab.models import Design, Evaluation

log = logging.getLogger("rollbook")


def cache_root() -> Path:
    chosen = os.environ.get("ROLLBOOK_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("rollbook")


class DesignCache:
    """One small file for each design. If it is damaged, the design is solved again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._has_warned = False

    def read(self, design: Design) -> Evaluation | None:
        try:
            fields = json.loads(self._path(design).read_bytes())
            evaluation = Evaluation(**fields)
        except (OSError, ValueError, TypeError):
            return None
        return evaluation if fields == asdict(evaluation) else None

    def read_or_solve(self, design: Design, solve: Callable[[Design], Evaluation]) -> Evaluation:
        """Under a lock, so that a second process waits for the answer and does not solve too."""
        from filelock import FileLock  # slow to import, and a warm cache never needs it

        path = self._path(design)
        with ExitStack() as stack:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(path.with_suffix(".lock")))
            except OSError as error:
                self._warn(error)
                return solve(design)
            if evaluation := self.read(design):
                return evaluation
            evaluation = solve(design)
            try:
                temporary = path.with_suffix(".tmp")
                temporary.write_text(json.dumps(asdict(evaluation)))
                temporary.replace(path)
            except OSError as error:
                self._warn(error)
            return evaluation

    def _path(self, design: Design) -> Path:
        return self._folder / f"{'_'.join(map(str, design))}.json"

    def _warn(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "solved designs cannot be cached in %s (%s): set ROLLBOOK_CACHE_DIR to a folder "
                "that you can write to",
                self._folder,
                error.strerror,
            )
