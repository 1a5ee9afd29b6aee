"""Pieces of the queries that we hand to the user, which both SQLite and PostgreSQL accept."""

from collections.abc import Iterable

from rollbook.store.encoding import escape

EPISODE_COLUMNS = "episode_id, run_id, label, task, total_reward, success, score"


def quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def named(column: str, name: str) -> str:
    """The condition that a column holds this name."""
    if name.isprintable():
        return f"{column} = {quoted(name)}"
    # No shell or terminal would pass on a NUL or a control code, so wildcards stand in for them.
    pattern = "".join(
        "!" * (char in "!%_") + char if char.isprintable() else "_" * len(escape(char))
        for char in name
    )
    return f"{column} LIKE {quoted(pattern)} ESCAPE '!'"


def of_runs(run_ids: Iterable[str]) -> str:
    return f"run_id IN ({', '.join(map(quoted, run_ids))})"


def episodes_where(run_ids: Iterable[str], *conditions: str) -> str:
    where = " AND ".join([of_runs(run_ids), *conditions])
    return f"SELECT {EPISODE_COLUMNS} FROM episodes WHERE {where}"


def paid_by(term: str) -> str:
    """The condition that a term paid or charged an episode anything."""
    paid = f"SELECT episode_id FROM reward_terms WHERE {named('term', term)} AND value <> 0"
    return f"episode_id IN ({paid})"
