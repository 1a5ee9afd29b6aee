"""A list of episodes: filtered, sorted and paged."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from starlette.background import BackgroundTask
from starlette.responses import PlainTextResponse, RedirectResponse, Response, StreamingResponse

from rollbook.errors import InputError
from rollbook.explorer.filters import RESULTS, listing, page_at
from rollbook.explorer.visit import Visit
from rollbook.formats import EXPORT_FORMATS
from rollbook.formats.export import Export
from rollbook.records.reasoning import strip_reasoning
from rollbook.store.reader import count_episodes, read_ids, read_page
from rollbook.store.runs import list_runs
from rollbook.store.search import read_excerpts, read_last_replies, read_prompt_starts
from rollbook.store.selection import EpisodeRow
from rollbook.text import plural

LISTED = 50
_CHUNK = 2**20


def episodes_page(visit: Visit) -> Response:
    chosen, start = listing(visit), visit.integer("page") * LISTED
    rows = read_page(visit.store, chosen.found, page_at(visit, LISTED + 1, start))
    # Counting a whole store takes longer than listing a page of it, so the page asks afterwards.
    is_quick = bool(visit.runs or chosen.search)
    return visit.render(
        "episodes.html",
        is_live=not visit.runs or any(run.status == "running" for run in visit.runs),
        chosen=chosen,
        rows=described(visit, rows[:LISTED]),
        start=start,
        has_more=len(rows) > LISTED,
        total=count_episodes(visit.store, chosen.found) if is_quick else None,
        results=RESULTS,
        sql=chosen.asked.sql(),
    )


def count(visit: Visit) -> Response:
    return PlainTextResponse(plural(count_episodes(visit.store, listing(visit).asked), "episode"))


def described(visit: Visit, rows: Sequence[EpisodeRow]) -> list[dict[str, Any]]:
    """Each row with the start of its prompt, and its last reply or the text that was searched
    for."""
    store, ids, text = visit.store, [row.episode_id for row in rows], visit.get("text")
    prompts, replies = read_prompt_starts(store, ids), read_last_replies(store, ids)
    replies = {at: strip_reasoning(reply) or reply for at, reply in replies.items()}
    replies |= read_excerpts(store, ids, text) if text else {}
    return [
        row._asdict()
        | {"prompt": prompts.get(row.episode_id, "")}
        | {"reply": " ".join(replies.get(row.episode_id, "")[:400].split())}
        for row in rows
    ]


def neighbour(visit: Visit) -> Response:
    """Opens the episode at a place in a list, or the one before or after an episode."""
    selection, place = listing(visit).found, visit.integer("at")
    if visit.get("after") or visit.get("before"):
        ids = sorted(read_ids(visit.store, selection))
        current = visit.integer("after") or visit.integer("before")
        place = sum(one < current for one in ids) + (1 if visit.get("after") else -1)
    rows = read_page(visit.store, selection, page_at(visit, 2, place)) if place >= 0 else []
    # Marking can take an episode off the list, and then the next one has its place already.
    if rows and rows[0].episode_id == visit.integer("leaving"):
        place, rows = place + 1, rows[1:]
    if not rows:
        return Response(status_code=204)  # there is none, and the browser stays where it is
    moved = {"at": place, "after": None, "before": None, "leaving": None, "turn": None}
    return RedirectResponse(visit.link(f"/episodes/{rows[0].episode_id}", **moved))


def download(visit: Visit) -> Response:
    name = visit.get("format") or "chat"
    if not (form := EXPORT_FORMATS.get(name)):
        raise InputError(f"there is no format {name!r:.40}: use {', '.join(EXPORT_FORMATS)}")
    selection = listing(visit).asked
    wanted = selection.run_ids
    runs = [run for run in list_runs(visit.store)[::-1] if wanted is None or run.run_id in wanted]
    file = tempfile.NamedTemporaryFile(prefix="rollbook-")  # noqa: SIM115 (the response closes it)
    form.load(form.write)(Export(visit.store, runs, replace(selection, run_ids=None)), file)
    file.seek(0)
    extension = name if name in ("csv", "parquet") else "jsonl"
    headers = {"Content-Disposition": f'attachment; filename="episodes.{extension}"'}
    chunks = iter(lambda: file.read(_CHUNK), b"")
    return StreamingResponse(
        chunks, 200, headers, "application/octet-stream", BackgroundTask(file.close)
    )
