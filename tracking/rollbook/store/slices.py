"""The values that episodes can be split by: dataset columns, settings and annotations."""

import json
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from sqlalchemy import select

from rollbook.records.annotation import PREFIX, deciding
from rollbook.store.annotations import read_annotations
from rollbook.store.database import Store
from rollbook.store.selection import Selection
from rollbook.store.tables import details, episodes

Values = dict[int, str]
"""A column's value as text, by episode id. An episode that has none is absent."""

_SETTINGS = ("scenario", "difficulty", "split")
_DEEPEST = 2


def read_slice_values(
    store: Store, selection: Selection, names: Collection[str] | None = None
) -> dict[str, Values]:
    """These columns, or all. One within another is named as in `extra_info.topic`."""
    found: dict[str, Values] = defaultdict(dict)

    def keep(episode_id: int, name: str, value: Any, depth: int = 1) -> None:
        if isinstance(value, dict) and depth < _DEEPEST:
            for key, item in value.items():
                keep(episode_id, f"{name}.{key}", item, depth + 1)
        elif isinstance(value, str | int | float) and (names is None or name in names):
            found[name][episode_id] = slice_text(value)

    query = select(episodes.c.episode_id, *episodes.c[_SETTINGS], details.c.metadata)
    query = query.join(details).where(selection.condition()).execution_options(yield_per=1000)
    with store.reading() as connection:
        for episode_id, *settings, metadata in connection.execute(query):
            own = {k: v for k, v in zip(_SETTINGS, settings, strict=True) if v is not None}
            for name, value in ((metadata or {}) | own).items():
                keep(episode_id, name, value)
    if names is None or any(name.startswith(PREFIX) for name in names):
        for episode_id, annotations in read_annotations(store, selection).items():
            for name, annotation in deciding(annotations).items():
                keep(episode_id, PREFIX + name, annotation.result)
    return dict(found)


def slice_text(value: str | float) -> str:
    """So that 3 and 3.0 are one slice."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value)
