"""`import`, beside parsing the same lines and inserting them with `sqlite3`.

Run as a program, this module is that reference. It imports nothing of Rollbook's.
"""

import json
import random
import sqlite3
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from benchmarks.common import ROLLBOOK
from benchmarks.speed.cost import of_command
from benchmarks.speed.table import Line, require, scaled

_random = random.Random(0)
_WORDS = ["".join(_random.choices("abcdefghijklmnop", k=2 + n % 7)) for n in range(3000)]


def measure(folder: Path, scale: float) -> Iterator[Line]:
    for what, count, conversation in (
        ("agent episodes", scaled(50_000, scale), _agent),
        ("completions of 12 kB", scaled(25_000, scale), _long_completion),
    ):
        file = _write(folder / f"{conversation.__name__}.jsonl", count, conversation)
        bare = of_command([sys.executable, "-m", __name__, file], folder)
        options = ["--no-mlflow", "--json", "--home", file.stem]
        ours = of_command([ROLLBOOK, "import", file, *options], folder)
        [run] = json.loads(ours.output)["runs"]
        require(run["summary"]["episode_count"] == count, "the import is incomplete")
        work = f"`import` of {count:,} {what}: CPU"
        yield Line(work, ours.cpu_seconds, "`json` and `sqlite3`", bare.cpu_seconds, "s")


def _write(file: Path, count: int, conversation: Callable[[str], list[dict]]) -> Path:
    with file.open("w") as lines:
        for number in range(count):
            task = f"task {number // 4}"
            episode = {"task": task, "reward": _random.randrange(2), "messages": conversation(task)}
            print(json.dumps(episode), file=lines)
    return file


def _text(size: int) -> str:
    return " ".join(_random.choices(_WORDS, k=size // 6))


_SHORT_SYSTEM, _LONG_SYSTEM = _text(600), _text(4000)


def _agent(task: str) -> list[dict]:
    messages = [{"role": "system", "content": _SHORT_SYSTEM}, {"role": "user", "content": task}]
    for number in range(5):
        function = {"name": "look", "arguments": json.dumps({"query": _text(30)})}
        call = {"id": f"call-{number}", "type": "function", "function": function}
        messages.append({"role": "assistant", "content": _text(60), "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": _text(150)})
    return [*messages, {"role": "assistant", "content": _text(80)}]


def _long_completion(task: str) -> list[dict]:
    return [
        {"role": "system", "content": _LONG_SYSTEM},
        {"role": "user", "content": task},
        {"role": "assistant", "content": f"<think>{_text(11_500)}</think>{_text(400)}"},
    ]


def _parse_and_insert(file: Path) -> None:
    with closing(sqlite3.connect(file.with_suffix(".db"))) as database, file.open() as lines:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("CREATE TABLE episodes (task TEXT, reward REAL, line TEXT)")
        rows = ((row["task"], row["reward"], line) for line in lines for row in [json.loads(line)])
        with database:
            database.executemany("INSERT INTO episodes VALUES (?, ?, ?)", rows)


if __name__ == "__main__":
    _parse_and_insert(Path(sys.argv[1]))
