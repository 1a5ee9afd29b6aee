"""Hashes of each episode's first prompt."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    # Earlier episodes keep nulls and are hashed when read, so an upgrade rewrites no row.
    op.add_column("rb_episodes", sa.Column("prompt_hash", sa.BigInteger))
    op.add_column("rb_episodes", sa.Column("system_hash", sa.BigInteger))
