"""What the views `messages`, `tool_calls` and `episode_stats` read. It all follows from the
episode, so it is written and never loaded."""

from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

from rollbook.records.conversation import (
    Entry,
    ToolUse,
    entries_at,
    places,
    plain_text_at,
    tool_uses,
)
from rollbook.records.episode import MAX_INTEGER, TOTAL_USAGE, Episode, Turn
from rollbook.records.history import History
from rollbook.records.message import TOOL
from rollbook.store.bulk import Row
from rollbook.store.encoding import dump_json, escape
from rollbook.store.transcript import TranscriptWriter

TOOL_CALL_COLUMNS = (
    *("position", "turn", "name", "arguments_start", "arguments_length"),
    *("result_start", "result_length", "is_error"),
)

N = TypeVar("N", int, float)

_COUNTED = attrgetter("input_tokens", "output_tokens", "cost", "finish_reason")
_STATED = {"input_tokens": (int,), "output_tokens": (int,), "cost": (int, float)}
quoted = lru_cache(maxsize=64)(dump_json)


class Totals(NamedTuple):
    """An episode's totals, each a column of its row. None is unknown."""

    turn_count: int | None = None
    tool_call_count: int | None = None
    tool_error_count: int | None = None
    """None unless some result says whether it is an error."""
    input_tokens: int | None = None
    """None unless every answered turn has its count. So too the next two."""
    output_tokens: int | None = None
    cost: float | None = None
    finish_reason_count: int | None = None
    """The turns that say why they ended."""
    length_cutoff_count: int | None = None
    """Those of them that ended at the token limit."""


class Derived(NamedTuple):
    conversation: str
    """JSON with `[turn, role, start, length]` for each message. With no start, the message is
    the last `length` characters of its turn's prompt."""
    tool_calls: list[Row]
    totals: Totals


def derive(episode: Episode, history: History, transcript: TranscriptWriter) -> Derived:
    """Call it when the transcript has the episode's messages and completions."""
    turns = episode.turns
    lines: list[str] = []
    with_tools: list[Entry] = []
    for place in places(episode, history):
        index, given, is_reply = place
        at = len(turns) if index is None else index
        turn = "null" if index is None else index
        if plain := plain_text_at(episode, place):
            start, length = transcript.place(plain[1], at + is_reply)
            lines.append(f'[{turn},"{plain[0]}",{start},{length}]')
            continue
        for entry in entries_at(episode, place):
            role, text, _, calls, _, _ = entry.message
            if given is None and not is_reply:
                lines.append(f"[{turn},{quoted(role)},null,{len(escape(text))}]")
                continue
            within = turns[at].completion if is_reply else None
            start, length = transcript.place(text, at + is_reply, within)
            lines.append(f"[{turn},{quoted(role)},{start},{length}]")
            if calls or role == TOOL:
                with_tools.append(entry)
    uses = tool_uses(with_tools) if with_tools else []
    rows = [(position, *_tool_row(use, transcript)) for position, use in enumerate(uses)]
    totals = _totals(turns, uses) if lines or turns else Totals()
    if isinstance(stated := episode.metadata.get(TOTAL_USAGE), dict):
        totals = _with_stated(totals, stated)
    return Derived(f"[{','.join(lines)}]", rows, totals)


def _with_stated(totals: Totals, stated: dict[str, Any]) -> Totals:
    for name, kinds in _STATED.items():
        if type(stated.get(name)) in kinds and 0 <= stated[name] <= MAX_INTEGER:
            totals = totals._replace(**{name: stated[name]})
    return totals


def _tool_row(use: ToolUse, transcript: TranscriptWriter) -> Row:
    turn, call, result = use
    arguments: tuple[int | None, int | None] = None, None
    if call and isinstance(call.arguments, str):
        arguments = transcript.place(call.arguments, -1)
    elif call:
        arguments = transcript.place_escaped(dump_json(call.arguments), -1)
    return (
        turn,
        call and call.name and escape(call.name),
        *arguments,
        *(transcript.place(result.text, -1) if result else (None, None)),
        result and result.is_error,
    )


def _totals(turns: Sequence[Turn], uses: Sequence[ToolUse]) -> Totals:
    errors = [use.result.is_error for use in uses if use.call and use.result]
    inputs, outputs, costs, reasons = zip(*map(_COUNTED, turns), strict=True) if turns else [()] * 4
    reason_count = len(reasons) - reasons.count(None)
    return Totals(
        len(turns),
        sum(use.call is not None for use in uses) if uses else 0,
        errors.count(True) if errors.count(None) < len(errors) else None,
        _sum(turns, inputs),
        _sum(turns, outputs),
        _sum(turns, costs),
        reason_count or None,
        reasons.count("length") if reason_count else None,
    )


def _sum(turns: Sequence[Turn], values: Sequence[N | None]) -> N | None:
    """A call that failed adds nothing. An answer with no value makes the sum unknown."""
    if values.count(None) == len(values):
        return None
    for turn, value in zip(turns, values, strict=True):
        if value is None and (turn.completion is not None or turn.tool_calls):
            return None
    total = sum(value for value in values if value is not None)
    return total if abs(total) <= MAX_INTEGER else None  # which NaN is not
