"""What TRL and verl print while they train, as it is saved by `tee`, `nohup` or a scheduler.

Lines are matched by regular expressions, and nothing in them is evaluated.

verl prints each step's number. TRL prints none, and its metrics go to stdout while its progress bar
goes to stderr, so the two can be far apart in a file. But the bar is cleared and drawn again
whenever metrics are printed, which gives the steps at which they were logged.
"""

import re
from bisect import bisect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from rollbook.files.text import MAX_LINE, DamagedError, open_text, read_lines
from rollbook.formats.logs import LogEntry, end_training, metrics_of
from rollbook.formats.source import RunHeader, RunsAndEpisodes, Source
from rollbook.formats.values import without
from rollbook.records.run import TRAINING, Run

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CURSOR_UP = "\x1b[A"  # follows a nested bar, such as an evaluation's
_PREFIX = r"(?:\(\S+ pid=[^)]*\) ?|\[[^\]]*\]:? ?)*+"  # Ray's, or a launcher's such as [rank0]:
# A number may be quoted, or wrapped as in np.float64(0.5) and tensor(0.5, device='cuda:0').
_NUMBER = r"'?(?:[\w.]++\()?([-+]?(?:\d++\.?+\d*+(?:e[-+]?\d++)?+|nan|inf))(?![\w./:]| ?[a-z])"
_ITEM = re.compile(rf"'([^']{{1,200}})': {_NUMBER}")
_TRL_START = re.compile(r"\{'(?:loss|train_runtime|eval_[^']*)': ")
_VERL_LINE = re.compile(r"(?<![\w/])step:(\d{1,18}) - (?=[^\s:]+/)")
_VERL_ITEM = re.compile(rf"([^\s:]+):{_NUMBER}")
_VERL_VALIDATION = re.compile(r"(Initial|Final) validation metrics: (\{.*\})?")
_BAR = re.compile(rf"{_PREFIX} *\d+%\|[^|]*\| *(\d{{1,18}})/(\d{{1,18}}) \[")
_CLEARED = re.compile(rf"{_PREFIX} {{10,}}$")
_PLANNED = re.compile(
    r"(?:Total (?:optimization |training )?steps(?: =|:) |Training Progress: [^/]{1,200}/)"
    r"(\d[\d,]{0,20})"
)
_EPOCH_ROUNDING, _MARKS_TRIED = 0.011, 12


@dataclass
class _Bar:
    """One training's progress bar."""

    total: int
    position: int = 0
    logged_at: list[int] = field(default_factory=list)


@dataclass
class _Console:
    """The lines of a file that matter, in their order. verl's are numbered, and TRL's are not."""

    numbered: list[LogEntry] = field(default_factory=list)
    unnumbered: list[dict[str, float]] = field(default_factory=list)
    bars: list[_Bar] = field(default_factory=list)
    planned: list[int] = field(default_factory=list)
    validations: dict[str, dict[str, float]] = field(default_factory=dict)
    """The metrics of verl's `Initial` and `Final` validations."""


def is_training_log(path: Path) -> bool:
    with suppress(DamagedError):
        return any(_verl_entry(line) or _trl_metrics(line) for _, line in _lines(path))
    return False


def read(source: Source) -> RunsAndEpisodes:
    console = _parse(source)
    is_verl = len(console.numbered) > len(console.unnumbered)  # a model's text can look like either
    trainings = _verl_trainings(console) if is_verl else _trl_trainings(console, source)
    for number, (entries, reached, planned) in enumerate(trainings, start=1):
        key = str(number) if len(trainings) > 1 else None
        run = Run(label=f"{source.name}-{key}" if key else source.name, kind=TRAINING)
        end_training(run, reached, planned)
        yield RunHeader(run, metrics=metrics_of(run, entries, source, source.path), key=key)


def _lines(path: Path) -> Iterator[tuple[bool, str]]:
    """Whether each line is a nested bar, and its text. Each redraw of a bar is a line."""
    with open_text(path) as file:
        for line in read_lines(path, file, MAX_LINE):
            yield _CURSOR_UP in line, _ESCAPE.sub("", line).rstrip("\n")


def _items(pattern: re.Pattern[str], text: str) -> dict[str, float]:
    return {name: float(value) for name, value in pattern.findall(text)}


def _verl_entry(line: str) -> LogEntry | None:
    if not (step := _VERL_LINE.search(line)):
        return None
    items = (_VERL_ITEM.match(item) for item in line[step.end() :].split(" - "))
    values = {item[1]: float(item[2]) for item in items if item}
    return LogEntry(int(step[1]), values) if values else None


def _trl_metrics(line: str) -> dict[str, float]:
    start = _TRL_START.search(line)
    values = _items(_ITEM, line[start.start() :]) if start else {}
    return values if "epoch" in values or "eval_runtime" in values else {}


def _parse(source: Source) -> _Console:
    console, is_cleared = _Console(), False
    try:
        for is_nested, line in _lines(source.path):
            if bar := not is_nested and _BAR.match(line):
                _note_bar(console.bars, int(bar[1]), int(bar[2]), is_cleared)
                is_cleared = False
            is_cleared = is_cleared or _CLEARED.match(line) is not None
            if entry := _verl_entry(line):
                console.numbered.append(entry)
            elif values := _trl_metrics(line):
                console.unnumbered.append(values)
            elif validation := _VERL_VALIDATION.search(line):
                console.validations[validation[1]] = _items(_ITEM, validation[2] or "")
            elif planned := _PLANNED.search(line):
                console.planned.append(int(planned[1].replace(",", "")))
    except DamagedError as error:
        source.damaged(error)
    return console


def _note_bar(bars: list[_Bar], position: int, total: int, is_redrawn: bool) -> None:
    bar = next((bar for bar in reversed(bars[-10:]) if bar.total == total), None)
    if bar is None or position < bar.position:
        bars.append(bar := _Bar(total))
    bar.position = position
    if is_redrawn and position and position not in bar.logged_at[-1:]:
        bar.logged_at.append(position)


_Training = tuple[list[LogEntry], int, int | None]
"""A training's entries, the step that it reached, and its planned last step."""


def _verl_trainings(console: _Console) -> list[_Training]:
    """A log that goes back to its first step is another training, and not a resumed one."""
    trainings: list[list[LogEntry]] = []
    for entry in console.numbered:
        if not trainings or entry.step <= 1 < trainings[-1][-1].step:
            trainings.append([])
        trainings[-1].append(entry)
    entries = trainings[-1]
    last, names = entries[-1].step, {name for entry in entries for name in entry.values}
    for step, which in ((entries[0].step, "Initial"), (last, "Final")):
        # Early versions print these two nowhere else.
        if (values := console.validations.get(which)) and names.isdisjoint(values):
            next(entry for entry in entries if entry.step == step).values.update(values)
    plans = list(dict.fromkeys(console.planned))
    found: list[_Training] = []
    for own in trainings:
        planned = plans[-1] if plans and (own is entries or len(plans) == 1) else None
        is_from_zero = any(one.step == 0 and "critic/score/mean" in one.values for one in own)
        has_ended = own is entries and "Final" in console.validations
        reached = planned if planned and has_ended else own[-1].step + is_from_zero
        found.append((own, reached, planned))
    return found


def _trl_trainings(console: _Console, source: Source) -> list[_Training]:
    attempts = _attempts(console.unnumbered)
    bars = _training_bars(console.bars, len(attempts))
    trainings: list[_Training] = []
    for index, logged in enumerate(attempts):
        bar = bars[index] if len(bars) == len(attempts) else None
        if not bar and len(console.planned) == len(attempts):
            planned = console.planned[index]
            bar = _Bar(planned, planned if "train_runtime" in logged[-1] else 0)
        steps = bar and _logged_steps(bar, logged)
        if not (bar and steps):
            source.warn(
                f"{source.path} has no progress bar that says at which steps it logged, so its "
                "entries are numbered from 1. The trainer_state.json of a checkpoint has the steps"
            )
            numbers = list(range(1, sum("loss" in values for values in logged) + 1))
            trainings.append((_numbered(logged, numbers, _Bar(0)), 0, None))
            continue
        entries = _numbered(logged, steps, bar)
        is_resumed = len(steps) > 1 and steps[0] > steps[-1] - steps[-2]
        if is_resumed and trainings and trainings[-1][2] == bar.total:
            entries = trainings.pop()[0] + entries
        trainings.append((entries, max(bar.position, steps[-1]), bar.total))
    return trainings


def _attempts(logged: list[dict[str, float]]) -> list[list[dict[str, float]]]:
    """Split the entries where a training starts: after one has ended, or where the epoch falls."""
    attempts: list[list[dict[str, float]]] = [[]]
    epoch, has_ended = 0.0, False
    for values in logged:
        if "loss" in values:
            if has_ended or values["epoch"] < epoch:
                attempts.append([])
            epoch, has_ended = values["epoch"], False
        has_ended = has_ended or "train_runtime" in values
        attempts[-1].append(values)
    return attempts


def _training_bars(bars: list[_Bar], count: int) -> list[_Bar]:
    """The bars during which metrics were printed. One that goes on from another joins it."""
    found: list[_Bar] = []
    for bar in (bar for bar in bars if bar.logged_at):
        if found and found[-1].total == bar.total and found[-1].logged_at[-1] < bar.logged_at[0]:
            found[-1] = _Bar(bar.total, bar.position, found[-1].logged_at + bar.logged_at)
        else:
            found.append(bar)
    # A terminal's text has only the last state of each bar.
    return found or (bars if len(bars) == count else [])


def _logged_steps(bar: _Bar, logged: list[dict[str, float]]) -> list[int] | None:
    """The step of each training entry, or None if the bar does not settle it.

    The trainer logs at every multiple of `logging_steps`, and perhaps at the first step.
    """
    epochs = [values["epoch"] for values in logged if "loss" in values]
    if not epochs:
        return None
    count, marks = len(epochs), set(bar.logged_at)
    # Only a training that was killed can have lost its last entries, with stdout's buffer.
    is_complete = not marks or any("train_runtime" in values for values in logged)
    if marks:
        start, early = bar.logged_at[0], [0, *bar.logged_at[:_MARKS_TRIED]]
        intervals = {after - before for before, after in combinations(early, 2)}
    else:
        start, longest = 1, bar.position // max(count - 1, 1)
        intervals = set(range(1, longest + 1)[-_MARKS_TRIED:])
    fitting = []
    for interval in intervals:
        for first in {start + -start % interval, *([1] if start == 1 else [])}:
            steps = [first, *(interval * (first // interval + n) for n in range(1, count))]
            if is_complete:
                fits = bar.position - interval < steps[-1] <= bar.position
            else:  # any other redraw must be an evaluation's
                fits = sum(mark <= steps[-1] for mark in marks) <= len(logged)
            if fits and (not marks or marks.issuperset(steps)) and _are_proportional(epochs, steps):
                fitting.append(steps)
    return max(fitting) if len(fitting) == 1 or (fitting and marks) else None


def _are_proportional(epochs: list[float], steps: list[int]) -> bool:
    """An epoch grows with its step, which shows a wrong interval or entries that are missing."""
    tolerance, per_step = _EPOCH_ROUNDING + abs(epochs[-1]) / 1000, epochs[-1] / steps[-1]
    return all(abs(e - per_step * step) <= tolerance for e, step in zip(epochs, steps, strict=True))


def _numbered(logged: list[dict[str, float]], steps: list[int], bar: _Bar) -> list[LogEntry]:
    """Give the training entries their steps, and place the evaluations and the summary by them."""
    entries, step, epoch, done = [], 0, 0.0, 0
    last_epoch = next((values["epoch"] for values in reversed(logged) if "loss" in values), 0.0)
    for values in logged:
        if "loss" in values:
            step, done = steps[done], done + 1
        elif "train_runtime" in values:
            step = max(step, bar.position)
        elif last_epoch and values.get("epoch", 0) > epoch:  # it is between two logged steps
            end = steps[done] if done < len(steps) else bar.position + 1
            between = bar.logged_at[bisect(bar.logged_at, step) : bisect(bar.logged_at, end - 1)]
            estimate = values["epoch"] / last_epoch * steps[-1]
            step = min(between, key=lambda mark: abs(mark - estimate), default=step)
        epoch = values.get("epoch", epoch)
        entries.append(LogEntry(step, values if "loss" in values else without(values, ["epoch"])))
    return entries
