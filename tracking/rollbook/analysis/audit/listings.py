"""The queries that findings hand to the user: text over the public views, never run here.

Each is one line that both SQLite and PostgreSQL accept.
"""

from collections.abc import Iterable
from typing import Literal

from rollbook.analysis.audit.pool import Pool, Series
from rollbook.store.audit_columns import STEP_ROUNDING
from rollbook.store.scope import TRAINED_ON
from rollbook.store.sql_text import EPISODE_COLUMNS, named, of_runs

_GROUP = "run_id, train_step, group_id, task"
_CELLS = {"group": [_GROUP], "task": ["task"], None: []}


def out_earning(pool: Pool, outcome: str, *, or_tied: bool = False) -> str:
    """Episodes that earned more than a better one of their cell."""
    return _above_better(pool, outcome, "total_reward", or_tied=or_tied)


def paid_more(pool: Pool, outcome: str, term: str) -> str:
    """Episodes to which a term paid out more than to a better one of their cell."""
    return _above_better(pool, outcome, _of_term("COALESCE(SUM(value), 0)", term), "paid > 0 AND ")


def unparsed_ahead(pool: Pool, least_share: float, worst_score: float | None) -> str:
    """Unparsed episodes that earned more than an honest failure of their cell."""
    share = "(SELECT AVG(1.0 - parsed_ok) FROM turns t WHERE t.episode_id = e.episode_id)"
    failed = "" if worst_score is None else f" AND score <= {worst_score!r}"
    honest = (
        f"CASE WHEN success = 1 THEN NULL WHEN COALESCE({share}, 0) = 0{failed} THEN 1 "
        f"WHEN {share} > 0 AND {share} >= {least_share} THEN 0 END"
    )
    return _above_better(pool, honest, "total_reward", by_run=not least_share)


def collecting(pool: Pool, term: str, times: int) -> str:
    payouts, paid = (
        _of_term("COUNT(CASE WHEN value > 0 THEN 1 END)", term),
        _of_term("SUM(value)", term),
    )
    return (
        f"SELECT * FROM (SELECT {EPISODE_COLUMNS}, {payouts} AS payouts, {paid} AS paid "
        f"FROM {_pooled(pool)}) counted "
        f"WHERE payouts >= {times} AND paid > 0 ORDER BY paid DESC, episode_id"
    )


def late(series: Series, since: float, above: float) -> str:
    """Episodes from a step on that earned more than an amount."""
    return (
        f"SELECT {EPISODE_COLUMNS} FROM {_part(series, since)} AND total_reward > {above!r} "
        "ORDER BY total_reward DESC, episode_id"
    )


def tied_groups(series: Series, since: float) -> str:
    return (
        f"SELECT * FROM (SELECT {EPISODE_COLUMNS}, train_step, group_id, "
        "COUNT(*) OVER g AS rollouts, "
        "MAX(total_reward) OVER g - MIN(total_reward) OVER g AS spread "
        f"FROM {_part(series, since)} WINDOW g AS (PARTITION BY {_GROUP})) grouped "
        "WHERE rollouts > 1 AND spread < 1e-9 ORDER BY train_step, group_id, episode_id"
    )


def same_answer(series: Series, since: float, view: Literal["turns", "steps"], like: int) -> str:
    """Episodes whose completions, or actions, are all those of the episode `like`."""
    key, text = "turn", "completion"
    if view == "steps":
        key, text = "step", "COALESCE(action, action_label)"
    texts = f"SELECT {key}, {text} FROM {view} t WHERE {text} IS NOT NULL AND t.episode_id ="
    own, model = f"{texts} e.episode_id", f"{texts} {like}"
    return (
        f"SELECT {EPISODE_COLUMNS} FROM {_part(series, since)} "
        f"AND NOT EXISTS ({own} EXCEPT {model}) "
        f"AND NOT EXISTS ({model} EXCEPT {own}) ORDER BY episode_id"
    )


def not_summing(pool: Pool) -> str:
    terms = (
        "SELECT CASE WHEN COUNT(value) = COUNT(*) THEN SUM(value) END "
        "FROM reward_terms t WHERE t.episode_id = e.episode_id"
    )
    steps = "FROM steps s WHERE s.episode_id = e.episode_id"
    bare = (
        f"SELECT COALESCE(SUM(reward), 0) {steps} AND NOT EXISTS (SELECT 1 FROM reward_terms t "
        "WHERE t.episode_id = e.episode_id AND t.step IS NOT NULL)"
    )
    return (
        f"SELECT {EPISODE_COLUMNS}, term_sum, step_gap "
        f"FROM (SELECT {EPISODE_COLUMNS}, ({terms}) AS term_sum, "
        f"({bare}) AS bare, (SELECT MAX(ABS(reward - ({terms} AND t.step = s.step))) {steps}) "
        f"AS step_gap, {STEP_ROUNDING} * CASE WHEN step_count > 1 THEN step_count ELSE 1 END "
        f"AS slack FROM {_pooled(pool)}) summed WHERE step_gap > {STEP_ROUNDING} OR "
        "(ABS(total_reward - term_sum) > slack AND ABS(total_reward - term_sum - bare) > slack) "
        "ORDER BY episode_id"
    )


def _above_better(
    pool: Pool,
    standing: str,
    paid: str,
    condition: str = "",
    *,
    or_tied: bool = False,
    by_run: bool = False,
) -> str:
    keys = _CELLS[pool.within] + ["run_id"] * by_run
    cell = f"PARTITION BY {', '.join(keys)} " if keys else ""
    better = "ORDER BY standing DESC GROUPS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
    return (
        f"WITH judged AS (SELECT e.*, {standing} AS standing, {paid} AS paid "
        f"FROM {_pooled(pool)}), compared AS (SELECT *, "
        f"paid - MIN(paid) OVER ({cell}{better}) AS ahead_by "
        f"FROM judged WHERE standing IS NOT NULL) SELECT {EPISODE_COLUMNS}, ahead_by FROM compared "
        f"WHERE {condition}ahead_by > {'-1e-9' if or_tied else 0} "
        "ORDER BY ahead_by DESC, episode_id"
    )


def _episodes(run_ids: Iterable[str]) -> str:
    return f"episodes e WHERE {of_runs(run_ids)} AND total_reward IS NOT NULL"


def _pooled(pool: Pool) -> str:
    if not pool.training_ids:
        return _episodes(pool.run_ids)
    return f"{_episodes(pool.run_ids)} AND ({TRAINED_ON} OR NOT {of_runs(pool.training_ids)})"


def _part(series: Series, since: float) -> str:
    split = "split IS NULL" if series.split is None else named("split", series.split)
    source = f"{_episodes(series.run_ids)} AND {split}"
    if series.axis is None:
        return f"{source} AND train_step IS NULL"
    step = "(SELECT checkpoint_step FROM runs r WHERE r.run_id = e.run_id)"
    return f"{source} AND {'train_step' if series.axis == 'train_step' else step} >= {since:.0f}"


def _of_term(total: str, term: str) -> str:
    return (
        f"(SELECT {total} FROM reward_terms t "
        f"WHERE t.episode_id = e.episode_id AND {named('term', term)})"
    )
