"""A flat CSV or Parquet table with one row per episode, for spreadsheets and data frames."""

import math
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

from rollbook.files.query_output import write_rows, write_typed_parquet
from rollbook.formats.export import Export
from rollbook.formats.values import without
from rollbook.records.annotation import PREFIX, deciding
from rollbook.records.episode import Episode, Turn
from rollbook.records.message import normalize, read_tool_call
from rollbook.records.run import Run
from rollbook.rollout.policies.base import flat_prompt
from rollbook.store.annotations import read_annotations
from rollbook.store.database import Store
from rollbook.store.reader import read_outcome_names, read_term_names
from rollbook.store.selection import Selection

if TYPE_CHECKING:
    from pandas import DataFrame

_IDENTITY = {
    "episode_id": int,
    "run_id": str,
    "label": str,
    "checkpoint_step": int,
    "task": str,
    "seed": int,
    "sample": int,
    "scenario": str,
    "difficulty": str,
    "train_step": int,
    "group_id": str,
    "split": str,
    "status": str,
    "error": str,
    "step_count": int,
}
_METRICS = {
    **dict.fromkeys(("total_reward", "env_reward", "terminal_reward"), float),
    "success": int,
    "score": float,
}
_TEXTS = {"prompt": str, "completion": str}


def write_csv(export: Export, output: IO[bytes]) -> None:
    columns = _columns(export)
    write_rows(list(columns), _rows(export, columns), "csv", output)


def write_parquet(export: Export, output: IO[bytes]) -> None:
    columns = _columns(export)
    write_typed_parquet(columns, _rows(export, columns), output)


def data_frame(store: Store, selection: Selection, runs: list[Run]) -> "DataFrame":
    """The same table, and the metadata too. A key with a column's name becomes `metadata/KEY`."""
    import pandas

    export = Export(store, runs, selection)
    columns = _columns(export)
    rows = [
        dict(zip(columns, row, strict=True))
        | {f"metadata/{k}" if k in columns else k: v for k, v in episode.metadata.items()}
        for episode, row in _episode_rows(export, columns)
    ]
    return pandas.DataFrame(rows, columns=None if rows else list(columns))


def _columns(export: Export) -> dict[str, type]:
    store, selection = export.store, Selection([run.run_id for run in export.runs])
    outcomes = {f"outcome/{name}": float for name in sorted(read_outcome_names(store, selection))}
    terms = {f"term/{name}": float for name in read_term_names(store, selection)}
    kinds: dict[str, type] = {}
    for own in read_annotations(store, selection).values():
        for name, one in deciding(own).items():
            if kinds.get(PREFIX + name) is not str:
                kinds[PREFIX + name] = float if one.text is None else str
    return {**_IDENTITY, **_METRICS, **outcomes, **terms, **_TEXTS, **dict(sorted(kinds.items()))}


def _rows(export: Export, columns: dict[str, type]) -> Iterator[list[Any]]:
    return (row for _, row in _episode_rows(export, columns))


def _episode_rows(export: Export, columns: dict[str, type]) -> Iterator[tuple[Episode, list[Any]]]:
    annotated = [column for column in columns if column.startswith(PREFIX)]
    metrics = without(columns, [*_IDENTITY, *_TEXTS, *annotated])
    for run in export.runs:
        run_cells = run.model_dump(include={"run_id", "label", "checkpoint_step"})
        annotations = read_annotations(export.store, Selection.of_run(run.run_id))
        for episode_id, episode in export.episodes(run):
            cells = _cells(episode, metrics) | run_cells | {"episode_id": episode_id}
            for name, one in deciding(annotations.get(episode_id, ())).items():
                if PREFIX + name in columns and one.result is not None:
                    cells[PREFIX + name] = columns[PREFIX + name](one.result)
            yield episode, [cells.get(column) for column in columns]


def _cells(episode: Episode, metrics: dict[str, type]) -> dict[str, Any]:
    cells: dict[str, Any] = dict(episode) | {
        "group_id": episode.group,
        "step_count": len(episode.steps),
        "prompt": _prompt(episode.turns[0]) if episode.turns else None,
        "completion": _completion(episode.turns[-1]) if episode.turns else None,
    }
    # If a nonzero reward has no terms at all, each term is unknown rather than zero.
    has_terms = episode.terms or any(step.terms for step in episode.steps)
    are_terms_known = has_terms or episode.total_reward == 0
    for column, kind in metrics.items():
        prefix, _, name = column.partition("/")
        if prefix == "term":
            value = episode.term_total(name) if are_terms_known else None
        else:
            value = episode.outcomes.get(name) if prefix == "outcome" else cells[column]
        # Empty where the SQL views are null.
        is_counted = value is not None and episode.status != "error" and math.isfinite(value)
        cells[column] = kind(value) if is_counted else None
    return cells


def _prompt(turn: Turn) -> str | None:
    if turn.prompt is not None or not turn.messages:
        return turn.prompt
    messages = (one for message in turn.messages for one in normalize(message))
    return flat_prompt([{"role": one.role, "content": one.text} for one in messages])


def _completion(turn: Turn) -> str | None:
    """The last turn's text, and then a line for each of its tool calls."""
    calls = [f"{call.name}({call.arguments_text})" for call in map(read_tool_call, turn.tool_calls)]
    return "\n".join(filter(None, [turn.completion, *calls])) or turn.completion
