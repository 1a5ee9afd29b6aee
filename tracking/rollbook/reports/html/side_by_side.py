"""The same task's episodes from two runs, side by side."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest

from rollbook.analysis.comparison.candidates import Candidate, TaskDifference
from rollbook.analysis.sampling import task_order
from rollbook.records.episode import Episode
from rollbook.reports.html.page import first_entries, read_shown
from rollbook.reports.timeline import Entry
from rollbook.results.comparison import typical_pair
from rollbook.store.database import Store
from rollbook.store.runs import run_of_episode


@dataclass(frozen=True)
class Pair:
    candidate: Candidate
    task: TaskDifference
    ids: tuple[int, int]
    episodes: tuple[Episode, Episode]
    run_ids: tuple[str, str]

    @property
    def first_difference(self) -> int | None:
        """The first step at which the actions differ, or that only one episode has."""
        actions = (
            [repr([step.action, step.action_label]) for step in episode.steps]
            for episode in self.episodes
        )
        differing = (index for index, (a, b) in enumerate(zip_longest(*actions)) if a != b)
        return next(differing, None)

    @property
    def rows(self) -> Iterator[tuple[bool, Entry, Entry]]:
        """Whether the episodes first differ here, and what each did."""
        step = self.first_difference
        for left, right in zip_longest(*map(first_entries, self.episodes), fillvalue=(None, None)):
            is_first = any(move and move.index == step for _, move in (left, right))
            step = None if is_first else step
            yield is_first, left, right

    def differs_in(self, term: str) -> bool:
        return len({episode.term_total(term) for episode in self.episodes}) > 1


def choose_tasks(candidate: Candidate, size: int) -> list[TaskDifference]:
    """The largest gains, the largest losses and a sample of the other tasks."""
    extremes = [*candidate.gained(size // 3), *candidate.lost(size // 3)]
    for one in candidate.slices:  # no slice may open an empty list
        extremes += [task for task in reversed(candidate.tasks) if task.task in one.tasks][:1]
    size = max(size, len(extremes))
    shuffled = sorted(candidate.tasks, key=lambda task: task_order(task.task))
    names = set(islice(dict.fromkeys(task.task for task in (*extremes, *shuffled[:size])), size))
    return [task for task in candidate.tasks if task.task in names]


def read_pair(store: Store, candidate: Candidate, task: TaskDifference) -> Pair:
    ids = typical_pair(store, candidate.run, candidate.measure, task)
    (_, left), (_, right) = read_shown(store, ids)
    first, second = (run_of_episode(store, one).run_id for one in ids)
    return Pair(candidate, task, ids, (left, right), (first, second))
