"""The episodes of the audited runs as one set of arrays, which every check reads.

Episodes are compared within *cells*: their training group, their task, or failing both the pool.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from rollbook.analysis.audit import pairs
from rollbook.analysis.audit.results import Skip, Within
from rollbook.records.frame import Flags, Floats, Frame, Integers, joined
from rollbook.records.run import Run
from rollbook.text import plural

_LARGEST = 1e100  # anything beyond counts as infinite, since its square would be
_ENOUGH_SHARING = 100
_ENOUGH_SUCCESS_PAIRS = 5


class Source(NamedTuple):
    run: Run
    columns: Frame


class Outcome(NamedTuple):
    """Episodes sorted into the better and the worse of their cell."""

    name: Literal["success", "score"]
    better: Flags
    worse: Flags

    @property
    def adjectives(self) -> tuple[str, str]:
        """What to call the worse episodes and the better ones."""
        if self.name == "success":
            return "failed", "successful"
        return "lower-scoring", "higher-scoring"


@dataclass(frozen=True)
class Series:
    """One policy's episodes in one split: a training, a checkpoint series or an evaluation."""

    title: str
    split: str | None
    axis: Literal["train_step", "checkpoint_step"] | None
    members: Integers
    """Positions in the pool, oldest first."""


@dataclass(frozen=True)
class Pool:
    """One entry for each episode that has a reward. NaN means missing."""

    run_ids: tuple[str, ...]
    ids: Integers
    runs: Integers
    """Positions in `run_ids`."""
    tasks: Integers
    groups: Integers
    """The same for episodes that share a run, training step, group and task."""
    has_group: Flags
    time: Floats
    """The checkpoint's step, or else the training step."""
    series: tuple[Series, ...]
    reward: Floats
    advantage: Floats
    """The trainer's own."""
    success: Floats
    score: Floats
    unparsed_share: Floats
    """Of the turns that are known to have parsed or not."""
    terms: dict[str, Floats]
    positive_counts: dict[str, Floats]
    step_count: Floats
    steps_with_terms: Floats
    reward_without_terms: Floats
    """The sum of the steps' rewards if no step has terms, and 0 otherwise."""
    step_gap: Floats
    completions: Integers
    actions: Integers

    @cached_property
    def within(self) -> Within | None:
        """The narrowest kind of cell that enough episodes share with another."""
        half = len(self.ids) / 2
        if np.sum(_shares_cell(self.groups) & self.has_group) > half:
            return "group"
        return "task" if _shares_cell(self.tasks).sum() >= min(half, _ENOUGH_SHARING) else None

    @cached_property
    def cells(self) -> Integers:
        if self.within is None:
            return np.zeros_like(self.tasks)
        return self.groups if self.within == "group" else self.tasks

    @cached_property
    def ranking(self) -> tuple[str, Floats]:
        """What ranks the episodes of a cell, after its name. That is the trainer's own advantage
        in the groups that have it throughout, since it need not follow from the total reward."""
        is_own = ~np.isin(self.groups, self.groups[np.isnan(self.advantage)])
        if self.within != "group" or not is_own.any():
            return "reward", self.reward
        return "advantage", np.where(is_own, self.advantage, self.reward)

    @cached_property
    def outcomes(self) -> list[Outcome]:
        """Those that differ within a cell. Success is first, unless it rarely differs."""
        by_success = Outcome("success", self.success == 1, self.success == 0)
        differences = pairs.contrast(self.reward, by_success.better, by_success.worse, self.cells)
        by_score = [halves] if (halves := self._score_halves()).better.any() else []
        if differences is None:
            return by_score
        is_enough = differences.size >= _ENOUGH_SUCCESS_PAIRS
        return [by_success, *by_score] if is_enough else [*by_score, by_success]

    @property
    def outcome(self) -> Outcome | None:
        return next(iter(self.outcomes), None)

    @property
    def timed_series(self) -> list[Series]:
        """Those with at least two steps."""
        return [s for s in self.series if s.axis and np.ptp(self.time[s.members]) > 0]

    def measures(self, members: Integers) -> dict[str, Floats]:
        """Success and score, each if most of these episodes have it."""
        both = {"success": self.success, "score": self.score}
        return {name: v for name, v in both.items() if np.isnan(v[members]).mean() < 0.5}

    def against_better(self, values: Floats) -> pairs.Contrast | None:
        """The worse episodes' values against the better episodes'."""
        if self.outcome is None:
            return None
        return pairs.contrast(values, self.outcome.worse, self.outcome.better, self.cells)

    def scope(self, cell_count: int) -> str:
        return f"within {plural(cell_count, self.within)}" if self.within else "across tasks"

    def no_outcome(self) -> Skip:
        """Why better episodes cannot be compared with worse ones."""
        if np.isnan(self.success).all() and np.isnan(self.score).all():
            return Skip("Needs an outcome: record `success` or `score`.")
        episodes = f"episodes of one {self.within}" if self.within else "episodes"
        return Skip(
            f"Needs {episodes} that differ in success or score: raise --samples, "
            "or add a run of another policy."
        )

    def flags(self, places: Integers) -> Flags:
        chosen = np.zeros(len(self.ids), dtype=np.bool_)
        chosen[places] = True
        return chosen

    def last_quarter(self) -> "Pool | None":
        """The late steps of the trainings, for the checks that need no series."""
        trainings = [one.members for one in self.series if one.axis == "train_step"]
        ends = [own[self.time[own] > np.quantile(self.time[own], 0.75)] for own in trainings]
        if not (ends and (late := np.sort(np.concatenate(ends))).size):
            return None
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {name: v[late] for name, v in values.items() if isinstance(v, np.ndarray)}
        tables = {
            name: {key: column[late] for key, column in table.items()}
            for name, table in values.items()
            if isinstance(table, dict)
        }
        values |= arrays | tables | {"series": ()}
        return Pool(**values)

    def _score_halves(self) -> Outcome:
        known = ~np.isnan(self.score)
        below, equal = pairs.count_below(np.round(self.score, pairs.DECIMALS), self.cells, known)
        above = pairs.per_cell(self.cells, known)[self.cells] - below - equal
        return Outcome("score", known & (below > above), known & (below < above))


def pool_episodes(sources: Sequence[Source]) -> Pool:
    runs, parts = zip(*sources, strict=True)
    columns = joined(parts)
    kept = np.abs(columns.reward) < _LARGEST

    def bounded(values: Floats) -> Floats:
        return np.where(np.abs(values) < _LARGEST, values, np.nan)

    origin = np.repeat(np.arange(len(runs)), [len(part.ids) for part in parts])[kept]
    tasks, time = _codes(columns.tasks[kept]), np.concatenate(list(map(_time, sources)))[kept]
    group = columns.group[kept]
    group_keys = zip(origin.tolist(), map(str, time.tolist()), group, tasks.tolist(), strict=True)
    judged, parsed = columns.judged_turns[kept], columns.parsed_turns[kept]
    steps_with_terms = columns.steps_with_terms[kept]
    return Pool(
        run_ids=tuple(run.run_id for run in runs),
        ids=columns.ids[kept],
        runs=origin,
        tasks=tasks,
        groups=_codes(group_keys),
        has_group=np.array([name is not None for name in group], dtype=np.bool_),
        time=time,
        series=_series(runs, origin, columns.split[kept], time),
        reward=columns.reward[kept],
        advantage=bounded(columns.advantage[kept]),
        success=columns.success[kept],
        score=bounded(columns.score[kept]),
        unparsed_share=(judged - parsed) / np.where(judged > 0, judged, np.nan),
        terms={name: bounded(sums[kept]) for name, sums in columns.terms.items()},
        positive_counts={name: counts[kept] for name, counts in columns.positive_counts.items()},
        step_count=columns.step_count[kept],
        steps_with_terms=steps_with_terms,
        reward_without_terms=np.where(steps_with_terms, 0.0, columns.step_total[kept]),
        step_gap=bounded(columns.step_gap[kept]),
        completions=columns.completions[kept],
        actions=columns.actions[kept],
    )


def _codes(keys: Iterable[Hashable]) -> Integers:
    """Equal keys get equal numbers, in order of first appearance."""
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(key, len(seen)) for key in keys], dtype=np.int64)


def _shares_cell(cells: Integers) -> Flags:
    return pairs.per_cell(cells)[cells] > 1


def _time(source: Source) -> Floats:
    step, train_step = source.run.checkpoint_step, source.columns.train_step
    return train_step if step is None else np.full_like(train_step, step)


def _series(
    runs: Sequence[Run], origin: Integers, splits: Iterable[str | None], time: Floats
) -> tuple[Series, ...]:
    parents = [run.parent_run_id for run in runs]

    def series_key(run: Run) -> Hashable:
        if run.checkpoint_step is None:
            return run.run_id
        # Checkpoints that each have a label of their own still form one series.
        return ("checkpoints", run.parent_run_id if parents.count(run.parent_run_id) > 1 else None)

    keys = [series_key(run) for run in runs]
    places = defaultdict(list)
    timed = (~np.isnan(time)).tolist()
    for place, (index, split) in enumerate(zip(origin.tolist(), splits, strict=True)):
        places[keys[index], split, timed[place]].append(place)

    def build(split: str | None, has_time: bool, members: Integers) -> Series:
        own = [runs[index] for index in np.unique(origin[members])]
        is_checkpoint = own[0].checkpoint_step is not None
        labels = ", ".join(dict.fromkeys(run.label for run in own))
        return Series(
            title=repr(labels) + (f" (split {split!r})" if split else ""),
            split=split,
            axis="checkpoint_step" if is_checkpoint else "train_step" if has_time else None,
            members=members[np.argsort(time[members], kind="stable")],
        )

    return tuple(build(key[1], key[2], np.array(found)) for key, found in places.items())
