"""Long system messages, first prompts and images, stored once for all the episodes that have them.

An episode's whole transcript is its `system_text`, its `prompt_text` and then its own part.
"""

import hashlib
from collections.abc import Collection, Mapping
from functools import lru_cache

from sqlalchemy import Connection, delete, exists, select
from sqlalchemy.dialects import postgresql, sqlite

from rollbook.store.tables import details, media, texts

MIN_LENGTH = 512
"""A shorter text is not worth a row of its own."""

TEXT_COLUMNS = ("system_text", "prompt_text")

_AT_ONCE = 500


@lru_cache(maxsize=8)  # neighbouring episodes mostly share their prompts
def text_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def add_texts(connection: Connection, by_hash: Mapping[str, str]) -> None:
    """Store those that are new, and keep all from being removed until the transaction ends."""
    insert = sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert
    hashes = sorted(by_hash)  # so that two writers do not each wait for the other
    for first in range(0, len(hashes), _AT_ONCE):
        missing = hashes[first : first + _AT_ONCE]
        while missing := _lock_stored(connection, missing):
            rows = [{"hash": key, "text": by_hash[key]} for key in missing]
            connection.execute(insert(texts).on_conflict_do_nothing(), rows)


def read_texts(connection: Connection, hashes: Collection[str]) -> dict[str, str]:
    found, listed = dict[str, str](), list(hashes)
    for first in range(0, len(listed), _AT_ONCE):
        query = select(texts).where(texts.c.hash.in_(listed[first : first + _AT_ONCE]))
        found |= {row.hash: row.text for row in connection.execute(query)}
    return found


def remove_unused_texts(connection: Connection) -> None:
    """Call it in the transaction that deletes episodes, after that."""
    unused = [~exists().where(details.c[name] == texts.c.hash) for name in TEXT_COLUMNS]
    unused.append(~exists().where(media.c.hash == texts.c.hash))
    # A writer may have begun to use one. So lock them, and then look again.
    query = select(texts.c.hash).where(*unused).with_for_update(skip_locked=True)
    hashes = connection.scalars(query).all()
    for first in range(0, len(hashes), _AT_ONCE):
        chosen = texts.c.hash.in_(hashes[first : first + _AT_ONCE])
        connection.execute(delete(texts).where(chosen, *unused))


def _lock_stored(connection: Connection, hashes: list[str]) -> list[str]:
    """Returns the hashes that are not stored."""
    query = select(texts.c.hash).where(texts.c.hash.in_(hashes))
    stored = set(connection.scalars(query.with_for_update(read=True, key_share=True)))
    return [key for key in hashes if key not in stored]
