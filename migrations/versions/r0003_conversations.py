"""Conversations, tool calls, totals, shared texts, annotations and tags, and the views of them.

The new columns are null for earlier episodes. What follows from an episode is filled in after the
last migration (store/backfill.py), and the hashes of its first prompt when it is read.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_ID = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_ADDED: dict[str, list[tuple[Any, str]]] = {
    "rb_episodes": [
        (sa.BigInteger, "prompt_hash system_hash input_tokens output_tokens"),
        (sa.Integer, "turn_count tool_call_count tool_error_count"),
        (sa.Integer, "finish_reason_count length_cutoff_count"),
        (sa.Double, "cost"),
    ],
    "rb_details": [(sa.Text, "last_messages conversation")],
    "rb_turns": [(sa.Text, "prompt_middle tool_calls cost_kind"), (sa.Double, "cost")],
    "rb_steps": [(sa.Integer, "observation_start observation_length observation_form")],
}


def _columns(kind: Any, names: str, **options: Any) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, **options) for name in names.split()]


def _episode() -> sa.Column[Any]:
    key = sa.ForeignKey("rb_episodes.episode_id", ondelete="CASCADE")
    return sa.Column("episode_id", _ID, key, primary_key=True, autoincrement=False)


def _change_tables() -> None:
    for table, groups in _ADDED.items():
        for kind, names in groups:
            for column in _columns(kind, names):
                op.add_column(table, column)
    op.create_table(
        "rb_texts",
        sa.Column("hash", sa.Text, primary_key=True),
        sa.Column("text", sa.Text, nullable=False),
    )
    for name in ("system_text", "prompt_text"):
        # Alembic would add the foreign key in a second statement, which SQLite does not have.
        op.execute(f"ALTER TABLE rb_details ADD COLUMN {name} TEXT REFERENCES rb_texts (hash)")
        op.execute(
            f"CREATE INDEX rb_details_by_{name} ON rb_details ({name}) WHERE {name} IS NOT NULL"
        )
    op.create_table(
        "rb_tool_calls",
        _episode(),
        sa.Column("position", sa.Integer, primary_key=True),
        *_columns(sa.Integer, "turn arguments_start arguments_length result_start result_length"),
        sa.Column("name", sa.Text),
        sa.Column("is_error", sa.Boolean),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "rb_annotations",
        _episode(),
        *_columns(sa.Text, "name source", primary_key=True),
        sa.Column("created_at", sa.DateTime(timezone=True), primary_key=True),
        sa.Column("value", sa.Double),
        *_columns(sa.Text, "value_kind text explanation scorer"),
    )
    run = sa.ForeignKey("rb_runs.run_id", ondelete="CASCADE")
    op.create_table(
        "rb_run_tags",
        sa.Column("run_id", sa.Text, run, primary_key=True),
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("value", sa.Text, nullable=False),
    )


# The two databases read JSON differently. Each element of our arrays is an array itself.
_SQLITE = {
    "elements": "json_each({array}) {element}",
    "position": "{element}.key",
    "text": "json_extract({element}.value, '$[{index}]')",
    "number": "json_extract({element}.value, '$[{index}]')",
    "joined": "group_concat({text}, '')",
    "quoted": "json_quote({text})",
    "ending": "substr({text}, -{length})",
    "mark": "char(64976)",
}
_POSTGRESQL = {
    "elements": "json_array_elements({array}::json) WITH ORDINALITY AS {element}(value, place)",
    "position": "CAST({element}.place - 1 AS INTEGER)",
    "text": "({element}.value ->> {index})",
    "number": "CAST({element}.value ->> {index} AS INTEGER)",
    "joined": "string_agg({text}, '' ORDER BY {element}.place)",
    "quoted": "to_json({text})::text",
    "ending": "right({text}, {length})",
    "mark": "chr(64976)",
}

# Left joins, which both databases skip when a query asks for no text.
_TEXTS = """
    LEFT JOIN rb_details d ON d.episode_id = e.episode_id
    LEFT JOIN rb_texts a ON a.hash = d.system_text
    LEFT JOIN rb_texts b ON b.hash = d.prompt_text"""
_TRANSCRIPT = """
    CASE WHEN d.system_text IS NULL AND d.prompt_text IS NULL THEN d.transcript
         ELSE coalesce(a.text, '') || coalesce(b.text, '') || d.transcript END"""
_REWARD = "CASE WHEN e.status <> 'error' THEN e.total_reward END"


def _span(start: str, length: str) -> str:
    return f"substr({_TRANSCRIPT}, {start} + 1, {length})"


def _per_episode(columns: str, joins: str = "", condition: str = "") -> str:
    return f"""
        SELECT e.episode_id, e.run_id, r.label, {columns}
        FROM rb_episodes e JOIN rb_runs r ON r.run_id = e.run_id {joins}
        WHERE NOT e.superseded {condition}"""


def _views(sql: dict[str, str]) -> dict[str, str]:
    def item(index: int, kind: str = "number", of: str = "j") -> str:
        return sql[kind].format(element=of, index=index)

    turn, role, start, length = item(0), item(1, "text"), item(2), item(3)
    middle = sql["joined"].format(element="k", text=_span(item(0, of="k"), item(1, of="k")))
    prompt = f"""{_span("0", "t.prompt_shared")}
        || CASE WHEN t.prompt_middle IS NULL THEN '' ELSE (
            SELECT {middle} FROM {sql["elements"].format(element="k", array="t.prompt_middle")}
        ) END
        || CASE WHEN t.prompt_length = 0 THEN ''
           ELSE {_span("t.prompt_start", "t.prompt_length")} END"""
    observed = _span("s.observation_start", "s.observation_length")
    return {
        "turns": _per_episode(
            f"""t.turn, {prompt} AS prompt,
            substr(d.transcript, t.completion_start + 1, t.completion_length) AS completion,
            substr(d.transcript, t.reasoning_start + 1, t.reasoning_length) AS reasoning,
            t.finish_reason, CAST(t.parsed_ok AS INTEGER) AS parsed_ok, t.latency_s,
            t.input_tokens, t.output_tokens""",
            f"JOIN rb_turns t ON t.episode_id = e.episode_id {_TEXTS}",
        ),
        "steps": _per_episode(
            f"""s.step, s.turn, s.action, s.action_label, s.reward, CAST(s.done AS INTEGER) AS done,
            CASE WHEN s.observation_start IS NULL THEN s.observation
            ELSE replace(s.observation, {sql["mark"]} || 'text',
                CASE s.observation_form WHEN 1 THEN {sql["quoted"].format(text=observed)}
                WHEN 2 THEN replace(replace({observed}, ', ', ','), ': ', ':')
                ELSE {observed} END
            ) END AS observation, s.info""",
            f"JOIN rb_steps s ON s.episode_id = e.episode_id {_TEXTS}",
        ),
        "messages": _per_episode(
            f"""{sql["position"].format(element="j")} AS position, {turn} AS turn, {role} AS role,
            CASE
                WHEN {start} IS NOT NULL THEN {_span(start, length)}
                ELSE (SELECT {sql["ending"].format(text=prompt, length=length)} FROM rb_turns t
                      WHERE t.episode_id = e.episode_id AND t.turn = {turn})
            END AS content""",
            f"{_TEXTS} CROSS JOIN {sql['elements'].format(element='j', array='d.conversation')}",
        ),
        "tool_calls": _per_episode(
            f"""c.turn, c.position, c.name,
            {_span("c.arguments_start", "c.arguments_length")} AS arguments,
            {_span("c.result_start", "c.result_length")} AS result,
            CAST(c.is_error AS INTEGER) AS is_error""",
            f"JOIN rb_tool_calls c ON c.episode_id = e.episode_id {_TEXTS}",
        ),
        # Not AVG, which in PostgreSQL overflows on the squares of large rewards.
        "episode_stats": _per_episode(
            f"""r.env, e.turn_count, e.tool_call_count, e.input_tokens, e.output_tokens, e.cost,
            CASE WHEN e.group_id IS NOT NULL THEN
                {_REWARD} - SUM({_REWARD}) OVER g / NULLIF(COUNT({_REWARD}) OVER g, 0)
            END AS advantage""",
            condition="""
            WINDOW g AS (PARTITION BY e.run_id, r.label, e.train_step, e.split, e.group_id)""",
        ),
        "annotations": _per_episode(
            "n.name, n.value, n.text, n.explanation, n.source, n.scorer, n.created_at",
            "JOIN rb_annotations n ON n.episode_id = e.episode_id",
            """AND NOT EXISTS (
                SELECT 1 FROM rb_annotations newer
                WHERE newer.episode_id = n.episode_id AND newer.name = n.name
                  AND newer.source = n.source AND newer.created_at > n.created_at
            )""",
        ),
        "run_tags": """
            SELECT t.run_id, r.label, t.key, t.value
            FROM rb_run_tags t JOIN rb_runs r ON r.run_id = t.run_id""",
    }


def upgrade() -> None:
    _change_tables()
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    for name, query in _views(_SQLITE if is_sqlite else _POSTGRESQL).items():
        is_released = name in ("turns", "steps")
        if is_released and is_sqlite:
            op.execute(f"DROP VIEW {name}")
        # Replacing keeps the grants on it, and the users' own views over it.
        verb = "CREATE OR REPLACE" if is_released and not is_sqlite else "CREATE"
        op.execute(f"{verb} VIEW {name} AS {query}")
