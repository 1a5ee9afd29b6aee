"""Who is writing each run, and the plan that it can be resumed from."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

# Rollbook's own readers name the leases of dead processes: see store/leases.py.
_IS_ALIVE = {
    "sqlite": """l.renewed_at > datetime('now', '-60 seconds')
        AND instr('no dead leases', l.token) = 0""",
    "postgresql": """l.renewed_at > now() - interval '60 seconds'
        AND strpos(coalesce(current_setting('rollbook.dead_leases', true), ''), l.token) = 0""",
}
_RUNS = """
    SELECT run_id, label, kind, env, env_version, policy,
           CASE WHEN status = 'running' AND NOT EXISTS (
               SELECT 1 FROM rb_leases l WHERE l.run_id = r.run_id AND {is_alive}
           ) THEN 'interrupted' ELSE status END AS status,
           parent_run_id, checkpoint_step, checkpoint_path, mlflow_run_id, created_at,
           finished_at, params, provenance
    FROM rb_runs r"""


def _run() -> sa.Column[str]:
    key = sa.ForeignKey("rb_runs.run_id", ondelete="CASCADE")
    return sa.Column("run_id", sa.Text, key, primary_key=True)


def upgrade() -> None:
    op.create_table(
        "rb_leases",
        _run(),
        sa.Column("token", sa.Text, nullable=False),
        sa.Column("machine", sa.Text, nullable=False),
        sa.Column("pid", sa.BigInteger, nullable=False),
        sa.Column("process_started", sa.Double, nullable=False),
        sa.Column("renewed_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("receipt", sa.Text),
    )
    op.create_table("rb_plans", _run(), sa.Column("plan", sa.Text, nullable=False))
    op.execute(
        "INSERT INTO rb_plans SELECT run_id, '{}' FROM rb_runs "
        "WHERE kind IN ('evaluate', 'replay', 'monitor')"
    )
    dialect = op.get_bind().dialect.name
    query = _RUNS.format(is_alive=_IS_ALIVE[dialect])
    if dialect == "sqlite":
        op.execute("DROP VIEW runs")
        op.execute(f"CREATE VIEW runs AS {query}")
    else:  # keeps the grants on it, and the users' own views over it
        op.execute(f"CREATE OR REPLACE VIEW runs AS {query}")
