"""Finding episodes by their task, text, tools, result, training step or group."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import TYPE_CHECKING, Any, overload

from rollbook.errors import InputError
from rollbook.records.episode import MAX_INTEGER, Episode
from rollbook.reports.terminal import episodes_cells, episodes_table
from rollbook.runs.results import RunResult, locate_runs, resolve_runs
from rollbook.settings import Home, StrPath
from rollbook.store.annotations import read_annotations
from rollbook.store.database import Store
from rollbook.store.reader import count_episodes, read_episodes, read_page
from rollbook.store.runs import find_run, with_series
from rollbook.store.selection import EpisodeRow, Page, Selection, named_value, step_range
from rollbook.text import plural

if TYPE_CHECKING:
    from pandas import DataFrame

_LISTED = 20

log = logging.getLogger("rollbook")


@dataclass(frozen=True, repr=False)
class EpisodeList(Sequence[Episode]):
    """The episodes that were found. Each is read from the store when it is asked for."""

    rows: list[EpisodeRow]
    total: int
    """How many matched, whatever the limit."""
    sql: str
    home: Home

    @property
    def ids(self) -> list[int]:
        return [row.episode_id for row in self.rows]

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Episode]:
        return (episode for _, episode in self._read(self.rows))

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice) -> list[Episode]: ...
    def __getitem__(self, index: int | slice) -> Episode | list[Episode]:
        rows = self.rows[index] if isinstance(index, slice) else [self.rows[index]]
        found = [episode for _, episode in self._read(rows)]
        return found if isinstance(index, slice) else found[0]

    def table(self, limit: int | None = None) -> str:
        if not (rows := self.rows[:limit]):
            return "No episode matches."
        has_several_runs = len({row.run_id for row in self.rows}) > 1
        labels = {row.episode_id: row.label for row in rows} if has_several_runs else None
        shown = f"The first {len(rows):,} of " if len(rows) < self.total else ""
        count = plural(self.total, "episode")
        return f"{episodes_table(self._read(rows), labels)}\n\n{shown}{count}."

    def to_pandas(self) -> "DataFrame":
        """A row for each episode: its results, terms, text, annotations and dataset columns."""
        from rollbook.formats.table import data_frame

        with Store(self.home) as store:
            runs = [find_run(store, one) for one in dict.fromkeys(r.run_id for r in self.rows)]
            return data_frame(store, Selection.of_ids(self.ids), runs)

    def __repr__(self) -> str:
        return self.table(_LISTED)

    def _repr_html_(self) -> str:
        from rollbook.reports.pages.saved import cell_html

        listed = episodes_cells(self._read(self.rows[:_LISTED]))
        return cell_html([plural(self.total, "episode")], [listed])

    def _read(self, rows: Iterable[EpisodeRow]) -> Iterator[tuple[int, Episode]]:
        with Store(self.home) as store:
            selection = Selection.of_ids([row.episode_id for row in rows])
            for episode_id, episode in read_episodes(store, selection):
                yield episode_id, episode.mark_derived()


def episodes(
    *runs: str | RunResult,
    task: str | int | Iterable[str | int] | None = None,
    contains: str | None = None,
    tool: str | None = None,
    failed: bool = False,
    succeeded: bool = False,
    errored: bool = False,
    step: int | str | tuple[int, int] | None = None,
    group: str | int | Iterable[str | int] | None = None,
    min_reward: float | None = None,
    max_reward: float | None = None,
    annotation: str | None = None,
    limit: int | None = None,
    home: StrPath | None = None,
) -> EpisodeList:
    """The runs' episodes that meet every condition, in the order in which they were stored.

    The arguments are the options of `rollbook episodes`. `step` is a training step, or the first
    and the last. The result is a sequence of `Episode`, and has their `ids` and its `sql`.
    """
    if not runs:
        raise InputError("name at least one run")
    wanted = select_episodes(
        task,
        contains,
        tool,
        failed,
        succeeded,
        errored,
        step,
        group,
        min_reward,
        max_reward,
        annotation,
    )
    place, references = locate_runs(runs, home)
    with Store(place) as store:
        selection = replace(wanted, run_ids=_run_ids(store, references))
        check_annotation(store, selection)
        rows = read_page(store, selection, Page(MAX_INTEGER if limit is None else limit))
        is_all = limit is None or len(rows) < limit
        total = len(rows) if is_all else count_episodes(store, selection)
    return EpisodeList(rows, total, selection.sql(), place)


def select_episodes(
    task: Any = None,
    contains: str | None = None,
    tool: str | None = None,
    failed: bool = False,
    succeeded: bool = False,
    errored: bool = False,
    step: Any = None,
    group: Any = None,
    min_reward: float | None = None,
    max_reward: float | None = None,
    annotation: str | None = None,
) -> Selection:
    """Check the filters of `rollbook episodes`, and turn them into a `Selection`."""
    if failed + succeeded + errored > 1:
        raise InputError("give only one of --failed, --succeeded and --errored")
    for option, bound in (("--min-reward", min_reward), ("--max-reward", max_reward)):
        if not (bound is None or (isinstance(bound, Real) and math.isfinite(bound))):
            raise InputError(f"{option} is {bound!r:.40}: give a number")
    return Selection(
        rewards=(None if min_reward is None else float(min_reward), None),
        max_reward=None if max_reward is None else float(max_reward),
        annotation=named_value(annotation),
        train_steps=step_range(step, "--step"),
        tasks=_names(task),
        groups=_names(group),
        statuses=["error"] if errored else None,
        success=succeeded if failed or succeeded else None,
        contains=contains,
        tool=tool,
    )


def check_annotation(store: Store, selection: Selection) -> None:
    """Refuse a filter on an unknown annotation, so that a typo does not just match nothing."""
    name = selection.annotation and selection.annotation[0]
    if name and not read_annotations(store, Selection(selection.run_ids), name):
        raise InputError(f"--annotation: no episode has {name!r:.60}; 'rollbook annotate' adds it")


def _run_ids(store: Store, references: Sequence[str]) -> list[str]:
    runs, warnings = resolve_runs(store, references)
    for warning in warnings:
        log.warning("%s", warning)
    return with_series(store, runs)


def _names(given: Any) -> list[str] | None:
    names = [given] if isinstance(given, str | int) else list(given or ())
    return list(map(str, names)) or None
