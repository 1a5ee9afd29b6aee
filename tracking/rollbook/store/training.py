"""What only a training needs of the store."""

from typing import Any

from sqlalchemy import ColumnElement, Select, func, select, update

from rollbook.records.run import Run
from rollbook.store.database import Store
from rollbook.store.episodes import of_run
from rollbook.store.first_prompts import NO_PROMPT
from rollbook.store.runs import list_runs
from rollbook.store.tables import episodes, metrics, runs


def list_evaluations(store: Store, training: Run) -> list[Run]:
    """Oldest first, with those that were abandoned."""
    return list_runs(store, runs.c.parent_run_id == training.run_id)[::-1]


def abandon_after(store: Store, run_id: str, step: int) -> int | None:
    """Supersede all that a training did after `step`, and return how far it had come beyond it.

    Its later evaluations stay under it, but as checkpoints no more.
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


def count_trained_tasks(store: Store, training_id: str, evaluation_id: str, split: str) -> int:
    """How many of an evaluation's tasks the training has rollouts of, in that split.

    A task counts if it has the same id, or the same first prompt under another id.
    """
    in_training = of_run(training_id) & (episodes.c.split == split)
    trained = select(episodes.c.task).where(in_training).correlate(None)
    is_shared = episodes.c.task.in_(trained) | (
        episodes.c.prompt_hash.in_(_identifying_prompts(in_training))
        & episodes.c.prompt_hash.in_(_identifying_prompts(of_run(evaluation_id)))
    )
    query = select(func.count(episodes.c.task.distinct())).where(of_run(evaluation_id), is_shared)
    with store.reading() as connection:
        return connection.scalar(query) or 0


def _identifying_prompts(condition: ColumnElement[bool]) -> Select[Any]:
    """The first prompts that belong to one task each.

    Not those of an environment's seeds, which may hide what differs, nor those of rows that were
    named by all their content, such as an image.
    """
    is_text = episodes.c.seed.is_(None) & ~episodes.c.task.startswith("row-")
    return (
        select(episodes.c.prompt_hash)
        .where(condition, is_text, episodes.c.prompt_hash != NO_PROMPT)
        .group_by(episodes.c.prompt_hash)
        .having(func.count(episodes.c.task.distinct()) == 1)
        .correlate(None)
    )
