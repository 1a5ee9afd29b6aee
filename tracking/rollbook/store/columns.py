"""A run's figures as arrays, without the text: what statistics and charts are computed from."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sqlalchemy import Connection, Integer, cast, func, select

from rollbook.records.overflow import is_context_overflow
from rollbook.store.arrays import Flags, Floats, Integers, Places, Texts, decoded, fetch
from rollbook.store.database import Store
from rollbook.store.episodes import PLAN_ORDER
from rollbook.store.first_prompts import fill_hashes, stored_hashes
from rollbook.store.scope import Condition, counted, select_counted
from rollbook.store.tables import episodes, outcomes, steps, terms, turns
from rollbook.store.term_sums import TermSums, read_term_sums, summable

__all__ = [
    "EpisodeColumns",
    "Flags",
    "Floats",
    "Integers",
    "Texts",
    "joined",
    "read_run_columns",
    "read_step_rewards",
    "read_step_terms",
]

_NON_FINITE = ("nan", "inf", "-inf")


@dataclass(frozen=True)
class EpisodeColumns:
    """One entry an episode, in the order of the run's plan.

    As in the views, a figure is missing (NaN here) if it is unknown, not finite, or belongs to
    an episode that errored.
    """

    ids: Integers
    tasks: Texts
    seeds: Floats
    prompt_hashes: Integers
    """Of the first prompt without its system message, or `NO_PROMPT`."""
    system_hashes: Integers
    status: Texts
    overflowed: Flags
    """The errors that are context overflows."""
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


def read_run_columns(
    store: Store,
    run_id: str,
    train_steps: tuple[int, int] | None = None,
    *,
    with_terms: bool = True,
) -> EpisodeColumns:
    """The episodes that count for a run, or only those from one training step to another."""
    columns = episodes.c
    chosen = counted(run_id)
    if train_steps:
        chosen &= columns.train_step.between(*train_steps)
    with store.reading() as connection:
        query = select(
            columns.episode_id,
            *stored_hashes(connection),
            *columns["task", "status", "error", "total_reward_kind", "score_kind"],
            *columns["total_reward", "success", "score", "step_count", "seed"],
        )
        query = query.where(chosen).order_by(*PLAN_ORDER)
        kinds = (*[int] * 3, *[object] * 5, *[float] * 5)
        ids, prompt_hashes, system_hashes, *head, seeds = fetch(connection, query, *kinds)
        fill_hashes(connection, ids, prompt_hashes, system_hashes)
        tasks, status, errors = decoded(head.pop(0)), decoded(head.pop(0)), head.pop(0)
        if len(ids):  # a few steps' rollouts lie together: this spares a search of the whole run
            chosen &= columns.episode_id.between(int(ids.min()), int(ids.max()))
        places = Places(ids)
        parse_counts = _parse_counts(connection, chosen, places)
        outcome_values, flags, odd_outcomes = _outcomes(connection, chosen, places)
        no_terms = TermSums({}, np.zeros(len(ids), dtype=np.bool_), 0)
        sums = read_term_sums(connection, chosen, ids) if with_terms else no_terms

    errored = status == "error"
    reward_kinds, score_kinds, *figures = head
    reward, success, score, step_count, judged, parsed = (
        np.where(errored, np.nan, values) for values in (*figures, *parse_counts)
    )
    unexplained = _unexplained(reward, errored, sums.has_terms)
    odd_totals = _count_non_finite(reward_kinds) + _count_non_finite(score_kinds)
    return EpisodeColumns(
        ids=ids,
        tasks=tasks,
        seeds=seeds,
        prompt_hashes=prompt_hashes,
        system_hashes=system_hashes,
        status=status,
        overflowed=errored & _overflows(errors),
        reward=reward,
        success=success,
        score=score,
        step_count=step_count,
        judged_turns=judged,
        parsed_turns=parsed,
        outcomes=outcome_values,
        flags=flags,
        terms={name: np.where(unexplained, np.nan, paid) for name, paid in sums.paid.items()},
        non_finite_count=odd_totals + odd_outcomes + sums.non_finite_count,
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


def _overflows(errors: Texts) -> Flags:
    listed = errors.tolist()
    found = {text for text in set(listed) if text and is_context_overflow(text)}
    return np.fromiter(map(found.__contains__, listed), np.bool_, len(listed))


def _count_non_finite(kinds: Texts) -> int:
    return sum(kind in _NON_FINITE for kind in filter(None, kinds.tolist()))


def _parse_counts(connection: Connection, chosen: Condition, places: Places) -> list[Floats]:
    # By the episode's own id, in whose order the rows come, so that they need no sorting.
    owner, flag = episodes.c.episode_id, cast(turns.c.parsed_ok, Integer)
    query = select_counted(turns, chosen, owner, func.count(flag), func.sum(flag))
    owners, *counts = fetch(connection, query.group_by(owner), int, float, float)
    return [places.spread(owners, np.nan_to_num(count), 0.0) for count in counts]


def _outcomes(
    connection: Connection, chosen: Condition, places: Places
) -> tuple[dict[str, Floats], frozenset[str], int]:
    query = select_counted(
        outcomes, chosen, *outcomes.c["episode_id", "name", "value", "value_kind"]
    )
    owners, names, values, kinds = fetch(connection, query, int, object, float, object)
    known = ~np.isnan(values)
    found = places.by_name(owners[known], names[known], values[known], np.nan)
    numbers = decoded(names[known & (kinds != "flag")])
    return found, frozenset(found) - set(numbers), _count_non_finite(kinds)
