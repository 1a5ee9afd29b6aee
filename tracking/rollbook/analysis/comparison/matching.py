"""Making sure that paired tasks are the same problem, by their first prompts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from rollbook.analysis import task_ids
from rollbook.analysis.comparison.arms import Arm, PromptChange, PromptMatch, PromptPart
from rollbook.analysis.comparison.settings import (
    Obstacle,
    has_same_rows,
    source_changes,
    version_obstacle,
)
from rollbook.analysis.task_ids import TaskPrompts, hashes_differ
from rollbook.records.episode import FirstPrompt
from rollbook.records.frame import NO_PROMPT, Integers
from rollbook.records.prompts import REPLY_HEADING
from rollbook.records.run import IMPORTED, TRAINING, Run
from rollbook.text import one_line

UNPAIRED = "\0unpaired"
"""The suffix for the id of a task that differs from the baseline's task with that id."""
_CHANCE_FACTOR = 3
_READ_AT_ONCE = 250
_CHARACTERS_BEFORE, _CHARACTERS_SHOWN = 25, 80
_FLAT_ENDING = "\n\n" + REPLY_HEADING

ReadPrompts = Callable[[Sequence[int]], Mapping[int, FirstPrompt]]
"""Gives the first prompts of these episodes. Only a few are needed: hashes settle the rest."""


def match_tasks(read_prompts: ReadPrompts, baseline: Arm, candidate: Arm) -> Arm:
    """The candidate with its tasks under the baseline's ids, and what differs within the pairs."""
    obstacle = _own_obstacle(baseline) or _own_obstacle(candidate)
    ours, theirs = (task_ids.task_prompts(arm.frame) for arm in (baseline, candidate))
    same_id = task_ids.by_id(ours, theirs)
    is_different = hashes_differ(same_id[0].user, same_id[1].user)
    ids_conflict = bool(is_different.any())
    if moved := _moved(ours, theirs, ids_conflict):
        # Once some ids are known to be wrong, the others are trusted only if their prompts match.
        kept = same_id[1].names[~is_different] if ids_conflict else candidate.frame.tasks
        names = {name: name for name in set(kept.tolist()) - set(moved.values())} | moved
        tasks = [names.get(name, name + UNPAIRED) for name in candidate.frame.tasks.tolist()]
        frame = replace(candidate.frame, tasks=np.array(tasks, dtype=np.object_))
        candidate = replace(candidate, frame=frame)
        same_id = task_ids.by_id(ours, task_ids.task_prompts(frame))
    paired = set(baseline.numbered_tasks[0]).intersection(candidate.frame.tasks.tolist())
    is_paired = np.array([name in paired for name in same_id[0].names.tolist()], dtype=np.bool_)
    ours, theirs = (arm.take(is_paired) for arm in same_id)
    runs = baseline.run, candidate.run
    obstacle = (
        obstacle
        or version_obstacle(*runs)
        or (_other_problems(read_prompts, *runs, ours, theirs) if paired else _unrelated(*runs))
    )
    changes = tuple(_changes(read_prompts, ours, theirs))
    return replace(candidate, match=PromptMatch(len(paired), len(moved), changes, obstacle))


def _own_obstacle(arm: Arm) -> Obstacle | None:
    """What keeps a run from being compared with any other."""
    steps = arm.frame.train_step
    if arm.run.kind == TRAINING and len(np.unique(steps[~np.isnan(steps)])) > 1:
        return Obstacle(
            f"{arm.name} has no evaluated checkpoint, and its training rollouts come from a "
            "policy that kept changing",
            "Evaluate its weights, and compare that run.",
        )
    if (found := task_ids.several_prompts(arm.frame, arm.task_codes)) and found.is_mixed_up:
        return Obstacle(
            f"the task ids of {arm.name} do not follow its prompts", "Give each problem one id."
        )
    return None


def _other_problems(
    read_prompts: ReadPrompts, baseline: Run, candidate: Run, ours: TaskPrompts, theirs: TaskPrompts
) -> Obstacle | None:
    """An obstacle if paired task ids name different problems.

    A template only adds text, so prompts of which neither contains the other count as different
    problems, unless the dataset's rows or the seeds are the same.
    """
    if has_same_rows(baseline, candidate):
        return None
    differ = hashes_differ(ours.user, theirs.user)
    if not source_changes(baseline, candidate):
        differ &= ours.seeds != theirs.seeds  # also true where a seed is missing (NaN)
    for start in range(0, len(places := np.flatnonzero(differ)), _READ_AT_ONCE):
        chosen = places[start : start + _READ_AT_ONCE]
        pairs = np.column_stack([ours.episodes[chosen], theirs.episodes[chosen]])
        prompts = read_prompts(pairs.ravel().tolist())
        for task, (first, second) in zip(ours.names[chosen], pairs.tolist(), strict=True):
            old, new = prompts[first].user, prompts[second].user
            if old not in new and new not in old:
                example = one_line(task, 60)
                return Obstacle(f"their task ids name different problems, such as {example}")
    return None


def _unrelated(baseline: Run, candidate: Run) -> Obstacle | None:
    """Runs with no task in common can be compared only as two samples from one source."""
    if changes := source_changes(baseline, candidate):
        return Obstacle(f"they have no task in common, and {changes[0]}")
    if IMPORTED in (baseline.kind, candidate.kind) and not (baseline.env and candidate.env):
        return Obstacle("they have no task in common, and nothing says that they share a dataset")
    return None


def _moved(ours: TaskPrompts, theirs: TaskPrompts, ids_conflict: bool) -> dict[str, str]:
    """Map the candidate's task ids to the baseline's, where one prompt has two different ids."""
    # Match by the user prompt first, which survives a new system prompt, and then by both.
    for with_system in (False, True):
        (our_keys, our_places, our_repeats), (their_keys, their_places, their_repeats) = (
            _unique(arm, with_system) for arm in (ours, theirs)
        )
        _, first, second = np.intersect1d(our_keys, their_keys, True, return_indices=True)
        old, new = ours.take(our_places[first]), theirs.take(their_places[second])
        moved = old.names != new.names
        if not ids_conflict:  # another seed may hide another problem behind the same prompt
            moved &= ~task_ids.seeds_differ(old.seeds, new.seeds)
        # Prompts that can repeat by chance do so about as often within the runs as between them.
        beyond_chance = moved.sum() > _CHANCE_FACTOR * (our_repeats + their_repeats)
        is_complete = len(first) == min(len(ours.names), len(theirs.names)) > 1
        if beyond_chance and (ids_conflict or is_complete or moved.sum() >= _CHANCE_FACTOR):
            return dict(zip(new.names[moved].tolist(), old.names[moved].tolist(), strict=True))
    return {}


def _unique(prompts: TaskPrompts, with_system: bool) -> tuple[Integers, Integers, int]:
    """The prompt hashes that only one task has, those tasks' positions, and the duplicate count."""
    known = np.flatnonzero(prompts.user != NO_PROMPT)
    hashes = prompts.user ^ prompts.system if with_system else prompts.user
    keys, first, counts = np.unique(hashes[known], return_index=True, return_counts=True)
    return keys[counts == 1], known[first[counts == 1]], len(known) - len(keys)


def _changes(
    read_prompts: ReadPrompts, ours: TaskPrompts, theirs: TaskPrompts
) -> Iterator[PromptChange]:
    is_same = (ours.user == theirs.user) & (ours.system == theirs.system)
    parts: dict[PromptPart, Integers] = {
        "user": np.flatnonzero(hashes_differ(ours.user, theirs.user)),
        "system": np.flatnonzero(hashes_differ(ours.system, theirs.system)),
        # A chat template belongs to the run, so one pair with equal messages shows a change.
        "rendered": np.flatnonzero(is_same & (ours.user != NO_PROMPT) & (ours.system != NO_PROMPT)),
    }
    for part, places in parts.items():
        if not places.size:
            continue
        episodes = int(ours.episodes[places[0]]), int(theirs.episodes[places[0]])
        prompts = read_prompts(episodes)
        old, new = (getattr(prompts.get(episode), part, None) for episode in episodes)
        if old is None or new is None or old == new:
            continue
        # The flat form stands in for a template that only the model's server knows.
        if part != "rendered" or not (old.endswith(_FLAT_ENDING) or new.endswith(_FLAT_ENDING)):
            yield PromptChange(part, len(places), episodes, _excerpts(old, new))


def _excerpts(old: str, new: str) -> tuple[str, str]:
    """Both texts from just before their first difference."""
    differences = (at for at, (a, b) in enumerate(zip_longest(old, new)) if a != b)
    start = max(next(differences) - _CHARACTERS_BEFORE, 0)
    stop = start + _CHARACTERS_SHOWN

    def excerpt(text: str) -> str:
        return f"{'…' if start else ''}{text[start:stop]}{'…' if len(text) > stop else ''}"

    return excerpt(old), excerpt(new)
