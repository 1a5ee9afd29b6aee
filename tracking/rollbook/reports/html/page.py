"""Filling a template. Everything is escaped but what this module marks as ours."""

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
from rollbook.errors import first_line
from rollbook.records.episode import Episode
from rollbook.reports import timeline, transcript
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes
from rollbook.store.selection import Selection
from rollbook.text import plural

MAX_MOMENTS = 60
MAX_TEXT = 3000
MAX_TERMS = 20
MAX_POINTS = 400
_TEMPLATES = "rollbook.reports.html.templates"

log = logging.getLogger("rollbook")


class Chart(NamedTuple):
    title: str
    caption: str
    svg: Markup


class EpisodeList(NamedTuple):
    """What the list is narrowed to by a link to `#key`."""

    key: str
    title: str
    shown: Sequence[int]
    """The numbers of its items in the list."""
    note: str
    sql: str


def chart(title: str, caption: str, draw: Callable[[], Figure]) -> list[Chart]:
    """The chart, or none if its figures are too extreme to draw: the page is worth more."""
    drawing = io.StringIO()
    try:
        # Text stays text, and a fixed salt makes the same figure the same bytes.
        style = matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": title})
        with style, np.errstate(over="raise", invalid="raise"):
            unsigned = dict.fromkeys(["Date", "Creator", "Format", "Type"])
            draw().savefig(drawing, format="svg", metadata=unsigned)
    except (ValueError, ArithmeticError) as error:
        log.warning("the figure '%s' could not be drawn (%s)", title, first_line(error))
        return []
    svg = drawing.getvalue()
    return [Chart(title, caption, Markup(svg[svg.index("<svg") :]))]


def read_shown(store: Store, ids: Sequence[int]) -> list[tuple[int, Episode]]:
    """Episodes without the turns that no page shows, whose prompts would fill the memory."""
    return [
        (episode_id, episode.model_copy(update={"turns": episode.turns[:MAX_MOMENTS]}))
        for episode_id, episode in read_episodes(store, Selection.of_ids(ids))
    ]


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


@functools.cache
def _environment() -> jinja2.Environment:
    folder = resources.files(_TEMPLATES)
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (folder / name).read_text(encoding="utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_displayable,
    )
    script = (folder / "report.js").read_text(encoding="utf-8")
    environment.filters |= {"number": text.number, "interval": text.interval, "cut": _cut}
    environment.globals |= {
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "style": Markup((folder / "report.css").read_text(encoding="utf-8")),
        "plural": plural,
        "closing_facts": transcript.closing_facts,
        "first_moments": lambda episode: list(islice(timeline.timeline(episode), MAX_MOMENTS)),
        "max_moments": MAX_MOMENTS,
    }
    return environment


def _displayable(value: Any) -> Any:
    return text.printable(value) if type(value) is str else value


def _cut(value: Any, limit: int = MAX_TEXT) -> str:
    whole = str(value).strip()
    if len(whole) <= limit:
        return whole
    return f"{whole[:limit]}… ({len(whole) - limit:,} more characters)"
