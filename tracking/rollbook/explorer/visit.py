"""What every page is given: the request, the store, remembered results, and the templates."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar, cast
from urllib.parse import urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse

from rollbook import text
from rollbook.errors import InputError
from rollbook.explorer import markup
from rollbook.publish.local import run_page
from rollbook.publish.publication import revision
from rollbook.records.run import Run
from rollbook.reports import audit_text, comparison_text, scan_text, terminal, transcript
from rollbook.runs.results import resolve_runs
from rollbook.settings import Home
from rollbook.store.database import Store
from rollbook.store.runs import store_state

T = TypeVar("T")
ROOT = "/rollbook"
_REMEMBERED = 24


def url(path: str, **query: Any) -> str:
    """An address within the explorer. A list repeats its name, and None is left out."""
    given = {name: value for name, value in query.items() if value is not None}
    encoded = urlencode(given, doseq=True, errors="backslashreplace")
    return f"{ROOT}{path}" + f"?{encoded}" * bool(encoded)


class Site:
    def __init__(self, home: Home, mlflow_url: str | None, runs_page: str) -> None:
        self.home, self._mlflow_url, self._runs_page = home, mlflow_url, runs_page
        self._results: OrderedDict[Hashable, Any] = OrderedDict()
        self._lock = threading.Lock()
        folders = ("rollbook.explorer", "rollbook.reports.html")
        self._templates = jinja2.Environment(
            loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in folders]),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            finalize=lambda value: text.printable(value) if type(value) is str else value,
        )
        self._templates.filters |= {"number": markup.short_number, "interval": text.interval}
        self._templates.filters |= {"cut": text.one_line, "rendered": markup.rendered}
        self._templates.filters |= {"pretty": markup.pretty, "commas": "{:,}".format}
        self._templates.globals |= {"url": url, "plural": text.plural, "percent": text.percent}
        self._templates.globals |= {"mlflow_link": self._mlflow_link, "terminal": terminal}
        self._templates.globals |= {"audit_text": audit_text, "scan_text": scan_text}
        self._templates.globals |= {"comparison_text": comparison_text, "transcript": transcript}

    def render(self, template: str, status: int = 200, **values: Any) -> HTMLResponse:
        return HTMLResponse(self._templates.get_template(template).render(**values), status)

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        with self._lock:
            if key in self._results:
                self._results.move_to_end(key)
                return cast(T, self._results[key])
        result = compute()
        with self._lock:
            self._results[key] = result
            while len(self._results) > _REMEMBERED:
                self._results.popitem(last=False)
        return result

    def _mlflow_link(self, run: Run | None = None) -> str | None:
        if self._mlflow_url is None or (run and not run.mlflow_run_id):
            return None
        return self._mlflow_url + (run_page(run.mlflow_run_id or "") if run else self._runs_page)


@dataclass
class Visit:
    site: Site
    request: Request
    store: Store

    def get(self, name: str) -> str | None:
        """A form sends its empty fields too."""
        return self.request.query_params.get(name) or None

    def all(self, name: str) -> list[str]:
        return list(filter(None, self.request.query_params.getlist(name)))

    def integer(self, name: str, default: int = 0) -> int:
        given = self.get(name)
        if given is not None and not (given.isascii() and given.isdigit() and len(given) < 17):
            raise InputError(f"{name} is {given!r:.40}: give a whole number, from 0")
        return default if given is None else int(given)

    def link(self, path: str | None = None, **changes: Any) -> str:
        """This address or another, with the same query but for some changes."""
        query: dict[str, Any] = {name: self.all(name) for name in self.request.query_params}
        return url(path or self.request.url.path.removeprefix(ROOT), **query | changes)

    @cached_property
    def runs(self) -> list[Run]:
        """Those that the address names."""
        named = (
            [self.request.path_params["run"]]
            if "run" in self.request.path_params
            else self.all("run")
        )
        return resolve_runs(self.store, named)[0]

    @property
    def state(self) -> str:
        """Changes when what a page shows of the store may have."""
        return hashlib.sha256(store_state(self.store).encode()).hexdigest()[:16]

    def remember(self, key: Hashable, runs: Sequence[Run], compute: Callable[[], T]) -> T:
        """A result is kept for as long as its runs stay as they are."""
        states = tuple((run.run_id, revision(self.store, run)) for run in runs)
        return self.site.remember((key, states or self.state), compute)

    def render(self, template: str, *, is_live: bool = False, **values: Any) -> HTMLResponse:
        return self.site.render(
            template, visit=self, state=self.state if is_live else None, **values
        )
