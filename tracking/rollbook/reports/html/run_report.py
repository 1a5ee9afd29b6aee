"""The report of a run, or of several runs that were audited together."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from rollbook.analysis.audit import Audit
from rollbook.analysis.estimates import bin_edges, estimate
from rollbook.analysis.sampling import choose_episodes
from rollbook.analysis.summary import summarize
from rollbook.records.frame import Flags, Frame, joined, numbered
from rollbook.records.run import TRAINING, Run
from rollbook.reports.figures import charts
from rollbook.reports.html import page
from rollbook.reports.html.page import MAX_POINTS, MAX_TERMS, Chart, EpisodeList, chart
from rollbook.store.database import Store
from rollbook.store.reader import read_frame
from rollbook.store.selection import TRAINED_ON, Selection, episodes_where, of_runs, term_total

_SAMPLE_SIZE = 100


def run_report(store: Store, audit: Audit, at_hand: Mapping[str, Frame] | None = None) -> str:
    """`at_hand` holds the columns of any runs that are already read, by run id."""
    known = at_hand or {}
    read = [
        (run, known.get(run.run_id) or read_frame(store, Selection.for_metrics(run.run_id)))
        for run in audit.runs
    ]
    # A parent run with no episodes of its own has nothing to summarise.
    read = [(run, columns) for run, columns in read if len(columns.ids)] or read[:1]
    runs, pool = [run for run, _ in read], joined([columns for _, columns in read])

    def where(key: str, title: str, chosen: Flags, condition: str) -> EpisodeList:
        ids = pool.ids[chosen].tolist()
        return EpisodeList(key, title, ids, _query(runs, condition), len(ids))

    edges = bin_edges(pool.reward)
    bins = [
        where(
            f"bin-{index}",
            f"Reward from {low:.4g} to {high:.4g}",
            (pool.reward >= low) & (pool.reward < high),
            f"total_reward >= {low!r} AND total_reward < {high!r}",
        )
        for index, (low, high) in enumerate(pairwise(edges.tolist()))
    ]
    values = {name: np.nan_to_num(column) for name, column in pool.terms.items()}
    largest = sorted(values, key=lambda name: -np.abs(values[name]).max())[:MAX_TERMS]
    terms = [
        where(f"term-{index}", name, values[name] != 0, term_total(name))
        for index, name in enumerate(largest)
    ]
    lists = [
        EpisodeList(f"run-{run.run_id}", run.name, own.ids.tolist(), _query([run]), len(own.ids))
        for run, own in read
    ]
    for run, own in read:
        ids, sql = own.ids[own.unscored].tolist(), _query([run], "total_reward IS NULL")
        lists.append(
            EpisodeList(f"errors-{run.run_id}", f"Unscored in {run.name}", ids, sql, len(ids))
        )
    lists += [*bins, *terms]

    shown = set(choose_episodes(pool, _SAMPLE_SIZE))
    shown.update(episode for finding in audit.findings for episode in finding.episodes)
    for each in lists:  # no link may lead to an empty list
        if shown.isdisjoint(each.members):
            shown.update(each.members[:1])
    in_report = np.isin(pool.ids, list(shown))
    lists = [each._replace(members=sorted(shown.intersection(each.members))) for each in lists]
    histogram = partial(
        charts.reward_histogram, pool.reward, pool.success, edges, [each.key for each in bins]
    )
    return page.render(
        "run.html",
        summaries=[(run, summarize(columns, run.env_traits)) for run, columns in read],
        audit=audit,
        charts=[
            chart("Reward distribution", "Click a bar for its episodes.", histogram)
            if bins
            else None,
            _outcome_chart(pool, in_report, bins),
            _term_chart(pool, terms),
        ],
        lists=[*page.finding_lists(audit), *lists],
        episodes=page.read_listed(store, pool.ids[in_report].tolist(), read),
        total=len(pool.ids),
        all_sql=_query(runs),
    )


def reward_charts(store: Store, runs: Sequence[Run]) -> list[Chart | None]:
    """The histogram and the terms, for a place where they link to nothing."""
    pool = joined([read_frame(store, Selection.for_metrics(run.run_id)) for run in runs])
    terms = [EpisodeList("", name, [], "") for name in list(pool.terms)[:MAX_TERMS]]
    if not (edges := bin_edges(pool.reward)).size:
        return []
    draw = partial(charts.reward_histogram, pool.reward, pool.success, edges, [""] * len(edges[1:]))
    return [chart("Reward distribution", "", draw), _term_chart(pool, terms)]


def _query(runs: Sequence[Run], *conditions: str) -> str:
    trainings = [run.run_id for run in runs if run.kind == TRAINING]
    scope = [f"({TRAINED_ON} OR NOT {of_runs(trainings)})"] if trainings else []
    return episodes_where([run.run_id for run in runs], *scope, *conditions)


def _outcome_chart(pool: Frame, in_report: Flags, bins: Sequence[EpisodeList]) -> Chart | None:
    """Drawn from a random sample, because the report's own sample favours the extremes."""
    has_score = not np.isnan(pool.score + pool.reward).all()
    if not has_score and np.isnan(pool.success + pool.reward).all():
        return None
    count = len(pool.ids)
    drawn = np.sort(np.random.default_rng(0).permutation(count)[:MAX_POINTS])
    bin_keys = {member: each.key for each in bins for member in each.members}
    keys = [
        f"item-{member}" if is_here else bin_keys.get(member, "everything")
        for member, is_here in zip(pool.ids[drawn].tolist(), in_report[drawn], strict=True)
    ]
    score = pool.score[drawn] if has_score else None
    which = "each episode" if count <= MAX_POINTS else f"{MAX_POINTS} randomly sampled episodes"
    others = "" if in_report[drawn].all() else ", or similar ones if it is not in this report"
    return chart(
        "Reward against outcome",
        f"A point for {which}. Click one to open it{others}.",
        partial(
            charts.reward_against_outcome, pool.reward[drawn], pool.success[drawn], score, keys
        ),
    )


def _term_chart(pool: Frame, terms: Sequence[EpisodeList]) -> Chart | None:
    if not terms:
        return None
    tasks = numbered(pool.tasks)[1]
    rows = [charts.Row(t.title, estimate(pool.terms[t.title], tasks), t.key) for t in terms]
    rows.sort(key=lambda row: -(row.estimate.value or 0))
    which = f"The {MAX_TERMS} largest terms" if len(pool.terms) > MAX_TERMS else "Means"
    return chart(
        "Reward terms",
        f"{which}, with 95% intervals. Click one for the episodes where it is not zero.",
        partial(charts.term_bars, rows, "reward per episode"),
    )
