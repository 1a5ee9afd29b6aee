"""An episode as one conversation. Whatever shows or counts messages and tool calls starts here."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from rollbook.records.history import History
from rollbook.records.message import (
    ASSISTANT,
    TOOL,
    USER,
    ChatMessage,
    Message,
    ToolCall,
    normalize,
    plain_text,
    read_tool_call,
    role_of,
)
from rollbook.records.reasoning import split_reasoning, strip_reasoning

if TYPE_CHECKING:
    from rollbook.records.episode import Episode, Turn


class Entry(NamedTuple):
    """A message in its place."""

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


Place = tuple[int | None, Message | None, bool]
"""As `Entry`, with the message as it was given. A reply that no turn was given has none, and nor
has a prompt that came without messages."""


def conversation(episode: "Episode") -> list[Entry]:
    """Each message once, in order, however the turns repeat or drop them.

    A turn that has only a prompt gives what that adds to the one before, as the user's message.
    """
    return [entry for place in places(episode) for entry in entries_at(episode, place)]


def given_messages(episode: "Episode") -> list[Message]:
    """The same conversation as dictionaries: exactly as given, or else in OpenAI's shape."""
    return [message for place in places(episode) for message in given_messages_at(episode, place)]


def given_messages_at(episode: "Episode", place: Place) -> list[Message]:
    turn, message, is_reply = place
    if is_reply and turn is not None:
        return [message or _as_message(episode.turns[turn])]
    if message is not None:
        return [message]
    return [{"role": USER, "content": entry.message.text} for entry in entries_at(episode, place)]


def tool_uses(entries: Iterable[Entry]) -> list[ToolUse]:
    """Pair each result with the nearest earlier call that is unanswered and has its id.

    Ids repeat or are absent in real logs. Where either side has none, the calls of one message
    are answered in their order.
    """
    uses: list[ToolUse] = []
    # By id, and under None all of them. The next to be answered is the last of its list.
    waiting: dict[str | None, list[int]] = defaultdict(list)
    without_id: list[int] = []
    for turn, message, _ in entries:
        first = len(uses)
        uses += [ToolUse(turn, call, None) for call in message.tool_calls]
        for index, call in reversed(list(enumerate(message.tool_calls, first))):
            waiting[None].append(index)
            (without_id if call.id is None else waiting[call.id]).append(index)
        if message.role != TOOL:
            continue
        for candidates in (waiting[message.call_id], without_id):
            while candidates and uses[candidates[-1]].result is not None:
                candidates.pop()
            if candidates:
                index = candidates.pop()
                uses[index] = uses[index]._replace(result=message)
                break
        else:
            uses.append(ToolUse(turn, None, message))
    return uses


def places(episode: "Episode", history: History | None = None) -> list[Place]:
    turns = episode.turns
    history = history or History(turns)
    known, repeated = history.messages, set(history.replies.values())
    found: list[Place] = []
    unrepeated = _Unrepeated(turns, found)
    first = 0
    for index, turn in enumerate(turns):
        for number in range(first, first := history.counts[index]):
            if number not in repeated and not (
                unrepeated.by_text and unrepeated.take(known[number])
            ):
                found.append((index, known[number], False))
        if not turn.messages and vars(turn)["prompt"]:
            found.append((index, None, False))
        if index in history.replies:
            found.append((index, known[history.replies[index]], True))
        elif turn.completion is not None or turn.reasoning or turn.tool_calls:
            unrepeated.add(index)
    for message in _last_messages(episode):
        if not unrepeated.take(message):
            found.append((None, message, False))
    return found


def plain_text_at(episode: "Episode", place: Place) -> tuple[str, str] | None:
    """The role and text of `entries_at`, quickly, where it is one message with no tool in it."""
    index, message, is_reply = place
    text = None if message is None else plain_text(message)
    if is_reply and index is not None:
        turn = episode.turns[index]
        if turn.tool_calls or (message is not None and text is None):
            return None
        text = turn.completion
        return (ASSISTANT, text) if text and "think>" not in text else None
    return None if text is None or message is None else (message["role"], text)


def entries_at(episode: "Episode", place: Place) -> list[Entry]:
    index, message, is_reply = place
    if is_reply and index is not None:
        return [Entry(index, _reply(episode.turns[index], message), True)]
    if message is not None:
        return [Entry(index, one) for one in normalize(message)]
    added = _added_prompt(episode.turns, index or 0)
    return [Entry(index, ChatMessage(USER, added))] if added else []


class _Unrepeated:
    """Replies that the next turn was not given. A later one may be, as when two agents
    take turns, and the last reply may be among the last messages."""

    def __init__(self, turns: Sequence["Turn"], found: list[Place]) -> None:
        self._turns, self._found = turns, found
        self.by_text: dict[str, list[tuple[int, int]]] = {}

    def add(self, index: int) -> None:
        text = strip_reasoning(self._turns[index].completion or "")
        self.by_text.setdefault(text, []).append((len(self._found), index))
        self._found.append((index, None, True))

    def take(self, message: Message) -> bool:
        """Whether the message is one of them, which it then stands for."""
        if role_of(message) != ASSISTANT:
            return False
        if not (replies := self.by_text.get(normalize(message)[0].text)):
            return False
        place, index = replies.pop()
        self._found[place] = index, message, True
        return True


def _reply(turn: "Turn", repeated: Message | None) -> ChatMessage:
    """What the model wrote. Older episodes have its calls only where a later turn repeats it."""
    text, reasoning = split_reasoning(turn.completion or "")
    reasoning, calls = turn.reasoning or reasoning, tuple(map(read_tool_call, turn.tool_calls))
    if repeated is None:
        return ChatMessage(ASSISTANT, text, reasoning, calls)
    [other] = normalize(repeated)
    text = text if turn.completion else other.text
    return ChatMessage(ASSISTANT, text, reasoning or other.reasoning, calls or other.tool_calls)


def _as_message(turn: "Turn") -> Message:
    calls = [read_tool_call(call).as_dict() for call in turn.tool_calls]
    extras = {"reasoning_content": turn.reasoning, "tool_calls": calls}
    message = {"role": ASSISTANT, "content": turn.completion}
    return message | {key: value for key, value in extras.items() if value}


def _added_prompt(turns: Sequence["Turn"], index: int) -> str:
    prompt = turns[index].prompt or ""
    previous = turns[index - 1].prompt if index else None
    if not previous or prompt == previous or not prompt.startswith(previous):
        return prompt
    added, reply = prompt[len(previous) :].lstrip(), turns[index - 1].completion or ""
    return added.removeprefix(reply.strip()).lstrip()


def _last_messages(episode: "Episode") -> list[Message]:
    if episode.last_messages or not episode.metadata:
        return episode.last_messages
    # Where importers put them before an episode had the field.
    holders: list[Any] = [episode.metadata, episode.metadata.get("inspect")]
    for holder in holders:
        if isinstance(holder, dict) and isinstance(messages := holder.get("last_messages"), list):
            return [message for message in messages if isinstance(message, dict)]
    return []
