"""Runs, episodes and metrics, and the public views over them."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_TIME = sa.DateTime(timezone=True)


def _columns(kind: Any, names: str, *, nullable: bool = True) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=nullable) for name in names.split()]


def _numbers(names: str) -> list[sa.Column[Any]]:
    return [
        column
        for name in names.split()
        for column in (sa.Column(name, sa.Double), sa.Column(f"{name}_kind", sa.Text))
    ]


def _run() -> sa.Column[Any]:
    key = sa.ForeignKey("rb_runs.run_id", ondelete="CASCADE")
    return sa.Column("run_id", sa.Text, key, nullable=False)


def _episode_key(*numbered_by: str) -> list[sa.Column[Any]]:
    key = sa.ForeignKey("rb_episodes.episode_id", ondelete="CASCADE")
    return [
        sa.Column("episode_id", _ID, key, primary_key=True, autoincrement=False),
        *(sa.Column(name, sa.Integer, primary_key=True) for name in numbered_by),
    ]


def _create_tables() -> None:
    op.create_table(
        "rb_runs",
        sa.Column("run_id", sa.Text, primary_key=True),
        *_columns(sa.Text, "label kind status env_traits params provenance", nullable=False),
        *_columns(sa.Text, "env env_version policy error checkpoint_path mlflow_run_id"),
        sa.Column("parent_run_id", sa.Text, sa.ForeignKey("rb_runs.run_id")),
        sa.Column("checkpoint_step", sa.BigInteger),
        sa.Column("created_at", _TIME, nullable=False),
        sa.Column("finished_at", _TIME),
    )
    op.create_table(
        "rb_episodes",
        sa.Column("episode_id", _ID, primary_key=True),
        _run(),
        sa.Column("superseded", sa.Boolean, nullable=False),
        *_columns(sa.Text, "task status", nullable=False),
        *_numbers("total_reward env_reward terminal_reward score"),
        sa.Column("success", sa.Boolean),
        sa.Column("step_count", sa.Integer, nullable=False),
        *_columns(sa.BigInteger, "position seed sample train_step"),
        *_columns(sa.Text, "scenario difficulty group_id split error"),
        sqlite_autoincrement=True,
    )
    op.create_index("rb_episodes_by_run", "rb_episodes", ["run_id"])
    op.create_index(
        "rb_episodes_once",
        "rb_episodes",
        ["run_id", "position"],
        unique=True,
        sqlite_where=sa.text("NOT superseded"),
        postgresql_where=sa.text("NOT superseded"),
    )
    op.create_table(
        "rb_details",
        *_episode_key(),
        *_columns(sa.Text, "truth metadata"),
        *_columns(sa.Text, "messages transcript", nullable=False),
    )
    op.create_table(
        "rb_turns",
        *_episode_key("turn"),
        sa.Column("messages", sa.Text, nullable=False),
        *_columns(sa.Integer, "prompt_shared prompt_start prompt_length"),
        *_columns(sa.Integer, "completion_start completion_length"),
        *_columns(sa.Integer, "reasoning_start reasoning_length"),
        sa.Column("finish_reason", sa.Text),
        sa.Column("parsed_ok", sa.Boolean),
        *_numbers("latency_s"),
        *_columns(sa.BigInteger, "input_tokens output_tokens"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "rb_steps",
        *_episode_key("step"),
        sa.Column("turn", sa.BigInteger),
        *_numbers("reward"),
        sa.Column("done", sa.Boolean),
        *_columns(sa.Text, "action_label action observation info"),
    )
    op.create_table(
        "rb_terms",
        *_episode_key("position"),
        sa.Column("step", sa.Integer),
        sa.Column("term", sa.Text, nullable=False),
        *_numbers("value"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "rb_outcomes",
        *_episode_key("position"),
        sa.Column("name", sa.Text, nullable=False),
        *_numbers("value"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "rb_metrics",
        sa.Column("metric_id", _ID, primary_key=True),
        _run(),
        sa.Column("superseded", sa.Boolean, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("step", sa.BigInteger),
        *_numbers("value"),
        sa.Column("logged_at", _TIME, nullable=False),
    )
    op.create_index("rb_metrics_by_run", "rb_metrics", ["run_id", "step"])


def _unless_error(value: str, name: str) -> str:
    return f"CASE WHEN e.status <> 'error' THEN {value} END AS {name}"


def _per_episode(columns: str, joins: str = "") -> str:
    return f"""
        SELECT e.episode_id, e.run_id, r.label, {columns}
        FROM rb_episodes e JOIN rb_runs r ON r.run_id = e.run_id {joins}
        WHERE NOT e.superseded"""


# Flags are cast to 0 and 1 because PostgreSQL has no AVG of booleans.
_VIEWS = {
    "runs": """
        SELECT run_id, label, kind, env, env_version, policy, status, parent_run_id,
               checkpoint_step, checkpoint_path, mlflow_run_id, created_at, finished_at, params,
               provenance
        FROM rb_runs""",
    "episodes": _per_episode(
        f"""e.task, e.seed, e.sample, e.scenario, e.difficulty, e.status, e.error,
        {_unless_error("e.total_reward", "total_reward")},
        {_unless_error("e.env_reward", "env_reward")},
        {_unless_error("e.terminal_reward", "terminal_reward")},
        {_unless_error("CAST(e.success AS INTEGER)", "success")},
        {_unless_error("e.score", "score")},
        e.step_count, e.train_step, e.group_id, e.split"""
    ),
    "episode_details": _per_episode(
        "d.truth, d.metadata", "JOIN rb_details d ON d.episode_id = e.episode_id"
    ),
    "turns": _per_episode(
        """t.turn,
        substr(d.transcript, 1, t.prompt_shared)
            || substr(d.transcript, t.prompt_start + 1, t.prompt_length) AS prompt,
        substr(d.transcript, t.completion_start + 1, t.completion_length) AS completion,
        substr(d.transcript, t.reasoning_start + 1, t.reasoning_length) AS reasoning,
        t.finish_reason, CAST(t.parsed_ok AS INTEGER) AS parsed_ok, t.latency_s,
        t.input_tokens, t.output_tokens""",
        """JOIN rb_turns t ON t.episode_id = e.episode_id
        LEFT JOIN rb_details d ON d.episode_id = e.episode_id""",
    ),
    "steps": _per_episode(
        """s.step, s.turn, s.action, s.action_label, s.reward, CAST(s.done AS INTEGER) AS done,
        s.observation, s.info""",
        "JOIN rb_steps s ON s.episode_id = e.episode_id",
    ),
    "reward_terms": _per_episode(
        f"t.step, t.term, {_unless_error('t.value', 'value')}",
        "JOIN rb_terms t ON t.episode_id = e.episode_id",
    ),
    "outcomes": _per_episode(
        f"o.name, {_unless_error('o.value', 'value')}",
        "JOIN rb_outcomes o ON o.episode_id = e.episode_id",
    ),
    "metrics": """
        SELECT m.run_id, r.label, m.name, m.step, m.value
        FROM rb_metrics m JOIN rb_runs r ON r.run_id = m.run_id
        WHERE NOT m.superseded""",
}


def upgrade() -> None:
    _create_tables()
    for name, query in _VIEWS.items():
        op.execute(f"CREATE VIEW {name} AS {query}")
