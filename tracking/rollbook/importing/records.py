"""The record under which an imported run is stored."""

from datetime import UTC, datetime
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from rollbook.formats.shared.source import Draft, Source
from rollbook.records.run import LATEST, Run
from rollbook.records.values import plain
from rollbook.redaction import redact, redact_settings
from rollbook.rollout.loading import ENTRY_POINT_GROUP

FORMAT, SOURCE_HASH = "format", "source_sha256"
"""Keys of an imported run's provenance."""


def run_record(draft: Draft, source: Source, form: str, label: str | None, env: str | None) -> Run:
    """`label` replaces the file's own, and `env` stands in where the file names none."""
    run = draft.run
    label, env = label or run.label, env if run.env is None else run.env
    changes: dict[str, Any] = {
        "label": label if label.strip() and label != LATEST else f"imported-{label.strip()}",
        "created_at": draft.date or _last_changed(source),
        "params": redact_settings(plain(run.params)),
        "env": env and redact(env),
        "policy": run.policy and redact(run.policy),
        "error": run.error and redact(run.error),
    }
    if not draft.is_export:
        changes["env_traits"] = run.env_traits.model_copy(update=_declared(env), deep=True)
        changes["provenance"] = {
            "imported_from": str(source.path.absolute()),
            FORMAT: form,
            SOURCE_HASH: source.content_hash,
        }
    if run.status == "running":  # an export's, whose process is not here, or one left unset
        changes["status"] = "interrupted" if draft.is_export else "finished"
    if run.finished_at is None and (run.status == "running" or not draft.is_export):
        changes["finished_at"] = changes["created_at"]
    return run.model_copy(update=changes)


def _last_changed(source: Source) -> datetime:
    files = source.files or [source.path]
    return datetime.fromtimestamp(max(path.stat().st_mtime for path in files), UTC)


@cache
def _declared(env: str | None) -> dict[str, Any]:
    """What an installed environment declares. No other code is loaded on a file's word."""
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=env or ""):
        try:
            declaring = entry.load()
            outcomes = declaring.outcomes.items()
            return {
                "outcomes": {name: "flag" if of is bool else "number" for name, of in outcomes},
                "lower_is_better": sorted(declaring.lower_is_better),
            }
        except Exception:  # it is a function, or cannot load here; the episodes do without
            break
    return {}
