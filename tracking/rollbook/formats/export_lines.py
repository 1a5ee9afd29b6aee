"""Runs as JSON Lines: in our own format, which loses nothing, or in the collector's."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any

from pydantic_core import PydanticSerializationError

from rollbook.formats.collector_file import collector_record
from rollbook.records.episode import Episode
from rollbook.records.run import Run
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes
from rollbook.store.runs import read_metrics
from rollbook.store.selection import Selection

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
