"""Each episode's numbers in one row, shared images, and the trainer's own advantage.

An episode now holds its conversation once, with its turns pointing into it. Earlier episodes are
rewritten so after the last migration: see ../earlier_episodes.py.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_REWARD = "CASE WHEN e.status <> 'error' THEN e.total_reward END"
# Not AVG, which in PostgreSQL overflows on the squares of large rewards.
_EPISODE_STATS = f"""
    SELECT e.episode_id, e.run_id, r.label, r.env, e.turn_count, e.tool_call_count,
        e.input_tokens, e.output_tokens, e.cost,
        coalesce(e.advantage, CASE WHEN e.group_id IS NOT NULL THEN
            {_REWARD} - SUM({_REWARD}) OVER g / NULLIF(COUNT({_REWARD}) OVER g, 0)
        END) AS advantage
    FROM rb_episodes e JOIN rb_runs r ON r.run_id = e.run_id
    WHERE NOT e.superseded
    WINDOW g AS (PARTITION BY e.run_id, r.label, e.train_step, e.split, e.group_id)"""


def _episode() -> sa.Column[Any]:
    key = sa.ForeignKey("rb_episodes.episode_id", ondelete="CASCADE")
    kind = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    return sa.Column("episode_id", kind, key, primary_key=True, autoincrement=False)


def upgrade() -> None:
    # An older Rollbook that still has the store open then fails, and cannot write the old format.
    op.execute("ALTER TABLE rb_details RENAME COLUMN messages TO packed_messages")
    op.execute("ALTER TABLE rb_turns RENAME COLUMN messages TO context")
    op.add_column("rb_episodes", sa.Column("advantage", sa.Double))
    op.add_column("rb_episodes", sa.Column("advantage_kind", sa.Text))
    op.add_column("rb_tool_calls", sa.Column("is_example", sa.Boolean))
    op.create_table(
        "rb_media",
        _episode(),
        sa.Column("hash", sa.Text, sa.ForeignKey("rb_texts.hash"), primary_key=True),
        sqlite_with_rowid=False,
    )
    op.create_index("rb_media_by_hash", "rb_media", ["hash"])
    op.create_table(
        "rb_numbers",
        _episode(),
        sa.Column("names", sa.Text, nullable=False),
        sa.Column("packed", sa.LargeBinary, nullable=False),
    )
    if op.get_bind().dialect.name == "sqlite":
        op.execute("DROP VIEW episode_stats")
        op.execute(f"CREATE VIEW episode_stats AS {_EPISODE_STATS}")
    else:  # which keeps the grants on it, and the users' own views over it
        op.execute(f"CREATE OR REPLACE VIEW episode_stats AS {_EPISODE_STATS}")
