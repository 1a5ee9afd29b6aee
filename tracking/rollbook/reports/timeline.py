"""An episode in reading order, for transcripts, HTML reports and MLflow traces."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rollbook.records.episode import Episode, Message, Step, Turn


@dataclass(frozen=True)
class Call:
    """A turn, without the history that it repeats."""

    index: int
    turn: Turn
    said: list[tuple[str, str]]
    """What was added to the conversation before it, as (role, text)."""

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
    def answered(self) -> list[tuple[str, str]]:
        completion = "(empty)" if self.turn.completion == "" else self.turn.completion
        parts = {"reasoning": self.turn.reasoning, "completion": completion}
        return [(name, text) for name, text in parts.items() if text]


@dataclass(frozen=True)
class Move:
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


Entry = tuple[Call | None, Move | None]


def moves(episode: Episode) -> Iterator[Move]:
    total = 0.0
    for index, step in enumerate(episode.steps):
        total += step.reward or 0.0
        yield Move(index, step, total)


def timeline(episode: Episode) -> Iterator[Entry]:
    """Each turn with the first step that it caused; any further steps follow without a turn."""
    by_turn: dict[int | None, list[Move | None]] = defaultdict(list)
    for move in moves(episode):
        by_turn[episode.turn_index(move.index)].append(move)
    for index, turn in enumerate(episode.turns):
        first, *further = by_turn[index] or [None]
        yield Call(index, turn, _new_input(episode, index)), first
        yield from ((None, move) for move in further)
    yield from ((None, move) for move in by_turn[None])


def without_history(episode: Episode) -> Episode:
    """Each turn with only what it added, since whole prompts grow with the square of the turns."""
    turns = []
    for index, turn in enumerate(episode.turns):
        messages, prompt = _added(episode, index)
        turns.append(turn.model_copy(update={"messages": messages, "prompt": prompt}))
    return episode.model_copy(update={"turns": turns})


def _added(episode: Episode, index: int) -> tuple[list[Message], str | None]:
    """A turn's messages and prompt, without the history and the previous completion."""
    turn = episode.turns[index]
    if index == 0:
        return turn.messages, turn.prompt
    previous = episode.turns[index - 1]
    if not turn.messages:
        return [], turn.prompt and turn.prompt.removeprefix(previous.prompt or "")
    if turn.messages[: len(previous.messages)] != previous.messages:
        return turn.messages, turn.prompt
    messages = turn.messages[len(previous.messages) :]
    is_echo = bool(messages) and messages[0].get("content") == previous.completion
    return messages[is_echo:], None


def _new_input(episode: Episode, index: int) -> list[tuple[str, str]]:
    messages, prompt = _added(episode, index)
    said = [(str(message.get("role")), str(message.get("content") or "")) for message in messages]
    return said or ([("prompt", prompt)] if prompt else [])
