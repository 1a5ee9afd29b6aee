"""Telling a file's format from its content."""

from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

from rollbook.errors import InputError
from rollbook.files import archives, parquet
from rollbook.files.json_files import read_records
from rollbook.files.tables import find_table
from rollbook.files.text import DamagedError, check_gzip, open_text
from rollbook.formats import (
    collector,
    csv_log,
    evidence_folder,
    inspect_log,
    jsonl,
    rollout_files,
    trl,
    trl_tables,
    verifiers_results,
    verifiers_traces,
)
from rollbook.formats.shared.source import Parts, Source

_GLANCE = 4096
_RECORDS_TRIED = 50


class Format(NamedTuple):
    name: str
    read: Callable[[Source], Parts]


class UnknownFormatError(InputError):
    """The file is sound, as far as can be told, but is none that we read."""


EVIDENCE = Format("evidence", evidence_folder.read)
TRL = Format("trl", trl.read)
_INSPECT = Format("inspect", inspect_log.read)
_Tests = list[tuple[Callable[[dict[str, Any]], bool], Format]]
_BY_DOCUMENT: _Tests = [
    (inspect_log.recognises, _INSPECT),
    (trl.recognises, TRL),
    (rollout_files.recognises, Format("rollout", rollout_files.read)),
]
_BY_RECORD: _Tests = [
    (verifiers_traces.recognises, Format("verifiers", verifiers_traces.read)),
    (collector.recognises, Format("collector", jsonl.read)),
    (verifiers_results.recognises, Format("verifiers", verifiers_results.read)),
    (jsonl.recognises, Format("jsonl", jsonl.read)),
    (trl.recognises_row, Format("log", trl.read_rows)),
]


def detect(source: Source) -> Format:
    path = source.path
    if archives.is_archive(path):
        with archives.open_archive(path) as archive:
            if inspect_log.recognises_archive(archive):
                return _INSPECT
        raise _unknown(
            source, "it is a zip archive, but no Inspect log: unpack it or save it as CSV"
        )
    if parquet.is_parquet(path):
        _refuse_episode_table(source, parquet.columns(path))
        if parquet.columns(path) >= trl_tables.COLUMNS:
            return TRL
        raise _unknown(source, "a Parquet table needs TRL's columns step, prompt and completion")
    check_gzip(path)
    with open_text(path, "the path") as file:
        opening = file.read(_GLANCE).lstrip("\ufeff \t\n")
    is_json = opening.startswith(("{", "["))
    if "\0" in opening and not is_json and "\n{" not in opening:
        raise _unknown(source, "it is not text")
    if not opening.startswith("{") and (table := find_table(path)):
        _refuse_episode_table(source, set(table.columns))
        return TRL if set(table.columns) >= trl_tables.COLUMNS else Format("log", csv_log.read)
    if is_json or "\n{" in opening:  # the first line may be the damaged one
        return _detect_json(source)
    reason = "it is neither JSON nor a table with a step column" if opening else "it is empty"
    raise _unknown(source, reason)


def _refuse_episode_table(source: Source, columns: set[str]) -> None:
    """Our own CSV or Parquet export, whose columns would pass for a log's or for rewards."""
    if {"task", "total_reward"} <= columns:
        raise _unknown(source, "it is a table of episodes: export the run with --format jsonl")


def _detect_json(source: Source) -> Format:
    members = source.document.members
    if found := _first_match(_BY_DOCUMENT, members):
        return found
    damage = None
    try:
        for _, record in islice(read_records(source.path), _RECORDS_TRIED):
            if isinstance(record, dict) and (found := _first_match(_BY_RECORD, record)):
                return found
            damage = damage or (record if isinstance(record, DamagedError) else None)
    except DamagedError as error:
        damage = damage or error
    if damage:
        raise damage
    if "target_spec" in members:
        raise _unknown(source, "it is a prompt, and holds no episodes")
    raise _unknown(source, "an episode needs a task or a seed, and a reward or steps")


def _first_match(tests: _Tests, record: dict[str, Any]) -> Format | None:
    return next((found for recognises, found in tests if recognises(record)), None)


def _unknown(source: Source, reason: str) -> UnknownFormatError:
    return UnknownFormatError(
        f"{source.path} cannot be imported ({reason}): 'rollbook import --help' lists the formats"
    )
