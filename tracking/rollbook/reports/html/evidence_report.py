"""The report of a training's evidence."""

from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from rollbook.analysis.audit import audit_runs
from rollbook.analysis.before_after import BeforeAfter
from rollbook.analysis.progress import planned_steps
from rollbook.analysis.quantities import RunEpisodes
from rollbook.analysis.sampling import task_order
from rollbook.analysis.training import Training
from rollbook.reports import comparison_text
from rollbook.reports.audit_text import audit_headline
from rollbook.reports.evidence import pictures, samples, words
from rollbook.reports.evidence.metrics import end_rows
from rollbook.reports.html.page import Chart, EpisodeList, chart, read_shown, render
from rollbook.store import sql_text
from rollbook.store.columns import Integers
from rollbook.store.scope import TRAINED_ON
from rollbook.text import plural

_ROLLOUTS_SHOWN, _EVALUATED_SHOWN, _MOST_OF_EACH = 80, 48, 8
_OWN_TOTAL = "COALESCE(env_reward, total_reward)"
_PICTURES = {
    "training_curve": pictures.training_curve,
    "reward_components": pictures.reward_components,
    "checkpoint_progression": pictures.checkpoint_progression,
    "before_after_summary": pictures.before_after_summary,
    "reward_distribution": pictures.reward_distribution,
}


def evidence_report(training: Training, left_out: Mapping[str, str]) -> str:
    run, ends = training.run, training.before_after
    audit = audit_runs(training.store, [run])
    selections = [
        *_windows(training),
        *_checkpoints(training),
        *(_bins(ends) if ends else ()),
        *(
            EpisodeList(
                *(f"finding-{index}", found.kind, found.episodes),
                *(f"the clearest {len(found.episodes)}; the query lists all.", found.sql),
            )
            for index, found in enumerate(audit.findings)
        ),
    ]
    shown = {episode_id for selection in selections for episode_id in selection.shown}
    played = [training.rollouts, *training.checkpoints]
    owners = {
        episode_id: each.run
        for each in played
        for episode_id in shown.intersection(each.columns.ids.tolist())
    }
    return render(
        "evidence.html",
        training=training,
        run=run,
        planned=planned_steps(run),
        ends=ends,
        end_rows=end_rows(training, ends) if ends else [],
        words=words,
        comparison_words=comparison_text,
        figures=pictures.shown_figures(training.evaluations),
        checkpoint_key=pictures.checkpoint_key,
        left_out=left_out,
        charts=_charts(training, left_out),
        audit=audit,
        audit_headline=audit_headline(audit),
        samples=samples.read_samples(training, ends) if ends else [],
        sample_rule=samples.RULE,
        selections=selections,
        episodes=[
            # The audit also reads unfinished checkpoints, which `show` finds by their parent.
            (episode_id, owners.get(episode_id, run), episode)
            for episode_id, episode in read_shown(training.store, sorted(shown))
        ],
        total=sum(len(each.tasks) for each in played),
        all_sql=sql_text.episodes_where(each.run.run_id for each in played),
    )


def _charts(training: Training, left_out: Container[str]) -> dict[str, list[Chart]]:
    """The folder's pictures again, with links in their marks."""
    charts = {}
    for name, plan in _PICTURES.items():
        draw = None if f"{name}.png" in left_out else plan(training)
        charts[name] = chart(name, "", draw) if draw else []
    return charts


def _selection(
    key: str, title: str, played: RunEpisodes, places: Integers, size: int, *conditions: str
) -> EpisodeList:
    """Episodes spread evenly from the lowest reward to the highest; of one, the middle one."""
    columns = played.columns
    order = sorted(places.tolist(), key=lambda place: task_order(str(columns.tasks[place])))
    shuffled = np.array(order, dtype=np.int64)
    ranked = shuffled[np.argsort(columns.reward[shuffled], kind="stable")]
    count = min(size, len(ranked))
    shown = columns.ids[
        ranked[((np.arange(count) + 0.5) * len(ranked) / max(count, 1)).astype(int)]
    ]
    note = f"{count} of {plural(len(places), 'episode')}; the query lists all."
    sql = sql_text.episodes_where([played.run.run_id], *conditions)
    return EpisodeList(key, title, shown.tolist(), note, sql)


def _share(total: int, groups: Sequence[object]) -> int:
    return min(max(total // max(len(groups), 1), 1), _MOST_OF_EACH)


def _windows(training: Training) -> Iterator[EpisodeList]:
    rollouts, size = training.rollouts, _share(_ROLLOUTS_SHOWN, training.windows)
    for _, row in training.windows:
        if key := pictures.window_key(row):
            steps = rollouts.train_step[row.places]
            first, last = int(steps.min()), int(steps.max())
            title = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
            between = f"train_step BETWEEN {first} AND {last}"
            yield _selection(
                key, f"Rollouts of {title}", rollouts, row.places, size, between, TRAINED_ON
            )


def _checkpoints(training: Training) -> Iterator[EpisodeList]:
    size = _share(_EVALUATED_SHOWN, training.checkpoints)
    rows = {row.step: row for row in training.evaluations.rows}
    for played in training.checkpoints:
        row = rows[played.run.checkpoint_step or 0]
        if key := pictures.checkpoint_key(row):
            yield _selection(key, played.run.name, played, row.places, size)


def _bins(ends: BeforeAfter) -> Iterator[EpisodeList]:
    edges = pictures.reward_edges(ends).tolist()
    for step, played in zip(ends.steps, ends.played, strict=True):
        reward = played.columns.reward
        for index, (low, high) in enumerate(pairwise(edges)):
            if (places := np.flatnonzero((reward >= low) & (reward < high))).size:
                title = f"{played.run.name}, reward from {low:.4g} to {high:.4g}"
                within = f"{_OWN_TOTAL} >= {low!r} AND {_OWN_TOTAL} < {high!r}"
                yield _selection(pictures.bin_key(step, index), title, played, places, 1, within)
