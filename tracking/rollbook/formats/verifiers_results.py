"""`results.jsonl` beside `metadata.json`, as verifiers writes them up to 0.3."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollbook.analysis.summary import TERM_PREFIX
from rollbook.files.json_files import read_records
from rollbook.files.text import DamagedError
from rollbook.formats.hashing import short_id
from rollbook.formats.shared.conversations import exchange
from rollbook.formats.shared.source import IMPORTED, Draft, Parts, Source, document
from rollbook.formats.shared.values import (
    as_figure,
    flag,
    identifier,
    integer,
    is_number,
    moment,
    object_at,
    without,
)
from rollbook.records.episode import Episode, Turn
from rollbook.records.run import Run

_METADATA = "metadata.json"
_KNOWN = {"example_id", "id", "prompt", "completion", "reward", "metrics", "answer", "error"}
_MAX_TURNS = "max_turns_reached"
_LIMITS = (_MAX_TURNS, "max_total_completion_tokens_reached", "prompt_too_long", "timeout_reached")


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
        about, source.files = metadata.members, [source.path, path]
    env, model = about.get("env_id") or about.get("env"), about.get("model")
    run = Run(
        label=label(env, model) or source.name,
        kind=IMPORTED,
        env=env,
        policy=model,
        params=without(about, ("env_id", "model")),
    )
    # Older files give the time of day apart; in newer ones `time` is a duration.
    date = moment(f"{about.get('date')}T{about.get('time')}") or moment(about.get("date"))
    draft = Draft(run, date, claims=_claims(about))
    yield draft
    columns = about.get("state_columns") or []
    by_prompt = _are_ids_misnumbered(source.path)
    if by_prompt:
        source.warn(
            f"{source.path}: its ids do not follow its prompts, as in some older versions of "
            "verifiers. Tasks are named after their prompt and answer instead"
        )
    rows = read_records(source.path)
    for episode in source.convert(rows, lambda row: _episode(row, columns, by_prompt)):
        if draft.date is None and isinstance(timing := episode.metadata.get("timing"), dict):
            draft.date = moment(timing.get("start_time"))
        yield episode


def _claims(about: dict[str, Any]) -> dict[str, Any]:
    # Older files have an `avg_<name>` for each metric.
    older = {key.removeprefix("avg_"): about[key] for key in about if key.startswith("avg_")}
    means = object_at(about, "avg_metrics") or older
    claims = {TERM_PREFIX + name: mean for name, mean in means.items()}
    claims["mean_total_reward"] = about.get("avg_reward")
    examples, rollouts = about.get("num_examples", 0), about.get("rollouts_per_example", 0)
    if is_number(examples) and is_number(rollouts) and min(examples, rollouts) > 0:
        claims["episode_count"] = examples * rollouts
    return claims


def _id(record: dict[str, Any]) -> Any:
    return identifier(record["example_id" if "example_id" in record else "id"])


def _problem(record: dict[str, Any]) -> str:
    """A game's prompts are all alike, and only the answer tells its tasks apart."""
    return f"prompt-{short_id(record.get('prompt'), record.get('answer'))}"


def _are_ids_misnumbered(path: Path) -> bool:
    """Whether ids and problems make groups of the same sizes, but not the same groups."""
    rows = []
    with suppress(DamagedError):  # the second reading reports it
        for _, record in read_records(path):
            if isinstance(record, dict) and recognises(record) and record.get("prompt"):
                rows.append((str(_id(record)), _problem(record)))
    by_id, by_problem = (sorted(Counter(row[at] for row in rows).values()) for at in (0, 1))
    return by_id == by_problem and len(set(rows)) > len(by_id)


def _episode(record: dict[str, Any], state_columns: list[str], by_prompt: bool) -> Episode:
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
    if len(turns) == 1:  # the file has totals only, which cannot be shared out among several
        turns = [_with_totals(turns[0], record, is_truncated)]
    stop = record.get("stop_condition")
    # A single-turn environment ends every episode at its limit of one turn.
    is_truncated = is_truncated or (stop in _LIMITS and (stop != _MAX_TURNS or len(turns) > 1))
    return Episode(
        task=_problem(record) if by_prompt else _id(record),
        truth=None if record.get("answer") == "" else record.get("answer"),
        status="error" if error else "truncated" if is_truncated else "ok",
        error=str(error) if error else None,
        total_reward=record["reward"],
        terms=terms,
        turns=turns,
        metadata=without(record, {*_KNOWN, *terms})
        | rest
        | ({"example_id": _id(record)} if by_prompt else {}),
    )


def _with_totals(turn: Turn, record: dict[str, Any], is_truncated: bool | None) -> Turn:
    usage = object_at(record, "token_usage")
    fields: dict[str, Any] = {
        k: integer(usage.get(k), k) for k in ("input_tokens", "output_tokens")
    }
    if is_truncated and record.get("stop_condition") != "prompt_too_long":
        fields["finish_reason"] = "length"
    return turn.model_copy(update=fields)
