"""Pages outside the explorer: a report or a selection in one file, and a notebook's cell."""

import base64
import hashlib
import html
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import resources
from typing import Any

from markupsafe import Markup

from rollbook.analysis.audit import Audit
from rollbook.analysis.sampling import choose_episodes
from rollbook.analysis.summary import Summary, summarize
from rollbook.errors import InputError
from rollbook.records.episode import MAX_INTEGER
from rollbook.records.frame import Frame, joined
from rollbook.records.run import Run
from rollbook.reports.leaderboard import LeaderboardResult
from rollbook.reports.pages import comparison, episodes
from rollbook.reports.pages.charts import Chart
from rollbook.reports.pages.request import ROOT, PageRequest, Site, url
from rollbook.reports.pages.run import reward_charts, run_page
from rollbook.reports.pages.transcripts import transcript_page
from rollbook.results.comparison import ComparisonResult
from rollbook.results.training import Training
from rollbook.store.database import Store
from rollbook.store.reader import read_ids, read_page
from rollbook.store.selection import Page, Selection
from rollbook.text import Table

_SAMPLE_SIZE, _TEXT_LIMIT, _LONGEST_SQL = 60, 3000, 20_000
# Only a template or a chart can write a tag, since `<` is escaped in all text.
_LINK = re.compile(rf'(<a\b[^<>]*?) href="({ROOT}/[^"#]*)[^"]*"')


class _File:
    """The pages of one file, by their addresses."""

    def __init__(self, store: Store, text_limit: int | None = _TEXT_LIMIT, **given: Any) -> None:
        self.store, self.site = store, Site(True, text_limit, given)
        self.pages: dict[str, str] = {}
        self._titles: dict[str, str] = {}
        self._rows: list[dict[str, Any]] = []

    def request(self, address: str) -> PageRequest:
        return PageRequest(self.site, self.store, address)

    def add(self, address: str, page: Callable[[PageRequest], str], title: str = "") -> None:
        """A page with a title is in the file's menu, and the first of those opens the file."""
        if address not in self.pages:
            self.pages[address] = page(self.request(address))
        if title:
            self._titles[address] = title

    def links(self, path: str, marker: str = "") -> list[str]:
        """The links so far whose address begins with `path`, and whose tag has `marker`."""
        found = (match for page in self.pages.values() for match in _LINK.finditer(page))
        addresses = (html.unescape(match[2]) for match in found if marker in match[1])
        return list(dict.fromkeys(one for one in addresses if one.startswith(ROOT + path)))

    def add_comparison(self, address: str, title: str) -> None:
        self.add(address, comparison.compare_page, title)
        for marker in ("data-candidate", "data-slice"):
            for other in self.links("/compare?", marker):
                self.add(other, comparison.compare_page)
        for pair in self.links("/compare/task?", "data-pair"):
            self.add(pair, comparison.pair_page)

    def add_lists(self, sample: Iterable[int] | None) -> None:
        """Each list that a page links to. With a `sample`, each has at least one transcript."""
        lists = {}
        for address in self.links("/episodes?"):
            request = self.request(address)
            with suppress(InputError):  # as for a negative step: the link is then left out
                chosen = episodes.listing(request, whole=True)
                lists[address] = request, chosen, self._ids(request, chosen.selection)
        held = set(sample or ())
        for *_, ids in lists.values() if sample is not None else ():
            if ids and held.isdisjoint(ids):
                held.add(ids[len(ids) // 2])
        for address, (request, chosen, ids) in lists.items():
            self.add_list(address, request, chosen, sorted(held.intersection(ids)), len(ids))
        self.add_transcripts(sorted(held))

    def _ids(self, request: PageRequest, selection: Selection) -> Sequence[int]:
        """A curve's points come from the frame, since each query would read the whole run."""
        steps, runs = selection.train_steps, request.runs
        if steps and selection == replace(Selection.for_metrics(runs[0].run_id), train_steps=steps):
            frame = request.frame(runs[0])
            return list(
                frame.ids[(frame.train_step >= steps[0]) & (frame.train_step <= steps[1])].tolist()
            )
        return read_ids(self.store, selection)

    def add_list(
        self,
        address: str,
        request: PageRequest,
        chosen: episodes.Listing,
        ids: list[int],
        total: int,
    ) -> None:
        sql = chosen.sql
        self.pages[address] = request.render(
            "saved_list.html",
            chosen=chosen,
            members=ids,
            total=total,
            sql=sql if len(sql) <= _LONGEST_SQL else None,
        )

    def add_transcripts(self, ids: Sequence[int], **search: Any) -> None:
        for episode_id in ids:
            path = f"/episodes/{episode_id}"
            self.pages[url(path)] = transcript_page(self.request(url(path, **search)))
        rows = read_page(self.store, Selection.of_ids(ids), Page(MAX_INTEGER))
        self._rows = episodes.describe(self.request(url("/episodes", **search)), rows)

    def html(self, title: str, note: str | None = None) -> str:
        def local(link: re.Match[str]) -> str:
            is_here = html.unescape(link[2]) in self.pages
            return f'{link[1]} href="#{link[2].removeprefix(ROOT)}"' if is_here else link[1]

        static = resources.files(__package__) / "static"
        script = (static / "pages.js").read_text(encoding="utf-8")
        whole = self.request(url("/")).render(
            "saved.html",
            title=title,
            note=note,
            menu=self._titles,
            pages={at.removeprefix(ROOT): Markup(page) for at, page in self.pages.items()},
            rows=self._rows,
            stylesheet=Markup((static / "pages.css").read_text(encoding="utf-8")),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
        return _LINK.sub(local, whole)


def run_report(store: Store, audit: Audit, frames: Mapping[str, Frame] | None = None) -> str:
    """The page of each run that was audited. `frames` are those already read, by run id."""
    file, audited = _File(store, audit=audit), {run.run_id for run in audit.runs}
    runs = [run for run in audit.runs if run.parent_run_id not in audited]
    for run_id, frame in (frames or {}).items():
        cached = file.site.cached(("frame", run_id))
        cached.result, cached.version = frame, ""
    _add_runs(file, runs, audit)
    return file.html(", ".join(dict.fromkeys(run.name for run in runs)))


def training_report(training: Training, left_out: Mapping[str, str]) -> str:
    """`left_out` says why each missing file of the evidence folder is missing."""
    file = _File(training.store, training=training, scan=training.scan, left_out=left_out)
    _add_runs(file, [training.run], file.request(url("/")).audit(training.run))
    return file.html(training.run.name)


def _add_runs(file: _File, runs: Sequence[Run], audit: Audit) -> None:
    sample = {episode for finding in audit.findings for episode in finding.episodes}
    for run in runs:
        file.add(url(f"/runs/{run.run_id}"), run_page, run.name)
        frame = file.request(url("/")).frame(run)
        sample.update(choose_episodes(frame, max(_SAMPLE_SIZE // len(runs), 5)))
    for address in file.links("/compare?", "data-ends"):
        file.add_comparison(address, "Before and after")
    file.add_lists(sample)


def comparison_report(store: Store, result: ComparisonResult) -> str:
    file = _File(store, comparison=result)
    file.add_comparison(_address(result), "Comparison")
    file.add_lists(None)
    return file.html(f"{result.candidates[-1].name} against {result.baseline.name}")


def leaderboard_report(store: Store, board: LeaderboardResult) -> str:
    file = _File(store)
    page = url("/leaderboard")
    file.add(page, lambda request: comparison.leaderboard_page(request, board), "Leaderboard")
    file.add_lists(None)
    return file.html("Leaderboard")


def selection_file(request: PageRequest) -> str:
    """The first episodes of a list, each of them whole, with the reader's note."""
    file, chosen = _File(request.store, None), episodes.listing(request, whole=True)
    rows = read_page(
        request.store, chosen.selection, episodes.page_at(request, episodes.MOST_SAVED, 0)
    )
    ids, total = [row.episode_id for row in rows], len(read_ids(request.store, chosen.selection))
    address = request.link("/episodes", note=None, page=None, format=None, count=None)
    file.add_list(address, file.request(address), chosen, ids, total)
    file.add(address, episodes.episodes_page, "Episodes")
    file.add_transcripts(ids, **{name: request.get(name) for name in ("text", "case", "in")})
    return file.html("Episodes", request.get("note"))


def _address(result: ComparisonResult) -> str:
    return url("/compare", run=[arm.run.run_id for arm in (result.baseline, *result.candidates)])


def cell_html(lines: Sequence[str], tables: Sequence[Table]) -> str:
    return _cell(lines=lines, tables=tables)


def run_html(store: Store, run: Run, summary: Summary) -> str:
    frame = _File(store).request(url("/")).frame(run)
    return _cell(reward_charts(run, frame, summary), run=run, summary=summary)


def comparison_html(store: Store, result: ComparisonResult) -> str:
    request = _File(store).request(_address(result))
    return _cell(
        comparison.comparison_charts(request, result, result.candidates[-1]), result=result
    )


def leaderboard_html(board: LeaderboardResult) -> str:
    return _cell(comparison.leaderboard_charts(board), board=board)


def audit_html(store: Store, audit: Audit) -> str:
    frame = joined([_File(store).request(url("/")).frame(run) for run in audit.runs])
    first = audit.runs[0]
    return _cell(reward_charts(first, frame, summarize(frame, first.env_traits)), audit=audit)


def _cell(charts: Iterable[Chart | None] = (), **parts: Any) -> str:
    """Charts are images and links are text, since a notebook has no explorer to lead to."""
    images = [
        chart._replace(svg=Markup(base64.b64encode(chart.svg.encode()).decode()))
        for chart in charts
        if chart
    ]
    return _LINK.sub(r"\1", Site(is_saved=True).render("notebook.html", images=images, **parts))
