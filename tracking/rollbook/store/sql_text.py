"""Pieces of the queries that reports show, which both SQLite and PostgreSQL accept."""

from collections.abc import Iterable

from rollbook.records.run import EVAL_SPLIT
from rollbook.store.selection import Selection, quoted

TRAINED_ON = f"COALESCE(split, '') <> '{EVAL_SPLIT}'"


def of_runs(run_ids: Iterable[str]) -> str:
    return f"run_id IN ({', '.join(map(quoted, run_ids))})"


def of_tasks(tasks: Iterable[str]) -> str:
    return f"task IN ({', '.join(map(quoted, tasks)) or 'NULL'})"


def episodes_where(run_ids: Iterable[str], *conditions: str) -> str:
    listing, order, key = Selection(list(run_ids)).sql().rpartition(" ORDER BY ")
    return " AND ".join([listing, *conditions]) + order + key


def term_total(term: str) -> str:
    """The condition that a term was not zero at some point of an episode."""
    rows = f"SELECT episode_id FROM reward_terms WHERE term = {quoted(term)} AND value <> 0"
    return f"episode_id IN ({rows})"
