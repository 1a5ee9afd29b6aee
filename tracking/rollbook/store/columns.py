"""Episodes as NumPy columns, without their text: what statistics and charts are computed from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import ColumnElement, Connection, Integer, Select, Table, case, cast, func, select

from rollbook.records.annotation import PREFIX
from rollbook.records.overflow import CONTEXT_OVERFLOW, is_context_overflow
from rollbook.records.run import CHECKPOINT, ROLLOUT_KINDS
from rollbook.store.annotations import annotation_columns
from rollbook.store.arrays import Flags as Flags
from rollbook.store.arrays import Floats as Floats
from rollbook.store.arrays import Integers as Integers
from rollbook.store.arrays import Places, Texts, decoded, fetch
from rollbook.store.database import Store
from rollbook.store.episodes import PLAN_ORDER
from rollbook.store.first_prompts import fill_hashes, stored_hashes
from rollbook.store.selection import Condition, Selection
from rollbook.store.tables import episodes, outcomes, runs, steps, terms, turns
from rollbook.store.totals import total_columns

ORDER = (episodes.c.run_id, *PLAN_ORDER)
_TOTALS = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "tool_calls": "tool_call_count",
    "tool_errors": "tool_error_count",
    "finish_reasons": "finish_reason_count",
    "length_cutoffs": "length_cutoff_count",
}
_NON_FINITE = ("nan", "inf", "-inf")
_LARGEST = 1e290
_SAMPLED_EPISODES = 200
_MOST_TERM_COLUMNS = 16  # every row is tested for each, so beyond this sorting is quicker


@dataclass(frozen=True)
class EpisodeColumns:
    """One entry for each episode.

    A value is missing (NaN) if it is unknown, not finite, or belongs to an unscored episode.
    """

    ids: Integers
    tasks: Texts
    seeds: Floats
    train_step: Floats
    prompt_hashes: Integers
    """Of the first prompt without its system message, or `NO_PROMPT`."""
    system_hashes: Integers
    status: Texts
    unscored: Flags
    """It errored, or was graded and got no finite reward. One that was never graded is not."""
    overflowed: Flags
    """Its conversation outgrew the model's context window."""
    reward: Floats
    success: Floats
    score: Floats
    step_count: Floats
    judged_turns: Floats
    """Turns that are known to have parsed or not."""
    parsed_turns: Floats
    input_tokens: Floats
    output_tokens: Floats
    cost: Floats
    """Kept for an episode that errored, since the money was spent."""
    tool_calls: Floats
    tool_errors: Floats
    finish_reasons: Floats
    """Turns that say why they ended."""
    length_cutoffs: Floats
    outcomes: dict[str, Floats]
    flags: frozenset[str]
    """The outcomes that are true or false, held as 1 and 0."""
    annotations: frozenset[str]
    """The outcomes that are annotations, named `annotation/NAME`. An episode that errored has
    them too, so that a rescoring can recover it."""
    failed_rescorings: dict[str, Flags]
    """For an annotation that holds another reward: the episodes that it gave no score."""
    terms: dict[str, Floats]
    """Each term's sum over the episode: 0 where it never occurred."""
    has_negative_reward: bool
    """Of the whole run, also after `take`."""
    non_finite_count: int
    """How many rewards, scores, outcomes and terms were NaN or infinite."""

    @property
    def errored(self) -> Flags:
        return np.asarray(self.status == "error", dtype=np.bool_)

    def take(self, chosen: Flags | Integers) -> "EpisodeColumns":
        arrays: dict[str, Any] = {
            k: v[chosen] for k, v in vars(self).items() if isinstance(v, np.ndarray)
        }
        return replace(
            self,
            **arrays,
            outcomes={name: values[chosen] for name, values in self.outcomes.items()},
            failed_rescorings={name: own[chosen] for name, own in self.failed_rescorings.items()},
            terms={name: values[chosen] for name, values in self.terms.items()},
            non_finite_count=0,
        )

    def term(self, name: str) -> Floats:
        """As in `terms`, but also for a term that only other runs have."""
        if name in self.terms:
            return self.terms[name]
        has_terms = np.any([~np.isnan(sums) for sums in self.terms.values()], axis=0)
        return np.where(_unexplained(self.reward, self.unscored, has_terms), np.nan, 0.0)


class TrainingColumns(NamedTuple):
    """What only a training's curves and the audit need. NaN or None means missing."""

    train_step: Floats
    env_reward: Floats
    terminal_reward: Floats
    group: Texts
    split: Texts


class _TermSums(NamedTuple):
    sums: dict[str, Floats]
    """0 where a term never occurred, and NaN where a part of it is unknown."""
    has_terms: Flags
    non_finite_count: int


def episode_columns(connection: Connection, chosen: Condition, with_terms: bool) -> EpisodeColumns:
    totals = total_columns(connection)
    query = select(
        episodes.c.episode_id,
        *stored_hashes(connection),
        *episodes.c["task", "status", "error", "total_reward_kind", "score_kind"],
        *(*episodes.c["seed", "train_step"], totals["cost"]),
        *episodes.c["total_reward", "success", "score", "step_count"],
        *(totals[name] for name in _TOTALS.values()),
    )
    kinds = (*[int] * 3, *[object] * 5, *[float] * (7 + len(_TOTALS)))
    found = fetch(connection, query.where(chosen).order_by(*ORDER), *kinds)
    ids, prompt_hashes, system_hashes = found[:3]
    tasks, status, errors, reward_kinds, score_kinds = found[3:8]
    seeds, train_step, cost, *numbers = found[8:]
    fill_hashes(connection, ids, prompt_hashes, system_hashes)
    if len(ids):  # the rollouts of a few steps are adjacent, so this avoids scanning the whole run
        chosen &= episodes.c.episode_id.between(int(ids.min()), int(ids.max()))

    places, errored = Places(ids), status == "error"
    if errored.any() and not np.isnan(cost).all():
        cost[np.isin(ids, _failed_before_any_answer(connection, chosen))] = 0.0
    unscored = errored | np.isin(reward_kinds, _NON_FINITE)
    if (np.isnan(numbers[0]) & ~unscored).any():
        unscored |= np.isin(ids, _graded_without_reward(connection, chosen))
    *parse_counts, overflows = _turn_counts(connection, chosen, places)
    reward, success, score, step_count, *counts, judged, parsed = (
        np.where(unscored, np.nan, values) for values in (*numbers, *parse_counts)
    )
    outcome_values, flags, non_finite = _outcomes(connection, chosen, places)
    non_finite += _count_non_finite(reward_kinds) + _count_non_finite(score_kinds)
    no_terms = _TermSums({}, np.zeros(len(ids), dtype=np.bool_), 0)
    by_term = _term_sums(connection, chosen, ids) if with_terms else no_terms
    unexplained = _unexplained(reward, unscored, by_term.has_terms)
    return EpisodeColumns(
        ids=ids,
        tasks=decoded(tasks),
        seeds=seeds,
        train_step=train_step,
        prompt_hashes=prompt_hashes,
        system_hashes=system_hashes,
        status=decoded(status),
        unscored=unscored,
        overflowed=(overflows > 0) | (errored & _overflows(errors)),
        reward=reward,
        success=success,
        score=score,
        step_count=step_count,
        judged_turns=judged,
        parsed_turns=parsed,
        cost=cost,
        **dict(zip(_TOTALS, counts, strict=True)),
        outcomes={name: np.where(unscored, np.nan, own) for name, own in outcome_values.items()},
        flags=flags,
        annotations=frozenset(),
        failed_rescorings={},
        terms={name: np.where(unexplained, np.nan, sums) for name, sums in by_term.sums.items()},
        has_negative_reward=bool(np.any((reward < 0) | ((reward_kinds == "-inf") & ~errored))),
        non_finite_count=non_finite + by_term.non_finite_count,
    )


def with_annotations(
    connection: Connection, chosen: Condition, own: EpisodeColumns
) -> EpisodeColumns:
    later, flags, failed = annotation_columns(connection, chosen, Places(own.ids))
    later = {PREFIX + n: values for n, values in later.items() if PREFIX + n not in own.outcomes}
    return replace(
        own,
        outcomes=own.outcomes | later,
        flags=own.flags | (later.keys() & {PREFIX + name for name in flags}),
        annotations=frozenset(later),
        failed_rescorings={PREFIX + n: own for n, own in failed.items() if PREFIX + n in later},
    )


def training_columns(connection: Connection, chosen: Condition, ids: Integers) -> TrainingColumns:
    names = "episode_id", "train_step", "env_reward", "terminal_reward", "group_id", "split"
    query = select(*episodes.c[names]).where(chosen)
    owners, *numbers, group, split = fetch(connection, query, int, *[float] * 3, object, object)
    places = Places(ids)
    return TrainingColumns(
        *(places.spread(owners, column, np.nan) for column in numbers),
        *(places.spread(owners, decoded(column), None) for column in (group, split)),
    )


def joined(parts: Sequence[EpisodeColumns]) -> EpisodeColumns:
    """Several runs' episodes, one run after another."""

    def outcome(name: str) -> Floats:
        return np.concatenate([p.outcomes.get(name, np.full(len(p.ids), np.nan)) for p in parts])

    def failed(name: str) -> Flags:
        return np.concatenate([p.failed_rescorings.get(name, p.unscored & False) for p in parts])

    arrays = [name for name, value in vars(parts[0]).items() if isinstance(value, np.ndarray)]
    numbers = {name for part in parts for name in part.outcomes.keys() - part.flags}
    return EpisodeColumns(
        **{name: np.concatenate([getattr(part, name) for part in parts]) for name in arrays},
        outcomes={name: outcome(name) for name in sorted({n for p in parts for n in p.outcomes})},
        flags=frozenset(name for part in parts for name in part.flags) - numbers,
        annotations=frozenset(name for part in parts for name in part.annotations),
        failed_rescorings={name: failed(name) for p in parts for name in p.failed_rescorings},
        has_negative_reward=any(part.has_negative_reward for part in parts),
        terms={
            name: np.concatenate([part.term(name) for part in parts])
            for name in sorted({name for part in parts for name in part.terms})
        },
        non_finite_count=sum(part.non_finite_count for part in parts),
    )


def read_step_rewards(store: Store, run_id: str) -> dict[int, float]:
    """For each step: its reward, summed over the episodes."""
    chosen = Selection.for_metrics(run_id).condition()
    query = select_from(steps, chosen, steps.c.step, func.sum(summable(steps.c.reward)))
    with store.reading() as connection:
        rows = connection.execute(query.group_by(steps.c.step))
        return {step: reward or 0.0 for step, reward in rows}


def read_step_terms(store: Store, run_id: str) -> dict[tuple[str, int | None], float]:
    """For each term and step: its value, summed over the episodes."""
    chosen, keys = Selection.for_metrics(run_id).condition(), terms.c["term", "step"]
    query = select_from(terms, chosen, *keys, func.sum(summable(terms.c.value)))
    with store.reading() as connection:
        rows = connection.execute(query.group_by(*keys))
        return {(term, step): total for term, step, total in rows if total is not None}


def select_from(table: Table, chosen: Condition, *columns: Any) -> Select[*tuple[Any, ...]]:
    """A table's rows for the chosen episodes that did not error."""
    query = select(*columns).select_from(table.join(episodes))
    return query.where(chosen, episodes.c.status != "error")


def summable(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """Null where it is so large that PostgreSQL would answer a sum with an overflow error."""
    return case((func.abs(column) < _LARGEST, column))


def whole_sum(column: ColumnElement[Any]) -> ColumnElement[Any]:
    """Null unless every part is known."""
    parts = summable(column)
    return case((func.count(parts) == func.count(), func.sum(parts)))


def _unexplained(reward: Floats, unscored: Flags, has_terms: Flags) -> Flags:
    """A reward that came with no terms at all says nothing about any of them."""
    return np.asarray(unscored | (np.logical_not(has_terms) & (reward != 0)))


def _overflows(errors: Texts) -> Flags:
    listed = errors.tolist()
    found = {text for text in set(listed) if text and is_context_overflow(text)}
    return np.fromiter(map(found.__contains__, listed), np.bool_, len(listed))


def _count_non_finite(kinds: Texts) -> int:
    return sum(kind in _NON_FINITE for kind in filter(None, kinds.tolist()))


def _failed_before_any_answer(connection: Connection, chosen: Condition) -> list[int]:
    """As in an episode's own total, a call that failed costs nothing."""
    has_answer = turns.c.completion_start.is_not(None) | turns.c.tool_calls.is_not(None)
    answers = select(turns.c.turn).where(turns.c.episode_id == episodes.c.episode_id, has_answer)
    is_unpriced = (episodes.c.status == "error") & episodes.c.cost.is_(None)
    query = select(episodes.c.episode_id).where(chosen, is_unpriced, ~answers.exists())
    return list(connection.scalars(query))


def _graded_without_reward(connection: Connection, chosen: Condition) -> list[int]:
    """Every reward function gave None, or an environment that Rollbook stepped did."""
    has_terms = select(terms.c.position).where(terms.c.episode_id == episodes.c.episode_id).exists()
    rolled_out = select(runs.c.run_id).where(runs.c.kind.in_([*ROLLOUT_KINDS, CHECKPOINT]))
    was_stepped = episodes.c.run_id.in_(rolled_out) & (episodes.c.step_count > 0)
    query = select(episodes.c.episode_id).where(chosen, episodes.c.total_reward.is_(None))
    return list(connection.scalars(query.where(has_terms | was_stepped)))


def _turn_counts(connection: Connection, chosen: Condition, places: Places) -> list[Floats]:
    """The turns that are known to have parsed or not, those that parsed, and the overflows."""
    # By the episode's own id, in whose order the rows come, so that they need no sorting.
    owner, flag = episodes.c.episode_id, cast(turns.c.parsed_ok, Integer)
    overflows = func.count().filter(turns.c.finish_reason == CONTEXT_OVERFLOW)
    query = select_from(turns, chosen, owner, func.count(flag), func.sum(flag), overflows)
    owners, *counts = fetch(connection, query.group_by(owner), int, float, float, float)
    return [places.spread(owners, np.nan_to_num(count), 0.0) for count in counts]


def _outcomes(
    connection: Connection, chosen: Condition, places: Places
) -> tuple[dict[str, Floats], frozenset[str], int]:
    query = select_from(outcomes, chosen, *outcomes.c["episode_id", "name", "value", "value_kind"])
    owners, names, values, kinds = fetch(connection, query, int, object, float, object)
    known = ~np.isnan(values)
    found = places.by_name(owners[known], names[known], values[known], np.nan)
    numbers = decoded(names[known & (kinds != "flag")])
    return found, frozenset(found) - set(numbers), _count_non_finite(kinds)


def _term_sums(connection: Connection, chosen: Condition, ids: Integers) -> _TermSums:
    """The usual terms get a column each, so that the database need not sort all their rows.

    An episode with any other term, or with a value that is not an ordinary number, is read again.
    """
    places = Places(ids)
    names = _usual_terms(connection, chosen, ids)
    if not 0 < len(names) <= _MOST_TERM_COLUMNS:
        return _sorted_term_sums(connection, chosen, places)
    is_usual = (func.abs(terms.c.value) < _LARGEST) & terms.c.term.in_(names)
    totals = [func.sum(terms.c.value).filter(terms.c.term == name) for name in names]
    query = select_from(terms, chosen & is_usual, episodes.c.episode_id, func.count(), *totals)
    query = query.group_by(episodes.c.episode_id)
    owners, counts, *columns = fetch(connection, query, int, int, *[float] * len(names))
    sums = {
        name: places.spread(owners, np.nan_to_num(column), 0.0)
        for name, column in zip(names, columns, strict=True)
    }
    has_terms = places.spread(owners, counts > 0, False)
    if counts.sum() == connection.scalar(select_from(terms, chosen, func.count())):
        return _TermSums(sums, has_terms, 0)

    unusual = select_from(terms, chosen & is_usual.is_not(True), terms.c.episode_id)
    rest = _sorted_term_sums(connection, episodes.c.episode_id.in_(unusual.correlate(None)), places)
    for name, column in rest.sums.items():
        sums[name] = np.where(rest.has_terms, column, sums.get(name, 0.0))
    return _TermSums(dict(sorted(sums.items())), has_terms | rest.has_terms, rest.non_finite_count)


def _usual_terms(connection: Connection, chosen: Condition, ids: Integers) -> list[str]:
    sample = ids[:: len(ids) // _SAMPLED_EPISODES + 1].tolist()
    query = select_from(terms, chosen & episodes.c.episode_id.in_(sample), terms.c.term)
    return sorted(connection.scalars(query.distinct().limit(_MOST_TERM_COLUMNS + 1)))


def _sorted_term_sums(connection: Connection, chosen: Condition, places: Places) -> _TermSums:
    keys = terms.c.episode_id, terms.c.term
    totals = whole_sum(terms.c.value), func.count(terms.c.value_kind)
    query = select_from(terms, chosen, *keys, *totals).group_by(*keys)
    owners, names, sums, non_finite = fetch(connection, query, int, object, float, int)
    has_terms = places.spread(owners, np.ones(len(owners), dtype=np.bool_), False)
    return _TermSums(places.by_name(owners, names, sums, 0.0), has_terms, int(non_finite.sum()))
