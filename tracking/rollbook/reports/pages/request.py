"""What every page is given: its address, the store, results that readers share, and templates."""

import functools
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast
from urllib.parse import parse_qs, unquote, urlencode

import jinja2

from rollbook import text
from rollbook.analysis.audit import Audit
from rollbook.analysis.comparison import headlines
from rollbook.analysis.diagnosis import Diagnosis
from rollbook.analysis.scan import Scan
from rollbook.errors import InputError
from rollbook.records.frame import Frame
from rollbook.records.run import Run
from rollbook.records.values import as_text
from rollbook.reports import (
    comparison_text,
    diagnosis_text,
    leaderboard,
    terminal,
)
from rollbook.reports.pages.markup import TextStyle, readable, search_pattern
from rollbook.results.diagnosis import audit_runs, diagnose_run, scan_runs
from rollbook.store.annotations import count_annotations
from rollbook.store.database import Store
from rollbook.store.reader import read_frame
from rollbook.store.runs import count_records, find_run, store_state, with_checkpoints
from rollbook.store.selection import Selection

T = TypeVar("T")
ROOT = "/rollbook"
_REMEMBERED = 32
_FIELDS = {
    "--by": "Split by",
    "--metric": "Metric",
    "--across-runs": "All runs of each label",
    "--lower-is-better": "Lower is better",
    "--env": "Dataset or environment",
    "--name": "Name",
    "--value": "Value",
    "--note": "Note",
    "--tag": "Tag",
}
# A whole command is for the terminal, and keeps its flags.
_FLAG = re.compile(rf"'rollbook [^']*'|(?<![\w-])({'|'.join(_FIELDS)})(?![\w-])")


def url(path: str, **query: Any) -> str:
    """The address of a page. A list repeats its name, and None is left out."""
    given = {name: value for name, value in query.items() if value is not None}
    encoded = urlencode(given, doseq=True, errors="backslashreplace")
    return f"{ROOT}{path}?{encoded}" if encoded else ROOT + path


@dataclass
class _Cached:
    lock: threading.Lock = field(default_factory=threading.Lock)
    version: str | None = None
    result: Any = None


@dataclass
class Site:
    """What the pages of one explorer, or of one saved file, have in common."""

    is_saved: bool = False
    text_limit: int | None = None
    """A report shortens longer texts, and holds only the start of a long episode."""
    given: dict[str, Any] = field(default_factory=dict)
    """The results that a report is about, by their kind. Its pages compute no others of these."""
    mlflow_link: Callable[[Run | None], str | None] = lambda run: None
    find_run: Callable[[Store, str], Run] = find_run
    _cache: OrderedDict[Hashable, _Cached] = field(default_factory=OrderedDict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def cached(self, key: Hashable) -> _Cached:
        with self._lock:
            entry = self._cache.setdefault(key, _Cached())
            self._cache.move_to_end(key)
            if len(self._cache) > _REMEMBERED:
                self._cache.popitem(last=False)
            return entry

    def render(self, template: str, **values: Any) -> str:
        return _templates().get_template(template).render(site=self, **values)


class PageRequest:
    def __init__(self, site: Site, store: Store, address: str) -> None:
        self.site, self.store = site, store
        self.path, _, query = address.removeprefix(ROOT).partition("?")
        self.query = parse_qs(query, keep_blank_values=True)

    def get(self, name: str) -> str | None:
        """A form sends its empty fields too."""
        return self.query.get(name, [""])[-1] or None

    @property
    def task(self) -> str | None:
        """The task that a page is about. Its id may be empty."""
        return self.query["task"][-1] if "task" in self.query else None

    def all(self, name: str) -> list[str]:
        return list(filter(None, self.query.get(name, ())))

    def integer(self, name: str, default: int = 0) -> int:
        given = self.get(name)
        return default if given is None else whole_number(name, given)

    def link(self, path: str | None = None, **changes: Any) -> str:
        """This address or another, with the same query but for some changes."""
        return url(path or self.path, **self.query | changes)

    @property
    def subject(self) -> str:
        """The run or the episode in a path such as /runs/NAME."""
        return unquote(self.path.split("/")[2])

    @functools.cached_property
    def runs(self) -> list[Run]:
        """Those that the address names."""
        named = [self.subject] if self.path.startswith("/runs/") else self.all("run")
        return [self.site.find_run(self.store, reference) for reference in named]

    @functools.cached_property
    def style(self) -> TextStyle:
        search = search_pattern(self.get("text") or "", bool(self.get("case")))
        return TextStyle(bool(self.get("raw")), search, self.site.text_limit)

    @functools.cached_property
    def state(self) -> str:
        """It changes whenever what a page shows of the store may have."""
        return f"{hash(store_state(self.store)):x}"

    def remember(self, kind: str, runs: Sequence[Run], compute: Callable[[], T], *key: Any) -> T:
        """A result is computed once, also for readers who ask at the same time. It is kept for as
        long as its runs stay as they are or, with no runs, the store does."""
        if kind in self.site.given:
            return cast(T, self.site.given[kind])
        entry = self.site.cached((kind, *(run.run_id for run in runs), *key))
        version = self._version(runs)
        with entry.lock:
            if entry.version != version:
                entry.result, entry.version = compute(), version
            return cast(T, entry.result)

    def is_remembered(self, kind: str, run: Run) -> bool:
        return self.site.cached((kind, run.run_id)).version == self._version([run])

    def frame(self, run: Run) -> Frame:
        wanted = Selection.for_metrics(run.run_id)
        return self.remember("frame", [run], lambda: read_frame(self.store, wanted))

    def audit(self, run: Run) -> Audit:
        return self.remember(
            "audit",
            [run],
            lambda: audit_runs(self.store, [run], at_hand={run.run_id: self.frame(run)}),
        )

    def scan(self, run: Run) -> Scan:
        return self.remember("scan", [run], lambda: scan_runs(self.store, [run]))

    def diagnosis(self, run: Run) -> Diagnosis:
        return self.remember(
            "diagnosis", [run], lambda: diagnose_run(self.store, run, self.scan(run))
        )

    def render(self, template: str, *, is_live: bool = False, **values: Any) -> str:
        """A live page is drawn again whenever the store changes."""
        state = self.state if is_live and not self.site.is_saved else None
        return self.site.render(template, request=self, style=self.style, state=state, **values)

    def _version(self, runs: Sequence[Run]) -> str:
        if self.site.is_saved:
            return ""
        if not runs:
            return self.state
        family = [one for run in runs for one in with_checkpoints(self.store, run)]
        counts = [count_records(self.store, run.run_id) for run in family]
        return repr([family, counts, count_annotations(self.store, [r.run_id for r in family])])


def whole_number(name: str, given: str) -> int:
    if not (given.isascii() and given.isdigit() and len(given) < 19):
        raise InputError(f"{name} is {given!r:.40}: give a whole number, from 0")
    return int(given)


def with_field_names(message: str) -> str:
    """A message of the command line's, with the pages' own fields in place of its flags."""
    return _FLAG.sub(lambda match: f"“{_FIELDS[match[1]]}”" if match[1] else match[0], message)


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        finalize=lambda value: text.printable(value) if type(value) is str else value,
    )
    templates.filters |= {
        "number": lambda value, signed=False: text.number(value, signed=signed, places=3),
        "interval": functools.partial(text.interval, places=3),
        "commas": "{:,.0f}".format,
        "percent": text.percent,
        "short": text.shorten,
        "cut": lambda value, limit: text.one_line(" ".join(value[: 4 * limit].split()), limit),
        "as_text": as_text,
        "readable": readable,
        "with_field_names": with_field_names,
    }
    # The pages say the same as the terminal.
    words = (comparison_text, diagnosis_text, headlines, leaderboard, terminal)
    templates.globals |= {module.__name__.rpartition(".")[2]: module for module in words}
    templates.globals |= {"url": url, "plural": text.plural}
    return templates
