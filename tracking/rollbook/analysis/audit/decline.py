"""The check that success or score falls as a training goes on."""

from collections.abc import Iterator

import numpy as np

from rollbook.analysis.audit.pool import Pool, Series
from rollbook.analysis.audit.results import NO_STEPS, Flaw, Pass, Skip, Verdict, amount, no_measures
from rollbook.analysis.changes import Timeline
from rollbook.records.frame import Flags, Floats, Integers

_LEVEL = 0.001  # low enough for repeated audits


def outcome_falls(pool: Pool) -> Iterator[Verdict]:
    if not (timed := pool.timed_series):
        yield NO_STEPS
    for series in timed:
        first = next(iter(pool.measures(series.members).items()), None)
        yield _of_series(pool, series, *first) if first else no_measures(series.title)


def _of_series(pool: Pool, series: Series, name: str, values: Floats) -> Verdict:
    members = series.members[~np.isnan(values[series.members])]
    # A fall often follows real learning, which over the whole run would make up for it.
    time, sizes = pool.time[members], (1, 2, 4)
    tails = [members[time >= time[len(time) - max(len(time) // size, 1)]] for size in sizes]
    if not len(_timeline(pool, members).cuts):
        return Skip(f"Too few episodes in {series.title}.")
    for tail in tails:
        timeline, is_good = _timeline(pool, tail), _is_good(values[tail], name)
        if not len(timeline.cuts):
            continue
        change = timeline.change(is_good, _LEVEL / len(timeline.cuts))
        if change and change.shift < 0:
            onset = timeline.onset(is_good, change)
            early, late = tail[timeline.steps < onset], tail[timeline.steps >= onset]
            if (after := values[late].mean()) < (before := values[early].mean()):
                evidence = (
                    f"In {series.title}, mean {name} falls from {amount(before)} (steps "
                    f"{timeline.steps[0]}-{timeline.steps[len(early) - 1]}) to {amount(after)} "
                    f"(steps {onset}-{timeline.steps[-1]}), with its onset at step {onset}."
                )
                return Flaw(evidence, pool.flags(late) & (values < before), pool.time)
    return Pass(f"In {series.title}, {name} does not fall by 10 points or more, beyond chance.")


def _timeline(pool: Pool, members: Integers) -> Timeline:
    return Timeline(pool.time[members].astype(np.int64), pool.groups[members], pool.tasks[members])


def _is_good(values: Floats, name: str) -> Flags:
    """A score is split at its median, on whichever side of the ties gives more even halves."""
    if name == "success":
        return np.asarray(values == 1)
    splits = values > np.median(values), values >= np.median(values)
    return np.asarray(min(splits, key=lambda flags: abs(flags.mean() - 0.5)))
