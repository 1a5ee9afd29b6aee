"""An episode of a thousand turns, beside shorter ones and beside its own text."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import rollbook
from benchmarks.common import ROLLBOOK
from benchmarks.speed import dialogue, stores
from benchmarks.speed.cost import Cost, median, of_call, of_command
from benchmarks.speed.table import Line, require, scaled

_FORMS: dict[str, Callable[[int], dict[str, Any]]] = {
    "`messages`": dialogue.as_messages,
    "turns": dialogue.as_turns,
    "turns with a sliding window": partial(dialogue.as_turns, window=100),
}


def measure(folder: Path, scale: float) -> Iterator[Line]:
    few = scaled(100, scale)
    many = few * 10
    text = sum(len(message["content"]) for message in dialogue.conversation(many))
    empty = stores.played(folder / "empty", 0).store_file.stat().st_size

    def stored(form: str, home: Path) -> Line:
        [row] = rollbook.query("SELECT SUM(LENGTH(content)) AS text FROM messages", home=home)
        require(row["text"] == text, "text is missing")
        require(not list(home.glob("*-wal")), "some bytes are still in the log")
        size = (home / "rollbook.db").stat().st_size - empty
        work = f"stored for {many:,} turns, {form}"
        return Line(work, size / 1e6, "their text", text / 1e6, "MB")

    def command(home: str, *arguments: object) -> Cost:
        return of_command([ROLLBOOK, *arguments, "--home", home], folder)

    def evaluate(home: str, turns: int, episodes: int = 1) -> Cost:
        module = dialogue.__name__
        return command(
            *(home, "evaluate", "--env", f"{module}:Dialogue", "--policy", f"{module}:reply"),
            *("--seeds", f"0-{episodes - 1}", "--max-steps", turns, "--no-mlflow"),
        )

    brief = evaluate("short", 6)
    for work, cost in (
        (f"one episode of {many:,} turns", evaluate("long", many)),
        (f"120 episodes of {few:,} turns", evaluate("many", few, 120)),
    ):
        yield Line(
            f"`evaluate` of {work}: memory", cost.megabytes, "one of 6", brief.megabytes, "MB"
        )
    long, short = (command(home, "show", "latest").megabytes for home in ("long", "short"))
    work = f"`show` of one episode of {many:,} turns: memory"
    yield Line(work, long, "itself at 6", short, "MB")
    yield stored("from `evaluate`", folder / "long")

    for index, (form, make) in enumerate(_FORMS.items()):
        homes = [folder / f"logged-{index}-{attempt}" for attempt in range(10)]
        ours = median(_log(make(many), home) for home in homes[:5]).cpu_seconds * 1000
        tenth = median(_log(make(few), home) for home in homes[5:]).cpu_seconds * 1000
        work = f"`log_episode` of {many:,} turns, as {form}: CPU"
        yield Line(work, ours, f"itself at {few:,}", tenth, "ms")
        yield stored(f"logged as {form}", homes[0])


def _log(episode: dict[str, Any], home: Path) -> Cost:
    with rollbook.start_run(home=home, mlflow=False) as run:
        return of_call(lambda: run.log_episode(episode))
