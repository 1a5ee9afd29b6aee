"""A run's figures as arrays, without the text: what statistics and charts are computed from."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import ColumnElement, Connection, Integer, case, cast, func, select

from tracking.store.database import Store
from tracking.store.episodes import PLAN_ORDER
from tracking.store.scope import Condition, counted, select_counted
from tracking.store.tables import episodes, outcomes, steps, terms, turns

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]
Texts = NDArray[np.object_]

_NON_FINITE = ("nan", "inf", "-inf")


@dataclass(frozen=True)
class EpisodeColumns:
    """One entry an episode, in the order of the run's plan.

    As in the views, a figure is missing (NaN here) if it is unknown, not finite, or belongs to
    an episode that errored.
    """

    ids: Integers
    tasks: Texts
    status: Texts
    reward: Floats
    success: Floats
    score: Floats
    step_count: Floats
    judged_turns: Floats
    """Turns that are known to have parsed or not."""
    parsed_turns: Floats
    outcomes: dict[str, Floats]
    flags: frozenset[str]
    """The outcomes that are true or false, held as 1 and 0."""
    terms: dict[str, Floats]
    """What each term paid over the whole episode: 0 where it never came up."""
    non_finite_count: int
    """How many rewards, scores, outcomes and terms were NaN or infinite."""

    @property
    def errored(self) -> Flags:
        return np.asarray(self.status == "error", dtype=np.bool_)

    def paid_by(self, term: str) -> Floats:
        """As in `terms`, also for a term that only other runs have."""
        if term in self.terms:
            return self.terms[term]
        has_terms = np.any([~np.isnan(paid) for paid in self.terms.values()], axis=0)
        return np.where(_unexplained(self.reward, self.errored, has_terms), np.nan, 0.0)


def read_columns(
    store: Store,
    run_id: str,
    train_steps: tuple[int, int] | None = None,
    *,
    with_terms: bool = True,
) -> EpisodeColumns:
    """The episodes that count for a run, or only those from one training step to another."""
    columns = episodes.c
    query = select(
        *(columns.episode_id, columns.task, columns.status, columns.total_reward),
        *(columns.success, columns.score, columns.step_count),
        *(columns.total_reward_kind, columns.score_kind),
    )
    chosen = counted(run_id)
    if train_steps:
        chosen &= columns.train_step.between(*train_steps)
    with store.reading() as connection:
        rows = connection.execute(query.where(chosen).order_by(*PLAN_ORDER)).all()
        ids, tasks, status, reward, success, score, step_count, *kinds = _transpose(rows, 9)
        index = {episode_id: position for position, episode_id in enumerate(ids)}
        # A few steps' rollouts lie together, so this spares a second search of the whole run.
        chosen &= columns.episode_id.between(min(ids, default=0), max(ids, default=0))
        judged, parsed = _parse_counts(connection, chosen, index)
        outcome_values, flags, odd_outcomes = _outcomes(connection, chosen, index)
        term_values, has_terms, odd_terms = _terms(connection, chosen & with_terms, index)

    errored = np.array([value == "error" for value in status], dtype=np.bool_)

    def figure(values: Sequence[Any]) -> Floats:
        return np.where(errored, np.nan, np.array(values, dtype=np.float64))

    unexplained = _unexplained(figure(reward), errored, has_terms)
    odd_totals = sum(kind in _NON_FINITE for column in kinds for kind in column)
    return EpisodeColumns(
        ids=np.array(ids, dtype=np.int64),
        tasks=np.array(tasks, dtype=np.object_),
        status=np.array(status, dtype=np.object_),
        reward=figure(reward),
        success=figure(success),
        score=figure(score),
        step_count=figure(step_count),
        judged_turns=np.where(errored, np.nan, judged),
        parsed_turns=np.where(errored, np.nan, parsed),
        outcomes=outcome_values,
        flags=flags,
        terms={name: np.where(unexplained, np.nan, paid) for name, paid in term_values.items()},
        non_finite_count=odd_totals + odd_outcomes + odd_terms,
    )


def joined(parts: Sequence[EpisodeColumns]) -> EpisodeColumns:
    """Several runs' episodes, one run after another."""

    def outcome(name: str) -> Floats:
        return np.concatenate([p.outcomes.get(name, np.full(len(p.ids), np.nan)) for p in parts])

    arrays = [name for name, value in vars(parts[0]).items() if isinstance(value, np.ndarray)]
    numbers = {name for part in parts for name in part.outcomes.keys() - part.flags}
    return EpisodeColumns(
        **{name: np.concatenate([getattr(part, name) for part in parts]) for name in arrays},
        outcomes={name: outcome(name) for name in sorted({n for p in parts for n in p.outcomes})},
        flags=frozenset(name for part in parts for name in part.flags) - numbers,
        terms={
            name: np.concatenate([part.paid_by(name) for part in parts])
            for name in sorted({name for part in parts for name in part.terms})
        },
        non_finite_count=sum(part.non_finite_count for part in parts),
    )


def _unexplained(reward: Floats, errored: Flags, has_terms: Flags) -> Flags:
    """A reward that came with no terms at all says nothing about any of them."""
    return np.asarray(errored | (np.logical_not(has_terms) & (reward != 0)))


def read_step_rewards(store: Store, run_id: str) -> dict[int, float]:
    """For each step: its reward, summed over the episodes."""
    query = select_counted(steps, counted(run_id), steps.c.step, func.sum(summable(steps.c.reward)))
    with store.reading() as connection:
        rows = connection.execute(query.group_by(steps.c.step))
        return {step: reward or 0.0 for step, reward in rows}


def read_step_terms(store: Store, run_id: str) -> dict[tuple[str, int | None], float]:
    """For each term and step: what it paid, summed over the episodes."""
    query = select_counted(
        terms, counted(run_id), terms.c.term, terms.c.step, func.sum(summable(terms.c.value))
    )
    with store.reading() as connection:
        rows = connection.execute(query.group_by(terms.c.term, terms.c.step))
        return {(term, step): paid for term, step, paid in rows if paid is not None}


def summable(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """Null where it is so large that PostgreSQL would answer a sum with an overflow error."""
    return case((func.abs(column) < 1e290, column))


def whole_sum(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """Null unless every part is known."""
    parts = summable(column)
    return case((func.count(parts) == func.count(), func.sum(parts)))


def _transpose(rows: Sequence[Sequence[Any]], width: int) -> list[Sequence[Any]]:
    return list(zip(*rows, strict=True)) if rows else [()] * width


def _parse_counts(connection: Connection, chosen: Condition, index: dict[int, int]) -> Floats:
    flag = cast(turns.c.parsed_ok, Integer)
    query = select_counted(turns, chosen, turns.c.episode_id, func.count(flag), func.sum(flag))
    counts = np.zeros((2, len(index)))
    for episode_id, judged, parsed in connection.execute(query.group_by(turns.c.episode_id)):
        counts[:, index[episode_id]] = judged, parsed or 0
    return counts


def _outcomes(
    connection: Connection, chosen: Condition, index: dict[int, int]
) -> tuple[dict[str, Floats], frozenset[str], int]:
    query = select_counted(
        outcomes, chosen, *outcomes.c["episode_id", "name", "value", "value_kind"]
    )
    values: dict[str, Floats] = defaultdict(lambda: np.full(len(index), np.nan))
    kinds: dict[str, set[str | None]] = defaultdict(set)
    non_finite = 0
    for episode_id, name, value, kind in connection.execute(query):
        non_finite += kind in _NON_FINITE
        if value is not None:
            values[name][index[episode_id]] = value
            kinds[name].add(kind)
    flags = frozenset(name for name, seen in kinds.items() if seen == {"flag"})
    return dict(sorted(values.items())), flags, non_finite


def _terms(
    connection: Connection, chosen: Condition, index: dict[int, int]
) -> tuple[dict[str, Floats], Flags, int]:
    query = select_counted(
        terms,
        chosen,
        *(terms.c.episode_id, terms.c.term),
        *(whole_sum(terms.c.value), func.count(terms.c.value_kind)),
    ).group_by(terms.c.episode_id, terms.c.term)
    values: dict[str, Floats] = defaultdict(lambda: np.zeros(len(index)))
    has_terms = np.zeros(len(index), dtype=np.bool_)
    non_finite = 0
    for episode_id, term, paid, odd in connection.execute(query):
        values[term][index[episode_id]] = np.nan if paid is None else paid
        has_terms[index[episode_id]] = True
        non_finite += odd
    return dict(sorted(values.items())), has_terms, non_finite
