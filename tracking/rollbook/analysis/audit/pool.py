"""The episodes of the audited runs as one set of arrays, and which may be compared with which."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollbook.analysis.audit import pairs
from rollbook.analysis.audit.results import Within
from rollbook.records.run import TRAINING, Run
from rollbook.store.audit_columns import AuditColumns
from rollbook.store.columns import EpisodeColumns, Flags, Floats, Integers

_LARGEST = 1e100  # anything beyond counts as infinite, since its square would be
_ENOUGH_IN_COMPANY = 100
_ENOUGH_SUCCESS_PAIRS = 5


class Source(NamedTuple):
    run: Run
    columns: EpisodeColumns
    extra: AuditColumns


class Outcome(NamedTuple):
    """Episodes sorted into the better and the worse of their cell."""

    name: Literal["success", "score"]
    better: Flags
    worse: Flags


@dataclass(frozen=True)
class Series:
    """One policy's episodes in one split: a training, a row of checkpoints or an evaluation."""

    name: str
    run_ids: tuple[str, ...]
    split: str | None
    axis: Literal["train_step", "checkpoint_step"] | None
    members: Integers
    """Places in the pool, oldest first."""


@dataclass(frozen=True)
class Pool:
    """One entry for each episode that has a reward. NaN means missing."""

    run_ids: tuple[str, ...]
    training_ids: tuple[str, ...]
    """Those of `run_ids` whose trainer's own evaluation is not in the pool."""
    ids: Integers
    runs: Integers
    """Places in `run_ids`."""
    tasks: Integers
    groups: Integers
    """The same for episodes that share a run, training step, group and task."""
    has_group: Flags
    time: Floats
    series: tuple[Series, ...]
    reward: Floats
    success: Floats
    score: Floats
    unparsed_share: Floats
    """Of the turns that are known to have parsed or not."""
    terms: dict[str, Floats]
    payouts: dict[str, Floats]
    step_count: Floats
    steps_with_terms: Floats
    bare_reward: Floats
    """What the steps paid, if none of them has terms; else 0."""
    step_gap: Floats
    completions: Integers
    actions: Integers

    @cached_property
    def within(self) -> Within | None:
        """The narrowest kind of cell in which enough episodes have company."""
        half = len(self.ids) / 2
        if np.sum(_in_company(self.groups) & self.has_group) > half:
            return "group"
        return "task" if _in_company(self.tasks).sum() >= min(half, _ENOUGH_IN_COMPANY) else None

    @cached_property
    def cells(self) -> Integers:
        if self.within is None:
            return np.zeros_like(self.tasks)
        return self.groups if self.within == "group" else self.tasks

    @cached_property
    def outcomes(self) -> list[Outcome]:
        """Those that differ within a cell. Success leads, unless it differs too seldom."""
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

    def against_better(self, values: Floats) -> pairs.Contrast | None:
        """What the worse episodes got, against what the better ones got."""
        if self.outcome is None:
            return None
        return pairs.contrast(values, self.outcome.worse, self.outcome.better, self.cells)

    def examples(self, clarity: Floats, among: Flags) -> tuple[int, ...]:
        return pairs.clearest(self.ids, clarity, among, self.tasks)

    def flags(self, places: Integers) -> Flags:
        chosen = np.zeros(len(self.ids), dtype=np.bool_)
        chosen[places] = True
        return chosen

    def _score_halves(self) -> Outcome:
        known = ~np.isnan(self.score)
        below, equal = pairs.count_below(np.round(self.score, pairs.DECIMALS), self.cells, known)
        above = pairs.per_cell(self.cells, known)[self.cells] - below - equal
        return Outcome("score", known & (below > above), known & (below < above))


def pool_episodes(sources: Sequence[Source]) -> Pool:
    sizes = [len(source.columns.ids) for source in sources]
    columns, extras = [s.columns for s in sources], [s.extra for s in sources]
    kept = np.concatenate([np.abs(part.reward) < _LARGEST for part in columns])

    def join(parts: Iterable[NDArray[Any]]) -> NDArray[Any]:
        return np.concatenate(list(parts))[kept]

    def figure(parts: Iterable[Floats]) -> Floats:
        values = join(parts)
        return np.where(np.abs(values) < _LARGEST, values, np.nan)

    origin = np.repeat(np.arange(len(sources)), sizes)[kept]
    tasks = _codes(join(part.tasks for part in columns))
    group = join(part.group for part in extras)
    time = join(map(_time, sources))
    judged = join(part.judged_turns for part in columns)
    unparsed = judged - join(part.parsed_turns for part in columns)
    names = sorted({name for part in columns for name in part.terms})
    return Pool(
        run_ids=tuple(source.run.run_id for source in sources),
        training_ids=tuple(s.run.run_id for s in sources if s.run.kind == TRAINING),
        ids=join(part.ids for part in columns),
        runs=origin,
        tasks=tasks,
        groups=_codes(
            zip(origin.tolist(), map(str, time.tolist()), group, tasks.tolist(), strict=True)
        ),
        has_group=np.array([name is not None for name in group], dtype=np.bool_),
        time=time,
        series=_series([s.run for s in sources], origin, join(p.split for p in extras), time),
        reward=join(part.reward for part in columns),
        success=join(part.success for part in columns),
        score=figure(part.score for part in columns),
        unparsed_share=unparsed / np.where(judged > 0, judged, np.nan),
        terms={name: figure(part.paid_by(name) for part in columns) for name in names},
        payouts={
            name: join(part.payouts.get(name, np.zeros(len(part.group))) for part in extras)
            for name in names
        },
        step_count=join(part.step_count for part in columns),
        steps_with_terms=join(part.steps_with_terms for part in extras),
        bare_reward=join(np.where(p.steps_with_terms > 0, 0.0, p.step_total) for p in extras),
        step_gap=figure(part.step_gap for part in extras),
        completions=join(part.completions for part in extras),
        actions=join(part.actions for part in extras),
    )


def _codes(keys: Iterable[Hashable]) -> Integers:
    """Equal keys get equal numbers, in order of first appearance."""
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(key, len(seen)) for key in keys], dtype=np.int64)


def _in_company(cells: Integers) -> Flags:
    return pairs.per_cell(cells)[cells] > 1


def _time(source: Source) -> Floats:
    step = source.run.checkpoint_step
    return source.extra.train_step if step is None else np.full(len(source.columns.ids), step * 1.0)


def _series(
    runs: Sequence[Run], origin: Integers, splits: Iterable[str | None], time: Floats
) -> tuple[Series, ...]:
    parents = [run.parent_run_id for run in runs]

    def line(run: Run) -> Hashable:
        if run.checkpoint_step is None:
            return run.run_id
        # Checkpoints that each have a label of their own still make one row.
        return ("row", run.parent_run_id if parents.count(run.parent_run_id) > 1 else None)

    lines = [line(run) for run in runs]
    places = defaultdict(list)
    timed = (~np.isnan(time)).tolist()
    for place, (index, split) in enumerate(zip(origin.tolist(), splits, strict=True)):
        places[lines[index], split, timed[place]].append(place)

    def build(split: str | None, has_time: bool, members: Integers) -> Series:
        own = [runs[index] for index in np.unique(origin[members])]
        is_row = own[0].checkpoint_step is not None
        return Series(
            name=", ".join(dict.fromkeys(run.label for run in own)),
            run_ids=tuple(run.run_id for run in own),
            split=split,
            axis="checkpoint_step" if is_row else "train_step" if has_time else None,
            members=members[np.argsort(time[members], kind="stable")],
        )

    return tuple(build(key[1], key[2], np.array(found)) for key, found in places.items())
