"""A conversation of any length, with 2,200 characters a turn, of which no message repeats."""

import random
from typing import Any

from rollbook import Environment, Start, Transition

Message = dict[str, str]

_RULES = "Answer each report."
_LENGTH = 1100


def _text(name: str) -> str:
    return random.Random(name).randbytes(_LENGTH).hex(" ", 3)[:_LENGTH].strip()


def reply(messages: list[Message]) -> str:
    """The instant model."""
    return _text(f"reply {len(messages) // 2}")


class Dialogue(Environment):
    """It ends only at the limit on steps."""

    def instructions(self, mode: str) -> str:
        return _RULES

    def reset(self, seed: int, scenario: str | None = None, difficulty: str | None = None) -> Start:
        self._seed, self._turn = seed, 0
        return Start(_text(f"report {seed} 0"))

    def parse(self, completion: str) -> int:
        return len(completion)

    def step(self, action: int) -> Transition:
        self._turn += 1
        return Transition(_text(f"report {self._seed} {self._turn}"), 1.0)


def conversation(turns: int) -> list[Message]:
    """What `evaluate` gives for the seed 0."""
    messages = [{"role": "system", "content": _RULES}]
    for turn in range(turns):
        messages.append({"role": "user", "content": _text(f"report 0 {turn}")})
        messages.append({"role": "assistant", "content": reply(messages)})
    return messages


def as_messages(turns: int) -> dict[str, Any]:
    return {"task": "dialogue", "messages": conversation(turns)}


def as_turns(turns: int, window: int | None = None) -> dict[str, Any]:
    """Each turn is given the system message and the history, or its last `window` messages."""
    system, *said = conversation(turns)
    return {
        "task": "dialogue",
        "turns": [
            {"messages": [system, *said[:at][-(window or at) :]], "completion": said[at]["content"]}
            for at in range(1, len(said), 2)
        ],
    }
