"""The bytes that an episode takes in the store, indexes included, beside its JSON Lines."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import ROLLBOOK
from benchmarks.speed import stores
from benchmarks.speed.cost import of_command
from benchmarks.speed.table import Line, require, scaled


def measure(folder: Path, scale: float) -> Iterator[Line]:
    count = scaled(1000, scale)
    empty, home = stores.played(folder / "empty", 0), stores.played(folder / "home", count)
    require(not list(home.path.glob("*-wal")), "some bytes are still in the log")
    stored = home.store_file.stat().st_size - empty.store_file.stat().st_size
    lines = of_command([ROLLBOOK, "export", "played", "--home", home.path], folder).output
    exported = len(lines.encode())
    work = "stored for an episode of 6 turns"
    yield Line(work, stored / count, "`rollbook export`", exported / count, "bytes")
