"""TRL's output folder: `trainer_state.json` and the tables of completions are one run.

A table has a row for each rollout and a column for each reward function.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from rollbook.errors import InputError
from rollbook.files import parquet, tables
from rollbook.files.json_files import Document
from rollbook.files.tables import find_table
from rollbook.files.text import DamagedError, Placed
from rollbook.formats.conversations import exchange
from rollbook.formats.logs import end_training, json_entry, metrics_of
from rollbook.formats.source import (
    Preview,
    RunHeader,
    RunsAndEpisodes,
    Source,
    document,
    readable,
    reading,
)
from rollbook.formats.values import integer, number, number_or_none, without
from rollbook.records.episode import Episode, Turn
from rollbook.records.run import EVAL_SPLIT, TRAIN_SPLIT, TRAINING, Metric, Run

_STATE = "trainer_state"
_INNER_FOLDER = re.compile(r"checkpoint-\d+|completions")
_LOG = "log_history"
_TEXTS = ("prompt", "completion")
_COLUMNS = {"step", *_TEXTS}
_NOT_REWARDS = {*_COLUMNS, "advantage", "advantages"}
_TOTAL = "reward"
_EVAL_REWARD = re.compile(r"eval_([^/]+_)?reward")
_PRECISION = 1e-4  # the trainer works in single precision


def detect(preview: Preview) -> bool:
    return _is_state(preview.document) or preview.columns >= _COLUMNS


def _is_state(members: dict[str, Any]) -> bool:
    return _LOG in members or "is_world_process_zero" in members


def run_of(path: Path) -> Path:
    """The trainer's output folder, or the file itself if it does not have TRL's name."""
    if not path.name.startswith((f"{_STATE}.json", "completions_")):
        return path
    folder = path.parent if path.parent.name not in ("", "..") else path.parent.resolve()
    return folder.parent if _INNER_FOLDER.fullmatch(folder.name) else folder


def read(source: Source) -> RunsAndEpisodes:
    header = RunHeader(Run(label=source.name.removesuffix(f".{_STATE}"), kind=TRAINING))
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
        entries = list(source.convert(latest.items(_LOG), json_entry))
        header.metrics = metrics_of(header.run, entries, source, latest.path)
        header.run.params = without(latest.members, [_LOG, "max_steps"])
    yield header
    reached = max([_global_step(latest) if latest else 0, *(m.step or 0 for m in header.metrics)])
    for episode in _episodes(table_files, source, header):
        reached = max(reached, episode.train_step or 0)  # tables are saved more often than states
        yield episode
    planned = latest and latest.members.get("max_steps")
    end_training(header.run, reached, planned if type(planned) is int else None)


def _global_step(state: Document) -> float:
    return number_or_none(state.members.get("global_step")) or 0


def _is_table(path: Path) -> bool:
    if parquet.is_parquet(path):
        return True
    table = find_table(path)
    return table is not None and set(table.columns) >= _COLUMNS


def _episodes(paths: Sequence[Path], source: Source, header: RunHeader) -> Iterator[Episode]:
    if not paths:
        return
    paths = sorted(paths, key=lambda path: (len(path.name), path.name))
    logged = _logged_rewards(header.metrics)
    weights, outcomes = _reward_columns(paths, logged, source)
    is_weighted = any(weight != 1 for weight in weights.values())
    if is_weighted:
        header.run.params["reward_weights"] = weights
    scale = {name.lower(): weight for name, weight in weights.items()}  # as in a CSV header
    evaluated = {m.step for m in header.metrics if _EVAL_REWARD.fullmatch(m.name)}

    def convert(row: dict[str, Any]) -> tuple[Episode, dict[str, Any]]:
        step = integer(row["step"], "step")
        rewards = {name: number(row[name], name) for name in row if name.lower() in scale}
        # A function that does not apply to a rollout gives NaN, which the trainer ignores.
        terms: dict[str, float | None] = {
            name: value * scale[name.lower()]
            for name, value in rewards.items()
            if value is not None and not math.isnan(value)
        }
        numbers = {name: row[name] for name in row if name.lower() in outcomes}
        metadata = without(row, {*_COLUMNS, *rewards, *numbers, *([] if scale else [_TOTAL])})
        if is_weighted:
            metadata["unweighted_rewards"] = rewards
        episode = Episode(
            train_step=step,
            # The table of an evaluation's step is written again, with the evaluation's rollouts.
            split=EVAL_SPLIT if step in evaluated else TRAIN_SPLIT,
            total_reward=None if scale else row.get(_TOTAL),
            terms=terms or dict.fromkeys(rewards),
            outcomes=numbers,
            metadata=metadata,
            **exchange(_decoded(row["prompt"]), _decoded(row["completion"])),
        )
        return episode, row

    rows = (row for path in paths for row in source.convert(_rows(path), convert))
    previous, has_images = "", False
    group_counts: Counter[int | None] = Counter()
    for step, pairs in groupby(rows, lambda pair: pair[0].train_step):
        batch = list(pairs)
        # TRL writes its latest batch at every logged step, even if it has generated no new one.
        content = repr([without(row, ["step"]) for _, row in batch])  # as text, for NaN
        if content == previous and step not in logged:
            continue
        previous = content
        for _, group in groupby(batch, lambda pair: pair[1]["prompt"]):
            for episode, _ in group:
                episode.group = f"{step}-{group_counts[step]}"
                has_images = has_images or _has_image(episode.turns)
                yield episode
            group_counts[step] += 1
    if has_images:
        source.warn(
            f"{source.path} has prompts with images, which TRL leaves out of its tables: prompts "
            "that differ only in an image become one task"
        )


def _reward_columns(
    paths: Sequence[Path], logged: dict[int | None, dict[str, float]], source: Source
) -> tuple[dict[str, float], set[str]]:
    """The weight of each column that is a reward function, and the columns that are outcomes.

    There are no weights if the table states its total.
    """
    functions = sorted({name for means in logged.values() for name in means} - {""})
    chosen = source.columns.get("reward")
    if functions and not chosen and (weights := _fit_weights(logged, functions)):
        return weights, set()
    cells = (cell for path in paths for row in readable(_rows(path)) for cell in row.items())
    numeric = {name.lower() for name, value in cells if type(value) is float} - _NOT_REWARDS
    if chosen:
        return _parse_sum(chosen, numeric, source), set()
    if _TOTAL in numeric and _TOTAL not in functions:  # older versions give the total
        return {}, numeric - {_TOTAL}
    if len(names := functions or sorted(numeric)) > 1:
        reason = (
            "its logged reward is no weighted sum of"
            if functions
            else "no trainer_state.json says which of its columns are rewards, out of"
        )
        raise InputError(
            f"the reward of {source.path} is unknown, since {reason} {', '.join(names)}: give it "
            f"as in --column reward={names[0]} or --column 'reward={names[0]}+0.5*{names[1]}'"
        )
    return dict.fromkeys(names, 1.0), set()


def _parse_sum(text: str, columns: set[str], source: Source) -> dict[str, float]:
    weights = {}
    for term in text.split("+"):
        factor, _, name = (part.strip() for part in term.rpartition("*"))
        weight = number_or_none(factor or 1)
        if name.lower() not in columns or weight is None or not math.isfinite(weight):
            raise InputError(
                f"--column reward: {source.path} has {', '.join(sorted(columns))}, not "
                f"{term.strip()!r}. Give a column, or a sum such as a+0.5*b"
            )
        weights[name] = weight
    return weights


def _has_image(turns: Sequence[Turn]) -> bool:
    contents = (message.get("content") for turn in turns[:1] for message in turn.messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and part.get("type") == "image" for part in parts)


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


def _fit_weights(
    logged: dict[int | None, dict[str, float]], names: list[str]
) -> dict[str, float] | None:
    """Fit the reward weights, which no file states, by least squares. None if they do not fit."""
    if not (rows := [means for means in logged.values() if len(means) == len(names) + 1]):
        return None
    table = np.array([[means[name] for name in names] for means in rows])
    reward = np.array([means[""] for means in rows])
    change, _, rank, _ = np.linalg.lstsq(table, reward - table.sum(axis=1), rcond=_PRECISION)
    candidates = [np.ones(len(names))]
    if rank == np.count_nonzero(table.any(axis=0)) < len(rows):  # the fit is unique, and is tested
        candidates.append(np.round(1 + change, 4))
    for weights in candidates:
        if np.allclose(table @ weights, reward, rtol=_PRECISION, atol=_PRECISION):
            return dict(zip(names, weights.tolist(), strict=True))
    return None
