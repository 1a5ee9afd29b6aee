"""What the model itself wrote in an episode, and the features that a scan looks for in it.

Text stays escaped as it is stored, so that a feature and its SQL count alike.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from rollbook.records.values import unescape

SEPARATOR = "\0"
"""No stored text has it."""
FeatureKind = Literal["phrase", "tool", "length", "repetition"]

_ANSWER_MARKS = ("<answer>", "\\boxed{", "####", "answer:")
_ENDING = 400
_MARKUP = re.compile(r"</?\w{1,40}>|```\w*|\*\*")
_WORD = re.compile(r"\w")


class ModelOutput(NamedTuple):
    text: str
    """An episode's completions, reasoning and tool arguments, with `SEPARATOR` between them."""
    length: int
    """Without the separators."""
    tools: Sequence[str] = ()
    """The names of the tools that it called."""
    last_reply: str = ""

    @property
    def final_answer(self) -> str:
        """The line that the last reply marks as its answer, or else its last, in lower case."""
        ending = self.last_reply[-_ENDING:].lower()
        start, mark = max((ending.rfind(mark), mark) for mark in _ANSWER_MARKS)
        if start >= 0:
            ending = ending[start + len(mark) :]
            if mark == "\\boxed{":
                ending = ending.partition("\n")[0].rpartition("}")[0]
        lines = _MARKUP.sub("\n" if start >= 0 else "", ending).split("\n")
        line = next(filter(_WORD.search, lines if start >= 0 else reversed(lines)), "")
        return unescape(line.strip(" .!\t\r"))


@dataclass(frozen=True)
class Phrase:
    kind: ClassVar[FeatureKind] = "phrase"
    stored: str

    def __str__(self) -> str:
        return unescape(self.stored)

    def holds(self, output: ModelOutput) -> bool:
        return self.stored in output.text


@dataclass(frozen=True)
class Tool:
    kind: ClassVar[FeatureKind] = "tool"
    stored: str

    def __str__(self) -> str:
        return unescape(self.stored)

    def holds(self, output: ModelOutput) -> bool:
        return self.stored in output.tools


@dataclass(frozen=True)
class Length:
    kind: ClassVar[FeatureKind] = "length"
    characters: int
    is_under: bool

    def __str__(self) -> str:
        return f"{'under' if self.is_under else 'at least'} {self.characters:,} characters"

    def holds(self, output: ModelOutput) -> bool:
        return (output.length < self.characters) == self.is_under


@dataclass(frozen=True)
class Repetition:
    """A reply that loops: the stretch at its end, or three quarters in, recurs throughout."""

    kind: ClassVar[FeatureKind] = "repetition"
    SIZE, TIMES, QUARTERS = 30, 4, (3, 4)

    def __str__(self) -> str:
        return f"the same {self.SIZE} characters {self.TIMES} times or more"

    def holds(self, output: ModelOutput) -> bool:
        for part in output.text.split(SEPARATOR):
            for quarters in self.QUARTERS if len(part) >= self.SIZE * self.TIMES else ():
                end = len(part) * quarters // 4
                if part.count(part[end - self.SIZE : end]) >= self.TIMES:
                    return True
        return False


Feature = Phrase | Tool | Length | Repetition
