"""The report in the evidence folder of a training run."""

from collections.abc import Iterator, Mapping, Sized
from itertools import pairwise

import numpy as np
from matplotlib.figure import Figure

from rollbook.analysis.audit import audit_runs
from rollbook.analysis.before_after import BeforeAfter
from rollbook.analysis.quantities import RunEpisodes
from rollbook.analysis.sampling import task_order
from rollbook.records.frame import Integers
from rollbook.records.run import planned_steps
from rollbook.reports import scan_text
from rollbook.reports.evidence import patterns, pictures, samples, words
from rollbook.reports.evidence.metrics import end_rows
from rollbook.reports.html import page
from rollbook.reports.html.page import EpisodeList
from rollbook.results.training import Training
from rollbook.store.selection import TRAINED_ON, episodes_where

_ROLLOUTS_SHOWN, _EVALUATED_SHOWN, _MOST_OF_EACH = 80, 48, 8
_OWN_TOTAL = "COALESCE(env_reward, total_reward)"


def evidence_report(
    training: Training, figures: Mapping[str, Figure], left_out: Mapping[str, str]
) -> str:
    """`left_out` says why each missing file of the folder is missing."""
    run, ends = training.run, training.before_after
    audit = audit_runs(training.store, [run])
    lists = [*_windows(training), *_checkpoints(training), *(_bins(ends) if ends else ())]
    scan = training.scan
    lists += page.finding_lists(audit)
    lists += [
        EpisodeList(
            patterns.pattern_key(index),
            scan_text.pattern_name(one),
            one.episodes,
            one.sql,
            one.episode_count,
        )
        for index, one in enumerate(scan.top_patterns)
    ]
    text_changes = patterns.text_changes(training, scan)
    shown = sorted({episode_id for each in lists for episode_id in each.members})
    read = [(each.run, each.frame) for each in (training.rollouts, *training.checkpoints)]
    return page.render(
        "evidence.html",
        training=training,
        planned=planned_steps(run),
        end_rows=end_rows(training, ends) if ends else [],
        words=words,
        pictures=pictures,
        left_out=left_out,
        charts={name: _chart(name, figure) for name, figure in figures.items()},
        audit=audit,
        scan=scan,
        scan_text=scan_text,
        text_changes=text_changes and _chart("text_changes", text_changes),
        samples=samples.read_samples(training, ends) if ends else [],
        sample_rule=samples.RULE,
        lists=lists,
        episodes=page.read_listed(training.store, shown, read),
        total=sum(len(columns.ids) for _, columns in read),
        all_sql=episodes_where(run.run_id for run, _ in read),
    )


def _chart(name: str, figure: Figure) -> page.Chart | None:
    return page.chart(name, "", lambda: figure)


def _spread(
    key: str, title: str, episodes: RunEpisodes, places: Integers, size: int, *conditions: str
) -> EpisodeList:
    """`size` of the episodes at `places`, at evenly spaced quantiles of their reward."""
    columns = episodes.frame
    shuffled = np.array(sorted(places.tolist(), key=lambda at: task_order(str(columns.tasks[at]))))
    ranked = shuffled[np.argsort(columns.reward[shuffled], kind="stable")]
    count = min(size, len(ranked))
    shown = columns.ids[ranked[((np.arange(count) + 0.5) * len(ranked) / count).astype(int)]]
    sql = episodes_where([episodes.run.run_id], *conditions)
    return EpisodeList(key, title, shown.tolist(), sql, len(places))


def _share(total: int, groups: Sized) -> int:
    return min(max(total // max(len(groups), 1), 1), _MOST_OF_EACH)


def _windows(training: Training) -> Iterator[EpisodeList]:
    rollouts, size = training.rollouts, _share(_ROLLOUTS_SHOWN, training.windows)
    for _, row in training.windows:
        if key := pictures.window_key(row):
            steps = rollouts.frame.train_step[row.places]
            first, last = int(steps.min()), int(steps.max())
            span = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
            between = f"train_step BETWEEN {first} AND {last}"
            yield _spread(
                key, f"Rollouts of {span}", rollouts, row.places, size, between, TRAINED_ON
            )


def _checkpoints(training: Training) -> Iterator[EpisodeList]:
    size = _share(_EVALUATED_SHOWN, training.checkpoints)
    rows = {row.step: row for row in training.evaluations.rows}
    for checkpoint in training.checkpoints:
        row = rows[checkpoint.run.checkpoint_step or 0]
        if key := pictures.checkpoint_key(row):
            yield _spread(key, checkpoint.run.name, checkpoint, row.places, size)


def _bins(ends: BeforeAfter) -> Iterator[EpisodeList]:
    edges = pictures.reward_edges(ends).tolist()
    for step, checkpoint in zip(ends.steps, ends.played, strict=True):
        reward = checkpoint.frame.reward
        for index, (low, high) in enumerate(pairwise(edges)):
            if (places := np.flatnonzero((reward >= low) & (reward < high))).size:
                title = f"{checkpoint.run.name}, reward from {low:.4g} to {high:.4g}"
                within = f"{_OWN_TOTAL} >= {low!r} AND {_OWN_TOTAL} < {high!r}"
                yield _spread(pictures.bin_key(step, index), title, checkpoint, places, 1, within)
