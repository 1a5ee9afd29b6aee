"""`results.jsonl` beside `metadata.json`, as verifiers writes them up to 0.3."""

from pathlib import Path
from typing import Any

from tracking.analysis.summary import TERM_PREFIX
from tracking.episode import Episode
from tracking.importers.conversations import exchange
from tracking.importers.drafts import IMPORTED, Draft, Parts
from tracking.importers.source import Source, document
from tracking.importers.values import as_figure, flag, identifier, moment, object_at, without
from tracking.json_files import read_records
from tracking.run import Run

_METADATA = "metadata.json"
_KNOWN = {"example_id", "id", "prompt", "completion", "reward", "metrics", "answer", "error"}


def recognises(record: dict[str, Any]) -> bool:
    return {"reward", "completion"} <= record.keys() and bool({"example_id", "id"} & record.keys())


def metadata_beside(path: Path) -> Path | None:
    candidates = (path.with_name(name) for name in (_METADATA, f"{_METADATA}.gz"))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def label(env: Any, model: Any) -> str | None:
    """As verifiers names a run's folder."""
    return f"{env}--{model}".replace("/", "--") if env and model else None


def read(source: Source) -> Parts:
    about: dict[str, Any] = {}
    if path := metadata_beside(source.path):
        metadata = document(path)
        source.damaged(metadata.damage)
        about = metadata.members
    env, model = about.get("env_id"), about.get("model")
    run = Run(
        label=label(env, model) or source.name,
        kind=IMPORTED,
        env=env,
        policy=model,
        params=without(about, ("env_id", "model")),
    )
    claims = {TERM_PREFIX + name: mean for name, mean in object_at(about, "avg_metrics").items()}
    claims["mean_total_reward"] = about.get("avg_reward")
    # Older files give the time of day apart; in newer ones `time` is a duration.
    date = moment(f"{about.get('date')}T{about.get('time')}") or moment(about.get("date"))
    draft = Draft(run, date, claims=claims)
    yield draft
    columns = about.get("state_columns") or []
    for episode in source.convert(read_records(source.path), lambda row: _episode(row, columns)):
        if draft.date is None and isinstance(timing := episode.metadata.get("timing"), dict):
            draft.date = moment(timing.get("start_time"))
        yield episode


def _episode(record: dict[str, Any], state_columns: list[str]) -> Episode:
    terms = object_at(record, "metrics") or {
        name: value
        for name, value in without(record, [*_KNOWN, *state_columns, "task", "seed"]).items()
        if not isinstance(value, bool) and as_figure(value) is not None and not name.endswith("_ms")
    }
    turns, rest = exchange(record.get("prompt"), record["completion"])
    if record["reward"] is None:  # their weights are unknown, so the terms must not stand in for it
        rest, terms = rest | {"metrics": terms}, {}
    error = record.get("error")
    if isinstance(error, dict):
        error = error.get("error_chain_repr") or error.get("error") or error
    is_truncated = flag(record.get("is_truncated"), "is_truncated")
    return Episode(
        task=identifier(record["example_id" if "example_id" in record else "id"]),
        truth=record.get("answer") or None,
        status="error" if error else "truncated" if is_truncated else "ok",
        error=str(error) if error else None,
        total_reward=record["reward"],
        terms=terms,
        turns=turns,
        metadata=without(record, {*_KNOWN, *terms}) | rest,
    )
