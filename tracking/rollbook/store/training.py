"""What only a training needs of the store."""

from collections import defaultdict
from typing import Any

from sqlalchemy import ColumnElement, Select, func, select, update

from rollbook.records.frame import NO_PROMPT
from rollbook.records.run import Run
from rollbook.store.database import Store
from rollbook.store.episodes import of_run
from rollbook.store.runs import list_runs
from rollbook.store.tables import details, episodes, metrics, runs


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
    """It stays under its training, but as a checkpoint no more."""
    ending = {"checkpoint_step": None, "status": "interrupted", "error": reason}
    with store.writing() as connection:
        for table in (episodes, metrics):
            connection.execute(
                update(table).where(table.c.run_id == run.run_id).values(superseded=True)
            )
        connection.execute(update(runs).where(runs.c.run_id == run.run_id).values(ending))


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
