"""A trainer's log, a row at a time, as metrics under TRL's current names."""

import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from tracking.importers.source import Source
from tracking.run import Metric
from tracking.wording import plural

# The last four are a preference trainer's, which never had a mean in their names.
_OLD_REWARD = re.compile(r"(eval_)?rewards/(?!(chosen|rejected|accuracies|margins)$)[^/]+")
_RENAMED = {
    "completion_length": "completions/mean_length",
    "eval_completion_length": "eval_completions/mean_length",
}


class Row(NamedTuple):
    step: int
    values: dict[str, float]


def current_name(name: str) -> str:
    return f"{name}/mean" if _OLD_REWARD.fullmatch(name) else _RENAMED.get(name, name)


def metrics_of(rows: Iterable[Row], source: Source, path: Path, prefix: str = "") -> list[Metric]:
    """Neighbouring rows of one step add to one another. A step that comes again is replaced."""
    by_step: dict[int, dict[str, float]] = {}
    steps: list[int] = []
    replaced = set()
    for step, values in rows:
        earlier = by_step.get(step, {})
        if steps[-1:] != [step]:
            steps.append(step)
            by_step[step] = {}
            if earlier:
                replaced.add(step)
        elif any(repr(earlier.get(name, value)) != repr(value) for name, value in values.items()):
            replaced.add(step)
        by_step[step] |= values
    restarts = [after for before, after in pairwise(steps) if after < before]
    is_newest_first = len(restarts) == len(steps) - 1 > 1
    if replaced or (restarts and not is_newest_first):
        kept = 0 if is_newest_first else sum(step > steps[-1] for step in by_step)
        source.warn(
            f"{path} starts over at step {(restarts or sorted(replaced))[0]}, as a resumed "
            f"training does: the later rows win, at {plural(len(replaced), 'step')}"
            + (f". The earlier attempt's {plural(kept, 'step')} beyond them stay" if kept else "")
        )
    return [
        Metric(prefix + current_name(name), value, step)
        for step in sorted(by_step)
        for name, value in by_step[step].items()
    ]
