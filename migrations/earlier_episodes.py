"""Rewriting the episodes of schemas 0001 to 0003, in which each turn lists its own messages.

It runs after the last migration and in the same transaction, so that today's code writes them.
Their steps, terms and outcomes, and the spans of their transcripts, read as today's do.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, delete, func, select
from tqdm import tqdm

from rollbook.records.episode import Episode, Message
from rollbook.records.prompts import LazyPrompt, PromptText
from rollbook.records.values import unescape
from rollbook.store import bulk, tables
from rollbook.store.bulk import Row
from rollbook.store.encoding import load_json
from rollbook.store.episodes import insert_parts, read_rows
from rollbook.store.rows import WRITTEN, EncodedEpisode, episode_fields, prompt_spans, turn_fields
from rollbook.store.transcript import TranscriptReader, remove_unused_texts

REVISIONS = ("0001", "0002", "0003")
_AT_ONCE = 100


def rewrite(connection: Connection) -> None:
    key = tables.episodes.c.episode_id
    total = connection.scalar(select(func.count(key)))
    assignments = ", ".join(f"{name} = ?" for name in WRITTEN[tables.episodes])
    ids = [0]
    with tqdm(desc="Upgrading", total=total, unit="episode", disable=None, leave=False) as bar:
        following = select(key).order_by(key).limit(_AT_ONCE)
        while ids := list(connection.scalars(following.where(key > ids[-1]))):
            rows, shared_texts = read_rows(connection, ids)
            encoded = [EncodedEpisode.of(_episode(rows[at], shared_texts)) for at in ids]
            heads = [(*one.rows[0][0], at) for at, one in zip(ids, encoded, strict=True)]
            bulk.update(connection, tables.episodes, assignments, heads)
            for table in WRITTEN.keys() - {tables.episodes}:
                connection.execute(delete(table).where(table.c.episode_id.between(ids[0], ids[-1])))
            insert_parts(connection, ids, encoded)
            bar.update(len(ids))
    remove_unused_texts(connection)


def _episode(rows: Sequence[Sequence[Row]], shared_texts: Mapping[str, str]) -> Episode:
    [details], turn_rows = rows[1:3]
    transcript = TranscriptReader(details, shared_texts)
    messages = [e[0] if len(e) == 1 else transcript.message(e) for e in load_json(details[3])]
    prompts = PromptText(transcript.text, unescape if transcript.has_escapes else None)
    turns = []
    for row in turn_rows:
        calls, context = row[9:11]
        given = [one for start, stop in load_json(context) for one in messages[start:stop]]
        prompt = LazyPrompt(prompts, spans) if (spans := prompt_spans(row)) else None
        calls = transcript.unpack(*load_json(calls)) if calls else []
        turns.append(turn_fields(row, transcript, given, prompt, calls))
    fields = episode_fields(rows, transcript, turns, [])
    last = details[4] and transcript.unpack(*load_json(details[4]))
    return Episode.model_validate(
        fields | {"last_messages": last or _in_metadata(fields["metadata"])}
    )


def _in_metadata(metadata: dict[str, Any]) -> list[Message]:
    """Where importers put the last messages before an episode had the field."""
    for holder in (metadata, metadata.get("inspect")):
        if isinstance(holder, dict) and isinstance(messages := holder.get("last_messages"), list):
            return [message for message in messages if isinstance(message, dict)]
    return []
