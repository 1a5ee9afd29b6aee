"""A saved database of each schema. After adding a migration, save its pair with

python -m tests.tracking.store.saved_stores

The pair `0002-tools` holds `TOOL_EPISODES` as the Rollbook of that schema stored them.
"""

import math
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import rollbook
from rollbook.store import tables
from tests import programs
from tests.postgres import running_postgres
from tests.toys import Counter, add_one, record

FOLDER = Path(__file__).parents[2] / "data" / "stores"
EPISODES = [
    {
        "task": "odd \0 \ud800 奖",
        "truth": {"mass": math.inf},
        "metadata": {"note": "kept"},
        "success": True,
        "outcomes": {"gap": 0.5, "safe": False},
        "turns": [{"messages": [{"role": "user", "content": "?"}], "completion": "!"}],
        "steps": [{"action": {"add": 1}, "reward": 1.5, "terms": {"a": 2.0, "b": -0.5}}],
    },
    {"seed": 2**62, "total_reward": math.nan, "train_step": 3, "group": "g", "split": "train"},
    {"seed": 1, "error": "boom"},
]


def _calling(name, arguments):
    call = {"id": "call_0", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


_CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "Where?"}, {"type": "image_url"}]},
    _calling("find", '{"city": "Oslo"}'),
    {"role": "tool", "tool_call_id": "call_0", "content": "cold \0"},
    _calling("book", "{not json"),
    {"role": "tool", "tool_call_id": "call_0", "content": "bad arguments", "is_error": True},
]
_RULES, _GO = {"role": "system", "content": "Count."}, {"role": "user", "content": "go"}
_WINDOWS = [[_RULES, _GO], *([_RULES, {"role": "assistant", "content": n}, _GO] for n in "01")]
TOOL_EPISODES = [
    {
        "task": "tools",
        "turns": [
            {"messages": _CHAT[:1], "completion": "", "finish_reason": "tool_calls"}
            | {"input_tokens": 10, "output_tokens": 3},
            {"messages": _CHAT[:3], "completion": "", "finish_reason": "length"}
            | {"input_tokens": 20, "output_tokens": 4},
        ],
        "metadata": {"last_messages": _CHAT[3:]},
    },
    {
        "task": "window",
        "turns": [
            {"messages": said, "prompt": rollbook.flat_prompt(said), "completion": str(number)}
            | {"output_tokens": number or None}
            for number, said in enumerate(_WINDOWS)
        ],
        "steps": [{"observation": "go"}] * 3,
    },
    {"task": "plain", "turns": [{"prompt": "2 + 2?", "completion": "<think>Easy.</think>4"}]},
    {"task": "no turns"},
]


def _reset_until_3(env, seed, *_, reset=Counter.reset):
    if seed == 3:
        raise rollbook.InputError("the key has expired")
    return reset(env, seed)


def fill(home):
    """Awkward values, a checkpoint under its parent, and an evaluation that stopped half way."""
    record(EPISODES, "odd", home)
    record(EPISODES[:1], "sft", home, env="e", checkpoint_step=100)
    with patch.object(Counter, "reset", _reset_until_3), suppress(rollbook.InputError):
        rollbook.evaluate(
            Counter, add_one, seeds="0-5", workers=1, label="half", home=home, mlflow=False
        )


def save(name, fill):
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as home, chdir("/"):
        fill(home)
        shutil.copy(Path(home, "rollbook.db"), FOLDER / f"{name}.sqlite")
        with running_postgres(programs.postgres_folder()) as server:
            url = os.environ["ROLLBOOK_DATABASE_URL"] = server.new_database()
            fill(home)
            command = [server.programs / "pg_dump", "--inserts", "--no-owner", url]
            lines = subprocess.check_output(command, text=True).split("\n")
    # Without comments, psql's own commands, and settings that another version may not know.
    kept = "\n".join(line for line in lines if not line.startswith(("--", "\\", "SET ")))
    # Only between statements: a blank line may be part of a stored text.
    (FOLDER / f"{name}.sql").write_text(re.sub(r";\n+", ";\n", kept).lstrip())


if __name__ == "__main__":
    save(tables.REVISION, fill)
