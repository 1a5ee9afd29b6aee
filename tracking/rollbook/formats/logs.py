"""Training logs in CSV or JSON Lines, and turning any log's entries into metrics."""

import re
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from rollbook.analysis.metric_names import REWARD, standard_metrics
from rollbook.errors import InputError
from rollbook.files import tables
from rollbook.files.json_files import read_records
from rollbook.files.tables import STEP, Table, find_table
from rollbook.files.text import DamagedError
from rollbook.formats.source import Preview, RunHeader, RunsAndEpisodes, Source
from rollbook.formats.values import integer, number_or_none, without
from rollbook.records.run import RESTARTED_AT, TRAINING, Metric, Run
from rollbook.text import plural

# The four exceptions are DPO's metrics, which have no "/mean" in any version.
_OLD_REWARD = re.compile(r"(eval_)?rewards/(?!(chosen|rejected|accuracies|margins)$)[^/]+")
_STEP_KEYS = ("step", "global_step", "train_step", "training_step", "_step")
_TINKER_PROGRESS = "progress/done_frac"
_MAX_IRREGULAR = 0.2
_NAME_COLUMNS = ("name", "key", "metric", "tag")


class LogEntry(NamedTuple):
    step: int
    values: dict[str, float]


def detect(preview: Preview) -> bool:
    record = preview.record
    has_step = not record.keys().isdisjoint(_STEP_KEYS)
    return has_step and not any(isinstance(value, list | dict) for value in record.values())


def read(source: Source) -> RunsAndEpisodes:
    entries = list(source.convert(read_records(source.path), json_entry))
    _refuse_episode_rows(entries, source.path)
    run = Run(label=source.name, kind=TRAINING)
    if shown := [entry for entry in entries if 1e-9 < entry.values.get(_TINKER_PROGRESS, 0) <= 1]:
        done = shown[-1].values.get("progress/batch", shown[-1].step) + 1  # it counts from 0
        if 0 < done < 1e9:
            end_training(run, done, round(done / shown[-1].values[_TINKER_PROGRESS]))
    yield RunHeader(run, metrics=metrics_of(run, entries, source, source.path))


def json_entry(record: dict[str, Any]) -> LogEntry:
    """The numbers of a logged object. A callback may also log text or a list, which is left out."""
    key = next((key for key in _STEP_KEYS if key in record), STEP)
    if (step := integer(record[key], key)) is None:
        raise ValueError("it has no step")
    values = {name: number_or_none(value) for name, value in without(record, [key]).items()}
    return LogEntry(step, {name: value for name, value in values.items() if value is not None})


def end_training(run: Run, reached: float, planned: int | None) -> None:
    """Record how many steps were planned. A training that stopped short of them is interrupted."""
    if planned and planned > 0:
        run.params["max_steps"] = planned
        if reached < planned:
            run.status = "interrupted"
            run.error = f"its log ends after {reached:,.0f} of {planned:,} steps"


def with_standard_names(values: dict[str, float]) -> dict[str, float]:
    """One step's metrics under their own names, and also under TRL's current ones."""
    means = {f"{name}/mean": values[name] for name in values if _OLD_REWARD.fullmatch(name)}
    return values | without(means | standard_metrics(values), values)


def _refuse_episode_rows(rows: Sequence[LogEntry], path: Path) -> None:
    """A table with a row for each episode would lose most of its rows if it were read as a log."""
    repeats = [
        repr(before.values) != repr(after.values)
        for before, after in _successive(rows)
        if before.step == after.step and before.values.keys() == after.values.keys()
    ]
    irregular = len(_restarts(rows)) + (len(repeats) if any(repeats) else 0)
    # A resumed training goes back too, but seldom, and then counts its episodes again.
    numbers = {row.values["episode"] for row in rows if "episode" in row.values}
    if irregular > (0 if len(numbers) == len(rows) else max(1, len(rows) * _MAX_IRREGULAR)):
        raise InputError(
            f"{path} looks like a table of episodes and not a training log: its steps repeat or "
            "are out of order. To import it as a log, name a column that numbers the rows 'step'. "
            "To import episodes, write JSON Lines with a task and a total_reward on each line"
        )


def _successive(rows: Iterable[LogEntry]) -> Iterator[tuple[LogEntry, LogEntry]]:
    """Pair each row with the last one that shares a metric, as a log may be sorted by metric."""
    latest: dict[str, tuple[int, LogEntry]] = {}
    for index, row in enumerate(rows):
        if earlier := [latest[name] for name in row.values if name in latest]:
            yield max(earlier, key=itemgetter(0))[1], row
        latest |= dict.fromkeys(row.values, (index, row))


def _restarts(rows: Iterable[LogEntry]) -> list[int]:
    """The steps that the log goes back to. One that is newest first has none."""
    moves = [(before.step, after.step) for before, after in _successive(rows)]
    restarts = [after for before, after in moves if after < before]
    is_newest_first = len(restarts) > 1 and not any(after > before for before, after in moves)
    return [] if is_newest_first else restarts


def metrics_of(
    run: Run, rows: Sequence[LogEntry], source: Source, path: Path, prefix: str = ""
) -> list[Metric]:
    """Consecutive rows of one step are merged. A step that is logged again is replaced."""
    by_step: dict[int, dict[str, float]] = {}
    replaced = set()
    last = None
    for step, values in rows:
        earlier = by_step.setdefault(step, {})
        if step != last and not earlier.keys().isdisjoint(values):
            earlier.clear()
            replaced.add(step)
        elif any(repr(earlier.get(name, value)) != repr(value) for name, value in values.items()):
            replaced.add(step)
        earlier |= values
        last = step
    if (restarts := _restarts(rows)) or replaced:
        kept = sum(step > rows[-1].step for step in by_step) if restarts else 0
        run.provenance[RESTARTED_AT] = restart = (restarts or sorted(replaced))[0]
        note = f". The earlier attempt's {plural(kept, 'step')} beyond them stay in the run"
        source.warn(
            f"{path} starts over at step {restart}, as if training was "
            f"resumed: the later rows replace the earlier ones at {plural(len(replaced), 'step')}"
            + (note if kept else "")
        )
    return [
        Metric(prefix + name, value, step)
        for step, values in sorted(by_step.items())
        for name, value in (values if prefix else with_standard_names(values)).items()
    ]


def read_csv(source: Source) -> RunsAndEpisodes:
    table = find_table(source.path)
    header = RunHeader(Run(label=source.name, kind=TRAINING))
    if table:
        header.metrics = csv_metrics(table, source, header.run)
    names = dict.fromkeys(metric.name for metric in header.metrics)
    likely = [name for name in names if name == "value" or name.endswith(REWARD)]
    if likely and REWARD not in names:
        source.warn(
            f"{source.path} has no column named '{REWARD}', so 'rollbook diagnose' cannot check "
            f"the reward: if it is {' or '.join(likely[:3])}, rename that column and import again"
        )
    if header.metrics:
        yield header


def csv_metrics(table: Table, source: Source, run: Run, prefix: str = "") -> list[Metric]:
    """The numbers as metrics. A column of text that never changes becomes a parameter."""
    texts, marks = _classify_columns(table)
    name_column = next((name for name in _NAME_COLUMNS if name in texts), None)
    is_long = "value" in table.columns and name_column is not None  # a row for each metric

    def row(cells: dict[str, str]) -> LogEntry:
        values = {
            name: tables.read_numeral(cell, marks, name)
            for name, cell in cells.items()
            if name not in texts and not tables.is_missing(cell)
        }
        step = integer(values.pop(STEP, None), "the step")
        if step is None:
            raise ValueError("it has no step")
        if is_long:
            name = cells[str(name_column)].strip().removeprefix("train/")
            values = {name: values["value"]} if "value" in values else {}
        return LogEntry(step, values)

    rows = list(source.convert(table.rows(), row))
    _refuse_episode_rows(rows, table.path)
    metrics = metrics_of(run, rows, source, table.path, prefix)
    run.params |= {prefix + name: min(seen) for name, seen in texts.items() if len(seen) == 1}
    varying = [name for name, seen in texts.items() if len(seen) > 1]
    if lost := [name for name in varying if not (is_long and name == name_column)]:
        source.warn(f"{table.path} has text columns, which are not imported: {', '.join(lost)}")
    return metrics


def _classify_columns(table: Table) -> tuple[dict[str, set[str]], set[str]]:
    """The columns that are mostly text, with up to two values of each, and the decimal marks."""
    texts: dict[str, set[str]] = {}
    balance = dict.fromkeys(table.columns, 0)  # numbers minus texts
    marks: set[str] = set()
    for cells in _valid_rows(table):
        for name, cell in cells.items():
            if tables.is_numeral(cell):
                balance[name] += 1
                marks |= tables.decimal_marks([cell])
            elif not tables.is_missing(cell):
                balance[name] -= 1
                if len(seen := texts.setdefault(name, set())) < 2:
                    seen.add(cell.strip())
    texts.pop(STEP, None)
    return {name: seen for name, seen in texts.items() if balance[name] < 0}, marks


def _valid_rows(table: Table) -> Iterator[dict[str, str]]:
    try:
        yield from (cells for _, cells in table.rows() if isinstance(cells, dict))
    except DamagedError:  # the second pass reports it
        return
