"""Each episode's first prompt and its hashes, which show whether a task id names one problem."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import ColumnElement, Connection, func, literal

from rollbook.records.episode import TASK_CHECKSUM, Episode, Message, Turn
from rollbook.records.message import SYSTEM_ROLES, USER, role_of, text_of
from rollbook.store import schema
from rollbook.store.arrays import Integers, Places
from rollbook.store.database import Store
from rollbook.store.encoding import load_json
from rollbook.store.rows import open_transcript, read_rows, read_turn, shared_texts_of
from rollbook.store.tables import details, episodes, turns

HASH_COLUMNS = ("prompt_hash", "system_hash")
CHECKSUM_PREFIX = "task checksum "
NO_PROMPT = 0
"""Both hashes of an episode that has no first prompt."""

_NOT_STORED = -1
_READ_AT_ONCE = 500
_START = 200


class FirstPrompt(NamedTuple):
    """What the model was first given, without what varies by tool, such as message ids."""

    user: str
    """Every message but the system's, or the whole prompt if it is not a conversation."""
    system: str
    rendered: str | None
    """The messages as one string, if the episode has both."""

    @classmethod
    def of(cls, messages: Sequence[Message], prompt: str | None) -> "FirstPrompt":
        if not messages:
            return cls(prompt or "", "", None)
        user: list[str] = []
        system: list[str] = []
        for message in messages:
            part = system if message.get("role") in SYSTEM_ROLES else user
            part.append(_text(message.get("content")))
        return cls("\n\n".join(user), "\n\n".join(system), prompt)

    @classmethod
    def from_checksum(cls, metadata: dict[str, Any]) -> "FirstPrompt | None":
        checksum = metadata.get(TASK_CHECKSUM)
        return cls(f"{CHECKSUM_PREFIX}{checksum}", "", None) if isinstance(checksum, str) else None

    def hashes(self) -> tuple[int, int]:
        """The values of `HASH_COLUMNS`. They are stored, so the function must never change."""
        if not (self.user or self.system):
            return NO_PROMPT, NO_PROMPT
        return _hash(self.user), _hash(self.system)


def prompt_hashes(episode: Episode) -> tuple[int, int]:
    if stand_in := FirstPrompt.from_checksum(episode.metadata):
        return stand_in.hashes()
    if not episode.turns:
        return NO_PROMPT, NO_PROMPT
    return FirstPrompt.of(episode.turns[0].messages, episode.turns[0].prompt).hashes()


def _text(content: Any) -> str:
    if isinstance(content, str | None):
        return content or ""
    if isinstance(content, list):
        return "\n".join(map(_text, content))
    if isinstance(content, dict) and isinstance(text := content.get("text"), str):
        return text
    return json.dumps(content, sort_keys=True)  # an image, for one


def _hash(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1 or 1  # positive, and within a BIGINT


def stored_hashes(connection: Connection) -> list[ColumnElement[Any]]:
    """What to select for `HASH_COLUMNS`, also in an old store. Pass it on to `fill_hashes`."""
    if not schema.has_conversations(connection):
        return [literal(_NOT_STORED).label(name) for name in HASH_COLUMNS]
    return [func.coalesce(episodes.c[name], _NOT_STORED) for name in HASH_COLUMNS]


def fill_hashes(connection: Connection, ids: Integers, user: Integers, system: Integers) -> None:
    """Compute, in place, the hashes of the episodes that were stored without them."""
    if not (missing := user == _NOT_STORED).any():
        return
    rows = [(owner, *prompt.hashes()) for owner, prompt in _read(connection, ids[missing].tolist())]
    owners, *hashes = np.array(rows, dtype=np.int64).reshape(-1, 3).T
    places = Places(ids[missing])
    user[missing], system[missing] = (places.spread(owners, each, NO_PROMPT) for each in hashes)


def read_first_prompts(store: Store, ids: Sequence[int]) -> dict[int, FirstPrompt]:
    """By episode id, for those that have a turn or a checksum."""
    with store.reading() as connection:
        return dict(_read(connection, ids))


def read_prompt_starts(store: Store, ids: Sequence[int]) -> dict[int, str]:
    """The first words that the user wrote, after any examples, by episode id."""
    with store.reading() as connection:
        found = ((at, first()) for at, _, first in _first_turns(connection, ids))
        starts = ((at, _question(turn)[: 2 * _START].split()) for at, turn in found if turn)
        return {at: " ".join(words)[:_START] for at, words in starts if words}


def _question(turn: Turn) -> str:
    asked = [text_of(one.get("content")) for one in turn.messages if role_of(one) == USER]
    return asked[-1] if asked else turn.prompt or ""


def _read(connection: Connection, ids: Sequence[int]) -> Iterator[tuple[int, FirstPrompt]]:
    for episode_id, metadata, first in _first_turns(connection, ids):
        if stand_in := metadata and FirstPrompt.from_checksum(load_json(metadata)):
            yield episode_id, stand_in
        elif turn := first():
            yield episode_id, FirstPrompt.of(turn.messages, turn.prompt)


def _first_turns(
    connection: Connection, ids: Sequence[int]
) -> Iterator[tuple[int, str | None, Callable[[], Turn | None]]]:
    """Each episode's id and stored metadata, and a function that reads its first turn."""
    is_old = not schema.has_conversations(connection)

    def first_turn(row: Any, rows: Any, shared_texts: Any) -> Turn | None:
        return read_turn(rows[0], open_transcript(row, shared_texts, 1)) if rows else None

    for start in range(0, len(ids), _READ_AT_ONCE):
        chunk = ids[start : start + _READ_AT_ONCE]
        found = read_rows(connection, details, chunk, is_old)
        shared_texts = shared_texts_of(connection, found)
        first_turns = read_rows(connection, turns, chunk, is_old, "turn = 0")
        for at, [row] in found.items():
            yield at, row[-1], partial(first_turn, row, first_turns.get(at), shared_texts)
