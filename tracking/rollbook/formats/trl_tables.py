"""TRL's tables of completions: a row for each rollout, and a column for each reward function."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from rollbook.files import numerals, parquet
from rollbook.files.json_files import Placed
from rollbook.files.tables import find_table
from rollbook.files.text import DamagedError
from rollbook.formats.shared.conversations import exchange
from rollbook.formats.shared.source import Draft, Source, reading
from rollbook.formats.shared.values import integer, number, without
from rollbook.records.episode import Episode, Turn
from rollbook.records.run import TRAIN_SPLIT, Metric

_TEXTS = ("prompt", "completion")
COLUMNS = {"step", *_TEXTS}
_NOT_REWARDS = {*COLUMNS, "advantage", "advantages", "reward"}
_PRECISION = 1e-4  # the trainer works in single precision


def is_table(path: Path) -> bool:
    if parquet.is_parquet(path):
        return True
    table = find_table(path)
    return table is not None and set(table.columns) >= COLUMNS


def episodes(paths: Sequence[Path], source: Source, draft: Draft) -> Iterator[Episode]:
    logged = _logged_rewards(draft.metrics)
    weights = _weights(logged) if paths else {}
    if weights is None:
        source.warn(
            f"{source.path}: no weights make the reward functions add up to the logged reward, "
            "so each rollout's reward is their plain sum"
        )
    elif any(weight != 1 for weight in weights.values()):
        draft.run.params["reward_weights"] = weights
    functions = {name.lower() for means in logged.values() for name in means} - {""}
    scale = {name.lower(): weight for name, weight in (weights or {}).items()}  # as a CSV's header
    groups: Counter[int | None] = Counter()
    rewarding: set[str] = set()
    summed: set[str] = set()
    previous, has_images = None, False

    def episode(row: dict[str, Any]) -> Episode:
        nonlocal previous, has_images
        step = integer(row["step"], "step")
        names = [name for name in row if name.lower() in rewarding]
        paid = {name: number(row[name], name) for name in names}
        # A function that does not apply to a rollout gives NaN, and the trainer passes over it.
        terms: dict[str, float | None] = {
            name: value * scale.get(name.lower(), 1.0)
            for name, value in paid.items()
            if value is not None and not math.isnan(value)
        }
        turns, rest = exchange(_unwrapped(row["prompt"]), _unwrapped(row["completion"]))
        if row.get("reward") is None:
            summed.update(names)
        if any(weight != 1 for weight in scale.values()):
            rest["unweighted_rewards"] = paid
        has_images = has_images or _has_image(turns)
        # The rollouts of a group stand together.
        groups[step] += previous != (step, row["prompt"])
        previous = step, row["prompt"]
        return Episode(
            train_step=step,
            group=f"{step}-{groups[step] - 1}",
            split=TRAIN_SPLIT,
            total_reward=row.get("reward"),  # older versions give the total
            terms=terms,
            turns=turns,
            metadata=without(row, {*COLUMNS, *names, "reward"}) | rest,
        )

    for path in sorted(paths, key=lambda path: (len(path.name), path.name)):
        rewarding = functions or _numeric_columns(path) - _NOT_REWARDS
        yield from source.convert(_rows(path), episode)
    if not functions and len(summed) > 1:
        source.warn(
            f"{source.path} comes without a log that names its reward functions, so the reward is "
            f"taken to be the plain sum of the columns {', '.join(sorted(summed))}. If any is no "
            "reward or has a weight, import the trainer's whole output folder, with its "
            "trainer_state.json, or remove that column"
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
    names: set[str] = set()
    with suppress(DamagedError):  # the second reading reports it
        for _, row in _rows(path):
            if isinstance(row, dict):
                names.update(name.lower() for name, value in row.items() if type(value) is float)
    return names


def _rows(path: Path) -> Iterator[Placed]:
    if parquet.is_parquet(path):
        yield from parquet.read_rows(path)
    elif table := find_table(path):
        marks: set[str] = set()
        with suppress(DamagedError):  # the second reading reports it
            for _, row in table.rows():
                if isinstance(row, dict):
                    marks |= numerals.decimal_marks(without(row, _TEXTS).values())
        for place, row in table.rows():
            try:
                with reading(place):
                    read = row if isinstance(row, DamagedError) else _with_numbers(row, marks)
            except DamagedError as error:
                read = error
            yield place, read


def _with_numbers(row: dict[str, str], marks: set[str]) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    for name, cell in without(row, _TEXTS).items():
        if numerals.is_missing(cell):
            figures[name] = None
        elif numerals.is_numeral(cell):
            figures[name] = numerals.read_numeral(cell, marks, name)
    return row | figures


def _unwrapped(value: Any) -> Any:
    """Messages of mixed shapes are each stored as a JSON text."""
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
    """The weights, which neither file states, by least squares on the log. None if none fit."""
    names = sorted({name for means in logged.values() for name in means} - {""})
    rows = [means for means in logged.values() if len(means) == len(names) + 1]
    if not (names and rows):
        return None if names else {}
    table = np.array([[means[name] for name in names] for means in rows])
    reward = np.array([means[""] for means in rows])
    change, _, rank, _ = np.linalg.lstsq(table, reward - table.sum(axis=1), rcond=_PRECISION)
    is_settled = rank == np.count_nonzero(table.any(axis=0)) < len(rows)
    for weights in [np.ones(len(names))] + [np.round(1 + change, 4)] * bool(is_settled):
        if np.allclose(table @ weights, reward, rtol=_PRECISION, atol=_PRECISION):
            return dict(zip(names, weights.tolist(), strict=True))
    return None
