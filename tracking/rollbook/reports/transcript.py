"""One episode as a timeline of model calls and steps, and as text for the terminal."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rollbook.records.annotation import Annotation
from rollbook.records.conversation import ToolUse, tool_uses
from rollbook.records.episode import Episode, Step, Turn
from rollbook.records.message import TOOL, ChatMessage
from rollbook.records.reasoning import THINK_TAGS
from rollbook.text import number, one_line, printable

_OUR_KEYS = (THINK_TAGS, "messages", "last_messages")
_MAX_METADATA = 600


class Block(NamedTuple):
    """A piece of a transcript, under a heading such as `user` or `tool call search`."""

    heading: str
    text: str


@dataclass
class ModelCall:
    """A turn, without the history that it repeats."""

    index: int | None
    """None for the messages that follow the last turn."""
    turn: Turn
    given: list[ChatMessage] = field(default_factory=list)
    """What was added to the conversation before it, but for results that stand by their calls."""
    reply: ChatMessage | None = None
    tool_uses: list[ToolUse] = field(default_factory=list)

    @property
    def title(self) -> str:
        return "After the last turn" if self.index is None else f"Turn {self.index}"

    @property
    def facts(self) -> list[str]:
        turn = self.turn
        facts = [
            turn.latency_s is not None and f"{turn.latency_s:.2f} s",
            turn.input_tokens is not None and f"{turn.input_tokens} tokens in",
            turn.output_tokens is not None and f"{turn.output_tokens} tokens out",
            turn.finish_reason and f"finish reason: {turn.finish_reason}",
            turn.parsed_ok is False and "could not be parsed",
        ]
        return [fact for fact in facts if isinstance(fact, str) and fact]

    @property
    def written(self) -> tuple[str, str]:
        """The reply's reasoning and its answer, with any `<think>` tags where they were written."""
        completion = self.turn.completion
        if self.reply is None:
            return "", ""
        if not completion or completion == self.reply.text:
            return self.reply.reasoning or "", self.reply.text
        answer = self.reply.text if completion.endswith(self.reply.text) else completion
        thoughts = self.turn.reasoning, completion.removesuffix(answer)
        return "\n".join(filter(None, thoughts)), answer

    @property
    def has_failed_call(self) -> bool:
        results = (*self.given, *(use.result for use in self.tool_uses))
        return any(result and result.reports_failure for result in results)

    @property
    def inputs(self) -> list[Block]:
        is_bare = self.index is not None and not self.turn.messages
        return [
            block
            for message in self.given
            for block in _blocks("prompt" if is_bare else message.role or "message", message)
        ]

    @property
    def outputs(self) -> list[Block]:
        blocks = list(_blocks("completion", self.reply)) if self.reply else []
        return blocks + [block for use in self.tool_uses for block in _tool_blocks(use)]


@dataclass(frozen=True)
class TimelineStep:
    """A step, with the reward so far."""

    index: int
    step: Step
    total: float

    @property
    def action(self) -> str:
        return self.step.action_label or json.dumps(self.step.action, ensure_ascii=False)

    @property
    def terms(self) -> dict[str, float | None]:
        return {name: value for name, value in self.step.terms.items() if value != 0}


Entry = tuple[ModelCall | None, TimelineStep | None]
_ENDING = None, Turn()


def moves(episode: Episode) -> Iterator[TimelineStep]:
    total = 0.0
    for index, step in enumerate(episode.steps):
        total += step.reward or 0.0
        yield TimelineStep(index, step, total)


def timeline(episode: Episode) -> Iterator[Entry]:
    """Each turn with the first step that it caused; any further steps follow without a turn."""
    by_turn: dict[int | None, list[TimelineStep | None]] = defaultdict(list)
    for move in moves(episode):
        by_turn[episode.turn_index(move.index)].append(move)
    *calls, ending = _model_calls(episode)
    for call in calls:
        first, *further = by_turn[call.index] or [None]
        yield call, first
        yield from ((None, move) for move in further)
    if ending.given or ending.tool_uses:
        yield ending, None
    yield from ((None, move) for move in by_turn[None])


def conversation_text(episode: Episode) -> str:
    """What a judge or a reviewer reads. Rewards and outcomes are left out, as they would sway."""
    calls = (call for call, _ in timeline(episode) if call)
    blocks = (block for call in calls for block in (*call.inputs, *call.outputs))
    names = {"completion": "model", "reasoning": "model's reasoning"}
    return "\n\n".join(f"[{names.get(heading, heading)}]\n{text}" for heading, text in blocks)


def _model_calls(episode: Episode) -> list[ModelCall]:
    calls = {index: ModelCall(index, turn) for index, turn in [*enumerate(episode.turns), _ENDING]}
    entries = episode.entries()
    # Calls in a prompt's examples stay where they are, and so do their results.
    uses = tool_uses(entry for entry in entries if entry.is_reply or entry.message.role == TOOL)
    answers = {id(use.result) for use in uses if use.call}
    for index, message, is_reply in entries:
        if is_reply:
            calls[index].reply = message
        elif id(message) not in answers:
            calls[index].given.append(message)
    for use in uses:
        if use.call:
            calls[use.turn].tool_uses.append(use)
    return list(calls.values())


def _blocks(heading: str, message: ChatMessage) -> Iterator[Block]:
    if message.reasoning:
        yield Block("reasoning", message.reasoning)
    if message.text.strip() or not message.tool_calls:
        yield Block(_result_heading(message) if message.role == TOOL else heading, _text(message))
    if heading != "completion":
        for call in message.tool_calls:
            yield from _tool_blocks(ToolUse(None, call, None))


def _tool_blocks(use: ToolUse) -> Iterator[Block]:
    if use.call:
        yield Block(f"tool call {use.call.name or '(no name)'}", use.call.arguments_text or "{}")
    if use.result:
        yield Block(_result_heading(use.result), _text(use.result))


def _result_heading(result: ChatMessage) -> str:
    return "tool error" if result.is_error else "tool result"


def _text(message: ChatMessage) -> str:
    return message.text if message.text.strip() else "(empty)"


def episode_steps(episode_id: int, episode: Episode) -> str:
    """An episode's result, and a few lines for each step."""
    lines = [_heading(episode_id, episode)]
    lines += [line for move in moves(episode) for line in _move_lines(move)]
    if not episode.steps and episode.status != "error":
        lines.append(
            "  no steps"
            + (": no action could be parsed from the completion" if episode.turns else "")
        )
    return "\n".join(lines)


def transcript(episode_id: int, episode: Episode, annotations: Iterable[Annotation] = ()) -> str:
    """Every message and step, in order."""
    lines = [_heading(episode_id, episode)]
    for call, move in timeline(episode):
        lines += _call_lines(call) if call else []
        lines += _move_lines(move) if move else []
    closing = [f"{name}: {one_line(text)}" for name, text in closing_facts(episode).items()]
    closing += map(_annotation_line, annotations)
    return "\n".join([*lines, "", *closing]).rstrip()


def closing_facts(episode: Episode) -> dict[str, str]:
    metadata = {name: value for name, value in episode.metadata.items() if name not in _OUR_KEYS}
    facts = {
        "Episode-level reward terms": pairs(episode.terms, signed=True),
        "Outcomes": pairs(episode.outcomes),
        "Ground truth": "" if episode.truth is None else _json(episode.truth),
        "Metadata": one_line(_json(metadata), _MAX_METADATA) if metadata else "",
    }
    return {name: text for name, text in facts.items() if text}


def result_text(episode: Episode) -> str:
    results = {"reward": episode.total_reward, "success": episode.success, "score": episode.score}
    return pairs({name: value for name, value in results.items() if value is not None})


def pairs(values: Mapping[str, float | None], *, signed: bool = False) -> str:
    """To four places, since one step's reward terms can be small."""
    return ", ".join(f"{name} {number(v, signed=signed, places=4)}" for name, v in values.items())


def _annotation_line(annotation: Annotation) -> str:
    result = annotation.text or (
        "missing" if annotation.value is None else number(annotation.value)
    )
    reason = ": ".join(filter(None, [annotation.source, annotation.explanation]))
    return one_line(f"Annotation {annotation.name}: {result} ({reason})")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _heading(episode_id: int, episode: Episode) -> str:
    which = [f"task {one_line(str(episode.task), 80)}"]
    if episode.seed is not None:
        which.append(f"seed {episode.seed}, sample {number(episode.sample)}")
    elif episode.sample:
        which.append(f"sample {episode.sample}")
    if episode.train_step is not None:
        which.append(f"training step {episode.train_step}")
    if episode.group is not None:
        which.append(f"group {one_line(episode.group, 80)}")
    heading = f"Episode {episode_id} ({', '.join(which)}): {episode.status}"
    if episode.status == "error":
        return f"{heading}: {one_line(episode.error or 'no reason given')}"
    return ", ".join(filter(None, [heading, result_text(episode)]))


def _move_lines(move: TimelineStep) -> list[str]:
    reward = pairs({"reward": move.step.reward, "total": move.total}, signed=True)
    details = (move.step.info.get("note"), pairs(move.terms, signed=True))
    return [
        f"  step {move.index}: {one_line(move.action, 200)}: {reward}",
        *(f"      {one_line(str(text))}" for text in details if text),
    ]


def _call_lines(call: ModelCall) -> list[str]:
    facts = f" ({one_line(', '.join(call.facts), 200)})" if call.facts else ""
    # The bar stops a model's output from being mistaken for Rollbook's.
    blocks = [
        f"  {one_line(name, 100)}:\n{textwrap.indent(printable(text.strip()), '    | ', bool)}"
        for name, text in (*call.inputs, *call.outputs)
    ]
    return ["", call.title + facts, *blocks]
