"""The data behind a training's tables, plots and report. Each part is read when first needed."""

from dataclasses import dataclass
from functools import cached_property

from rollbook.analysis import curves, progress
from rollbook.analysis.before_after import BeforeAfter, compare_ends
from rollbook.analysis.curves import ByStep, Row, Table
from rollbook.analysis.quantities import Outcomes, RunEpisodes, find_outcomes, read_run
from rollbook.records.run import Metric, Run
from rollbook.store import reader, runs
from rollbook.store.database import Store


@dataclass(frozen=True, eq=False)
class Training:
    """A training run, or a checkpoint series."""

    store: Store
    run: Run

    @cached_property
    def log(self) -> ByStep:
        """What the trainer logged at each update."""
        return curves.logged_updates(self._metrics)

    @cached_property
    def rollouts(self) -> RunEpisodes:
        return read_run(self.store, self.run)

    @cached_property
    def children(self) -> list[Run]:
        return runs.list_checkpoints(self.store, self.run)

    @cached_property
    def checkpoints(self) -> list[RunEpisodes]:
        """Those that finished: part of an evaluation would be mistaken for the whole."""
        finished = [child for child in self.children if child.status == "finished"]
        return [read_run(self.store, child) for child in finished]

    @cached_property
    def outcomes(self) -> Outcomes:
        return find_outcomes([self.rollouts, *self.checkpoints])

    @cached_property
    def components(self) -> Table:
        imported = curves.by_step(self._metrics, "reward_components/")
        return curves.rollout_table(self.rollouts, self.outcomes, self.log, imported)

    @cached_property
    def windows(self) -> list[tuple[list[Row], Row]]:
        return curves.windows(self.components, self.rollouts, self.outcomes)

    @cached_property
    def evaluations(self) -> Table:
        imported = curves.by_step(self._metrics, "checkpoint_evals/")
        return curves.checkpoint_table(self.checkpoints, self.rollouts, self.outcomes, imported)

    @cached_property
    def before_after(self) -> BeforeAfter | None:
        if len(self.checkpoints) < 2:
            return None
        return compare_ends(self.store, self.checkpoints[0], self.checkpoints[-1], self.outcomes)

    @property
    def held_out(self) -> bool | None:
        return progress.held_out(self.run, self.children)

    @cached_property
    def last_step(self) -> int:
        own = reader.read_last_step(self.store, self.run.run_id) or 0
        return max([own, *(child.checkpoint_step or 0 for child in self.children)])

    def fraction_done(self, step: int) -> float | None:
        if planned := progress.planned_steps(self.run):
            return step / planned
        # An imported training that stopped early has no planned steps, but may give its fraction.
        imported = self._imported_fractions.get(step, {}).get("")
        if imported is not None:
            return imported
        return step / self.last_step if self.last_step else None

    @cached_property
    def _imported_fractions(self) -> ByStep:
        return curves.by_step(self._metrics, "checkpoint_evals/fraction_done")

    @cached_property
    def _metrics(self) -> list[Metric]:
        return runs.read_metrics(self.store, self.run.run_id)
