"""Turning the rows of a training log into metrics, under TRL's current names."""

import re
from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from rollbook.errors import InputError
from rollbook.formats.shared.source import Source
from rollbook.records.run import Metric
from rollbook.text import plural

# The four exceptions are DPO's metrics, which have no "/mean" in any version.
_OLD_REWARD = re.compile(r"(eval_)?rewards/(?!(chosen|rejected|accuracies|margins)$)[^/]+")
_RENAMED = {
    "completion_length": "completions/mean_length",
    "eval_completion_length": "eval_completions/mean_length",
}
_MAX_IRREGULAR = 0.2


class Row(NamedTuple):
    step: int
    values: dict[str, float]


def _current_name(name: str) -> str:
    return f"{name}/mean" if _OLD_REWARD.fullmatch(name) else _RENAMED.get(name, name)


def refuse_episode_rows(rows: Sequence[Row], path: Path) -> None:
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


def _successive(rows: Iterable[Row]) -> Iterator[tuple[Row, Row]]:
    """Pair each row with the last one that shares a metric, as a log may be sorted by metric."""
    latest: dict[str, tuple[int, Row]] = {}
    for index, row in enumerate(rows):
        if earlier := [latest[name] for name in row.values if name in latest]:
            yield max(earlier, key=itemgetter(0))[1], row
        latest |= dict.fromkeys(row.values, (index, row))


def _restarts(rows: Iterable[Row]) -> list[int]:
    """The steps that the log goes back to. One that is newest first has none."""
    moves = [(before.step, after.step) for before, after in _successive(rows)]
    restarts = [after for before, after in moves if after < before]
    is_newest_first = len(restarts) > 1 and not any(after > before for before, after in moves)
    return [] if is_newest_first else restarts


def metrics_of(rows: Sequence[Row], source: Source, path: Path, prefix: str = "") -> list[Metric]:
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
        note = f". The earlier attempt's {plural(kept, 'step')} beyond them stay in the run"
        source.warn(
            f"{path} starts over at step {(restarts or sorted(replaced))[0]}, as if training was "
            f"resumed: the later rows replace the earlier ones at {plural(len(replaced), 'step')}"
            + (note if kept else "")
        )
    return [
        Metric(prefix + _current_name(name), value, step)
        for step in sorted(by_step)
        for name, value in by_step[step].items()
    ]
