"""Tags, by which users organise runs, and the filters that find runs again."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from rollbook.errors import InputError
from rollbook.records.run import Run
from rollbook.redaction import redact, redact_settings

NOTE = "note"
"""The tag that holds a run's note."""
_MAX_KEY, _MAX_VALUE = 200, 5000
RESERVED = ("mlflow.", "rollbook.")


def checked_tags(given: Mapping[str, object] | None) -> dict[str, str]:
    """The tags as text, with secrets masked."""
    if not isinstance(given, Mapping | None):
        raise InputError("tags must be a dictionary, such as {'recipe': 'grpo'}")
    tags = {}
    for key, value in (given or {}).items():
        if not isinstance(key, str) or not key.strip() or len(key) > _MAX_KEY:
            raise InputError(f"--tag {key!r:.60}: give a name of 1 to {_MAX_KEY} characters")
        if key.startswith(RESERVED):
            raise InputError(f"--tag {key}: {' and '.join(RESERVED)} are reserved; rename it")
        if len(text := _as_text(value)) > _MAX_VALUE:
            raise InputError(f"--tag {key} is over {_MAX_VALUE:,} characters long: shorten it")
        tags[key] = redact(text)
    return dict(redact_settings(tags))


@dataclass(frozen=True)
class RunFilter:
    """The runs that meet every condition."""

    tags: Mapping[str, object] = field(default_factory=dict)
    params: Mapping[str, object] = field(default_factory=dict)
    """A checkpoint also has the parameters of its training."""
    label: str | None = None
    """This and `env` are a name, or a pattern with `*`."""
    env: str | None = None

    def apply(self, runs: Iterable[Run]) -> list[Run]:
        """`runs` must include the parents of any checkpoints."""
        by_id = {run.run_id: run for run in runs}
        return [r for r in by_id.values() if self._matches(r, by_id.get(r.parent_run_id or ""))]

    def _matches(self, run: Run, parent: Run | None) -> bool:
        params = (parent.params if parent else {}) | run.params
        return (
            all(run.tags.get(key) == _as_text(value) for key, value in self.tags.items())
            and all(key in params and _is_equal(params[key], v) for key, v in self.params.items())
            and _is_named(run.label, self.label)
            and _is_named(run.env or "", self.env)
        )


def _is_named(name: str, pattern: str | None) -> bool:
    return pattern is None or name == pattern or fnmatchcase(name, pattern)


def _is_equal(stored: Any, given: object) -> bool:
    return bool(stored == given or _as_text(stored) == _as_text(given))


def _as_text(value: object) -> str:
    return json.dumps(value) if isinstance(value, bool | None) else str(value)
