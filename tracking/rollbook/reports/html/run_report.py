"""The report of a run, or of several that were audited together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from rollbook.analysis import sampling
from rollbook.analysis.audit import Audit
from rollbook.analysis.estimates import estimate, varies
from rollbook.analysis.summary import summarize
from rollbook.records.run import TRAINING, Run
from rollbook.reports import audit_text, terminal
from rollbook.reports.figures import rewards as figures
from rollbook.reports.html.page import (
    MAX_POINTS,
    MAX_TERMS,
    Chart,
    EpisodeList,
    chart,
    read_shown,
    render,
)
from rollbook.store import sql_text
from rollbook.store.arrays import numbered
from rollbook.store.columns import EpisodeColumns, Flags, Floats, joined
from rollbook.store.database import Store
from rollbook.store.reader import read_columns
from rollbook.store.scope import TRAINED_ON
from rollbook.store.selection import Selection
from rollbook.text import plural

SAMPLE_SIZE = 100
_BINS = 16


@dataclass(frozen=True)
class _Group:
    """Episodes that a link leads to."""

    key: str
    title: str
    members: Sequence[int]
    sql: str
    is_complete: bool = True
    """False if `members` are only the clearest of them."""

    def selection(self, in_report: set[int]) -> EpisodeList:
        shown = [member for member in self.members if member in in_report]
        note = f"{len(shown)} of {plural(len(self.members), 'episode')}"
        note = note if self.is_complete else f"the clearest {len(shown)}"
        return EpisodeList(self.key, self.title, shown, f"{note}; the query lists all.", self.sql)


def run_report(
    store: Store, audit: Audit, at_hand: Mapping[str, EpisodeColumns] | None = None
) -> str:
    """`at_hand` holds the columns of any runs that have just been read, by their ids."""
    parts = [
        (
            run,
            (at_hand or {}).get(run.run_id)
            or read_columns(store, Selection.for_metrics(run.run_id)),
        )
        for run in audit.runs
    ]
    # A parent with no episodes of its own has nothing to sum up.
    played = [(run, columns) for run, columns in parts if len(columns.ids)] or parts[:1]
    owners = {int(episode_id): run for run, columns in played for episode_id in columns.ids}
    pool = joined([columns for _, columns in played])
    page = _Page(pool, [run for run, _ in played])

    groups = [
        *(
            _Group(f"finding-{index}", found.kind, found.episodes, found.sql, is_complete=False)
            for index, found in enumerate(audit.findings)
        ),
        *(
            _Group(f"run-{run.run_id}", run.name, ids.tolist(), _listing([run]))
            for run, ids in ((run, columns.ids) for run, columns in played)
        ),
        page.group("errors", "Errored", pool.errored, "status = 'error'"),
        *page.bins,
        *page.terms.values(),
    ]
    chosen = set(sampling.choose_episodes(pool, SAMPLE_SIZE))
    for group in groups:
        if not (group.is_complete and chosen.intersection(group.members)):
            chosen.update(group.members[:1] if group.is_complete else group.members)
    in_report = np.isin(pool.ids, list(chosen))

    return render(
        "run.html",
        title=", ".join(dict.fromkeys(run.name for run in audit.runs)),
        summaries=[(run, summarize(columns, run.env_traits)) for run, columns in played],
        headline_metrics=terminal.headline_metrics,
        summary_notes=terminal.summary_notes,
        audit=audit,
        audit_headline=audit_text.audit_headline(audit),
        reweighting=audit.reweighting and audit_text.reweighting_text(audit, audit.reweighting),
        charts=list(page.charts(in_report)),
        selections=[group.selection(chosen) for group in groups],
        episodes=[
            (episode_id, owners[episode_id], episode)
            for episode_id, episode in read_shown(store, pool.ids[in_report].tolist())
        ],
        total=len(pool.ids),
        sample_rule=sampling.RULE,
        all_sql=_listing(page.runs),
    )


def _listing(runs: Sequence[Run], *conditions: str) -> str:
    trainings = [run.run_id for run in runs if run.kind == TRAINING]
    scope = [f"({TRAINED_ON} OR NOT {sql_text.of_runs(trainings)})"] if trainings else []
    return sql_text.episodes_where([run.run_id for run in runs], *scope, *conditions)


class _Page:
    """The figures, and the groups of episodes behind their marks."""

    def __init__(self, pool: EpisodeColumns, runs: Sequence[Run]) -> None:
        self._pool, self.runs = pool, runs
        reward = pool.reward
        self._edges = bin_edges(reward[~np.isnan(reward)])
        self.bins = [
            self.group(
                f"bin-{index}",
                f"Reward from {low:.4g} to {high:.4g}",
                (reward >= low) & (reward < high),
                f"total_reward >= {low!r} AND total_reward < {high!r}",
            )
            for index, (low, high) in enumerate(pairwise(self._edges.tolist()))
        ]
        paid = {name: np.nan_to_num(values) for name, values in pool.terms.items()}
        largest = sorted(paid, key=lambda name: -np.abs(paid[name]).max())[:MAX_TERMS]
        self.terms = {
            name: self.group(f"term-{index}", name, paid[name] != 0, sql_text.paid_by(name))
            for index, name in enumerate(largest)
        }

    def group(self, key: str, title: str, chosen: Flags, condition: str) -> _Group:
        sql = _listing(self.runs, condition)
        return _Group(key, title, self._pool.ids[chosen].tolist(), sql)

    def charts(self, in_report: Flags) -> Iterator[Chart]:
        pool = self._pool
        if self.bins:
            links = [f"#{group.key}" for group in self.bins]
            draw = partial(figures.reward_histogram, pool.reward, pool.success, self._edges, links)
            yield from chart("Reward distribution", "Click a bar for its episodes.", draw)
        has_score = not np.isnan(pool.score + pool.reward).all()
        if has_score or not np.isnan(pool.success + pool.reward).all():
            yield from self._outcome_chart(in_report, has_score)
        if self.terms:
            tasks = numbered(pool.tasks)[1]
            rows = [
                figures.Row(name, estimate(pool.terms[name], tasks), f"#{group.key}")
                for name, group in self.terms.items()
            ]
            rows.sort(key=lambda row: -(row.estimate.value or 0))
            which = f"The {MAX_TERMS} largest terms" if len(pool.terms) > MAX_TERMS else "Means"
            yield from chart(
                "Reward terms",
                f"{which}, with 95% intervals. Click one for the episodes that it paid.",
                partial(figures.term_bars, rows, "reward per episode"),
            )

    def _outcome_chart(self, in_report: Flags, has_score: bool) -> list[Chart]:
        """Not of the report's sample, which leans to the extremes, but of a random one."""
        pool, count = self._pool, len(self._pool.ids)
        drawn = np.sort(np.random.default_rng(0).permutation(count)[:MAX_POINTS])
        bins = {member: group.key for group in self.bins for member in group.members}
        links = [
            f"#item-{member}" if is_here else f"#{bins.get(member, 'everything')}"
            for member, is_here in zip(pool.ids[drawn].tolist(), in_report[drawn], strict=True)
        ]
        score = pool.score[drawn] if has_score else None
        which = "each episode" if count <= MAX_POINTS else f"{MAX_POINTS} episodes drawn at random"
        others = "" if in_report[drawn].all() else ", or those of like reward if it is not here"
        return chart(
            "Reward against outcome",
            f"A point for {which}. Click one to open it{others}.",
            partial(
                figures.reward_against_outcome,
                pool.reward[drawn],
                pool.success[drawn],
                score,
                links,
            ),
        )


@np.errstate(all="ignore")
def bin_edges(rewards: Floats) -> Floats:
    """Round numbers, with the last one above the highest reward; none if they cannot be had."""
    if not rewards.size:
        return np.zeros(0)
    spread = np.ptp(rewards)
    rough = (spread if varies(rewards) else max(abs(rewards[0]), 1)) / _BINS
    power = 10 ** np.floor(np.log10(rough))
    width = next((step * power for step in (1, 2, 5) if step * power >= rough), 10 * power)
    if not 1e-300 < width < 1e300:
        return np.zeros(0)
    first, last = np.floor(np.array([rewards.min(), rewards.max()]) / width)
    edges = np.array([float(f"{step * width:.15g}") for step in np.arange(first - 1, last + 3)])
    low, high = np.searchsorted(edges, [rewards.min(), rewards.max()], side="right")
    return edges[low - 1 : high + 1]
