"""An episode in reading order, for transcripts, HTML reports and MLflow traces."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from rollbook.records.conversation import ToolUse, tool_uses
from rollbook.records.episode import Episode, Step, Turn
from rollbook.records.message import TOOL, ChatMessage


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
