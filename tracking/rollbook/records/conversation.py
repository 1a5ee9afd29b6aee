"""Reading a conversation: its messages and tool calls, and what the model itself wrote.

A `ModelOutput` stays escaped as it is stored, so that a feature and its SQL count alike.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from rollbook.records.message import (
    ASSISTANT,
    TOOL,
    USER,
    ChatMessage,
    Message,
    ToolCall,
    normalize,
    read_tool_call,
)
from rollbook.records.prompts import FLAT, LazyPrompt, PromptLayout, PromptLog
from rollbook.records.reasoning import split_reasoning
from rollbook.records.turn import Conversation, Turn, held_prompt, peek_messages
from rollbook.records.values import unescape

SEPARATOR = "\0"
"""It separates the parts of a `ModelOutput`. Stored text never contains it."""
FeatureKind = Literal["phrase", "tool", "length", "repetition"]

_ANSWER_MARKS = ("<answer>", "\\boxed{", "####", "answer:")
_ENDING = 400
_MARKUP = re.compile(r"</?\w{1,40}>|```\w*|\*\*")
_WORD = re.compile(r"\w")


class Entry(NamedTuple):
    """A message, with the turn that it belongs to."""

    turn: int | None
    """The turn that wrote it, or else was first given it. None after the last reply."""
    message: ChatMessage
    is_reply: bool = False
    """Whether that turn wrote it. An assistant message can also be an example in a prompt."""


class ToolUse(NamedTuple):
    """A call and its result, either of which may be missing."""

    turn: int | None
    call: ToolCall | None
    result: ChatMessage | None


def parts(conversation: Conversation) -> Iterator[tuple[int | None, range, int | None]]:
    """For each turn: its index, the positions of its new messages, and the position of its reply. A
    last item, whose index is None, has the messages after the last turn."""
    start = 0
    for index, end in enumerate(conversation.ends):
        reply = end - 1 if conversation.has_reply[index] else None
        yield index, range(start, end if reply is None else reply), reply
        start = end
    yield None, range(start, len(conversation.messages)), None


def entries(conversation: Conversation, turns: Sequence[Turn]) -> list[Entry]:
    """The conversation as typed messages. For a turn that has a prompt but no messages, the text
    that it adds to the previous prompt becomes a user message."""
    messages, found = conversation.messages, []
    for index, new, reply in parts(conversation):
        for position in new:
            if (message := messages[position]) is not None:
                for one in normalize(message):
                    found.append(Entry(index, one))
            elif added := _added_prompt(turns, index or 0):
                found.append(Entry(index, ChatMessage(USER, added)))
        if reply is not None and index is not None:
            found.append(Entry(index, _reply(turns[index], messages[reply]), True))
    return found


def as_dictionaries(conversation: Conversation, turns: Sequence[Turn]) -> list[Message | None]:
    """Each message exactly as it was given, or else in OpenAI's shape. None is left only for a
    prompt that adds nothing."""
    messages = list(conversation.messages)
    for index, new, reply in parts(conversation) if None in messages else ():
        if new and messages[new[0]] is None and (added := _added_prompt(turns, index or 0)):
            messages[new[0]] = {"role": USER, "content": added}
        if reply is not None and index is not None and messages[reply] is None:
            messages[reply] = _as_message(turns[index])
    return messages


def has_only_flat_prompts(turns: Sequence[Turn]) -> bool:
    return all((held := held_prompt(turn)) is FLAT or held is None for turn in turns)


def lay_out_prompts(turns: Sequence[Turn], encode: Callable[[str], str]) -> PromptLayout:
    """Lay out the turns' prompts so that shared text is held once. Some turn must have a prompt."""
    held = [held_prompt(turn) for turn in turns]
    lazy = [prompt if isinstance(prompt, LazyPrompt) else None for prompt in held]
    sources = {
        None if one is None else one.source
        for one, p in zip(lazy, held, strict=True)
        if p is not None
    }
    if len(sources) > 1 or (source := sources.pop()) is None or source.decode:
        if len(turns) == 1:
            text = encode(turns[0].prompt or "")
            return PromptLayout(text, [[(0, len(text))]])
        log = PromptLog()
        lazy = [
            None if prompt is None else log.add(turn.prompt or "", peek_messages(turn))
            for turn, prompt in zip(turns, held, strict=True)
        ]
    return PromptLayout.of(lazy, encode)


def tool_uses(entries: Iterable[Entry]) -> list[ToolUse]:
    """Pair each result with the nearest earlier call that is unanswered and has its id.

    Ids repeat or are absent in real logs. Where either side has none, the calls of one message
    are answered in their order.
    """
    uses: list[ToolUse] = []
    # The unanswered calls by id, and all of them under None. The last in a list is answered next.
    waiting: dict[str | None, list[int]] = defaultdict(list)
    without_id: list[int] = []
    for turn, message, _ in entries:
        index = len(uses) + len(message.tool_calls)
        for call in message.tool_calls:
            uses.append(ToolUse(turn, call, None))
        for call in reversed(message.tool_calls):
            waiting[None].append(index := index - 1)
            (without_id if call.id is None else waiting[call.id]).append(index)
        if message.role != TOOL:
            continue
        for candidates in (waiting[message.call_id], without_id):
            while candidates and uses[candidates[-1]].result is not None:
                candidates.pop()
            if candidates:
                index = candidates.pop()
                uses[index] = ToolUse(uses[index].turn, uses[index].call, message)
                break
        else:
            uses.append(ToolUse(turn, None, message))
    return uses


def _reply(turn: Turn, repeated: Message | None) -> ChatMessage:
    """What the model wrote. Some logs have its calls only in the message that repeats it."""
    text, reasoning = split_reasoning(turn.completion or "")
    reasoning, calls = turn.reasoning or reasoning, tuple(map(read_tool_call, turn.tool_calls))
    if repeated is None or _adds_nothing(repeated, turn):
        return ChatMessage(ASSISTANT, text, reasoning, calls)
    [other] = normalize(repeated)
    text = text if turn.completion else other.text
    return ChatMessage(ASSISTANT, text, reasoning or other.reasoning, calls or other.tool_calls)


def _adds_nothing(message: Message, turn: Turn) -> bool:
    """Whether the message merely repeats the turn's reply, so that it need not be parsed."""
    keys = ("role", "content", "tool_calls") if turn.tool_calls else ("role", "content")
    return tuple(message) == keys and (message["content"] or "") == turn.completion


def _as_message(turn: Turn) -> Message:
    calls = [read_tool_call(call).as_dict() for call in turn.tool_calls]
    extras = {"reasoning_content": turn.reasoning, "tool_calls": calls}
    message = {"role": ASSISTANT, "content": turn.completion}
    return message | {key: value for key, value in extras.items() if value}


def _added_prompt(turns: Sequence[Turn], index: int) -> str:
    prompt = turns[index].prompt or ""
    previous = turns[index - 1].prompt if index else None
    if not previous or prompt == previous or not prompt.startswith(previous):
        return prompt
    added, reply = prompt[len(previous) :].lstrip(), turns[index - 1].completion or ""
    return added.removeprefix(reply.strip()).lstrip()


class ModelOutput(NamedTuple):
    text: str
    """An episode's completions, reasoning and tool arguments, with `SEPARATOR` between them."""
    length: int
    """The length of `text` without the separators."""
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
    """A reply that loops: the substring at its end, or three quarters in, occurs repeatedly."""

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
