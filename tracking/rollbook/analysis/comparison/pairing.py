"""Two runs' values, lined up on the tasks that their difference is taken over."""

from typing import Literal, NamedTuple

from rollbook.analysis.comparison import evidence
from rollbook.analysis.comparison.formulas import Evidence
from rollbook.analysis.comparison.sides import Side
from rollbook.analysis.comparison.tasks import TaskMeans, average, pair
from rollbook.analysis.estimates import finite
from rollbook.store.columns import Floats

Scope = Literal["across_tasks", "these_tasks", "unpaired"]


class Pairing(NamedTuple):
    baseline: TaskMeans
    """On the tasks in common or, if there is none, on all its own."""
    candidate: TaskMeans
    scope: Scope
    """Which evidence decides: `these_tasks` on a closed set with two or more samples of each."""
    is_closed: bool
    """Whether the tasks in common are all that the environment has."""

    @property
    def tasks(self) -> int:
        return 0 if self.scope == "unpaired" else len(self.baseline.names)

    @property
    def means(self) -> tuple[float | None, float | None]:
        """Each run's mean of its task means."""
        first, second = (
            finite(average(side.means)) if side.means.size else None
            for side in (self.baseline, self.candidate)
        )
        return first, second

    def weigh(self, is_flag: bool) -> Evidence:
        sides = self.baseline, self.candidate
        if self.scope == "unpaired":
            return evidence.unpaired(*sides, is_flag)
        closed = evidence.on_these_tasks(*sides, is_flag) if self.scope == "these_tasks" else None
        return closed or evidence.across_tasks(*sides, is_flag)


def line_up(baseline: Side, candidate: Side, ours: Floats, theirs: Floats) -> Pairing:
    """Pair `ours`, one value for each of the baseline's episodes, with the candidate's `theirs`."""
    everything = baseline.by_task(ours), candidate.by_task(theirs)
    first, second = pair(*everything)
    if not first.names.size:
        return Pairing(*everything, "unpaired", is_closed=False)
    # An imported run declares nothing, so one run's word is enough.
    declared = [t for side in (baseline, candidate) if (t := side.run.env_traits.closed_tasks)]
    is_closed = bool(declared) and all(set(tasks) == set(first.names) for tasks in declared)
    is_repeated = min(first.counts.min(), second.counts.min()) > 1
    return Pairing(
        first, second, "these_tasks" if is_closed and is_repeated else "across_tasks", is_closed
    )
