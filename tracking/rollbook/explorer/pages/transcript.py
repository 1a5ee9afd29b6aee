"""One episode, to read and to mark."""

from collections.abc import Iterator
from typing import NamedTuple

from starlette.responses import Response

from rollbook.api.annotate import annotate
from rollbook.explorer.visit import Visit
from rollbook.records.annotation import deciding
from rollbook.records.episode import MAX_INTEGER, Episode
from rollbook.reports.timeline import Entry, timeline
from rollbook.store.annotations import read_annotations
from rollbook.store.reader import find_episode
from rollbook.store.runs import run_of_episode
from rollbook.store.selection import Selection

_ENTRIES_AT_ONCE, _CHARACTERS_AT_ONCE = 100, 300_000
MARK = "marked"


class Part(NamedTuple):
    """As much of an episode as one page shows."""

    start: int
    entries: list[Entry]
    has_match: bool


def transcript_page(visit: Visit) -> Response:
    episode_id = min(visit.request.path_params["episode"], MAX_INTEGER)
    run = run_of_episode(visit.store, episode_id)
    episode = find_episode(visit.store, run.run_id, episode_id)
    every = read_annotations(visit.store, Selection.of_ids([episode_id])).get(episode_id, [])
    parts = list(split(episode, visit.get("text")))
    first_match = next((part.start for part in parts if part.has_match), 0)
    start = visit.integer("turn", first_match)
    return visit.render(
        "transcript.html",
        episode_id=episode_id,
        episode=episode,
        run=run,
        annotations=deciding(every),
        parts=parts,
        part=[part for part in parts if part.start <= start][-1],
        mark=MARK,
    )


def split(episode: Episode, text: str | None = None) -> Iterator[Part]:
    """There is always at least one part."""
    part, size = Part(0, [], False), 0
    for index, entry in enumerate(timeline(episode)):
        if len(part.entries) >= _ENTRIES_AT_ONCE or size > _CHARACTERS_AT_ONCE:
            yield part
            part, size = Part(index, [], False), 0
        blocks = [*entry[0].inputs, *entry[0].outputs] if entry[0] else []
        size += sum(len(block.text) for block in blocks)
        part.entries.append(entry)
        if text and any(text in block.text for block in blocks):
            part = part._replace(has_match=True)
    yield part


def mark(visit: Visit) -> Response:
    """As `rollbook annotate --episode`. MLflow learns of it at the next `sync`."""
    episode_id = min(visit.request.path_params["episode"], MAX_INTEGER)
    annotate(
        run_of_episode(visit.store, episode_id).run_id,
        name=visit.get("name") or MARK,
        episode=episode_id,
        value=visit.get("value") or True,
        note=visit.get("note"),
        home=visit.site.home.path,
        mlflow=False,
    )
    return Response(status_code=204)
