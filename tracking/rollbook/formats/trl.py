"""TRL's output folder: `trainer_state.json` and the tables of completions are one run.

A table has a row for each rollout and a column for each reward function.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rollbook.files import parquet, tables
from rollbook.files.json_files import Document, read_records
from rollbook.files.tables import find_table
from rollbook.files.text import DamagedError, Placed
from rollbook.formats.conversations import exchange
from rollbook.formats.logs import Row, metrics_of, refuse_episode_rows
from rollbook.formats.source import (
    Draft,
    Parts,
    Preview,
    Source,
    document,
    readable,
    reading,
)
from rollbook.formats.values import integer, number, number_or_none, without
from rollbook.records.episode import Episode, Turn
from rollbook.records.run import TRAIN_SPLIT, TRAINING, Metric, Run

_STATE = "trainer_state"
_INNER_FOLDER = re.compile(r"checkpoint-\d+|completions")
_LOG = "log_history"
_TEXTS = ("prompt", "completion")
_COLUMNS = {"step", *_TEXTS}
_NOT_REWARDS = {*_COLUMNS, "advantage", "advantages", "reward"}
_PRECISION = 1e-4  # the trainer works in single precision


def detect(preview: Preview) -> bool:
    return _is_state(preview.document) or preview.columns >= _COLUMNS


def _is_state(members: dict[str, Any]) -> bool:
    return _LOG in members or "is_world_process_zero" in members


def detect_log(preview: Preview) -> bool:
    """The entries of a `log_history` on their own, saved as JSON Lines or as a JSON list."""
    record = preview.record
    return "step" in record and all(not isinstance(v, list | dict) for v in record.values())


def read_log(source: Source) -> Parts:
    rows = list(source.convert(read_records(source.path), _row))
    refuse_episode_rows(rows, source.path)
    yield Draft(
        Run(label=source.name, kind=TRAINING), metrics=metrics_of(rows, source, source.path)
    )


def run_of(path: Path) -> Path:
    """The trainer's output folder, or the file itself if it does not have TRL's name."""
    if not path.name.startswith((f"{_STATE}.json", "completions_")):
        return path
    folder = path.parent if path.parent.name not in ("", "..") else path.parent.resolve()
    return folder.parent if _INNER_FOLDER.fullmatch(folder.name) else folder


def read(source: Source) -> Parts:
    draft = Draft(Run(label=source.name.removesuffix(f".{_STATE}"), kind=TRAINING))
    table_files = [path for path in source.files if _is_table(path)]
    latest = None
    for path in source.files:
        if path not in table_files:
            state = document(path)
            if not (state.damage or _is_state(state.members)):
                state.damage = DamagedError(f"{path} is neither a trainer state nor a table")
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
    yield from _episodes(table_files, source, draft)


def _global_step(state: Document) -> float:
    return number_or_none(state.members.get("global_step")) or 0


def _row(entry: dict[str, Any]) -> Row:
    step = integer(entry["step"], "step")
    if step is None:
        raise ValueError("it has no step")
    # A callback may log text or a list, which is not a metric.
    values = {name: number_or_none(value) for name, value in without(entry, ["step"]).items()}
    return Row(step, {name: value for name, value in values.items() if value is not None})


def _is_table(path: Path) -> bool:
    if parquet.is_parquet(path):
        return True
    table = find_table(path)
    return table is not None and set(table.columns) >= _COLUMNS


def _episodes(paths: Sequence[Path], source: Source, draft: Draft) -> Iterator[Episode]:
    logged = _logged_rewards(draft.metrics)
    weights = _weights(logged) if paths else {}
    if weights is None:
        source.warn(
            f"{source.path}: the logged reward is not a weighted sum of the reward functions, "
            "so each rollout's reward is taken to be their unweighted sum"
        )
    elif any(weight != 1 for weight in weights.values()):
        draft.run.params["reward_weights"] = weights
    functions = {name.lower() for means in logged.values() for name in means} - {""}
    scale = {name.lower(): weight for name, weight in (weights or {}).items()}  # as in a CSV header
    groups: Counter[int | None] = Counter()
    reward_columns: set[str] = set()
    summed: set[str] = set()
    previous, has_images = None, False

    def episode(row: dict[str, Any]) -> Episode:
        nonlocal previous, has_images
        step = integer(row["step"], "step")
        names = [name for name in row if name.lower() in reward_columns]
        rewards = {name: number(row[name], name) for name in names}
        # A function that does not apply to a rollout gives NaN, which the trainer ignores.
        terms: dict[str, float | None] = {
            name: value * scale.get(name.lower(), 1.0)
            for name, value in rewards.items()
            if value is not None and not math.isnan(value)
        }
        conversation = exchange(_decoded(row["prompt"]), _decoded(row["completion"]))
        if row.get("reward") is None:
            summed.update(names)
        metadata = without(row, {*_COLUMNS, *names, "reward"})
        if any(weight != 1 for weight in scale.values()):
            metadata["unweighted_rewards"] = rewards
        has_images = has_images or _has_image(conversation["turns"])
        # The rollouts of a group are adjacent rows.
        groups[step] += previous != (step, row["prompt"])
        previous = step, row["prompt"]
        return Episode(
            train_step=step,
            group=f"{step}-{groups[step] - 1}",
            split=TRAIN_SPLIT,
            total_reward=row.get("reward"),  # older versions give the total
            terms=terms,
            metadata=metadata,
            **conversation,
        )

    for path in sorted(paths, key=lambda path: (len(path.name), path.name)):
        reward_columns = functions or _numeric_columns(path) - _NOT_REWARDS
        yield from source.convert(_rows(path), episode)
    if not functions and len(summed) > 1:
        source.warn(
            f"{source.path} has no log that names its reward functions, so the reward is taken to "
            f"be the sum of the columns {', '.join(sorted(summed))}. If one of them is not a "
            "reward or has a weight, remove it, or import the trainer's whole output folder with "
            "its trainer_state.json"
        )
    if has_images:
        source.warn(
            f"{source.path} has prompts with images, which TRL leaves out of its tables: prompts "
            "that differ only in an image become one task"
        )


def _has_image(turns: Sequence[Turn]) -> bool:
    contents = (message.get("content") for turn in turns[:1] for message in turn.messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and part.get("type") == "image" for part in parts)


def _numeric_columns(path: Path) -> set[str]:
    cells = (cell for row in readable(_rows(path)) for cell in row.items())
    return {name.lower() for name, value in cells if type(value) is float}


def _rows(path: Path) -> Iterator[Placed]:
    if parquet.is_parquet(path):
        yield from parquet.read_rows(path)
    elif table := find_table(path):
        marks: set[str] = set()
        for cells in readable(table.rows()):
            marks |= tables.decimal_marks(without(cells, _TEXTS).values())
        for place, row in table.rows():
            try:
                with reading(place):
                    parsed = row if isinstance(row, DamagedError) else _with_numbers(row, marks)
            except DamagedError as error:
                parsed = error
            yield place, parsed


def _with_numbers(row: dict[str, str], marks: set[str]) -> dict[str, Any]:
    numbers: dict[str, Any] = {}
    for name, cell in without(row, _TEXTS).items():
        if tables.is_missing(cell):
            numbers[name] = None
        elif tables.is_numeral(cell):
            numbers[name] = tables.read_numeral(cell, marks, name)
    return row | numbers


def _decoded(value: Any) -> Any:
    """TRL stores each message as a JSON string if the messages differ in shape."""
    if isinstance(value, list):
        return [json.loads(item) if isinstance(item, str) else item for item in value]
    return value


def _logged_rewards(metrics: Sequence[Metric]) -> dict[int | None, dict[str, float]]:
    """For each step: each function's mean, and the mean reward under the empty name."""
    logged: dict[int | None, dict[str, float]] = defaultdict(dict)
    for name, value, step in metrics:
        is_mean = name.startswith("rewards/") and name.endswith("/mean")
        if (is_mean or name == "reward") and value is not None and abs(value) < 1e100:
            logged[step][name[len("rewards/") : -len("/mean")] if is_mean else ""] = value
    return logged


def _weights(logged: dict[int | None, dict[str, float]]) -> dict[str, float] | None:
    """Fit the reward weights, which no file states, by least squares. None if they do not fit."""
    names = sorted({name for means in logged.values() for name in means} - {""})
    rows = [means for means in logged.values() if len(means) == len(names) + 1]
    if not (names and rows):
        return None if names else {}
    table = np.array([[means[name] for name in names] for means in rows])
    reward = np.array([means[""] for means in rows])
    change, _, rank, _ = np.linalg.lstsq(table, reward - table.sum(axis=1), rcond=_PRECISION)
    is_unique = rank == np.count_nonzero(table.any(axis=0)) < len(rows)
    for weights in [np.ones(len(names))] + [np.round(1 + change, 4)] * bool(is_unique):
        if np.allclose(table @ weights, reward, rtol=_PRECISION, atol=_PRECISION):
            return dict(zip(names, weights.tolist(), strict=True))
    return None
