"""What the reports share: SVG charts, lists of episodes, and templates that escape by default."""

import base64
import functools
import hashlib
import io
import logging
from collections.abc import Callable, Sequence
from importlib import resources
from itertools import islice
from typing import Any, NamedTuple

import jinja2
import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure

from rollbook import text
from rollbook.analysis.audit import Audit
from rollbook.errors import first_line
from rollbook.records.episode import Episode
from rollbook.records.frame import Frame
from rollbook.records.run import Run
from rollbook.reports import audit_text, comparison_text, terminal, transcript
from rollbook.reports.timeline import Entry, timeline
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes
from rollbook.store.selection import Selection

MAX_TERMS, MAX_POINTS = 20, 400
_MAX_ENTRIES, _MAX_TEXT = 60, 3000

log = logging.getLogger("rollbook")


class Chart(NamedTuple):
    title: str
    caption: str
    svg: Markup


class EpisodeList(NamedTuple):
    """The items that a link to `#key` narrows a report's list to, and the SQL for all of them."""

    key: str
    title: str
    members: Sequence[int]
    sql: str
    total: int | None = None
    """How many there are in the store. None presents `members` as examples."""
    noun: str = "episode"


def finding_lists(audit: Audit) -> list[EpisodeList]:
    return [
        EpisodeList(f"finding-{index}", finding.kind, finding.episodes, finding.sql)
        for index, finding in enumerate(audit.findings)
    ]


def chart(title: str, caption: str, draw: Callable[[], Figure]) -> Chart | None:
    """None, with a warning, if the values are too extreme to draw. The report is still useful."""
    drawing = io.StringIO()
    try:
        # Text stays text, and a fixed salt makes the same figure the same bytes.
        style = matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": title})
        with style, np.errstate(over="raise", invalid="raise"):
            unsigned = dict.fromkeys(["Date", "Creator", "Format", "Type"])
            draw().savefig(drawing, format="svg", metadata=unsigned)
    except (ValueError, ArithmeticError) as error:
        log.warning("the chart '%s' could not be drawn (%s)", title, first_line(error))
        return None
    svg = drawing.getvalue()
    return Chart(title, caption, Markup(svg[svg.index("<svg") :]))


def read_shown(store: Store, ids: Sequence[int]) -> list[tuple[int, Episode]]:
    """Episodes without the turns that no report shows, whose prompts could fill the memory."""
    return [
        # The turn after the last shown has its tools' results.
        (episode_id, episode.model_copy(update={"turns": episode.turns[: _MAX_ENTRIES + 1]}))
        for episode_id, episode in read_episodes(store, Selection.of_ids(ids))
    ]


def read_listed(
    store: Store, ids: Sequence[int], runs: Sequence[tuple[Run, Frame]]
) -> list[tuple[int, Run, Episode]]:
    """Each episode with its run. One of an unfinished checkpoint gets the parent, listed first."""
    owners = {at: run for run, own in runs for at in own.ids[np.isin(own.ids, ids)].tolist()}
    return [(at, owners.get(at, runs[0][0]), episode) for at, episode in read_shown(store, ids)]


def first_entries(episode: Episode) -> list[Entry]:
    return list(islice(timeline(episode), _MAX_ENTRIES))


def is_cut(episode: Episode) -> bool:
    return any(islice(timeline(episode), _MAX_ENTRIES, None))


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


@functools.cache
def _environment() -> jinja2.Environment:
    folder = resources.files(__package__) / "templates"
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (folder / name).read_text(encoding="utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    script = (folder / "report.js").read_text(encoding="utf-8")
    environment.filters |= {"number": text.number, "interval": text.interval, "cut": _cut}
    environment.globals |= {
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "plural": text.plural,
        "first_entries": first_entries,
        "is_cut": is_cut,
        "max_entries": _MAX_ENTRIES,
        # The reports say the same as the terminal.
        "audit_text": audit_text,
        "comparison_text": comparison_text,
        "terminal": terminal,
        "transcript": transcript,
    }
    return environment


def _cut(value: Any, limit: int = _MAX_TEXT) -> str:
    whole = str(value).strip()
    if len(whole) <= limit:
        return whole
    return f"{whole[:limit]}… ({len(whole) - limit:,} more characters)"
