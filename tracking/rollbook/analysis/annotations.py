"""What an annotation says of some runs, and how a rescoring changes their rewards."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.pairs import per_cell, ranks
from rollbook.analysis.scan import Trend, follow_flag
from rollbook.analysis.summary import counted_outcome, counted_reward
from rollbook.records.annotation import PREFIX, Annotation, deciding
from rollbook.records.frame import Frame, numbered
from rollbook.records.run import Run

_EXAMPLES, _TEXTS = 5, 10
_SHOWN = 5


class AnnotatedRun(NamedTuple):
    run: Run
    episode_count: int
    annotated_count: int
    """Those with a flag, a number or text."""
    mean: Estimate


class Agreement(NamedTuple):
    """Of a person's marks and a judge's, on the episodes that have both."""

    episode_count: int
    rate: Estimate
    disagreements: tuple[int, ...]


@dataclass(frozen=True)
class AnnotationSummary:
    name: str
    is_flag: bool
    runs: tuple[AnnotatedRun, ...]
    examples: tuple[int, ...]
    """Episodes where a flag is true, or a number is highest."""
    texts: dict[str, int]
    """The most common texts, and their counts."""
    missing_count: int
    """Episodes that were tried, and have no result."""
    trend: Trend | None
    agreement: Agreement | None

    def as_dict(self) -> dict[str, Any]:
        trend, agreement = self.trend, self.agreement
        return {
            "name": self.name,
            "runs": [
                {"run_id": run.run_id, "label": run.name, "episode_count": count}
                | {"annotated_count": annotated, **_spread("mean", mean)}
                for run, count, annotated, mean in self.runs
            ],
            "episodes": list(self.examples),
            "texts": self.texts,
            "missing_count": self.missing_count,
            "trend": trend
            and trend._asdict()
            | {"windows": [window._asdict() for window in trend.windows]}
            | _spread("advantage", trend.advantage),
            "agreement": agreement and agreement._asdict() | _spread("rate", agreement.rate),
        }


def summarize_annotation(
    name: str,
    every: Mapping[int, Sequence[Annotation]],
    runs: Sequence[tuple[Run, Frame]],
) -> AnnotationSummary:
    """`every` is by episode id, and `runs` has each parent before its checkpoints."""
    chosen = {episode_id: deciding(own)[name] for episode_id, own in every.items()}
    known = {episode_id: one for episode_id, one in chosen.items() if one.result is not None}
    values = {episode_id: one.value for episode_id, one in known.items() if one.value is not None}
    is_flag = bool(values) and all(isinstance(value, bool) for value in values.values())
    ranked = sorted(values, key=lambda episode_id: (-values[episode_id], episode_id))
    is_one = all(run.parent_run_id == runs[0][0].run_id for run, _ in runs[1:])
    flags = {episode_id: bool(value) for episode_id, value in values.items()}
    rows = (_of_run(run, frame, name, known) for run, frame in runs)
    return AnnotationSummary(
        name=name,
        is_flag=is_flag,
        runs=tuple(row for row in rows if row.episode_count),
        examples=tuple(one for one in ranked[:_EXAMPLES] if flags[one] or not is_flag),
        texts=dict(
            Counter(a.text for a in known.values() if a.text is not None).most_common(_TEXTS)
        ),
        missing_count=len(chosen) - len(known),
        trend=follow_flag(runs, flags) if is_flag and is_one else None,
        agreement=_agreement(every),
    )


def _of_run(run: Run, frame: Frame, name: str, known: Mapping[int, Annotation]) -> AnnotatedRun:
    mean, key = Estimate(None), PREFIX + name
    if key in frame.annotations:
        tasks = numbered(frame.tasks)[1]
        values = counted_outcome(frame, key, frame.outcomes[key])
        mean = estimates.estimate(values, tasks, key in frame.flags)
    return AnnotatedRun(run, len(frame.ids), len(known.keys() & frame.ids.tolist()), mean)


def _agreement(every: Mapping[int, Sequence[Annotation]]) -> Agreement | None:
    agrees = {}
    for episode_id, own in sorted(every.items()):
        newest = {one.source: one.result for one in own}
        if newest.get("person") is not None and newest.get("judge") is not None:
            agrees[episode_id] = newest["person"] == newest["judge"]
    if not agrees:
        return None
    rate = float(np.mean(list(agrees.values())))
    return Agreement(
        len(agrees),
        Estimate(rate, *estimates.clopper_pearson(rate, len(agrees))),
        tuple(episode_id for episode_id, is_same in agrees.items() if not is_same),
    )


def _spread(name: str, estimate: Estimate) -> dict[str, float | None]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))


class ChangedReward(NamedTuple):
    episode_id: int
    task: str
    before: float
    after: float


class Rescored(NamedTuple):
    """One run. The means are over the episodes that were rescored, and follow the summary's rule
    for those without a score."""

    run: Run
    episode_count: int
    recovered_count: int
    """Episodes that had no reward, and have one now."""
    mean_before: Estimate
    mean_after: Estimate
    changed_count: int
    changed_most: tuple[ChangedReward, ...]
    group_count: int
    """Groups, or else tasks, that have two episodes to rank."""
    groups_changed: int


@np.errstate(over="ignore")
def compare_rewards(run: Run, frame: Frame, name: str) -> Rescored | None:
    """None if the run has no rescoring of that name."""
    if (after := frame.outcomes.get(PREFIX + name)) is None:
        return None
    before, tasks = frame.reward, numbered(frame.tasks)[1]
    is_new, has_both = ~np.isnan(after), ~np.isnan(after) & ~np.isnan(before)
    failed = frame.failed_rescorings.get(PREFIX + name, np.zeros_like(is_new))
    counted = is_new | failed
    old = counted_reward(before[counted], frame.unscored[counted], frame.has_negative_reward)
    new = counted_reward(after[counted], failed[counted])
    gaps = np.where(has_both & ~np.isclose(after, before, 1e-6, 1e-9), np.abs(after - before), 0)
    keys = zip(frame.train_step.tolist(), frame.group, tasks.tolist(), strict=True)
    cells = numbered(np.array(list(map(repr, keys)), dtype=np.object_)[has_both])[1]
    moved = ranks(before[has_both], cells) != ranks(after[has_both], cells)
    return Rescored(
        run=run,
        episode_count=int(counted.sum()),
        recovered_count=int(np.sum(is_new & ~has_both)),
        mean_before=estimates.estimate(old, tasks[counted]),
        mean_after=estimates.estimate(new, tasks[counted]),
        changed_count=int(np.count_nonzero(gaps)),
        changed_most=tuple(
            ChangedReward(int(frame.ids[at]), frame.tasks[at], float(before[at]), float(after[at]))
            for at in np.argsort(-gaps, kind="stable")[:_SHOWN]
            if gaps[at]
        ),
        group_count=int(np.sum(per_cell(cells) > 1)),
        groups_changed=int(np.count_nonzero(per_cell(cells, moved))),
    )
