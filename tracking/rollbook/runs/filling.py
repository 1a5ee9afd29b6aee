"""Running the episodes that a run lacks, and storing each."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from tqdm import tqdm

from rollbook.records.episode import Episode
from rollbook.records.run import INFERRED_SUCCESS, SERVER_FAULT, SuccessRule
from rollbook.rollout.loop import why_unanswered
from rollbook.rollout.workers import Finished, Groups, Job
from rollbook.runs.success import SuccessInference, apply_rule
from rollbook.runs.writer import RunWriter
from rollbook.store.database import Store
from rollbook.store.episodes import supersede_episodes
from rollbook.store.reader import read_episodes, read_frame, read_ids
from rollbook.store.run_store import filled_positions, unscored_ids
from rollbook.store.selection import Selection
from rollbook.text import one_line, plural

if TYPE_CHECKING:
    from rollbook.runs.rollouts import Evaluation

FIRST_EPISODES = 20
"""A run stops if this many episodes at its start all fail, since the rest would fail too."""

log = logging.getLogger("rollbook")


def _overflows_before_any_reply(store: Store, run_id: str) -> list[int]:
    """The episodes whose first prompt overflowed the context. They can stop a run, so a resume runs
    them again: kept after the cause is fixed, they would count as failures."""
    columns = read_frame(store, Selection.of_run(run_id))
    chosen = Selection.of_ids(columns.ids[columns.overflowed & ~columns.errored].tolist())
    return [at for at, episode in read_episodes(store, chosen) if why_unanswered(episode)]


class Filling:
    def __init__(self, writer: RunWriter, evaluation: "Evaluation") -> None:
        self._writer, self._evaluation = writer, evaluation
        dataset = evaluation.source.dataset
        self._inference = SuccessInference(dataset.grader) if dataset else None
        self._first: dict[int, str | None] = {}
        """By position: why each of the first episodes failed, or None while it runs."""
        self._has_worked = False
        self._server_faults: dict[int, int] = {}
        """The ids of the episodes that ended in a server fault, by position."""
        self._replaced: dict[int, int] = {}
        """By position: the stored episodes that a new one would supersede."""
        self._groups: Groups | None = None
        self._first_id: int | None = None

    def run(self, retry_unscored: bool, had_failed: bool) -> None:
        writer, settings, stopping = (
            self._writer,
            self._evaluation.settings,
            self._evaluation.stopping,
        )
        store, run_id, size = writer.store, writer.run.run_id, settings.episode_count
        # Read while holding the lease, so that no other process can add episodes afterwards.
        filled = store.with_retry(lambda: filled_positions(store, run_id, size))
        if any(filled):
            unscored = unscored_ids(store, run_id)
            overflows = _overflows_before_any_reply(store, run_id) if had_failed else []
            self._has_worked = len({*unscored, *overflows}) < filled.count(1)
            if again := {*overflows, *(unscored if retry_unscored else ())}:
                supersede_episodes(store, sorted(again))
                filled = store.with_retry(lambda: filled_positions(store, run_id, size))
        if (done := filled.count(1)) == size:
            return
        self._groups = self._find_groups(n for n in range(size) if not filled[n])
        self._bar = tqdm(total=size, initial=done, unit="episode", disable=None, leave=False)
        try:
            self._run(stopping.jobs() if stopping else settings.jobs(filled))
            if stopping and stopping.must_go_on:
                self._run(stopping.jobs())
            if self._server_faults and not writer.failure:
                self._retry_server_faults()
        finally:
            self._bar.close()
        self._follow_stored_rule()

    def _run(self, jobs: Iterable[Job]) -> None:
        self._evaluation.run_jobs(self._until_failure(jobs), self._keep, self._groups)

    def _find_groups(self, positions: Iterable[int]) -> Groups | None:
        """The groups for a reward that scores a task's samples together, or None if there is none.

        A task's stored episodes are graded again, together with the new ones at `positions`.
        """
        grader, settings = self._evaluation.source.grader, self._evaluation.settings
        has_samples = len(set(settings.seeds)) < settings.episode_count
        if not (grader and grader.scorer.takes_groups and has_samples):
            return None
        to_run, store, run_id = set(positions), self._writer.store, self._writer.run.run_id
        missing = Counter(map(settings.seed_at, to_run))
        filled = filled_positions(store, run_id, settings.episode_count)
        in_order = (position for position, is_filled in enumerate(filled) if is_filled)
        others = {
            episode_id: position
            for position, episode_id in zip(
                in_order, read_ids(store, Selection.of_run(run_id)), strict=True
            )
            if position not in to_run and settings.seed_at(position) in missing
        }
        stored: defaultdict[int, list[Finished]] = defaultdict(list)
        for episode_id, episode in read_episodes(store, Selection.of_ids(list(others))):
            if episode.status != "error":
                position = others[episode_id]
                stored[settings.seed_at(position)].append((position, episode))
                self._replaced[position] = episode_id
        return Groups(grader, missing, stored)

    def _until_failure(self, jobs: Iterable[Job]) -> Iterator[Job]:
        for job in jobs:
            if self._writer.failure:
                return
            if len(self._first) < FIRST_EPISODES:
                self._first[job[0]] = None
            yield job

    def _keep(self, batch: list[Finished]) -> None:
        self._bar.update(sum(position not in self._replaced for position, _ in batch))
        ids = self._store(batch)
        for (position, episode), episode_id in zip(batch, ids, strict=True):
            if episode.turns and episode.turns[-1].finish_reason == SERVER_FAULT:
                self._server_faults[position] = episode_id
            if position in self._first and not self._has_worked:
                self._check_start(position, episode)
        if stopping := self._evaluation.stopping:
            stopping.observe(batch)

    def _store(self, batch: list[Finished]) -> list[int]:
        if old := [self._replaced.pop(at) for at, _ in batch if at in self._replaced]:
            supersede_episodes(self._writer.store, old)
        if self._inference:
            self._inference.mark(self._writer, [episode for _, episode in batch])
        ids = self._writer.add(batch)
        self._first_id = self._first_id or ids[0]
        return ids

    def _check_start(self, position: int, episode: Episode) -> None:
        reason = self._first[position] = why_unanswered(episode)
        self._has_worked = not reason
        reasons = list(self._first.values())
        if len(reasons) == FIRST_EPISODES and all(reasons):
            self._writer.failure = (
                f"the first {FIRST_EPISODES} episodes all failed, so the run was stopped. "
                f"The first: {one_line(str(reasons[0]), 300)}"
            )

    def _retry_server_faults(self) -> None:
        faults = self._server_faults
        log.info("Trying %s again, after a fault of the server.", plural(len(faults), "episode"))

        self._replaced |= faults
        jobs = (job for job in self._evaluation.settings.jobs() if job[0] in faults)
        self._evaluation.run_jobs(jobs, self._store, self._find_groups(faults))

    def _follow_stored_rule(self) -> None:
        """A resumed run's new episodes get the success rule of its old ones."""
        run, dataset = self._writer.run, self._evaluation.source.dataset
        rule = SuccessRule.parse(run.params.get("success"))
        is_applied = INFERRED_SUCCESS in run.provenance or (
            dataset and dataset.success_rule() == rule
        )
        if rule and self._first_id and not is_applied:
            self._writer.run = apply_rule(
                self._writer.store, run, rule, after_id=self._first_id - 1
            )
