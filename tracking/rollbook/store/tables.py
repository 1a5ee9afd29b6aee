"""The private tables. Users query the views, which the migrations define."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    inspect,
    text,
)

from rollbook.errors import RollbookError
from rollbook.store.encoding import AnyText, JsonText, UtcTime

metadata = MetaData()
# SQLite numbers rows by itself only for a column that is declared exactly INTEGER.
Id = BigInteger().with_variant(Integer, "sqlite")


def _number(name: str) -> tuple[Column[Any], Column[Any]]:
    return Column(name, Double), Column(f"{name}_kind", Text)


def _span(name: str) -> tuple[Column[Any], Column[Any]]:
    return Column(f"{name}_start", Integer), Column(f"{name}_length", Integer)


def _run(*, primary_key: bool = False) -> Column[Any]:
    key = ForeignKey("rb_runs.run_id", ondelete="CASCADE")
    return Column("run_id", Text, key, nullable=False, primary_key=primary_key)


def _episode() -> Column[Any]:
    key = ForeignKey("rb_episodes.episode_id", ondelete="CASCADE")
    return Column("episode_id", Id, key, primary_key=True, autoincrement=False)


def _shared_text(name: str) -> tuple[Column[Any], Index]:
    is_set = text(f"{name} IS NOT NULL")
    index = Index(f"rb_details_by_{name}", name, sqlite_where=is_set, postgresql_where=is_set)
    return Column(name, Text, ForeignKey("rb_texts.hash")), index


runs = Table(
    "rb_runs",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("label", AnyText, nullable=False),
    Column("kind", Text, nullable=False),
    Column("env", AnyText),
    Column("env_version", AnyText),
    Column("env_traits", JsonText, nullable=False),
    Column("policy", AnyText),
    Column("status", Text, nullable=False),
    Column("error", AnyText),
    Column("parent_run_id", Text, ForeignKey("rb_runs.run_id")),
    Column("checkpoint_step", BigInteger),
    Column("checkpoint_path", AnyText),
    Column("mlflow_run_id", Text),
    Column("created_at", UtcTime, nullable=False),
    Column("finished_at", UtcTime),
    Column("params", JsonText, nullable=False),
    Column("provenance", JsonText, nullable=False),
)

# A run has a lease while a process writes it, and after that process has died: see leases.py.
leases = Table(
    "rb_leases",
    metadata,
    _run(primary_key=True),
    Column("token", Text, nullable=False),
    Column("machine", Text, nullable=False),
    Column("pid", BigInteger, nullable=False),
    Column("process_started", Double, nullable=False),
    Column("renewed_at", UtcTime, nullable=False),
    # A random id of the holder's last write, which tells whether that commit succeeded.
    Column("receipt", Text),
)

# What `resume` needs. It is never exported, so an imported file cannot supply a command to run.
plans = Table(
    "rb_plans", metadata, _run(primary_key=True), Column("plan", JsonText, nullable=False)
)

# Narrow on purpose: aggregates over a million episodes read this table alone.
episodes = Table(
    "rb_episodes",
    metadata,
    Column("episode_id", Id, primary_key=True),
    _run(),
    # Its place in the run's plan, if there was one. Each place is filled once.
    Column("position", BigInteger),
    Column("superseded", Boolean, nullable=False),
    Column("task", AnyText, nullable=False),
    Column("seed", BigInteger),
    Column("sample", BigInteger),
    Column("scenario", AnyText),
    Column("difficulty", AnyText),
    Column("train_step", BigInteger),
    Column("group_id", AnyText),
    Column("split", AnyText),
    Column("status", Text, nullable=False),
    Column("error", AnyText),
    *_number("total_reward"),
    *_number("env_reward"),
    *_number("terminal_reward"),
    *_number("score"),
    *_number("advantage"),
    Column("success", Boolean),
    Column("step_count", Integer, nullable=False),
    # See `prompt_hashes` in records/episode.py.
    Column("prompt_hash", BigInteger),
    Column("system_hash", BigInteger),
    # See `Totals` in numbers.py.
    Column("turn_count", Integer),
    Column("tool_call_count", Integer),
    Column("tool_error_count", Integer),
    Column("input_tokens", BigInteger),
    Column("output_tokens", BigInteger),
    Column("cost", Double),
    Column("finish_reason_count", Integer),
    Column("length_cutoff_count", Integer),
    Index("rb_episodes_by_run", "run_id"),
    Index(
        "rb_episodes_once",
        "run_id",
        "position",
        unique=True,
        sqlite_where=text("NOT superseded"),
        postgresql_where=text("NOT superseded"),
    ),
    sqlite_autoincrement=True,  # a deleted episode's id is never reused
)

# What episodes share: see transcript.py.
texts = Table(
    "rb_texts",
    metadata,
    Column("hash", Text, primary_key=True),
    Column("text", Text, nullable=False),
)

details = Table(
    "rb_details",
    metadata,
    _episode(),
    # The episode's text, and its conversation's messages: see transcript.py.
    Column("transcript", Text, nullable=False),
    Column("packed_messages", JsonText, nullable=False),
    Column("truth", JsonText),
    Column("metadata", JsonText),
    Column("last_messages", JsonText),
    *_shared_text("system_text"),
    *_shared_text("prompt_text"),
    # What the view `messages` reads: see `_list_entries` in rows.py.
    Column("conversation", JsonText),
)

# The shared texts that are an episode's images and sounds.
media = Table(
    "rb_media",
    metadata,
    _episode(),
    Column("hash", Text, ForeignKey("rb_texts.hash"), primary_key=True),
    Index("rb_media_by_hash", "hash"),
    sqlite_with_rowid=False,
)

# See numbers.py.
numbers = Table(
    "rb_numbers",
    metadata,
    _episode(),
    Column("names", Text, nullable=False),
    Column("packed", LargeBinary, nullable=False),
)

turns = Table(
    "rb_turns",
    metadata,
    _episode(),
    Column("turn", Integer, primary_key=True),
    # [spans of its messages, end position, has a reply, prompt is flat]: see `Conversation`.
    Column("context", JsonText, nullable=False),
    # A prompt is the transcript's first `prompt_shared` characters, then the spans in
    # `prompt_middle` if there are any, then its own span.
    Column("prompt_shared", Integer),
    *_span("prompt"),
    *_span("completion"),
    *_span("reasoning"),
    Column("finish_reason", AnyText),
    Column("parsed_ok", Boolean),
    *_number("latency_s"),
    Column("input_tokens", BigInteger),
    Column("output_tokens", BigInteger),
    Column("prompt_middle", JsonText),
    # JSON, or a mark for the calls of the reply: see `_turn_rows` in rows.py.
    Column("tool_calls", Text),
    *_number("cost"),
    sqlite_with_rowid=False,
)

tool_calls = Table(
    "rb_tool_calls",
    metadata,
    _episode(),
    Column("position", Integer, primary_key=True),
    Column("turn", Integer),
    Column("name", AnyText),
    *_span("arguments"),
    *_span("result"),
    Column("is_error", Boolean),
    # True for a call in the prompt, which the model did not write.
    Column("is_example", Boolean),
    sqlite_with_rowid=False,
)

steps = Table(
    "rb_steps",
    metadata,
    _episode(),
    Column("step", Integer, primary_key=True),
    Column("turn", BigInteger),
    Column("action", JsonText),
    Column("action_label", AnyText),
    *_number("reward"),
    Column("done", Boolean),
    Column("observation", Text),  # JSON, once the span below has been put in
    Column("info", JsonText),
    # The part of the observation that a message has too: see transcript.py.
    *_span("observation"),
    Column("observation_form", Integer),
)

terms = Table(
    "rb_terms",
    metadata,
    _episode(),
    Column("position", Integer, primary_key=True),
    Column("step", Integer),
    Column("term", AnyText, nullable=False),
    *_number("value"),
    sqlite_with_rowid=False,
)

outcomes = Table(
    "rb_outcomes",
    metadata,
    _episode(),
    Column("position", Integer, primary_key=True),
    Column("name", AnyText, nullable=False),
    *_number("value"),
    sqlite_with_rowid=False,
)

# Append-only. The key identifies a row in any store, so copies can be merged.
annotations = Table(
    "rb_annotations",
    metadata,
    _episode(),
    Column("name", AnyText, primary_key=True),
    Column("source", AnyText, primary_key=True),
    Column("created_at", UtcTime, primary_key=True),
    *_number("value"),
    Column("text", AnyText),
    Column("explanation", AnyText),
    Column("scorer", AnyText),
)

run_tags = Table(
    "rb_run_tags",
    metadata,
    _run(primary_key=True),
    Column("key", AnyText, primary_key=True),
    Column("value", AnyText, nullable=False),
)

metrics = Table(
    "rb_metrics",
    metadata,
    Column("metric_id", Id, primary_key=True),
    _run(),
    Column("superseded", Boolean, nullable=False),
    Column("name", AnyText, nullable=False),
    Column("step", BigInteger),
    *_number("value"),
    Column("logged_at", UtcTime, nullable=False),
    Index("rb_metrics_by_run", "run_id", "step"),
)


REVISION = "0004"
"""The newest migration. Stated here so that opening a store need not import Alembic."""
VERSION_TABLE = "rb_version"


def stored_revision(connection: Connection) -> str | None:
    """The database's revision, or None if it has no store. A newer one than ours is refused."""
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    revision: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    if revision is not None and revision > REVISION:
        raise RollbookError(
            f"the store was written by a newer Rollbook (schema {revision}; this one knows "
            f"{REVISION}): upgrade Rollbook"
        )
    return revision
