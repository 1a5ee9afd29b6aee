"""A large run's columns, kept in a file when it ends, so that questions need not read its rows.

The file is used only while the run has exactly the episodes that it had then. It can be deleted.
"""

import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from sqlalchemy import func, select

from rollbook.errors import InputError
from rollbook.files.text import replacing
from rollbook.store import schema
from rollbook.store.database import Store
from rollbook.store.selection import Selection
from rollbook.store.tables import episodes, runs

_VERSION = 2
"""Raise it when a column is added, or computed in another way."""
_HEADER = "header"
_FLAGS = (True, False)


def save(store: Store, run_id: str, state: str, parts: Mapping[str, Mapping[str, Any]]) -> None:
    """`state` is from before the parts were read. Each has arrays, tables of them, sets and
    counts."""
    arrays: dict[str, Any] = {}

    def pack(value: Any) -> Any:
        if isinstance(value, dict):
            return {"table": {name: pack(column) for name, column in value.items()}}
        if not isinstance(value, np.ndarray):
            return {"set": sorted(value)} if isinstance(value, frozenset) else {"value": value}
        name, texts = f"array{len(arrays)}", None
        if value.dtype == np.object_:  # as codes, since NumPy would pickle them
            codes: dict[Any, int] = {}
            value = np.array(
                [codes.setdefault(one, len(codes)) for one in value.tolist()], np.int32
            )
            texts = list(codes)
        arrays[name] = value
        return {"array": name, "texts": texts}

    packed = {part: pack(dict(fields)) for part, fields in parts.items()}
    arrays |= {
        name: np.frombuffer(json.dumps(one).encode(), np.uint8) for name, one in packed.items()
    }
    arrays[_HEADER] = np.frombuffer(state.encode(), np.uint8)
    with suppress(OSError, InputError):  # it only saves time
        (file := _file(store, run_id)).parent.mkdir(parents=True, exist_ok=True)
        with replacing(file, "--home") as output:
            np.savez(output, **arrays)


def load(store: Store, selection: Selection, part: str) -> dict[str, Any] | None:
    """None unless the selection is all of one run, and that run's file is current."""
    run_id = (selection.run_ids or [""])[0]
    if selection != Selection.for_metrics(run_id) or not (file := _file(store, run_id)).is_file():
        return None
    state = run_state(store, run_id)
    with suppress(Exception), np.load(file) as arrays:  # whatever is wrong with it, the rows remain

        def unpack(packed: dict[str, Any]) -> Any:
            match packed:
                case {"table": table}:
                    return {name: unpack(column) for name, column in table.items()}
                case {"array": name, "texts": None}:
                    return arrays[name]
                case {"array": name, "texts": texts}:
                    return np.array(texts, dtype=np.object_)[arrays[name]]
                case {"set": names}:
                    return frozenset(names)
            return packed["value"]

        if arrays[_HEADER].tobytes().decode() == state:
            return dict(unpack(json.loads(arrays[part].tobytes())))
    return None


def run_state(store: Store, run_id: str) -> str:
    """An id is never used again, and only `success` can change in an episode."""
    ids = episodes.c.episode_id
    totals = select(func.count(), func.max(ids), func.sum(ids))
    totals = totals.add_columns(*(func.sum(ids).filter(episodes.c.success == f) for f in _FLAGS))
    with store.reading() as connection:
        found = connection.execute(totals.where(Selection.of_run(run_id).condition())).one()
        created = connection.scalar(select(runs.c.created_at).where(runs.c.run_id == run_id))
        revision = schema.stored_revision(connection)
    # The digests of answers use Python's own hash.
    return f"{_VERSION} {revision} {sys.version_info[:2]} {created} {[int(n or 0) for n in found]}"


def _file(store: Store, run_id: str) -> Path:
    return store.home.run_folder(run_id) / "columns.npz"
