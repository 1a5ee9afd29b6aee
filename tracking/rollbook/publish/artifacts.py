"""The artifacts that hold a run's episodes: one plain file, or compressed parts, and a table."""

import hashlib
import json
import shutil
import sys
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rollbook.files.json_files import strict_json
from rollbook.formats import jsonl, packing
from rollbook.publish.protocol import PART_LIST, Artifacts, Part
from rollbook.records.episode import Episode
from rollbook.records.run import Run
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes, read_ids
from rollbook.store.selection import Selection
from rollbook.text import one_line, printable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

EPISODE_TABLE = "episodes.json"
PART_BYTES = 200_000_000
"""A part ends after this much text, so that it is small enough to upload on its own."""
LIVE_PART_BYTES = 10_000_000
"""A running run sends a part when it has this much new text."""
MAX_TABLE_ROWS = 10_000
"""With more rows, MLflow's artifact browser stalls."""
_MAX_CELL = 100
_PLAIN_FILE = "traces/episodes.jsonl"
_PATTERNS = ("traces/episode*.json*", EPISODE_TABLE, PART_LIST)
# The window of 64 MB holds an image or a prompt until the next episode that repeats it.
# Level 1 takes a third of the default's time, for a few percent more bytes.
_COMPRESSION: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.enable_long_distance_matching: 1,
    zstd.CompressionParameter.window_log: 26,
    zstd.CompressionParameter.checksum_flag: 1,
}


def write_episodes(store: Store, run: Run, folder: Path, published: list[Part]) -> Artifacts:
    """Write the episodes that the `published` parts lack. A small run gets one plain file."""
    kept, ids = _split_at_first_change(store, run, published)
    artifacts, size = _write_parts(store, ids, folder, kept)
    if ids and not kept and size <= store.home.max_plain_bytes:
        (folder / PART_LIST).unlink()
        with (folder / _PLAIN_FILE).open("wb") as plain:
            for path in sorted(folder.glob("traces/*.zst")):
                with zstd.open(path) as part:
                    shutil.copyfileobj(part, plain)
                path.unlink()
    return artifacts


def write_new_parts(
    store: Store, run: Run, folder: Path, published: list[Part]
) -> Artifacts | None:
    """Like `write_episodes`, for a live run. None until there is enough text or a part is stale."""
    kept, ids = _split_at_first_change(store, run, published)
    sample = ids[:: len(ids) // 8 + 1]
    sizes = [len(_line(episode)) for _, episode in read_episodes(store, Selection.of_ids(sample))]
    size = sum(sizes) * len(ids) / max(len(sizes), 1)
    if kept == published and size < max(LIVE_PART_BYTES, store.home.max_plain_bytes):
        return None
    return _write_parts(store, ids, folder, kept)[0]


def _split_at_first_change(
    store: Store, run: Run, published: list[Part]
) -> tuple[list[Part], Sequence[int]]:
    """The leading parts that still match the store, and the ids of the episodes after them."""
    ids, start = read_ids(store, Selection.of_run(run.run_id)), 0
    for number, part in enumerate(published):
        stop = start + part["episode_count"]
        if part != _part(number, ids[start:stop]):
            return published[:number], ids[start:]
        start = stop
    return published, ids[start:]


def _part(number: int, ids: Sequence[int]) -> Part:
    digest = hashlib.sha256(array("q", ids)).hexdigest()[:12]
    path = f"traces/episodes-{number:05d}.jsonl.zst"
    return Part(path=path, episode_count=len(ids), digest=digest)


def _write_parts(
    store: Store, ids: Sequence[int], folder: Path, kept: list[Part]
) -> tuple[Artifacts, int]:
    """Write the episodes as the parts that follow `kept`. Also returns the size of their text."""
    parts, start, size = list(kept), 0, 0
    episodes, draft = read_episodes(store, Selection.of_ids(ids)), folder / "traces" / "draft"
    draft.parent.mkdir()
    while start < len(ids):
        count, part_size = _write_part(episodes, draft, None if parts else folder / EPISODE_TABLE)
        parts.append(_part(len(parts), ids[start : start + count]))
        draft.rename(folder / parts[-1]["path"])
        start, size = start + count, size + part_size
    if parts:
        (folder / PART_LIST).write_text(json.dumps(parts, indent=2))
    kept_files = [EPISODE_TABLE, *(part["path"] for part in kept)] if kept else []
    artifacts = Artifacts(
        folder=str(folder), patterns=list(_PATTERNS), kept_parts=kept, kept_files=kept_files
    )
    return artifacts, size


def _write_part(
    episodes: Iterator[tuple[int, Episode]], path: Path, table: Path | None
) -> tuple[int, int]:
    """Take episodes until the part is full. Returns their number and the size of their text."""
    rows: list[dict[str, Any]] = []
    count = size = 0
    with zstd.open(path, "wb", options=_COMPRESSION) as file:
        for episode_id, episode in episodes:
            count, size = count + 1, size + file.write(_line(episode))
            if table and count <= MAX_TABLE_ROWS:
                rows.append(_table_row(episode_id, episode))
            if size >= PART_BYTES:
                break
    if table:
        # The layout of MLflow's log_table, which itself would append each time that it is called.
        columns = list(dict.fromkeys(name for row in rows for name in row))
        data = [[row.get(name) for name in columns] for row in rows]
        table.write_text(strict_json({"columns": columns, "data": data}))
    return count, size


def _line(episode: Episode) -> bytes:
    """The line of `export --format chat`, which has each message once."""
    return jsonl.dump(packing.pack(episode)) + b"\n"


def _table_row(episode_id: int, episode: Episode) -> dict[str, Any]:
    """An episode's row of the table. By default, MLflow's UI shows only the first four columns."""
    results = {name: getattr(episode, name) for name in ("total_reward", "success", "score")}
    results |= {f"outcome/{printable(name)}": value for name, value in episode.outcomes.items()}
    row = {
        "episode_id": episode_id,
        "task": episode.task,
        **(dict.fromkeys(results) if episode.status == "error" else results),
        "status": episode.status,
        "seed": episode.seed,
        "sample": episode.sample,
        "step_count": len(episode.steps),
        "actions": "; ".join(step.action_label or "" for step in episode.steps),
        "last_completion": episode.turns[-1].completion if episode.turns else None,
        "error": episode.error,
    }
    return {
        name: one_line(value, _MAX_CELL) if isinstance(value, str) else value
        for name, value in row.items()
    }
