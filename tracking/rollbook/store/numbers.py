"""An episode's numbers, written with it as one packed row, and read back as a `Frame`.

The row holds `_INTEGERS` and `_FLOATS`, then each term's sum and count above zero, and then each
outcome's value. Beside it are the names of those terms and outcomes.
"""

import math
import struct
import zlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import Connection, select

from rollbook.records.conversation import ToolUse
from rollbook.records.episode import MAX_INTEGER, TOTAL_USAGE, Episode, Turn
from rollbook.records.frame import NO_ANSWER, Flags, Floats, Frame, Integers, terms_are_unknown
from rollbook.records.run import CHECKPOINT, ROLLOUT_KINDS
from rollbook.records.turn import CONTEXT_OVERFLOW, is_context_overflow
from rollbook.store import tables
from rollbook.store.annotations import AnnotationColumns
from rollbook.store.bulk import Places, decoded, fetch
from rollbook.store.database import Store
from rollbook.store.encoding import dump_json, load_json
from rollbook.store.selection import Condition, Selection

# These are stored, so a change needs a migration.
_INTEGERS = ("prompt_hashes", "system_hashes", "completions", "actions")
_ALWAYS_KNOWN = (
    "status",
    "seeds",
    "train_step",
    "cost",
    "non_finite",
    "unscored",
    "overflowed",
    "unanswered",
)
_IF_SCORED = (
    *("reward", "env_reward", "terminal_reward", "advantage", "score"),
    *("step_count", "steps_with_terms", "step_total", "step_gap"),
    *("judged_turns", "parsed_turns", "characters", "input_tokens", "output_tokens"),
    *("tool_calls", "tool_errors", "finish_reasons", "length_cutoffs"),
)
_FLOATS = (*_ALWAYS_KNOWN, *_IF_SCORED)
_FIXED = len(_INTEGERS) + len(_FLOATS)
_STATUSES = ("ok", "truncated", "error")
_STATED = {"input_tokens": (int,), "output_tokens": (int,), "cost": (int, float)}
_LARGEST = 1e290
"""A sum that has a term above this is treated as unknown, since such sums overflow."""


class Totals(NamedTuple):
    """An episode's totals, which the view `episode_stats` shows. None is unknown."""

    turn_count: int | None = None
    tool_call_count: int | None = None
    tool_error_count: int | None = None
    """None unless some result says whether it is an error."""
    input_tokens: int | None = None
    """This, `output_tokens` and `cost` are None if an answered turn lacks its value."""
    output_tokens: int | None = None
    cost: float | None = None
    finish_reason_count: int | None = None
    """The number of turns that have a finish reason."""
    length_cutoff_count: int | None = None
    """The number of turns that ended at the token limit."""

    @classmethod
    def of(cls, episode: Episode, uses: Sequence[ToolUse]) -> "Totals":
        turns, totals = episode.turns, cls()
        if turns or episode.last_messages:
            errors = [use.result.is_error for use in uses if use.call and use.result]
            reasons = [turn.finish_reason for turn in turns if turn.finish_reason is not None]
            totals = cls(
                len(turns),
                len([use for use in uses if use.call]),
                errors.count(True) if errors.count(None) < len(errors) else None,
                _sum(turns, [turn.input_tokens for turn in turns]),
                _sum(turns, [turn.output_tokens for turn in turns]),
                _sum(turns, [turn.cost for turn in turns]),
                len(reasons) or None,
                reasons.count("length") if reasons else None,
            )
        if isinstance(stated := episode.metadata.get(TOTAL_USAGE), dict):
            for name, kinds in _STATED.items():
                if type(stated.get(name)) in kinds and 0 <= stated[name] <= MAX_INTEGER:
                    totals = totals._replace(**{name: stated[name]})
        return totals


def _sum(turns: Sequence[Turn], values: Sequence[Any]) -> Any:
    """Sum a value over the turns. A failed call adds nothing, but a reply without one gives
    None."""
    if values.count(None) == len(values):
        return None
    for turn, value in zip(turns, values, strict=True):
        if value is None and (turn.completion is not None or turn.tool_calls):
            return None
    total = sum(value for value in values if value is not None)
    return total if abs(total) <= MAX_INTEGER else None  # NaN also gives None


def pack_numbers(
    episode: Episode,
    hashes: tuple[int, int],
    totals: Totals,
    calls: Sequence[str],
    actions: Sequence[str | None],
) -> tuple[str, bytes]:
    """Pack an episode's numbers, and return the JSON of their names and the bytes of their values.
    `calls` alternates the name and the arguments of each tool call."""
    turns, reward, is_error = episode.turns, episode.total_reward, episode.status == "error"
    terms = _TermSums(episode)
    values = [reward, episode.score, *(() if is_error else episode.outcomes.values())]
    non_finite = sum(not math.isfinite(value) for value in values if value is not None)
    outcomes = {} if is_error else episode.outcomes
    known = {name: v for name, v in outcomes.items() if v is not None and math.isfinite(v)}
    completions = [turn.completion for turn in turns]
    parsed = [turn.parsed_ok for turn in turns]
    written = [*completions, *(turn.reasoning for turn in turns), *calls[1::2]]
    is_overflow = any(turn.finish_reason == CONTEXT_OVERFLOW for turn in turns)
    floats = [
        _STATUSES.index(episode.status),
        episode.seed,
        episode.train_step,
        totals.cost,
        non_finite + terms.non_finite_count,
        is_error or (bool(terms.sums) if reward is None else not math.isfinite(reward)),
        is_context_overflow(episode.error or "") if is_error else is_overflow,
        is_error and not any(turn.completion is not None or turn.tool_calls for turn in turns),
        *(reward, episode.env_reward, episode.terminal_reward, episode.advantage, episode.score),
        *(len(episode.steps), terms.steps_with_terms, terms.step_total, terms.step_gap),
        len(parsed) - parsed.count(None),
        parsed.count(True),
        sum(map(len, filter(None, written))) if turns else None,
        *(totals.input_tokens, totals.output_tokens, totals.tool_call_count),
        *(totals.tool_error_count, totals.finish_reason_count, totals.length_cutoff_count),
        *terms.sums.values(),
        *terms.positive_counts.values(),
        *known.values(),
    ]
    packed = struct.pack(
        f"<{len(_INTEGERS)}q{len(floats)}d",
        *hashes,
        _digest([*completions, *calls]),
        _digest(actions),
        *[math.nan if value is None else value for value in floats],
    )
    flags = tuple([type(value) is bool for value in known.values()])
    return _names(tuple(terms.sums), tuple(known), flags), packed


@lru_cache(maxsize=256)
def _names(terms: tuple[str, ...], outcomes: tuple[str, ...], flags: tuple[bool, ...]) -> str:
    return dump_json([terms, outcomes, flags]) if terms or outcomes else ""


class _TermSums:
    def __init__(self, episode: Episode) -> None:
        self.sums: dict[str, float] = {}
        self.positive_counts: dict[str, int] = {}
        self.non_finite_count = self.steps_with_terms = 0
        self.step_total = self.step_gap = 0.0
        if episode.status == "error":
            return
        for step in episode.steps:
            total = self._add(step.terms)
            self.steps_with_terms += bool(step.terms)
            if step.reward is not None and abs(step.reward) < _LARGEST:
                self.step_total += step.reward
                if step.terms and (gap := abs(step.reward - total)) > self.step_gap:
                    self.step_gap = gap
        self._add(episode.terms)

    def _add(self, terms: dict[str, float | None]) -> float:
        total, sums, counts = 0.0, self.sums, self.positive_counts
        for name, value in terms.items():
            counts[name] = counts.get(name, 0) + (value is not None and 0 < value < math.inf)
            if value is None or not abs(value) < _LARGEST:
                self.non_finite_count += value is not None and not math.isfinite(value)
                value = math.nan
            sums[name] = sums.get(name, 0.0) + value
            total += value
        return total


def _digest(texts: Sequence[str | None]) -> int:
    if texts.count(None) == len(texts):
        return NO_ANSWER
    encoded = "\0".join(["\1" if text is None else text for text in texts])
    data = encoded.encode(errors="surrogatepass")
    return zlib.crc32(data) << 31 | len(data) % 2**31


def read_frame(store: Store, selection: Selection) -> Frame:
    """The numbers of these episodes: run by run, and in the order of each run's plan."""
    store.used_run_ids.update(selection.run_ids or ())
    episodes, numbers, chosen = tables.episodes, tables.numbers, selection.condition()
    query = select(
        *episodes.c["episode_id", "position", "success", "task", "group_id", "split"],
        *numbers.c["names", "packed"],
        *([] if len(selection.run_ids or ()) == 1 else [episodes.c.run_id]),
    )
    with store.reading() as connection:
        kinds = (int, float, float, *[object] * (len(query.selected_columns) - 3))
        found = fetch(connection, query.join(numbers).where(chosen), *kinds)
        order = np.lexsort([found[0], found[1], *found[8:]])
        ids, _, success, tasks, groups, splits, names, packed = (one[order] for one in found[:8])
        rows = _Rows(names.tolist(), packed.tolist())
        fixed = rows.fixed
        unscored = fixed["unscored"] == 1
        if np.any(np.isnan(fixed["reward"]) & ~unscored & (fixed["step_count"] > 0)):
            unscored |= np.isin(ids, _stepped_without_reward(connection, chosen))
        annotated = AnnotationColumns(connection, chosen, Places(ids))

    def if_scored(values: Floats) -> Any:
        return np.where(unscored | np.isinf(values), np.nan, values)

    status = np.array(_STATUSES, dtype=np.object_)[fixed["status"].astype(np.int64)]
    cost, scored = fixed["cost"], {name: if_scored(fixed[name]) for name in _IF_SCORED}
    if not np.isnan(cost).all():  # a call that failed costs nothing
        cost = np.where(np.isnan(cost) & (fixed["unanswered"] == 1), 0.0, cost)
    unknown = terms_are_unknown(scored["reward"], unscored, rows.has_terms)
    later = {name: v for name, v in annotated.outcomes.items() if name not in rows.outcomes}
    return Frame(
        ids=ids,
        tasks=decoded(tasks),
        seeds=fixed["seeds"],
        train_step=fixed["train_step"],
        group=decoded(groups),
        split=decoded(splits),
        status=status,
        unscored=unscored,
        overflowed=fixed["overflowed"] == 1,
        success=if_scored(success),
        cost=cost,
        **{name: fixed[name] for name in _INTEGERS},
        **scored,
        terms={name: np.where(unknown, np.nan, sums) for name, sums in rows.terms.items()},
        positive_counts=rows.positive_counts,
        outcomes={name: if_scored(values) for name, values in rows.outcomes.items()} | later,
        flags=rows.flags | (later.keys() & annotated.flags),
        annotations=frozenset(later),
        failed_rescorings={n: own for n, own in annotated.failed_rescorings.items() if n in later},
        no_verdicts={name: own for name, own in annotated.no_verdicts.items() if name in later},
        judged=frozenset(annotated.judged & later.keys()),
        reviews={name: one for name, one in annotated.reviews.items() if name in later},
        has_negative_reward=bool(np.any((fixed["reward"] < 0) & (status != "error"))),
        non_finite_count=int(fixed["non_finite"].sum()),
    )


class _Rows:
    """Packed rows as columns."""

    def __init__(self, names: list[str], packed: list[bytes]) -> None:
        self._values = np.frombuffer(b"".join(packed), "<f8")
        sizes = np.fromiter(map(len, packed), np.int64, len(packed)) // self._values.itemsize
        starts = sizes.cumsum() - sizes
        self.fixed: dict[str, Any] = {
            name: self._values[starts + at] for at, name in enumerate((*_INTEGERS, *_FLOATS))
        }
        self.fixed |= {name: self.fixed[name].view("<i8") for name in _INTEGERS}
        codes = {text: code for code, text in enumerate(dict.fromkeys(names))}
        layouts: list[Any] = [load_json(text) if text else ([], [], []) for text in codes]
        self._layout_of = np.fromiter(map(codes.__getitem__, names), np.int64, len(names))
        terms, outcomes, flags = ([layout[part] for layout in layouts] for part in range(3))
        term_counts = np.array(list(map(len, terms)), dtype=np.int64)[self._layout_of]
        starts += _FIXED
        self.has_terms: Flags = term_counts > 0
        self.terms = self._table(terms, starts, 0.0)
        self.positive_counts = self._table(terms, starts + term_counts, 0.0)
        self.outcomes = self._table(outcomes, starts + 2 * term_counts, np.nan)
        kinds = {pair for own in map(zip, outcomes, flags) for pair in own}
        self.flags = frozenset(name for name in self.outcomes if (name, False) not in kinds)

    def _table(
        self, layouts: list[list[str]], starts: Integers, absent: float
    ) -> dict[str, Floats]:
        """Unpack a column for each name. A row's values begin at `starts`, in its layout's
        order."""
        names = sorted({name for own in layouts for name in own})
        numbers = {name: number for number, name in enumerate(names)}
        widest = max(map(len, layouts), default=0)
        columns = np.full((len(layouts), widest), -1)
        for code, own in enumerate(layouts):
            columns[code, : len(own)] = [numbers[name] for name in own]
        table = np.full((len(names), len(starts)), absent)
        for place in range(widest):
            column = columns[self._layout_of, place]
            rows = np.flatnonzero(column >= 0)
            table[column[rows], rows] = self._values[starts[rows] + place]
        return dict(zip(names, table, strict=True))


def _stepped_without_reward(connection: Connection, chosen: Condition) -> list[int]:
    """The ids of the episodes that Rollbook stepped itself and whose environment gave no reward."""
    episodes, runs = tables.episodes, tables.runs
    rolled_out = select(runs.c.run_id).where(runs.c.kind.in_([*ROLLOUT_KINDS, CHECKPOINT]))
    query = select(episodes.c.episode_id).where(chosen, episodes.c.run_id.in_(rolled_out))
    has_no_reward = episodes.c.total_reward.is_(None) & (episodes.c.step_count > 0)
    return list(connection.scalars(query.where(has_no_reward)))
