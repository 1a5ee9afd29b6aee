"""What one annotation says of some runs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.scan.trend import Trend, follow_flag
from rollbook.analysis.summary import counted_outcome
from rollbook.records.annotation import PREFIX, Annotation, deciding
from rollbook.records.frame import numbered
from rollbook.records.run import Run
from rollbook.store.annotations import read_annotations
from rollbook.store.database import Store
from rollbook.store.reader import read_frame
from rollbook.store.selection import Selection

_EXAMPLES, _TEXTS = 5, 10


class OfRun(NamedTuple):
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
    runs: tuple[OfRun, ...]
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


def summarize_annotation(store: Store, runs: Sequence[Run], name: str) -> AnnotationSummary:
    """`runs` has each parent before its checkpoints."""
    every = read_annotations(store, Selection([run.run_id for run in runs]), name)
    chosen = {episode_id: deciding(own)[name] for episode_id, own in every.items()}
    known = {episode_id: one for episode_id, one in chosen.items() if one.result is not None}
    values = {episode_id: one.value for episode_id, one in known.items() if one.value is not None}
    is_flag = bool(values) and all(isinstance(value, bool) for value in values.values())
    ranked = sorted(values, key=lambda episode_id: (-values[episode_id], episode_id))
    is_one = all(run.parent_run_id == runs[0].run_id for run in runs[1:])
    flags = {episode_id: bool(value) for episode_id, value in values.items()}
    rows = (_of_run(store, run, name, known) for run in runs)
    return AnnotationSummary(
        name=name,
        is_flag=is_flag,
        runs=tuple(row for row in rows if row.episode_count),
        examples=tuple(one for one in ranked[:_EXAMPLES] if flags[one] or not is_flag),
        texts=dict(
            Counter(a.text for a in known.values() if a.text is not None).most_common(_TEXTS)
        ),
        missing_count=len(chosen) - len(known),
        trend=follow_flag(store, runs[0], flags) if is_flag and is_one else None,
        agreement=_agreement(every),
    )


def _of_run(store: Store, run: Run, name: str, known: Mapping[int, Annotation]) -> OfRun:
    columns = read_frame(store, Selection.for_metrics(run.run_id))
    mean, key = Estimate(None), PREFIX + name
    if key in columns.annotations:
        tasks = numbered(columns.tasks)[1]
        values = counted_outcome(columns, key, columns.outcomes[key])
        mean = estimates.estimate(values, tasks, key in columns.flags)
    return OfRun(run, len(columns.ids), len(known.keys() & columns.ids.tolist()), mean)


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
