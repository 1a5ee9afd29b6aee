"""Queries for trainings: listing them, abandoning steps after a resume, and held-out checks."""

from collections import defaultdict
from typing import Any

from sqlalchemy import ColumnElement, Select, and_, func, or_, select, tuple_, update

from rollbook.records.frame import NO_PROMPT
from rollbook.records.run import TRAIN_SPLIT, TRAINING, Run
from rollbook.store.database import Store
from rollbook.store.episodes import of_run
from rollbook.store.runs import list_runs
from rollbook.store.tables import details, episodes, metrics, runs


def list_trainings(store: Store) -> list[Run]:
    """The training runs, newest first."""
    return list_runs(store, runs.c.kind == TRAINING)


def list_evaluations(store: Store, training: Run) -> list[Run]:
    """A training's evaluations, oldest first, including abandoned ones."""
    return list_runs(store, runs.c.parent_run_id == training.run_id)[::-1]


def abandon_after(store: Store, run_id: str, step: int) -> int | None:
    """Supersede all that a training did after `step`, and return the last such step, if any.

    Its later evaluations stay under it, but no longer count as checkpoints.
    """
    later = (runs.c.parent_run_id == run_id, runs.c.checkpoint_step > step)
    evaluations = select(runs.c.run_id).where(*later)
    with store.writing() as connection:
        reached = []
        for table, at in ((episodes, episodes.c.train_step), (metrics, metrics.c.step)):
            own = (table.c.run_id == run_id) & (at > step) & ~table.c.superseded
            reached.append(connection.scalar(select(func.max(at)).where(own)))
            abandoned = own | table.c.run_id.in_(evaluations)
            connection.execute(update(table).where(abandoned).values(superseded=True))
        connection.execute(
            update(runs)
            .where(*later)
            .values(checkpoint_step=None, status="interrupted", error="abandoned by a resume")
        )
    return max((last for last in reached if last is not None), default=None)


def read_source_parts(store: Store, run_id: str, key: str) -> dict[tuple[str, str], list[int]]:
    """The ids of a run's episodes, by the pair of texts that their metadata has under `key`."""
    query = select(episodes.c.episode_id, details.c.metadata).join(details).where(of_run(run_id))
    found = defaultdict(list)
    with store.reading() as connection:
        for episode_id, metadata in connection.execute(query.execution_options(yield_per=1000)):
            match (metadata or {}).get(key):
                case [str(name), str(digest)]:
                    found[name, digest].append(episode_id)
    return found


def abandon_evaluation(store: Store, run: Run, reason: str) -> None:
    """Supersede an evaluation. It stays under its training, but no longer counts as a
    checkpoint."""
    ending = {"checkpoint_step": None, "status": "interrupted", "error": reason}
    with store.writing() as connection:
        for table in (episodes, metrics):
            connection.execute(
                update(table).where(table.c.run_id == run.run_id).values(superseded=True)
            )
        connection.execute(update(runs).where(runs.c.run_id == run.run_id).values(ending))


def count_trained_tasks(
    store: Store, training: Run, evaluation: Run, last_step: int | None = None
) -> int:
    """How many of an evaluation's tasks the training has trained on, up to `last_step`.

    A task counts if it has the same id, or the same first prompt under another id.
    """
    in_training = and_(of_run(training.run_id), episodes.c.split == TRAIN_SPLIT)
    if last_step is not None:
        in_training = and_(in_training, episodes.c.train_step <= last_step)
    key = [episodes.c.task]
    if training.params.get("id_column") == "id":  # each file may number its rows from 0
        key.append(episodes.c.prompt_hash)
    matches: list[ColumnElement[bool]] = [
        tuple_(*key).in_(select(*key).where(in_training).correlate(None))
    ]
    if not training.params.get("problem_columns"):  # such as an image, which the prompt lacks
        sides = (training, in_training), (evaluation, of_run(evaluation.run_id))
        prompts = (episodes.c.prompt_hash.in_(_identifying_prompts(*side)) for side in sides)
        matches.append(and_(*prompts))
    query = select(func.count(episodes.c.task.distinct()))
    with store.reading() as connection:
        return connection.scalar(query.where(of_run(evaluation.run_id), or_(*matches))) or 0


def _identifying_prompts(run: Run, condition: ColumnElement[bool]) -> Select[Any]:
    """The first prompts that belong to one task each."""
    if "dataset_hash" not in run.params:  # different seeds may share a prompt
        condition &= episodes.c.seed.is_(None)
    return (
        select(episodes.c.prompt_hash)
        .where(condition, episodes.c.prompt_hash != NO_PROMPT)
        .group_by(episodes.c.prompt_hash)
        .having(func.count(episodes.c.task.distinct()) == 1)
        .correlate(None)
    )
