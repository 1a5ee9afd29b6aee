"""Rollbook's own JSON Lines: one episode per line. A run's first line also describes the run."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from pydantic import TypeAdapter
from pydantic_core import PydanticSerializationError

from rollbook.errors import InputError
from rollbook.files import json_files
from rollbook.files.json_files import read_records
from rollbook.files.text import Placed
from rollbook.formats import collector, packing
from rollbook.formats.conversations import chat_line_fields, exchange
from rollbook.formats.export import Export
from rollbook.formats.source import Draft, Parts, Preview, Source
from rollbook.formats.values import (
    identifier,
    integer,
    object_at,
    objects_at,
    only,
    timestamp,
    without,
)
from rollbook.records.annotation import Annotation
from rollbook.records.episode import Episode, Integer, Step, Turn
from rollbook.records.run import IMPORTED, Metric, Run
from rollbook.store.annotations import read_annotations
from rollbook.store.parallel import Work
from rollbook.store.runs import read_metrics
from rollbook.store.selection import Selection
from rollbook.text import plural

Line = tuple[int, Iterable[bytes]]
"""An episode's id, and the pieces of its line."""

_VERSION = 1
CHAT_VERSION = 2
"""That of `--format chat`, which a release that would lose its turns therefore refuses."""
_FIELDS, _TURN_FIELDS, _STEP_FIELDS = (set(r.model_fields) for r in (Episode, Turn, Step))
_PROBLEM_KEYS = {"task", "seed", "turns", "prompt"}
_RESULT_KEYS = {"total_reward", "reward", "steps", "terms", "success", "score", "outcomes", "error"}
_METRICS = TypeAdapter(list[tuple[str, float | None, Integer]])
_ANNOTATIONS = TypeAdapter(list[Annotation])
_SAFE_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)

log = logging.getLogger("rollbook")


def detect(preview: Preview) -> bool:
    keys = preview.record.keys()
    return _has_header(preview.record) or bool(_PROBLEM_KEYS & keys and _RESULT_KEYS & keys)


def read(source: Source) -> Parts:
    exported: dict[str, Draft] = {}

    counts: Counter[Draft] = Counter()

    def exported_episode(record: dict[str, Any]) -> Episode:
        annotations = _ANNOTATIONS.validate_python(record.pop("annotations", []))
        made, draft = episode(record), next(reversed(exported.values()))
        if annotations:
            draft.annotations[counts[draft]] = annotations
        counts[draft] += 1
        return made

    def part(record: dict[str, Any]) -> Draft | Episode:
        if not _has_header(record):
            return exported_episode(record) if exported else episode(record)
        draft = _read_header(record["run"], source.path)
        if draft.run.run_id in exported:
            raise InputError(f"{source.path} contains run {draft.run.run_id} twice: remove one")
        draft.parent = exported.get(draft.run.parent_run_id or "")
        exported[draft.run.run_id] = draft
        return draft

    plain = Draft(Run(label=source.name, kind=IMPORTED))
    has_begun, checkpoints = False, set()
    for item in source.convert(_split_headers(read_records(source.path)), part):
        if isinstance(item, Episode) and not exported:
            note_environment(plain, item)
            checkpoints.add(repr(item.metadata.get("checkpoint_step")))
            if not has_begun:
                yield plain
        has_begun = True
        yield item
    if len(checkpoints) > 1:
        source.warn(
            f"{source.path} has episodes of several checkpoints, which are merged into one run: "
            "split the file, or export it with --format jsonl"
        )


def note_environment(draft: Draft, made: Episode) -> None:
    collector.note_environment(draft.run, made)


def episode(record: dict[str, Any]) -> Episode:
    if packing.is_packed(record):
        record = packing.unpack(record)
    elif collector.is_record(record):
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
        fields |= exchange(unknown.pop("prompt"), unknown.pop("completion", None))
    made = Episode.model_validate(fields | {"metadata": unknown | object_at(record, "metadata")})
    if "messages" in record and not turns and record.get("completion") is None:
        with suppress(ValueError):  # then they are not a conversation, and only metadata
            return _with_conversation(made, record)
    return made


def _with_conversation(made: Episode, record: dict[str, Any]) -> Episode:
    """The messages stay in the metadata too, where the first release put them."""
    chat = Episode(task=made.task, **chat_line_fields(record))
    if not chat.turns and made.turns:
        return made
    metadata = only(record, ["prompt"]) | made.metadata
    changes = only(vars(chat), ("task", "turns", "last_messages"))
    return made.model_copy(update=changes | {"metadata": metadata})


def _step(step: dict[str, Any]) -> dict[str, Any]:
    if unknown := without(step, _STEP_FIELDS):
        return only(step, _STEP_FIELDS) | {"info": unknown | object_at(step, "info")}
    return step


def _has_header(record: Any) -> bool:
    header = record.get("run") if isinstance(record, dict) else None
    return isinstance(header, dict) and "format" in header


def version(record: dict[str, Any]) -> Any:
    return record["run"]["format"] if _has_header(record) else None


def _split_headers(records: Iterator[Placed]) -> Iterator[Placed]:
    """Make each run's header a separate record, so that it survives an invalid first episode."""
    for place, record in records:
        if _has_header(record):
            yield place, {"run": record.pop("run")}
            if record in ({}, {"messages": []}):  # a run without episodes
                continue
        yield place, record


def _read_header(header: dict[str, Any], path: Path) -> Draft:
    if integer(header["format"], "format") not in (_VERSION, CHAT_VERSION):
        raise InputError(
            f"{path} has format version {header['format']!r:.20}, but this Rollbook reads up to "
            f"version {CHAT_VERSION}: upgrade Rollbook"
        )
    record = object_at(header, "run")
    run = Run.model_validate(record | {"run_id": record["run_id"], "mlflow_run_id": None})
    # Both become part of a file's path.
    if not (_SAFE_NAME.fullmatch(run.run_id) and _SAFE_NAME.fullmatch(run.kind)):
        raise ValueError("a run's id and kind must be letters and digits")
    integer(run.checkpoint_step, "checkpoint_step")
    date, run.finished_at = timestamp(record.get("created_at")), timestamp(run.finished_at)
    metrics = [Metric(*metric) for metric in _METRICS.validate_python(header.get("metrics") or [])]
    return Draft(run, date, metrics, origin_id=run.run_id, is_export=True)


def write(export: Export, output: IO[bytes]) -> None:
    if too_long := write_runs(export, output, _line, _VERSION):
        log.warning(
            "This export has %s over %s MB, the longest that 'rollbook import' can read on this "
            "machine, because every turn repeats its history. Use --format chat, which has each "
            "message once",
            plural(too_long, "line"),
            f"{json_files.MAX_LINE // 2**20:,}",
        )


def write_runs(export: Export, output: IO[bytes], line: Work[Line], version: int) -> int:
    """Write each episode's `line`, which comes in pieces. A run's first also has its header.

    A part of a run has no header, or importing it would give a run that passes for the whole. Nor
    has it annotations: its lines are the episodes alone, as training data wants them.
    Returns the number of lines that are too long to import.
    """
    is_whole, too_long = export.wanted == Selection(), 0
    for run in export.runs:
        header = _dump({"run": _header(export, run, version)})[:-1] if is_whole else b""
        annotations = read_annotations(export.store, Selection([run.run_id] * is_whole))
        for episode_id, pieces in export.map(run, line):
            if episode_id in annotations:
                listed = [
                    dict(a, created_at=a.created_at.isoformat()) for a in annotations[episode_id]
                ]
                opening = _dump({"annotations": listed})[:-1]
                header = header + b"," + opening[1:] if header else opening
            size = 0
            for piece in pieces:
                output.write(header + b"," + piece[1:] if header else piece)
                header, size = b"", size + len(piece)
            too_long += size > json_files.MAX_LINE
        if header:
            output.write(header + (b"}\n" if version == _VERSION else b',"messages":[]}\n'))
    return too_long


def _line(_: int, episode_id: int, episode: Episode) -> Line:
    is_short = len(episode.turns) <= packing.MANY_TURNS
    return episode_id, [episode_line(episode)] if is_short else _pieces(episode)


def episode_line(episode: Episode) -> bytes:
    return _json(episode) + b"\n"


def _pieces(episode: Episode) -> Iterator[bytes]:
    """A long episode's line, a turn at a time, since it may not fit in memory."""
    after_turns = {"steps", "last_messages"}
    yield _json(episode, _FIELDS - after_turns - {"turns"})[:-1] + b',"turns":['
    for index, turn in enumerate(episode.turns):
        yield b"," * bool(index) + _json(turn)
    yield b"]," + _json(episode, after_turns)[1:] + b"\n"


def _json(record: Episode | Turn, include: set[str] | None = None) -> bytes:
    # Pydantic is twice as fast, but rejects a lone surrogate, or replaces it if it is in a key.
    with suppress(PydanticSerializationError):
        text = record.model_dump_json(include=include, ensure_ascii=True)
        if "\\ufffd" not in text:
            return text.encode()
    return _dump(record.model_dump(include=include))


def _header(export: Export, run: Run, version: int) -> dict[str, Any]:
    # JSON mode is for the times only, since it would turn a NaN in the params into null.
    times = run.model_dump(mode="json", include={"created_at", "finished_at"})
    left_out = {"mlflow_run_id"} if run.tags else {"mlflow_run_id", "tags"}
    return {
        "format": version,
        "run": run.model_dump(exclude=left_out) | times,
        "metrics": [m for m in read_metrics(export.store, run.run_id) if m.step is not None],
    }


def _dump(record: dict[str, Any]) -> bytes:
    return json.dumps(record, separators=(",", ":")).encode()
