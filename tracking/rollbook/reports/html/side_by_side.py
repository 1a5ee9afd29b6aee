"""The same task's episodes from two runs, lined up."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest

from rollbook.analysis.comparison.breakdown import TaskDifference
from rollbook.analysis.comparison.candidates import Candidate
from rollbook.analysis.sampling import task_order
from rollbook.records.episode import Episode
from rollbook.reports.html.page import MAX_MOMENTS, read_shown
from rollbook.reports.timeline import Call, Move, timeline
from rollbook.store.database import Store

RULE = "those that gained most, those that lost most, and others picked by their names alone"
_EPISODES_LOOKED_AT = 8

Moment = tuple[Call | None, Move | None]


@dataclass(frozen=True)
class Pair:
    candidate: Candidate
    task: TaskDifference
    ids: tuple[int, int]
    episodes: tuple[Episode, Episode]

    @property
    def parting(self) -> int | None:
        """The first step at which the actions differ, or that only one episode has."""
        actions = ([repr(step.action) for step in episode.steps] for episode in self.episodes)
        differing = (index for index, (a, b) in enumerate(zip_longest(*actions)) if a != b)
        return next(differing, None)

    @property
    def rows(self) -> Iterator[tuple[bool, Moment, Moment]]:
        """Whether they part here, and what each did."""
        parting = self.parting
        sides = (timeline(episode) for episode in self.episodes)
        for left, right in islice(zip_longest(*sides, fillvalue=(None, None)), MAX_MOMENTS):
            is_parting = any(move and move.index == parting for _, move in (left, right))
            parting = None if is_parting else parting
            yield is_parting, left, right


def choose_tasks(candidate: Candidate, size: int) -> list[TaskDifference]:
    """A sample, from the greatest gain to the greatest loss."""
    extremes = [*candidate.gained(size // 3), *candidate.lost(size // 3)]
    alike = sorted(candidate.tasks, key=lambda task: task_order(task.task))
    names = set(islice(dict.fromkeys(task.task for task in (*extremes, *alike[:size])), size))
    return [task for task in candidate.tasks if task.task in names]


def read_pair(store: Store, candidate: Candidate, task: TaskDifference) -> Pair:
    """Of the task's episodes, two with the same seed and sample if there are such; and of
    those, the two that differ in reward most like the task's means, and the same way."""
    sides = [
        read_shown(store, ids[:_EPISODES_LOOKED_AT])
        for ids in (task.baseline_episodes, task.candidate_episodes)
    ]
    typical = _mean_reward(sides[1]) - _mean_reward(sides[0])

    def oddness(pair: tuple[tuple[int, Episode], tuple[int, Episode]]) -> tuple[bool, bool, float]:
        (_, left), (_, right) = pair
        gap = (right.total_reward or 0) - (left.total_reward or 0)
        is_mixed = (left.seed, left.sample) != (right.seed, right.sample)
        return is_mixed, gap * typical <= 0, abs(gap - typical)

    left, right = min(((a, b) for a in sides[0] for b in sides[1]), key=oddness)
    return Pair(candidate, task, (left[0], right[0]), (left[1], right[1]))


def _mean_reward(episodes: Sequence[tuple[int, Episode]]) -> float:
    return sum(episode.total_reward or 0 for _, episode in episodes) / len(episodes)
