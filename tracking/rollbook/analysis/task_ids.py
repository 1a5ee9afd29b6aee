"""Checking task ids against the hashes of their episodes' first prompts.

A prompt need not identify a task. It may be the same for every task, with the problem hidden in the
seed, or vary between the samples of one.
"""

from typing import Any, NamedTuple

import numpy as np

from rollbook.records.frame import NO_PROMPT, Flags, Floats, Frame, Integers, Texts, numbered
from rollbook.text import plural

_MOST_VARYING = 0.1
"""If more of a run's tasks than this vary, the others' samples may agree only by chance."""
_FEWEST_PROMPTS_PER_TASK = 0.75
"""With fewer prompts per task than this, they are a shared pool, such as greetings."""


class SeveralPrompts(NamedTuple):
    """The task ids of a run that have more than one first prompt."""

    tasks: int
    episodes: tuple[int, int]
    """An example: two episodes of one task with different prompts."""
    is_mixed_up: bool
    """The same prompts also occur under other ids, so the ids do not follow the problems."""

    def describe(self) -> str:
        found = (
            f"{plural(self.tasks, 'task id')} {'has' if self.tasks == 1 else 'have'} several "
            f"first prompts (for example, episodes {self.episodes[0]} and {self.episodes[1]})"
        )
        if not self.is_mixed_up:
            return f"{found}. Each still counts as one task."
        return (
            f"{found}, and those prompts also occur under other ids. So it gets no intervals, "
            "pass@k or verdict: give each problem one id."
        )


class TaskPrompts(NamedTuple):
    """One entry for each task that has a first prompt, in the order of their names."""

    names: Texts
    user: Integers
    """The hash that its episodes share, or `NO_PROMPT` if it varies between samples."""
    system: Integers
    seeds: Floats
    """NaN unless all its episodes have one seed."""
    episodes: Integers
    """The id of one of its episodes."""

    def take(self, positions: Integers | Flags) -> "TaskPrompts":
        frame: list[Any] = [column[positions] for column in self]
        return TaskPrompts(*frame)


def several_prompts(frame: Frame, tasks: Integers) -> SeveralPrompts | None:
    """Find task ids with several first prompts, unless the prompts only vary with the seed."""
    known = frame.prompt_hashes != NO_PROMPT
    ids, tasks, seeds = frame.ids[known], tasks[known], frame.seeds[known]
    problems = _combined(tasks, seeds)
    user, system = frame.prompt_hashes[known], frame.system_hashes[known]
    found = None
    for hashes in (user, user ^ system):
        first, varies = _first_and_varies(problems, hashes)
        if not varies.any():
            continue
        affected = varies[problems]
        prompts = np.unique(hashes, return_inverse=True)[1]
        is_shared = _first_and_varies(prompts, tasks)[1][np.unique(prompts[affected])]
        is_pool = prompts.max() + 1 < _FEWEST_PROMPTS_PER_TASK * len(np.unique(tasks))
        other = np.argmax(hashes != hashes[first][problems])
        example = int(ids[first[problems[other]]]), int(ids[other])
        count = len(np.unique(tasks[affected]))
        if is_shared.mean() >= 0.5 and not is_pool:
            return SeveralPrompts(count, example, is_mixed_up=True)
        if np.isnan(seeds[affected]).all():
            found = found or SeveralPrompts(count, example, is_mixed_up=False)
    return found


def task_prompts(frame: Frame) -> TaskPrompts:
    known = frame.prompt_hashes != NO_PROMPT
    names, tasks = numbered(frame.tasks[known])
    repeated = np.sum(np.bincount(tasks) > 1)

    def shared(hashes: Integers) -> Integers:
        first, varies = _first_and_varies(tasks, hashes[known])
        varies |= varies.sum() > _MOST_VARYING * repeated
        return np.where(varies, NO_PROMPT, hashes[known][first])

    first, has_other_seeds = _first_and_varies(tasks, frame.seeds[known])
    return TaskPrompts(
        names=names,
        user=shared(frame.prompt_hashes),
        system=shared(frame.system_hashes),
        seeds=np.where(has_other_seeds, np.nan, frame.seeds[known][first]),
        episodes=frame.ids[known][first],
    )


def by_id(ours: TaskPrompts, theirs: TaskPrompts) -> tuple[TaskPrompts, TaskPrompts]:
    """Both runs on the ids that both have, unless the two ran that task with different seeds."""
    places = {name: place for place, name in enumerate(theirs.names.tolist())}
    found = np.array([places.get(name, -1) for name in ours.names.tolist()], dtype=np.int64)
    ours, theirs = ours.take(found >= 0), theirs.take(found[found >= 0])
    alike = ~seeds_differ(ours.seeds, theirs.seeds)
    return ours.take(alike), theirs.take(alike)


def hashes_differ(ours: Integers, theirs: Integers) -> Flags:
    return np.asarray((ours != theirs) & (ours != NO_PROMPT) & (theirs != NO_PROMPT))


def seeds_differ(ours: Floats, theirs: Floats) -> Flags:
    return np.asarray((ours < theirs) | (ours > theirs))  # never where one is missing


def _combined(tasks: Integers, seeds: Floats) -> Integers:
    """Equal numbers, from 0, for the episodes with the same task and seed."""
    distinct, codes = np.unique(seeds, return_inverse=True)
    return np.unique(tasks * len(distinct) + codes, return_inverse=True)[1]


def _first_and_varies(groups: Integers, values: Integers | Floats) -> tuple[Integers, Flags]:
    """For groups numbered from 0: where each begins, and whether it has several values."""
    first = np.unique(groups, return_index=True)[1]
    return first, np.bincount(groups, values != values[first][groups], len(first)) > 0
