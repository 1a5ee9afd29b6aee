"""MLflow's private modules and tables still work as `publish/internals.py` assumes."""

import ast
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from rollbook.publish import internals
from rollbook.publish.database import move_artifact_root
from tests.toys import record
from tests.tracking.publish.test_mlflow import all_runs, artifacts, connect, traces_of


def test_no_other_module_imports_private_parts_of_mlflow():
    users = set()
    for file in Path(internals.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                modules = [getattr(node, "module", None) or alias.name for alias in node.names]
                if any(
                    name.startswith("mlflow.") and name != "mlflow.entities" for name in modules
                ):
                    users.add(file.name)
    assert users == {"internals.py"}


@pytest.mark.slow
def test_traces_paths_and_deletion_through_private_parts(call):
    turn = {"prompt": "?", "completion": "!", "input_tokens": 3, "output_tokens": 1, "latency_s": 2}
    record([{"task": "a", "turns": [turn], "steps": [{"reward": 1}]}])
    call("sync")
    client = connect()
    [run] = all_runs(client)
    [trace] = traces_of(client, run)
    root, chat, step = trace.data.spans
    assert (root.inputs["task"], root.outputs["total_reward"]) == ("a", 1)
    assert (chat.span_type, chat.parent_id, step.span_type) == ("CHAT_MODEL", root.span_id, "TOOL")
    assert trace.info.token_usage == {"input_tokens": 3, "output_tokens": 1, "total_tokens": 4}
    assert (trace.info.execution_duration, trace.info.tags["mlflow.traceName"]) == (2001, "episode")

    assert internals.delete_artifacts(client, run, [""], lambda path: path != "run.json")
    assert [file.name for file in artifacts(run).iterdir()] == ["run.json"]

    # If MLflow starts to keep the path in another column, a moved home would miss it.
    def rows_with(path):
        with closing(sqlite3.connect(".rollbook/mlflow.db")) as database:
            return [row for row in database.iterdump() if path.as_uri() in row]

    old, new = Path(".rollbook/artifacts").resolve(), Path("elsewhere").resolve()
    count = len(rows_with(old))
    move_artifact_root(Path(".rollbook/mlflow.db"), new)
    assert (rows_with(old), len(rows_with(new))) == ([], count)
    assert count
