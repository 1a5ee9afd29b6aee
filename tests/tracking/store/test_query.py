import re
from pathlib import Path

import pytest

from rollbook import InputError, query
from tests.toys import record

WRITES = [
    "DELETE FROM rb_steps",
    "UPDATE rb_runs SET label = 'x'",
    "DROP VIEW episodes",
    "CREATE TABLE extra (a INTEGER)",
    "CREATE TEMP TABLE extra (a INTEGER)",
    "SELECT 1; DELETE FROM rb_steps",
    "COMMIT; DELETE FROM rb_steps",
    "SELECT 1; COMMIT; BEGIN READ WRITE; DELETE FROM rb_steps; COMMIT",
    "WITH gone AS (DELETE FROM rb_steps RETURNING 1) SELECT * FROM gone",
    "WITH a AS (SELECT 1) DELETE FROM rb_steps",
    "SELECT * INTO extra FROM runs",
    "SELECT setval('rb_episodes_episode_id_seq', 1)",
    "SELECT set_config('transaction_read_only', 'off', true)",
    "PRAGMA query_only = OFF",
    "PRAGMA journal_mode = DELETE",
    "UPDATE sqlite_master SET sql = ''",
    "ATTACH 'copy.db' AS copy",
    "VACUUM INTO 'copy.db'",
    "VACUUM",
]


def everything():
    return [query(f"SELECT * FROM {view}") for view in ("runs", "episodes", "steps")]


def test_no_query_changes_anything(home):
    record([{"task": "a", "steps": [{"reward": 1}]}])
    before = everything()
    for statement in WRITES:
        with pytest.raises(InputError, match="bad SQL"):
            query(statement)
    assert everything() == before
    assert not Path("copy.db").exists()


def test_ordinary_sql_means_what_it_says(home):
    record([{"task": "50%:a", "total_reward": 1}, {"task": "b\0", "total_reward": 2}])
    assert query("SELECT task FROM episodes WHERE task LIKE '%:a';") == [{"task": "50%:a"}]
    assert query("-- note\nSELECT task FROM episodes WHERE total_reward = 2") == [{"task": "b\0"}]
    assert query("SELECT 1 AS a, 2 AS a, 3 AS a_2") == [{"a": 1, "a_3": 2, "a_2": 3}]
    counting = "WITH RECURSIVE n(i) AS (SELECT 1 UNION SELECT i + 1 FROM n WHERE i < 4)"
    assert query(f"{counting} SELECT AVG(i) AS mean FROM n") == [{"mean": 2.5}]
    [row] = query("SELECT created_at FROM runs WHERE created_at > '2020-01-01'")
    assert re.fullmatch(r"[\d-]{10} [\d:.]{15}", row["created_at"])


def test_sqlites_own_ways_of_reading_work():
    record([{"task": "a", "metadata": {"x": 1}}])
    assert query("SELECT key FROM episode_details, json_each(metadata)") == [{"key": "x"}]
    assert "task" in [row["name"] for row in query("PRAGMA table_info(episodes)")]


@pytest.mark.parametrize("sql", ["", "SELEC 1", "SELECT nothing FROM runs", "SELECT * FROM run"])
def test_bad_sql_names_the_views(home, sql):
    record([{"task": "a"}])
    with pytest.raises(InputError, match="reward_terms"):
        query(sql)
