"""Converting an episode to the rows of its tables, and back.

Rows are tuples that go to the driver as they are: dictionaries and SQLAlchemy's column types would
cost several times as much as the database does.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple, Self

from pydantic_core import to_json

from rollbook.records.conversation import Entry, entries, parts, tool_uses
from rollbook.records.episode import Episode, Step, Turn, prompt_hashes
from rollbook.records.message import SYSTEM_ROLES, TOOL, text_of
from rollbook.records.prompts import FLAT, HeldPrompt, LazyPrompt, PromptText
from rollbook.records.turn import Context, Conversation, held_prompt
from rollbook.records.values import Span, escape, unescape
from rollbook.store import tables
from rollbook.store.bulk import Row
from rollbook.store.encoding import (
    dump_json,
    dump_private_json,
    load_json,
    read_number,
    split_number,
)
from rollbook.store.numbers import Totals, pack_numbers
from rollbook.store.transcript import (
    MIN_LENGTH,
    TEXT_COLUMNS,
    TranscriptReader,
    TranscriptWriter,
    text_hash,
)

# The columns are in the order of the row tuples below. Each row also has its `episode_id`.
READ = {
    tables.episodes: (
        *("task", "seed", "sample", "scenario", "difficulty", "train_step", "group_id", "split"),
        *("status", "error", "success", "step_count"),
        *("total_reward", "total_reward_kind", "env_reward", "env_reward_kind"),
        *("terminal_reward", "terminal_reward_kind", "score", "score_kind"),
        *("advantage", "advantage_kind"),
    ),
    tables.details: (
        "transcript",
        *TEXT_COLUMNS,
        "packed_messages",
        "last_messages",
        "truth",
        "metadata",
    ),
    tables.turns: (
        *("turn", "finish_reason", "parsed_ok", "input_tokens", "output_tokens"),
        *("latency_s", "latency_s_kind", "cost", "cost_kind", "tool_calls"),
        *("context", "prompt_shared", "prompt_middle", "prompt_start", "prompt_length"),
        *("completion_start", "completion_length", "reasoning_start", "reasoning_length"),
    ),
    tables.steps: (
        *("step", "turn", "action", "action_label", "done", "info", "reward", "reward_kind"),
        *("observation", "observation_start", "observation_length", "observation_form"),
    ),
    tables.terms: ("position", "step", "term", "value", "value_kind"),
    tables.outcomes: ("position", "name", "value", "value_kind"),
    tables.media: ("hash",),
}
"""The columns that an episode is read back from."""
WRITTEN = READ | {
    tables.episodes: (*READ[tables.episodes], "prompt_hash", "system_hash", *Totals._fields),
    tables.details: (*READ[tables.details], "conversation"),
    tables.tool_calls: (
        *("position", "turn", "name", "arguments_start", "arguments_length"),
        *("result_start", "result_length", "is_error", "is_example"),
    ),
    tables.numbers: ("names", "packed"),
}
"""The columns that are written: those of `READ`, and derived ones for the views and the frame."""

_NO_PLACE: tuple[int | None, int | None] = (None, None)
_IN_REPLY = "reply"
"""Stored in place of a turn's tool calls if its reply's message has exactly the same ones."""


class EncodedEpisode(NamedTuple):
    """An episode that is ready to be stored. It pickles many times faster than the record."""

    rows: Sequence[Sequence[Row]]
    """The rows for each table of `WRITTEN`, in its order."""
    shared_texts: dict[str, str]
    """The texts that episodes share, by their hash."""

    @classmethod
    def of(cls, episode: Episode) -> Self:
        conversation = episode.conversation
        transcript = TranscriptWriter(conversation, episode.turns)
        system_end, shared_end = _shared_ends(conversation, transcript)
        messages = _pack_messages(conversation, transcript)
        turns = _turn_rows(episode.turns, conversation, transcript, shared_end)
        steps = _step_rows(episode, conversation, transcript)
        found = entries(conversation, episode.turns)
        listed = _list_entries(found, episode.turns, conversation, transcript)
        uses = tool_uses(
            [one for one in found if one.message.tool_calls or one.message.role == TOOL]
        )
        calls, called = [], list[str]()
        examples = {id(c) for one in found if not one.is_reply for c in one.message.tool_calls}
        for position, (turn, call, result) in enumerate(uses):
            name, arguments, is_example = None, _NO_PLACE, None
            if call:
                name, given = call.name and escape(call.name), call.arguments
                arguments = (
                    transcript.place(given) if type(given) is str else transcript.place_json(given)
                )
                if not (is_example := id(call) in examples or None):
                    called += (name or "", call.arguments_text)
            answer = (*transcript.place(result.text), result.is_error) if result else (None,) * 3
            calls.append((position, turn, name, *arguments, *answer, is_example))

        hashes, totals = prompt_hashes(episode), Totals.of(episode, uses)
        actions = [row[2] or row[3] for row in steps]
        text = transcript.text
        shared = text[:system_end], text[system_end:shared_end]
        keys = [text_hash(part) if part else None for part in shared]
        details = (
            text[shared_end:],
            *keys,
            messages,
            dump_private_json(conversation.last) if conversation.last else None,
            None if episode.truth is None else dump_json(episode.truth),
            dump_json(episode.metadata) if episode.metadata else None,
            listed,
        )
        outcomes = [
            (position, escape(name), *split_number(value))
            for position, (name, value) in enumerate(episode.outcomes.items())
        ]
        rows = (
            [(*_episode_row(episode), *hashes, *totals)],
            [details],
            turns,
            steps,
            _term_rows(episode),
            outcomes,
            [(key,) for key in transcript.media],
            calls,
            [pack_numbers(episode, hashes, totals, called, actions)],
        )
        texts = {key: part for key, part in zip(keys, shared, strict=True) if key}
        return cls(rows, texts | transcript.media)

    def decode(self) -> Episode:
        return from_rows(self.rows[: len(READ)], self.shared_texts)


def _shared_ends(conversation: Conversation, transcript: TranscriptWriter) -> tuple[int, int]:
    """Where the system message and the first prompt end, if they are long enough to share."""
    if not conversation.ends:
        return 0, 0
    first = conversation.select(conversation.contexts[0])
    end = 0
    if (spans := transcript.prompts[0]) and not transcript.is_flat:
        end = spans[0][1] if spans[0][0] == 0 else 0
    elif first and transcript.is_flat:
        end = transcript.offsets[len(first)]
    if end < MIN_LENGTH:
        return 0, 0
    system_end = 0
    if first and first[0].get("role") in SYSTEM_ROLES:
        system_end = sum(transcript.place(text_of(first[0].get("content")), 0))
    system_end = system_end if MIN_LENGTH <= system_end <= end else 0
    return system_end, end if end - system_end >= MIN_LENGTH else system_end


def _pack_messages(conversation: Conversation, transcript: TranscriptWriter) -> str:
    messages, packed = conversation.messages, []
    for index, new, reply in parts(conversation):
        turn = -1 if index is None else index
        for position in new if reply is None else range(new.start, reply + 1):
            message = messages[position]
            # A reply first appears in the next turn's prompt.
            at = turn + (position == reply)
            packed.append(None if message is None else transcript.pack_message(message, at))
    return dump_private_json(packed)


def _turn_rows(
    turns: Sequence[Turn], conversation: Conversation, transcript: TranscriptWriter, shared_end: int
) -> list[Row]:
    def place(text: str | None, index: int, within: str | None) -> tuple[int | None, int | None]:
        if text is None:
            return _NO_PLACE
        start, length = transcript.place(text, index + 1, within, shared_end)
        return start - shared_end, length

    rows = []
    for index, turn in enumerate(turns):
        end, has_reply = conversation.ends[index], conversation.has_reply[index]
        reply = (has_reply and conversation.messages[end - 1]) or {}
        content = reply.get("content") if type(reply.get("content")) is str else None
        calls = None
        if turn.tool_calls:
            is_same = _are_identical(turn.tool_calls, reply.get("tool_calls"))
            calls = (
                _IN_REPLY
                if is_same
                else dump_private_json(transcript.pack(turn.tool_calls, index + 1))
            )
        position = conversation.contexts[index], end, has_reply, held_prompt(turn) is FLAT
        rows.append(
            (
                index,
                turn.finish_reason and escape(turn.finish_reason),
                turn.parsed_ok,
                turn.input_tokens,
                turn.output_tokens,
                *split_number(turn.latency_s),
                *split_number(turn.cost),
                calls,
                dump_private_json(position),
                *_prompt_columns(transcript.prompts[index]),
                *place(turn.completion, index, content),
                *place(turn.reasoning, index, content),
            )
        )
    return rows


def _are_identical(calls: list[Any], others: Any) -> bool:
    """Compare strictly, since `==` would equate 1 with True and ignore the order of keys."""
    return calls == others and (all(map(is_, calls, others)) or repr(calls) == repr(others))


def _prompt_columns(spans: list[Span] | None) -> tuple[Any, ...]:
    """A prompt's spans as columns: the length of its prefix of the transcript, the middle spans as
    JSON, and the start and length of the last span."""
    if spans is None:
        return None, None, None, None
    prefix = spans[0][1] if spans and spans[0][0] == 0 else 0
    if prefix and len(spans) == 1:
        return prefix, None, 0, 0
    *middle, last = [(start, stop - start) for start, stop in spans[bool(prefix) :]] or [(0, 0)]
    return prefix, dump_private_json(middle) if middle else None, *last


def _step_rows(
    episode: Episode, conversation: Conversation, transcript: TranscriptWriter
) -> list[Row]:
    rows = []
    for index, step in enumerate(episode.steps):
        observation: Row = (None, None, None, None)
        if step.observation is not None:
            turn, shown = episode.turn_index(index), None
            if turn is not None and (context := conversation.contexts[turn]):
                content = conversation.messages[context[-1][1] - 1].get("content")
                shown = content if isinstance(content, str) else None
            observation = transcript.observation(step.observation, turn, shown)
        rows.append(
            (
                index,
                step.turn,
                None if step.action is None else dump_json(step.action),
                step.action_label and escape(step.action_label),
                step.done,
                dump_json(step.info) if step.info else None,
                *split_number(step.reward),
                *observation,
            )
        )
    return rows


def _term_rows(episode: Episode) -> list[Row]:
    rows: list[Row] = []
    for step, terms in (*enumerate([step.terms for step in episode.steps]), (None, episode.terms)):
        for term, value in terms.items():
            rows.append((len(rows), step, escape(term), *split_number(value)))
    return rows


def _list_entries(
    found: Sequence[Entry],
    turns: Sequence[Turn],
    conversation: Conversation,
    transcript: TranscriptWriter,
) -> str:
    """For the view `messages`: `[turn, role, start, length]` of each. With no start, the message
    is the last `length` characters of its turn's prompt."""
    listed: list[Row] = []
    for turn, message, is_reply in found:
        text, role = message.text, escape(message.role)
        if turn is None:
            listed.append((turn, role, *transcript.place(text)))
        elif is_reply:
            listed.append((turn, role, *transcript.place(text, turn + 1, turns[turn].completion)))
        elif conversation.contexts[turn]:
            listed.append((turn, role, *transcript.place(text, turn)))
        else:
            listed.append((turn, role, None, len(escape(text))))
    return to_json(listed).decode()


def _episode_row(episode: Episode) -> Row:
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
        *split_number(episode.advantage),
    )


def from_rows(rows: Sequence[Sequence[Row]], shared_texts: Mapping[str, str]) -> Episode:
    """Rebuild an episode from its rows of each table of `READ`."""
    [details], turn_rows = rows[1:3]
    transcript = TranscriptReader(details, shared_texts)
    conversation = Conversation(list(map(transcript.message, load_json(details[3]))))
    conversation.last = load_json(details[4]) if details[4] else []
    prompts = PromptText(transcript.text, unescape if transcript.has_escapes else None)
    turns = [_turn(row, conversation, transcript, prompts) for row in turn_rows]
    last_messages = conversation.select(conversation.last)
    return Episode.restore(episode_fields(rows, transcript, turns, last_messages))


def episode_fields(
    rows: Sequence[Sequence[Row]], transcript: TranscriptReader, turns: list[Any], last: list[Any]
) -> dict[str, Any]:
    [head], [details], _, step_rows, term_rows, outcomes, _ = rows
    task, seed, sample, scenario, difficulty, train_step, group, split, status, error = head[:10]
    truth, metadata = details[5:7]
    terms: dict[int | None, dict[str, float | None]] = defaultdict(dict)
    for _, step, term, value, kind in term_rows:
        terms[step][unescape(term)] = read_number(value, kind)
    return {
        "task": unescape(task),
        "seed": seed,
        "sample": sample,
        "scenario": scenario and unescape(scenario),
        "difficulty": difficulty and unescape(difficulty),
        "train_step": train_step,
        "group": group and unescape(group),
        "split": split and unescape(split),
        "truth": truth and load_json(truth),
        "metadata": load_json(metadata) if metadata else {},
        "status": status,
        "error": error and unescape(error),
        "total_reward": read_number(head[12], head[13]),
        "env_reward": read_number(head[14], head[15]),
        "terminal_reward": read_number(head[16], head[17]),
        "terms": terms[None],
        "advantage": read_number(head[20], head[21]),
        "success": _flag(head[10]),
        "score": read_number(head[18], head[19]),
        "outcomes": {unescape(name): read_number(v, kind) for _, name, v, kind in outcomes},
        "turns": turns,
        "steps": [_step(row, terms[row[0]], transcript) for row in step_rows],
        "last_messages": last,
    }


def _turn(
    row: Row, conversation: Conversation, transcript: TranscriptReader, prompts: PromptText
) -> Turn:
    """Rebuild a turn from its row, and add it to the conversation."""
    packed_calls, (context, end, has_reply, is_flat) = row[9], load_json(row[10])
    conversation.contexts.append(context)
    conversation.ends.append(end)
    conversation.has_reply.append(has_reply)
    prompt: HeldPrompt = FLAT if is_flat else None
    if not is_flat and (spans := prompt_spans(row)):
        prompt = LazyPrompt(prompts, spans)
    calls = []
    if packed_calls == _IN_REPLY:
        calls = list(conversation.messages[end - 1]["tool_calls"])
    elif packed_calls:
        calls = transcript.unpack(*load_json(packed_calls))
    return Turn.restore(turn_fields(row, transcript, Context(conversation, row[0]), prompt, calls))


def prompt_spans(turn_row: Row) -> list[Span] | None:
    prefix, middle, start, length = turn_row[11:15]
    if start is None:
        return None
    places = [(0, prefix), *(load_json(middle) if middle else ()), (start, length)]
    return [(first, first + size) for first, size in places]


def turn_fields(
    row: Row, transcript: TranscriptReader, messages: Any, prompt: HeldPrompt, calls: list[Any]
) -> dict[str, Any]:
    _, finish_reason, parsed_ok, input_tokens, output_tokens, latency, latency_kind = row[:7]
    return {
        "messages": messages,
        "prompt": prompt,
        "completion": transcript.reply(row[15], row[16]),
        "reasoning": transcript.reply(row[17], row[18]),
        "finish_reason": finish_reason and unescape(finish_reason),
        "parsed_ok": _flag(parsed_ok),
        "latency_s": read_number(latency, latency_kind),
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "tool_calls": calls,
        "cost": read_number(row[7], row[8]),
    }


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
    return Step.restore(fields)


def _flag(stored: int | None) -> bool | None:
    return None if stored is None else bool(stored)
