"""Rollbook's own JSON Lines: one episode per line. A run's first line also describes the run."""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from pydantic import TypeAdapter
from pydantic_core import PydanticSerializationError, to_json

from rollbook.errors import InputError
from rollbook.files import json_files
from rollbook.files.json_files import read_records
from rollbook.files.text import Placed
from rollbook.formats import collector, packing
from rollbook.formats.conversations import chat_episode, exchange, is_other_shape
from rollbook.formats.export import Export
from rollbook.formats.source import ONE_MODEL, Preview, RunHeader, RunsAndEpisodes, Source, readable
from rollbook.formats.values import (
    identifier,
    integer,
    is_whole_number,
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
from rollbook.store.runs import read_metrics
from rollbook.store.selection import Selection
from rollbook.text import plural

Line = Callable[[Episode], Iterable[bytes]]
"""Gives an episode's line, in pieces."""

_VERSION = 1
CHAT_VERSION = 3
"""The format version of `--format chat`. A release that would lose its turns refuses it."""
STEP_KEYS = ("train_step", "global_step", "training_step", "step")
_CHAT_KEYS = ("messages", "system")
_FIELDS, _TURN_FIELDS, _STEP_FIELDS = (set(r.model_fields) for r in (Episode, Turn, Step))
_PROBLEM_KEYS = {"task", "seed", "turns", "prompt"}
_RESULT_KEYS = {"total_reward", "reward", "steps", "terms", "success", "score", "outcomes", "error"}
_METRICS = TypeAdapter(list[tuple[str, float | None, Integer]])
_ANNOTATIONS = TypeAdapter(list[Annotation])
_SAFE_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)

log = logging.getLogger("rollbook")


def detect(preview: Preview) -> bool:
    record = preview.record
    is_chat = is_other_shape(record) or ("messages" in record and type(record.get("task")) is dict)
    is_episode = bool(_PROBLEM_KEYS & record.keys() and _RESULT_KEYS & record.keys())
    return _has_header(record) or (is_episode and not is_chat)


def read(source: Source) -> RunsAndEpisodes:
    first = next(readable(read_records(source.path)), {})
    if not _has_header(first) and ("model" in first or source.columns):
        models = Models(source)
        for line in readable(read_records(source.path)):
            models.note(line)
        yield from models.read(episode)
        return
    exported: dict[str, RunHeader] = {}

    def convert(record: dict[str, Any]) -> RunHeader | Episode:
        if _has_header(record):
            header = _read_header(record["run"], source.path)
            if header.run.run_id in exported:
                raise InputError(
                    f"{source.path} contains run {header.run.run_id} twice: remove one"
                )
            header.parent = exported.get(header.run.parent_run_id or "")
            exported[header.run.run_id] = header
            return header
        if not exported:
            return episode(record)
        header = next(reversed(exported.values()))
        header.annotations = _ANNOTATIONS.validate_python(record.pop("annotations", []))
        return episode(record)

    plain, has_begun = RunHeader(Run(label=source.name, kind=IMPORTED)), False
    for item in source.convert(_split_headers(read_records(source.path)), convert):
        if isinstance(item, Episode) and not exported:
            collector.note_environment(plain.run, item)
            if not has_begun:
                yield plain
        has_begun = True
        yield item


class Models:
    """A run for each model that a file's lines name."""

    def __init__(self, source: Source) -> None:
        self._source, self._key = source, source.columns.get("model")
        self._step_keys = [source.columns.get("step", ""), *STEP_KEYS]
        self._steps: dict[str, set[str]] = {}

    def note(self, line: dict[str, Any]) -> None:
        if model := self._name(line):
            self._steps.setdefault(model, set()).add(_first_value(line, self._step_keys) or "")

    def read(self, convert: Callable[[dict[str, Any]], Episode]) -> RunsAndEpisodes:
        source, steps = self._source, [step for own in self._steps.values() for step in own]
        if self._key not in (None, ONE_MODEL) and not steps:
            raise InputError(f"--column model: no line of {source.path} has the key {self._key!r}")
        # A training may name its model anew at each step.
        is_training = not self._key and all(steps) and len(set(steps)) == len(steps)
        is_split = len(self._steps) > 1 and not is_training
        headers = {}
        for name in sorted(self._steps) if is_split else ():
            label = f"{source.name}--{name}".replace("/", "--")
            headers[name] = RunHeader(Run(label=label, kind=IMPORTED, policy=name), key=name)
        policy = min(self._steps) if len(self._steps) == 1 else None
        if not is_split:
            yield RunHeader(Run(label=source.name, kind=IMPORTED, policy=policy))
        lines = source.convert(
            read_records(source.path), lambda one: (self._name(one), convert(one))
        )
        for model, made in lines:
            if is_split and model not in headers:
                raise InputError(
                    f"{source.path} has lines of {len(headers)} models, and some that name none: "
                    f"give --column model=KEY, or --column model={ONE_MODEL} for one run"
                )
            yield from (headers[str(model)], made) if is_split else (made,)

    def _name(self, line: dict[str, Any]) -> str | None:
        response = line.get("response")
        if not self._key and isinstance(response, dict) and response.get("model"):
            line = response
        return _first_value(line, [self._key or "model"])


def _first_value(line: dict[str, Any], keys: Iterable[str]) -> str | None:
    """Of these keys, on the line or in its metadata."""
    places = [line, *([line["metadata"]] if isinstance(line.get("metadata"), dict) else [])]
    values = (place.get(key.removeprefix("metadata.")) for key in keys for place in places)
    return next(
        (str(one) for one in values if isinstance(one, str | int | float) and one != ""), None
    )


def episode(record: dict[str, Any]) -> Episode:
    """The episode of a line. What it has no field for goes into its metadata."""
    if packing.is_packed(record):
        record = packing.unpack(record)
    elif collector.is_record(record):
        return collector.episode(record)
    fields, unknown = only(record, _FIELDS), without(record, _FIELDS)
    if "task" in fields:
        fields["task"] = identifier(fields["task"])
    turns = fields["turns"] = objects_at(record, "turns")
    if not all(turn.keys() <= _TURN_FIELDS for turn in turns):
        fields["turns"] = [only(turn, _TURN_FIELDS) for turn in turns]
        unknown["turns"] = [without(turn, _TURN_FIELDS) for turn in turns]
    if "steps" in fields:
        fields["steps"] = [_step(step) for step in objects_at(record, "steps")]
    if "reward" in unknown and "total_reward" not in fields:
        fields["total_reward"] = unknown.pop("reward")
    # Beside an `episode`, a `step` is one of the environment's.
    for key in () if "episode" in unknown else STEP_KEYS:
        if key in unknown and is_whole_number(unknown[key]) and "train_step" not in fields:
            fields["train_step"] = unknown.pop(key)
    metadata = object_at(record, "metadata")
    if "messages" in unknown and not turns and unknown.get("completion") is None:
        with suppress(ValueError):  # then they are no conversation, and stay in the metadata
            own = without(fields, ["turns"]) | {"metadata": without(unknown, _CHAT_KEYS) | metadata}
            if "prompt" in unknown and "task" not in fields and "seed" not in fields:
                own["task"] = Episode(**exchange(unknown["prompt"], None)).task
            made = chat_episode(record, own)
            if made.turns or "prompt" not in unknown:
                return made
    if "prompt" in unknown and not turns:
        fields |= exchange(unknown.pop("prompt"), unknown.pop("completion", None))
    fields["metadata"] = unknown | metadata
    return Episode.model_validate(fields)


def _step(step: dict[str, Any]) -> dict[str, Any]:
    if step.keys() <= _STEP_FIELDS:
        return step
    info = without(step, _STEP_FIELDS) | object_at(step, "info")
    return only(step, _STEP_FIELDS) | {"info": info}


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


def _read_header(header: dict[str, Any], path: Path) -> RunHeader:
    if integer(header["format"], "format") not in range(1, CHAT_VERSION + 1):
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
    return RunHeader(run, date, metrics, origin_id=run.run_id, is_export=True)


def write(export: Export, output: IO[bytes]) -> None:
    if too_long := write_runs(export, output, _line, _VERSION):
        log.warning(
            "This export has %s over %s MB, the longest that 'rollbook import' can read on this "
            "machine, because every turn repeats its history. Use --format chat, which has each "
            "message once",
            plural(too_long, "line"),
            f"{json_files.MAX_LINE // 2**20:,}",
        )


def write_runs(export: Export, output: IO[bytes], line: Line, version: int) -> int:
    """Write each episode's `line`, which comes in pieces. A run's first also has its header.

    A filtered export has no header, or importing it would give a run that passes for the whole.
    It has no annotations either, since its lines are meant as training data.
    Returns the number of lines that are too long to import.
    """
    is_whole, too_long = export.wanted == Selection(), 0
    for run in export.runs:
        header = dump({"run": _header(export, run, version)})[:-1] if is_whole else b""
        annotations = (
            read_annotations(export.store, Selection.of_run(run.run_id)) if is_whole else {}
        )
        for episode_id, episode in export.episodes(run):
            if episode_id in annotations:
                listed = [
                    dict(a, created_at=a.created_at.isoformat()) for a in annotations[episode_id]
                ]
                opening = dump({"annotations": listed})[:-1]
                header = header + b"," + opening[1:] if header else opening
            size = 0
            for piece in line(episode):
                output.write(header + b"," + piece[1:] if header else piece)
                header, size = b"", size + len(piece)
            too_long += size > json_files.MAX_LINE
        if header:
            output.write(header + (b"}\n" if version == _VERSION else b',"messages":[]}\n'))
    return too_long


def _line(episode: Episode) -> Iterable[bytes]:
    is_short = len(episode.turns) <= packing.MANY_TURNS
    return [episode_line(episode)] if is_short else _pieces(episode)


def episode_line(episode: Episode) -> bytes:
    return _json(episode) + b"\n"


def _pieces(episode: Episode) -> Iterator[bytes]:
    """A long episode's line, a turn at a time, since it may not fit in memory."""
    after_turns = {"steps", "last_messages"}
    yield _json(episode, _FIELDS - after_turns - {"turns"})[:-1] + b',"turns":['
    for index, turn in enumerate(episode.turns):
        yield b"," + _json(turn) if index else _json(turn)
    yield b"]," + _json(episode, after_turns)[1:] + b"\n"


def _json(record: Episode | Turn, include: set[str] | None = None) -> bytes:
    # Pydantic is twice as fast, but rejects a lone surrogate, or replaces it if it is in a key.
    with suppress(PydanticSerializationError):
        text = record.model_dump_json(include=include, ensure_ascii=True)
        if "\\ufffd" not in text:
            return text.encode()
    return dump(record.model_dump(include=include))


def _header(export: Export, run: Run, version: int) -> dict[str, Any]:
    # JSON mode is for the times only, since it would turn a NaN in the params into null.
    times = run.model_dump(mode="json", include={"created_at", "finished_at"})
    left_out = {"mlflow_run_id"} if run.tags else {"mlflow_run_id", "tags"}
    return {
        "format": version,
        "run": run.model_dump(exclude=left_out) | times,
        "metrics": [m for m in read_metrics(export.store, run.run_id) if m.step is not None],
    }


def dump(record: dict[str, Any]) -> bytes:
    """Compact ASCII JSON, with NaN and the infinities as Python writes them."""
    with suppress(PydanticSerializationError):  # as in `_json`
        if b"\\ufffd" not in (text := to_json(record, ensure_ascii=True)):
            return text
    return json.dumps(record, separators=(",", ":")).encode()
