"""An episode as the rows of its six tables, and back.

Rows are tuples that go to the driver as they are: dictionaries and SQLAlchemy's column types
would cost several times as much as the database does.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection, Table

from rollbook.ranges import Span
from rollbook.records.episode import Episode, Message, Step, Turn
from rollbook.records.history import History
from rollbook.records.message import SYSTEM_ROLES, text_of
from rollbook.store import bulk, tables
from rollbook.store.bulk import Row
from rollbook.store.derived import Derived, derive, quoted
from rollbook.store.encoding import (
    dump_json,
    escape,
    load_json,
    read_number,
    split_number,
    unescape,
)
from rollbook.store.prompt_layout import lay_out_prompts
from rollbook.store.shared_texts import MIN_LENGTH, TEXT_COLUMNS, read_texts, text_hash
from rollbook.store.transcript import LONG, TranscriptReader, TranscriptWriter, last_text

R = TypeVar("R", Turn, Step)
Rows = Sequence[Sequence[Row]]
"""One episode's rows, for each table of `COLUMNS` in turn."""

# In the order of the tuples below. Each row also has its `episode_id`.
COLUMNS = {
    tables.episodes: (
        *("task", "seed", "sample", "scenario", "difficulty", "train_step", "group_id", "split"),
        *("status", "error", "success", "step_count"),
        *("total_reward", "total_reward_kind", "env_reward", "env_reward_kind"),
        *("terminal_reward", "terminal_reward_kind", "score", "score_kind"),
    ),
    tables.details: ("transcript", *TEXT_COLUMNS, "messages", "last_messages", "truth", "metadata"),
    tables.turns: (
        *("turn", "finish_reason", "parsed_ok", "input_tokens", "output_tokens"),
        *("latency_s", "latency_s_kind", "cost", "cost_kind", "tool_calls"),
        *("messages", "prompt_shared", "prompt_middle", "prompt_start", "prompt_length"),
        *("completion_start", "completion_length", "reasoning_start", "reasoning_length"),
    ),
    tables.steps: (
        *("step", "turn", "action", "action_label", "done", "info", "reward", "reward_kind"),
        *("observation", "observation_start", "observation_length", "observation_form"),
    ),
    tables.terms: ("position", "step", "term", "value", "value_kind"),
    tables.outcomes: ("position", "name", "value", "value_kind"),
}
_NEWER_COLUMNS = {
    *(*TEXT_COLUMNS, "last_messages", "cost", "cost_kind", "tool_calls", "prompt_middle"),
    *("observation_start", "observation_length", "observation_form"),
}
"""Those that an old store lacks. Null in them means what such a store means."""

_NO_SPAN = (None, None)
_NO_OBSERVATION = (None, None, None, None)


class Encoded(NamedTuple):
    rows: Rows
    derived: Derived
    shared_texts: dict[str, str]
    """By hash."""


def to_rows(episode: Episode) -> Encoded:
    history = History(episode.turns)
    text, prompts = lay_out_prompts(episode.turns)
    transcript = TranscriptWriter(text, prompts)
    messages: list[str] = []
    turns: list[Row] = []
    system_end = shared_end = 0
    for index, turn in enumerate(episode.turns):
        for message in history.messages[len(messages) : history.counts[index]]:
            messages.append(_stored_message(message, index, transcript))
        if index == 0:
            system_end, shared_end = _shared_ends(turn, prompts[0], transcript, bool(text))
        turns.append(
            (
                index,
                turn.finish_reason and escape(turn.finish_reason),
                turn.parsed_ok,
                turn.input_tokens,
                turn.output_tokens,
                *split_number(turn.latency_s),
                *split_number(turn.cost),
                transcript.pack(turn.tool_calls, index + 1) if turn.tool_calls else None,
                _spans_json(history.spans[index]),
                *_prompt_columns(prompts[index]),
                *_reply_span(turn.completion, index, transcript, shared_end),
                *_reply_span(turn.reasoning, index, transcript, shared_end),
            )
        )
    steps = [
        (
            index,
            step.turn,
            None if step.action is None else dump_json(step.action),
            step.action_label and escape(step.action_label),
            step.done,
            dump_json(step.info) if step.info else None,
            *split_number(step.reward),
            *_observation_columns(episode, index, transcript),
        )
        for index, step in enumerate(episode.steps)
    ]
    terms: list[Row] = []
    for step, paid in (*enumerate([step.terms for step in episode.steps]), (None, episode.terms)):
        for term, value in paid.items():
            terms.append((len(terms), step, escape(term), *split_number(value)))
    outcomes = [
        (index, escape(name), *split_number(value))
        for index, (name, value) in enumerate(episode.outcomes.items())
    ]
    last = transcript.pack(episode.last_messages, len(turns)) if episode.last_messages else None
    derived = derive(episode, history, transcript)
    text = transcript.text
    shared = text[:system_end], text[system_end:shared_end]
    hashes = [text_hash(part) if part else None for part in shared]
    details = (
        text[shared_end:],
        *hashes,
        f"[{','.join(messages)}]",
        last,
        None if episode.truth is None else dump_json(episode.truth),
        dump_json(episode.metadata) if episode.metadata else None,
    )
    rows = [_head_row(episode)], [details], turns, steps, terms, outcomes
    return Encoded(rows, derived, {k: part for k, part in zip(hashes, shared, strict=True) if k})


def _stored_message(message: Message, turn: int, transcript: TranscriptWriter) -> str:
    role, content = message.get("role"), message.get("content")
    if type(role) is str and type(content) is str and tuple(message) == ("role", "content"):
        start, length = transcript.place(content, turn)
        return f"[{quoted(role)},{start},{length}]"
    return transcript.pack(message, turn)


def _shared_ends(
    first: Turn, prompt: list[Span] | None, transcript: TranscriptWriter, has_prompts: bool
) -> tuple[int, int]:
    """Where the system message and the first prompt end, as far as they are worth sharing.

    Call it when the transcript has just the first turn's messages.
    """
    end = transcript.length
    if has_prompts:
        end = prompt[0][1] if prompt and prompt[0][0] == 0 else 0
    if end < MIN_LENGTH:
        return 0, 0
    system_end = 0
    if first.messages and first.messages[0].get("role") in SYSTEM_ROLES:
        system_end = sum(transcript.place(text_of(first.messages[0].get("content")), 0))
    system_end = system_end if MIN_LENGTH <= system_end <= end else 0
    return system_end, end if end - system_end >= MIN_LENGTH else system_end


def _spans_json(spans: list[Span]) -> str:
    return f"[[{spans[0][0]},{spans[0][1]}]]" if len(spans) == 1 else dump_json(spans)


def _prompt_columns(spans: list[Span] | None) -> tuple[Any, ...]:
    if spans is None:
        return None, None, None, None
    prefix = spans[0][1] if spans and spans[0][0] == 0 else 0
    if prefix and len(spans) == 1:
        return prefix, None, 0, 0
    *middle, last = [(start, stop - start) for start, stop in spans[bool(prefix) :]] or [(0, 0)]
    return prefix, dump_json(middle) if middle else None, *last


def _reply_span(
    text: str | None, turn: int, transcript: TranscriptWriter, shared_end: int
) -> tuple[int | None, int | None]:
    if text is None:
        return _NO_SPAN
    start, length = transcript.place(text, turn + 1, None, shared_end)
    return start - shared_end, length


def _observation_columns(episode: Episode, step: int, transcript: TranscriptWriter) -> Row:
    if (observation := episode.steps[step].observation) is None:
        return _NO_OBSERVATION
    if type(observation) is str and (columns := transcript.observed_message(observation)):
        return columns
    whole = dump_json(observation)
    if len(whole) < LONG or (turn := episode.turn_index(step)) is None:
        return whole, None, None, None
    return transcript.observation(observation, whole, turn, last_text(episode.turns[turn]))


def _head_row(episode: Episode) -> Row:
    return (
        episode.task and escape(episode.task),
        episode.seed,
        episode.sample,
        episode.scenario and escape(episode.scenario),
        episode.difficulty and escape(episode.difficulty),
        episode.train_step,
        episode.group and escape(episode.group),
        episode.split and escape(episode.split),
        episode.status,
        episode.error and escape(episode.error),
        episode.success,
        len(episode.steps),
        *split_number(episode.total_reward),
        *split_number(episode.env_reward),
        *split_number(episode.terminal_reward),
        *split_number(episode.score),
    )


def read_rows(
    connection: Connection, table: Table, ids: Sequence[int], is_old: bool, condition: str = "TRUE"
) -> dict[int, list[Row]]:
    columns = [None if is_old and name in _NEWER_COLUMNS else name for name in COLUMNS[table]]
    return bulk.rows_by_episode(connection, table, columns, ids, condition)


def shared_texts_of(connection: Connection, details: Mapping[int, list[Row]]) -> dict[str, str]:
    return read_texts(connection, {key for [row] in details.values() for key in row[1:3] if key})


def open_transcript(details: Row, shared_texts: Mapping[str, str], turns: int) -> TranscriptReader:
    own, system, prompt, messages = details[:4]
    shared = (shared_texts[system] if system else "") + (shared_texts[prompt] if prompt else "")
    return TranscriptReader(shared, own, load_json(messages), turns)


def from_rows(rows: Rows, shared_texts: Mapping[str, str]) -> Episode:
    [head], [details], turns, steps, term_rows, outcomes = rows
    task, seed, sample, scenario, difficulty, train_step, group, split, status, error = head[:10]
    last, truth, metadata = details[4:]
    transcript = open_transcript(details, shared_texts, len(turns))
    terms: dict[int | None, dict[str, float | None]] = defaultdict(dict)
    for _, step, term, value, kind in term_rows:
        terms[step][unescape(term)] = read_number(value, kind)
    return Episode(
        task=unescape(task),
        seed=seed,
        sample=sample,
        scenario=scenario and unescape(scenario),
        difficulty=difficulty and unescape(difficulty),
        train_step=train_step,
        group=group and unescape(group),
        split=split and unescape(split),
        status=status,
        error=error and unescape(error),
        success=_flag(head[10]),
        total_reward=read_number(*head[12:14]),
        env_reward=read_number(*head[14:16]),
        terminal_reward=read_number(*head[16:18]),
        score=read_number(*head[18:20]),
        truth=truth and load_json(truth),
        metadata=load_json(metadata) if metadata else {},
        terms=terms[None],
        outcomes={unescape(name): read_number(value, kind) for _, name, value, kind in outcomes},
        turns=[read_turn(row, transcript) for row in turns],
        steps=[_step(row, terms[row[0]], transcript) for row in steps],
        last_messages=transcript.unpack(*load_json(last)) if last else [],
    )


def _unchecked(kind: type[R], fields: dict[str, Any]) -> R:
    """Turns and steps were checked on their way in. Restoring one as `pickle` does takes a
    fraction of the time of `model_construct`. It needs every field, in their order."""
    record = kind.__new__(kind)
    state = {"__dict__": fields, "__pydantic_fields_set__": set(fields)}
    record.__setstate__(state | {"__pydantic_extra__": None, "__pydantic_private__": None})
    return record


def read_turn(row: Row, transcript: TranscriptReader) -> Turn:
    _, finish_reason, parsed_ok, input_tokens, output_tokens, latency, latency_kind = row[:7]
    cost, cost_kind, tool_calls, messages = row[7:11]
    fields = {
        "messages": transcript.messages(messages),
        "prompt": transcript.prompt(*row[11:15]),
        "completion": transcript.reply(row[15], row[16]),
        "reasoning": transcript.reply(row[17], row[18]),
        "finish_reason": finish_reason and unescape(finish_reason),
        "parsed_ok": _flag(parsed_ok),
        "latency_s": read_number(latency, latency_kind),
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "tool_calls": transcript.unpack(*load_json(tool_calls)) if tool_calls else [],
        "cost": read_number(cost, cost_kind),
    }
    return _unchecked(Turn, fields)


def _step(row: Row, terms: dict[str, float | None], transcript: TranscriptReader) -> Step:
    _, turn, action, label, done, info, reward, reward_kind, observation = row[:9]
    fields = {
        "turn": turn,
        "action": action and load_json(action),
        "action_label": label and unescape(label),
        "reward": read_number(reward, reward_kind),
        "terms": terms,
        "done": _flag(done),
        "observation": observation and transcript.observation(*row[8:]),
        "info": load_json(info) if info else {},
    }
    return _unchecked(Step, fields)


def _flag(stored: int | None) -> bool | None:
    return None if stored is None else bool(stored)
