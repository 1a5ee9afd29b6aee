"""Bringing the episodes of an older Rollbook into the views of conversations.

It runs after the last migration, in the same transaction, so that old and new episodes are
interpreted by the same code. It only adds: to the end of a transcript, and to empty columns.
"""

from sqlalchemy import Connection, select

from rollbook.records.history import History
from rollbook.store import bulk, tables
from rollbook.store.derived import TOOL_CALL_COLUMNS, Totals, derive
from rollbook.store.encoding import load_json
from rollbook.store.rows import COLUMNS, Rows, from_rows
from rollbook.store.transcript import TranscriptWriter

_AT_ONCE = 100
_NEEDED = (tables.episodes, tables.details, tables.turns)


def backfill_conversations(connection: Connection) -> None:
    key = tables.details.c.episode_id
    pending = select(key).where(tables.details.c.conversation.is_(None)).order_by(key)
    ids = [0]
    while ids := list(connection.scalars(pending.where(key > ids[-1]).limit(_AT_ONCE))):
        found = [
            bulk.rows_by_episode(connection, table, columns, ids) if table in _NEEDED else {}
            for table, columns in COLUMNS.items()
        ]
        heads, details, calls = [], [], []
        for episode_id in ids:
            rows = [by_episode.get(episode_id, []) for by_episode in found]
            episode, transcript = from_rows(rows, {}), _reopened(rows)
            length = transcript.length
            derived = derive(episode, History(episode.turns), transcript)
            heads.append((*derived.totals, episode_id))
            details.append((transcript.text[length:], derived.conversation, episode_id))
            calls += [(episode_id, *row) for row in derived.tool_calls]
        totals = ", ".join(f"{name} = ?" for name in Totals._fields)
        bulk.update(connection, tables.episodes, totals, heads)
        added = "transcript = transcript || ?, conversation = ?"
        bulk.update(connection, tables.details, added, details)
        bulk.insert(connection, tables.tool_calls, ("episode_id", *TOOL_CALL_COLUMNS), calls)


def _reopened(rows: Rows) -> TranscriptWriter:
    details, *turns = (
        dict(zip(COLUMNS[table], row, strict=True))
        for table, part in zip(COLUMNS, rows, strict=True)
        if table in (tables.details, tables.turns)
        for row in part
    )
    transcript = TranscriptWriter(details["transcript"], [])
    spans = [span for _, *span in load_json(details["messages"])]
    spans += [[turn["completion_start"], turn["completion_length"]] for turn in turns]
    for span in spans:
        if span and span[0] is not None:
            transcript.remember(*span)
    return transcript
