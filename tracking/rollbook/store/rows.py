"""An episode as the rows of its six tables, and back.

Rows are tuples that go to the driver as they are: dictionaries and SQLAlchemy's column types
would cost several times as much as the database does.
"""

from collections import defaultdict
from collections.abc import Sequence

from rollbook.records.episode import Episode, Step, Turn
from rollbook.store import tables
from rollbook.store.bulk import Row
from rollbook.store.encoding import (
    dump_json,
    escape,
    load_json,
    read_number,
    split_number,
    unescape,
)
from rollbook.store.transcript import TranscriptReader, TranscriptWriter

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
    tables.details: ("transcript", "messages", "truth", "metadata"),
    tables.turns: (
        *("turn", "finish_reason", "parsed_ok", "input_tokens", "output_tokens"),
        *("latency_s", "latency_s_kind"),
        *("messages", "prompt_shared", "prompt_start", "prompt_length"),
        *("completion_start", "completion_length", "reasoning_start", "reasoning_length"),
    ),
    tables.steps: (
        *("step", "turn", "action", "action_label", "done", "observation", "info"),
        *("reward", "reward_kind"),
    ),
    tables.terms: ("position", "step", "term", "value", "value_kind"),
    tables.outcomes: ("position", "name", "value", "value_kind"),
}


def to_rows(episode: Episode) -> Rows:
    transcript = TranscriptWriter(episode.turns)
    turns = [
        (
            index,
            turn.finish_reason and escape(turn.finish_reason),
            turn.parsed_ok,
            turn.input_tokens,
            turn.output_tokens,
            *split_number(turn.latency_s),
            *transcript.turn_columns(turn),
        )
        for index, turn in enumerate(episode.turns)
    ]
    steps = [
        (
            index,
            step.turn,
            None if step.action is None else dump_json(step.action),
            step.action_label and escape(step.action_label),
            step.done,
            None if step.observation is None else dump_json(step.observation),
            dump_json(step.info) if step.info else None,
            *split_number(step.reward),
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
    details = (
        transcript.text,
        dump_json(transcript.messages),
        None if episode.truth is None else dump_json(episode.truth),
        dump_json(episode.metadata) if episode.metadata else None,
    )
    return [_head_row(episode)], [details], turns, steps, terms, outcomes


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


def from_rows(rows: Rows) -> Episode:
    [head], [(text, messages, truth, metadata)], turns, steps, term_rows, outcomes = rows
    task, seed, sample, scenario, difficulty, train_step, group, split, status, error = head[:10]
    transcript = TranscriptReader(text, load_json(messages))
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
        turns=[_turn(row, transcript) for row in turns],
        steps=[_step(row, terms[row[0]]) for row in steps],
    )


# Turns and steps were checked on their way in, and checking copies each turn's whole history.
# Filling in a blank one takes half as long as `model_construct`.
_BLANK_TURN, _BLANK_STEP = Turn(), Step()


def _turn(row: Row, transcript: TranscriptReader) -> Turn:
    _, finish_reason, parsed_ok, input_tokens, output_tokens, latency, latency_kind = row[:7]
    messages, prompt, completion, reasoning = transcript.turn_fields(row[7:])
    fields = {
        "messages": messages,
        "prompt": prompt,
        "completion": completion,
        "reasoning": reasoning,
        "finish_reason": finish_reason and unescape(finish_reason),
        "parsed_ok": _flag(parsed_ok),
        "latency_s": read_number(latency, latency_kind),
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
    }
    return _BLANK_TURN.model_copy(update=fields)


def _step(row: Row, terms: dict[str, float | None]) -> Step:
    _, turn, action, label, done, observation, info, reward, reward_kind = row
    fields = {
        "turn": turn,
        "action": action and load_json(action),
        "action_label": label and unescape(label),
        "reward": read_number(reward, reward_kind),
        "terms": terms,
        "done": _flag(done),
        "observation": observation and load_json(observation),
        "info": load_json(info) if info else {},
    }
    return _BLANK_STEP.model_copy(update=fields)


def _flag(stored: int | None) -> bool | None:
    return None if stored is None else bool(stored)
