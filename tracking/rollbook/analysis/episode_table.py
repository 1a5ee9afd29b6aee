"""The episodes of one or more runs as one table, which the audit, the scan and the diagnosis read.

Episodes are compared within *cells*: their training group, their task, or else their environment.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from rollbook.analysis import pairs, task_ids
from rollbook.records.frame import (
    NO_PROMPT,
    Flags,
    Floats,
    Frame,
    Integers,
    Review,
    Texts,
    joined,
    numbered,
)
from rollbook.records.run import Run
from rollbook.text import plural

Axis = Literal["train_step", "checkpoint_step", "run"]
Within = Literal["group", "task"]
RunFrames = Sequence[tuple[Run, Frame]]

LARGEST = 1e100
"""Larger values count as infinite, so that their squares cannot overflow."""
_HELD_OUT_SPLITS = ("eval", "val", "test", "dev")
_ENOUGH_SHARING = 100
_ENOUGH_SUCCESS_PAIRS = 5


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


class Series(NamedTuple):
    """One policy's episodes in one split: a training, a checkpoint series or an evaluation."""

    title: str
    axis: Axis | None
    is_held_out: bool


@dataclass(frozen=True)
class EpisodeTable(Frame):
    """A frame that also says which episodes belong together."""

    run_ids: tuple[str, ...]
    run_codes: Integers
    """Positions in `run_ids`."""
    env_codes: Integers
    task_codes: Integers
    """A code for each problem, which tells apart different prompts under one task id."""
    group_codes: Integers
    """A code for each combination of run, training step, group and task."""
    has_group: Flags
    step: Floats
    """The checkpoint's step, or else the training step."""
    series: tuple[Series, ...]
    series_codes: Integers
    """Positions in `series`."""
    notes: tuple[str, ...]
    """Notes on the task ids that were split by prompt, and why."""

    def take(self, chosen: Flags | Integers) -> Self:
        taken: dict[str, Any] = {}
        for field in fields(self):
            if isinstance(value := getattr(self, field.name), np.ndarray):
                taken[field.name] = value[chosen]
            elif isinstance(value, dict):
                taken[field.name] = {key: column[chosen] for key, column in value.items()}
        return replace(self, **taken)

    def by_series(self) -> list[tuple[Series, Self]]:
        codes = np.unique(self.series_codes).tolist()
        return [(self.series[code], self.take(self.series_codes == code)) for code in codes]

    def between(self, first: int, last: int) -> Flags:
        return (self.step >= first) & (self.step <= last)

    @cached_property
    def within(self) -> Within | None:
        """The narrowest kind of cell that enough episodes share with another."""
        half = len(self.ids) / 2
        if np.sum(shares_cell(self.group_codes) & self.has_group) > half:
            return "group"
        return "task" if shares_cell(self.task_codes).sum() >= min(half, _ENOUGH_SHARING) else None

    @property
    def cells(self) -> Integers:
        if self.within is None:
            return self.env_codes
        return self.group_codes if self.within == "group" else self.task_codes

    @cached_property
    def ranking(self) -> tuple[str, Floats]:
        """The name and values of what ranks a cell's episodes. That is the trainer's advantage in
        the groups that all have one, since it need not follow from the reward, and otherwise the
        reward."""
        is_own = ~np.isin(self.group_codes, self.group_codes[np.isnan(self.advantage)])
        if self.within != "group" or not is_own.any():
            return "reward", self.reward
        return "advantage", np.where(is_own, self.advantage, self.reward)

    @cached_property
    def varying_outcomes(self) -> list[Outcome]:
        """The outcomes that vary within a cell. Success comes first, unless it rarely varies."""
        by_success = Outcome("success", self.success == 1, self.success == 0)
        differences = pairs.contrast(self.reward, by_success.better, by_success.worse, self.cells)
        by_score = [halves] if (halves := self._score_halves()).better.any() else []
        if differences is None:
            return by_score
        is_enough = differences.size >= _ENOUGH_SUCCESS_PAIRS
        return [by_success, *by_score] if is_enough else [*by_score, by_success]

    @property
    def outcome(self) -> Outcome | None:
        return next(iter(self.varying_outcomes), None)

    def worse_against_better(self, values: Floats) -> pairs.Contrast | None:
        if self.outcome is None:
            return None
        return pairs.contrast(values, self.outcome.worse, self.outcome.better, self.cells)

    def _score_halves(self) -> Outcome:
        known = ~np.isnan(self.score)
        below, equal = pairs.count_below(np.round(self.score, pairs.DECIMALS), self.cells, known)
        above = pairs.per_cell(self.cells, known)[self.cells] - below - equal
        return Outcome("score", known & (below > above), known & (below < above))


def episode_table(frames: RunFrames) -> EpisodeTable:
    runs = [run for run, _ in frames]
    frame = joined([frame for _, frame in frames])
    run_codes = np.repeat(np.arange(len(runs)), [len(frame.ids) for _, frame in frames])
    env_codes = _codes((run.env, run.env_version) for run in runs)[run_codes]
    checkpoint = np.array([run.checkpoint_step for run in runs], dtype=np.float64)[run_codes]
    step = np.where(np.isnan(checkpoint), frame.train_step, checkpoint)
    prompts, notes = _telling_prompts(frames)
    tasks = _codes(zip(env_codes.tolist(), frame.tasks, prompts.tolist(), strict=True))
    updates = np.nan_to_num(frame.train_step, nan=-1).tolist()
    series, series_codes = _series(runs, run_codes, frame.split, step)
    bounded: dict[str, Any] = {
        name: _bounded(getattr(frame, name))
        for name in ("reward", "advantage", "score", "step_gap")
    }
    bounded["terms"] = {name: _bounded(sums) for name, sums in frame.terms.items()}
    # Labels correct only their own run, so the table has those of the first, which is the parent.
    others = np.full(len(frame.ids) - len(frames[0][1].ids), np.nan)
    bounded["reviews"] = {
        name: Review(np.append(own.answers, others), np.append(own.labels, others))
        for name, own in frames[0][1].reviews.items()
    }
    return EpisodeTable(
        **vars(frame) | bounded,
        run_ids=tuple(run.run_id for run in runs),
        run_codes=run_codes,
        env_codes=env_codes,
        task_codes=tasks,
        group_codes=_codes(
            zip(run_codes.tolist(), updates, frame.group, tasks.tolist(), strict=True)
        ),
        has_group=np.array([name is not None for name in frame.group], dtype=np.bool_),
        step=step,
        series=series,
        series_codes=series_codes,
        notes=tuple(notes),
    )


def shares_cell(cells: Integers) -> Flags:
    return pairs.per_cell(cells)[cells] > 1


def _bounded(values: Floats) -> Floats:
    return np.where(np.abs(values) < LARGEST, values, np.nan)


def _codes(keys: Iterable[Hashable]) -> Integers:
    """Equal keys get equal numbers, in order of first appearance."""
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(key, len(seen)) for key in keys], dtype=np.int64)


def _telling_prompts(frames: RunFrames) -> tuple[Integers, list[str]]:
    """Each episode's prompt hash where its task id names several problems, and else `NO_PROMPT`."""
    differing: list[str] = []
    notes, hashes = [], []
    if len(frames) > 1:
        parts = (task_ids.task_prompts(frame) for _, frame in frames)
        every = task_ids.TaskPrompts(*map(np.concatenate, zip(*parts, strict=True)))
        codes = numbered(every.names)[1]
        earliest = every.take(np.unique(codes, return_index=True)[1][codes])
        differs = task_ids.hashes_differ(earliest.user, every.user)
        differs &= ~task_ids.seeds_differ(earliest.seeds, every.seeds)
        if differing := sorted(set(every.names[differs])):
            notes.append(
                f"The runs have different user prompts for {plural(len(differing), 'task id')} "
                f"(for example, episodes {earliest.episodes[differs][0]} and "
                f"{every.episodes[differs][0]}). Each prompt counts as a task of its own."
            )
    for run, frame in frames:
        names, codes = numbered(frame.tasks)
        found = task_ids.several_prompts(frame, codes)
        if found and found.is_mixed_up:
            notes.append(
                f"{run.name}: {found.describe()} Here, each prompt of an id counts as a task."
            )
            hashes.append(frame.prompt_hashes ^ frame.system_hashes)
        else:
            is_split = np.array(list(map(set(differing).__contains__, names)), dtype=np.bool_)
            hashes.append(np.where(is_split[codes], frame.prompt_hashes, NO_PROMPT))
    return np.concatenate(hashes), notes


def _series(
    runs: Sequence[Run], run_codes: Integers, splits: Texts, step: Floats
) -> tuple[tuple[Series, ...], Integers]:
    parents = [run.parent_run_id for run in runs]

    def policy(run: Run) -> Hashable:
        if run.checkpoint_step is None:
            return run.run_id
        # Checkpoints that each have a label of their own still form one series.
        parent = run.parent_run_id if parents.count(run.parent_run_id) > 1 else None
        return parent, run.env, run.env_version

    policies = _codes(map(policy, runs))[run_codes].tolist()
    codes = _codes(zip(policies, splits, np.isnan(step).tolist(), strict=True))
    series = []
    for code, first in enumerate(np.unique(codes, return_index=True)[1].tolist()):
        own, split = [runs[at] for at in np.unique(run_codes[codes == code])], splits[first]
        title = repr(", ".join(dict.fromkeys(run.label for run in own)))
        if split:
            title += f" (split {split!r})"
        if own[0].checkpoint_step is not None:
            series.append(Series(title, "checkpoint_step", is_held_out=True))
        else:
            is_held_out = (split or "").lower().startswith(_HELD_OUT_SPLITS)
            series.append(
                Series(title, None if np.isnan(step[first]) else "train_step", is_held_out)
            )
    return tuple(series), codes
