"""TRL's `trainer_state.json` and its tables of completions. Those of one folder are one run."""

import re
from pathlib import Path
from typing import Any

from rollbook.files.json_files import Document, read_records
from rollbook.files.text import DamagedError
from rollbook.formats import trl_tables
from rollbook.formats.logs import Row, metrics_of, refuse_episode_rows
from rollbook.formats.shared.source import Draft, Parts, Source, document
from rollbook.formats.shared.values import as_figure, integer, without
from rollbook.records.run import TRAINING, Run

_STATE = "trainer_state"
_INNER_FOLDER = re.compile(r"checkpoint-\d+|completions")
_LOG = "log_history"


def recognises(members: dict[str, Any]) -> bool:
    return _LOG in members or "is_world_process_zero" in members


def recognises_row(record: dict[str, Any]) -> bool:
    """Whether it is an entry of such a log, saved as JSON Lines or as a bare list."""
    return "step" in record and all(not isinstance(v, list | dict) for v in record.values())


def read_rows(source: Source) -> Parts:
    rows = list(source.convert(read_records(source.path), _row))
    refuse_episode_rows(rows, source.path)
    yield Draft(
        Run(label=source.name, kind=TRAINING), metrics=metrics_of(rows, source, source.path)
    )


def run_of(path: Path) -> Path:
    """The trainer's output folder, or the file itself if it was renamed or stands alone."""
    if not path.name.startswith((f"{_STATE}.json", "completions_")):
        return path
    folder = path.parent if path.parent.name not in ("", "..") else path.parent.resolve()
    return folder.parent if _INNER_FOLDER.fullmatch(folder.name) else folder


def read(source: Source) -> Parts:
    draft = Draft(Run(label=source.name.removesuffix(f".{_STATE}"), kind=TRAINING))
    tables = [path for path in source.files if trl_tables.is_table(path)]
    latest = None
    for path in source.files:
        if path not in tables:
            state = document(path)
            if not (state.damage or recognises(state.members)):
                state.damage = DamagedError(f"{path} is neither a trainer's state nor a table")
            source.damaged(state.damage)
            # Each checkpoint's log repeats those before it.
            latest = max(state, latest or state, key=_global_step)
    if latest:
        rows = list(source.convert(latest.items(_LOG), _row))
        draft.metrics = metrics_of(rows, source, latest.path)
        draft.run.params = without(latest.members, [_LOG])
        if not draft.run.params.get("max_steps"):
            draft.run.params.pop("max_steps", None)
    yield draft
    yield from trl_tables.episodes(tables, source, draft)


def _global_step(state: Document) -> float:
    return as_figure(state.members.get("global_step")) or 0


def _row(entry: dict[str, Any]) -> Row:
    step = integer(entry["step"], "step")
    if step is None:
        raise ValueError("it has no step")
    # A callback may log a text or a list, which is no metric.
    values = {name: as_figure(value) for name, value in without(entry, ["step"]).items()}
    return Row(step, {name: value for name, value in values.items() if value is not None})
