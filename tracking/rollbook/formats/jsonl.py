"""One episode a line: our own JSON Lines, in which the collector's lines may stand too."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from pydantic import TypeAdapter
from pydantic_core import PydanticSerializationError

from rollbook.errors import InputError
from rollbook.files.json_files import Placed, read_records
from rollbook.formats import collector
from rollbook.formats.collector import collector_record
from rollbook.formats.shared.conversations import exchange
from rollbook.formats.shared.source import IMPORTED, Draft, Parts, Source
from rollbook.formats.shared.values import (
    identifier,
    integer,
    moment,
    object_at,
    objects_at,
    only,
    without,
)
from rollbook.records.episode import Episode, Integer, Step, Turn
from rollbook.records.run import Metric, Run
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes
from rollbook.store.runs import read_metrics
from rollbook.store.selection import Selection

_FORMAT = 1
_FIELDS, _TURN_FIELDS, _STEP_FIELDS = (set(r.model_fields) for r in (Episode, Turn, Step))
_PROBLEM_KEYS = {"task", "seed", "turns", "prompt"}
_RESULT_KEYS = {"total_reward", "reward", "steps", "terms", "success", "score", "outcomes", "error"}
_METRICS = TypeAdapter(list[tuple[str, float | None, Integer]])
_SAFE_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)


def recognises(record: dict[str, Any]) -> bool:
    return _has_run(record) or bool(_PROBLEM_KEYS & record.keys() and _RESULT_KEYS & record.keys())


def read(source: Source) -> Parts:
    exported: dict[str, Draft] = {}

    def part(record: dict[str, Any]) -> Draft | Episode:
        if not _has_run(record):
            return episode(record)
        draft = _exported(record["run"], source.path)
        if draft.run.run_id in exported:
            raise InputError(f"{source.path} holds run {draft.run.run_id} twice: remove one")
        draft.parent = exported.get(draft.run.parent_run_id or "")
        exported[draft.run.run_id] = draft
        return draft

    plain = Draft(Run(label=source.name, kind=IMPORTED))
    has_begun, checkpoints = False, set()
    for item in source.convert(_runs_apart(read_records(source.path)), part):
        if isinstance(item, Episode) and not exported:
            note_environment(plain, item)
            checkpoints.add(repr(item.metadata.get("checkpoint_step")))
            if not has_begun:
                yield plain
        has_begun = True
        yield item
    if len(checkpoints) > 1:
        source.warn(
            f"{source.path} has episodes of several checkpoints, which become one run: "
            "split the file, or export it with --format jsonl"
        )


def note_environment(draft: Draft, made: Episode) -> None:
    if collector.is_colliders(made):
        draft.run.env = collector.ENV


def episode(record: dict[str, Any]) -> Episode:
    if collector.recognises(record):
        return collector.episode(record)
    fields, unknown = only(record, _FIELDS), without(record, _FIELDS)
    fields["task"] = identifier(fields.get("task"))
    turns = objects_at(record, "turns")
    fields["turns"] = [only(turn, _TURN_FIELDS) for turn in turns]
    fields["steps"] = [_step(step) for step in objects_at(record, "steps")]
    if any(turn.keys() - _TURN_FIELDS for turn in turns):
        unknown["turns"] = [without(turn, _TURN_FIELDS) for turn in turns]
    if "reward" in unknown and "total_reward" not in fields:
        fields["total_reward"] = unknown.pop("reward")
    if "prompt" in unknown and not turns:
        fields["turns"], rest = exchange(unknown.pop("prompt"), unknown.pop("completion", None))
        unknown |= rest
    return Episode.model_validate(fields | {"metadata": unknown | object_at(record, "metadata")})


def _step(step: dict[str, Any]) -> dict[str, Any]:
    if unknown := without(step, _STEP_FIELDS):
        return only(step, _STEP_FIELDS) | {"info": unknown | object_at(step, "info")}
    return step


def _has_run(record: Any) -> bool:
    header = record.get("run") if isinstance(record, dict) else None
    return isinstance(header, dict) and "format" in header


def _runs_apart(records: Iterator[Placed]) -> Iterator[Placed]:
    """A run's record as one of its own, so that a bad first episode does not take it along."""
    for place, record in records:
        if _has_run(record) and len(record) > 1:
            yield place, {"run": record.pop("run")}
        yield place, record


def _exported(header: dict[str, Any], path: Path) -> Draft:
    if integer(header["format"], "format") != _FORMAT:
        raise InputError(
            f"{path} is in format {header['format']!r:.20}, and this Rollbook reads format "
            f"{_FORMAT}: upgrade Rollbook"
        )
    record = object_at(header, "run")
    run = Run.model_validate(record | {"run_id": record["run_id"], "mlflow_run_id": None})
    # Both become part of a file's path.
    if not (_SAFE_NAME.fullmatch(run.run_id) and _SAFE_NAME.fullmatch(run.kind)):
        raise ValueError("a run's id and kind must be letters and digits")
    integer(run.checkpoint_step, "checkpoint_step")
    date, run.finished_at = moment(record.get("created_at")), moment(run.finished_at)
    metrics = [Metric(*metric) for metric in _METRICS.validate_python(header.get("metrics") or [])]
    return Draft(run, date, metrics, origin_id=run.run_id, is_export=True)


FORMAT_VERSION = 1


def write_own_lines(store: Store, runs: Sequence[Run], output: IO[bytes]) -> int:
    """An episode a line. The first line of each run also holds the run, under `run`."""
    count = 0
    for run in runs:
        heading = {"run": _heading(store, run)}
        for _, episode in read_episodes(store, Selection.of_run(run.run_id)):
            output.write(
                _line(heading | episode.model_dump()) if heading else episode_line(episode)
            )
            heading = {}
            count += 1
        if heading:
            output.write(_line(heading))
    return count


def write_collector_lines(store: Store, runs: Sequence[Run], output: IO[bytes]) -> int:
    count = 0
    for run in runs:
        for _, episode in read_episodes(store, Selection.of_run(run.run_id)):
            # Without these, a training's rollouts and its evaluations could not be told apart.
            places = episode.model_dump(include={"train_step", "group", "split"})
            places["checkpoint_step"] = run.checkpoint_step
            known = {key: value for key, value in places.items() if value is not None}
            output.write(_line(collector_record(episode) | known))
            count += 1
    return count


def episode_line(episode: Episode) -> bytes:
    # Pydantic is twice as quick, but refuses half a surrogate pair, or in a key replaces it.
    with suppress(PydanticSerializationError):
        text = episode.model_dump_json(ensure_ascii=True)
        if "\\ufffd" not in text:
            return text.encode() + b"\n"
    return _line(episode.model_dump())


def _heading(store: Store, run: Run) -> dict[str, Any]:
    # JSON mode for the times alone: it would turn a NaN among the settings into null.
    times = run.model_dump(mode="json", include={"created_at", "finished_at"})
    return {
        "format": FORMAT_VERSION,
        "run": run.model_dump(exclude={"mlflow_run_id"}) | times,
        "metrics": [item for item in read_metrics(store, run.run_id) if item.step is not None],
    }


def _line(record: dict[str, Any]) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"
