"""What an annotation says of some runs, and how a rescoring changes their rewards."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.correction import WeightedRun, weighted_sum
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.pairs import per_cell, ranks
from rollbook.analysis.scan import Trend, follow_flag
from rollbook.analysis.summary import Outcome, counted_reward, estimate_outcome
from rollbook.records.annotation import (
    PREFIX,
    Annotation,
    choices_of,
    deciding,
    newest_answer,
    newest_scorer,
)
from rollbook.records.frame import Frame, numbered
from rollbook.records.run import Run

_EXAMPLES, _TEXTS = 5, 10
_SHOWN = 5


class AnnotatedRun(NamedTuple):
    """A run's mean or rate, or the rate of one of a judge's choices."""

    run: Run
    episode_count: int
    annotated_count: int
    """The number of episodes whose annotation has a result."""
    mean: Estimate
    label_count: int = 0
    """How many labels correct the mean. None do if this is 0."""
    judge_rate: float | None = None
    """What the judge alone says, if the annotation is a judge's."""


class Kind(NamedTuple):
    """One of a judge's choices, in one run."""

    choice: str
    definition: str
    episode_ids: tuple[int, ...]
    share: AnnotatedRun


class Agreement(NamedTuple):
    """The agreement of a person's labels with a judge's answers, on episodes that have both."""

    answers: dict[int, tuple[Any, Any]]
    """The judge's answer and the person's label, by episode id."""

    @property
    def disagreements(self) -> tuple[int, ...]:
        return tuple(at for at, (judge, person) in self.answers.items() if judge != person)

    def as_dict(self) -> dict[str, Any]:
        count = len(self.answers)
        rate = 1 - len(self.disagreements) / count
        estimate = Estimate(rate, *estimates.clopper_pearson(rate, count))
        confusion = Counter(self.answers.values()).items()
        return _spread("rate", estimate) | {
            "episode_count": count,
            "disagreements": self.disagreements,
            "confusion": [{"judge": a, "label": b, "count": n} for (a, b), n in confusion],
        }


@dataclass(frozen=True)
class AnnotationSummary:
    name: str
    is_flag: bool
    runs: tuple[AnnotatedRun, ...]
    examples: tuple[int, ...]
    """Episodes where a flag is true, or a number is highest."""
    texts: dict[str, int]
    """The most common texts, and their counts."""
    missing: tuple[int, ...]
    """The ids of the episodes that were tried, and have no result."""
    trend: Trend | None
    agreement: Agreement | None
    kinds: tuple[Kind, ...]
    """The judge's choices for each run in turn, the most common first."""

    @property
    def missing_count(self) -> int:
        return len(self.missing)

    def as_dict(self) -> dict[str, Any]:
        trend, agreement = self.trend, self.agreement
        return {
            "name": self.name,
            "runs": list(map(_run_json, self.runs)),
            "kinds": [
                {"kind": choice, "definition": definition, "count": len(ids)}
                | {"episodes": list(ids[:_EXAMPLES]), **_run_json(share)}
                for choice, definition, ids, share in self.kinds
            ],
            "episodes": list(self.examples),
            "texts": self.texts,
            "missing_count": self.missing_count,
            "trend": trend
            and trend._asdict()
            | {"windows": [window._asdict() for window in trend.windows]}
            | _spread("advantage", trend.advantage),
            "agreement": agreement and agreement.as_dict(),
        }


def summarize_annotation(
    name: str,
    every: Mapping[int, Sequence[Annotation]],
    runs: Sequence[tuple[Run, Frame]],
) -> AnnotationSummary:
    """Summarise an annotation. `every` is by episode id, and `runs` has parents before children."""
    chosen = {episode_id: deciding(own)[name] for episode_id, own in every.items()}
    known = {episode_id: one for episode_id, one in chosen.items() if one.result is not None}
    values = {episode_id: one.value for episode_id, one in known.items() if one.value is not None}
    is_flag = bool(values) and all(isinstance(value, bool) for value in values.values())
    ranked = sorted(values, key=lambda episode_id: (-values[episode_id], episode_id))
    is_one = all(run.parent_run_id == runs[0][0].run_id for run, _ in runs[1:])
    flags = {episode_id: bool(value) for episode_id, value in values.items()}
    rows = (_of_run(run, frame, PREFIX + name, known) for run, frame in runs)
    choices = choices_of(newest_scorer(every))
    return AnnotationSummary(
        name=name,
        is_flag=is_flag,
        runs=tuple(row for row in rows if row.episode_count),
        examples=tuple(one for one in ranked[:_EXAMPLES] if flags[one] or not is_flag),
        texts=dict(
            Counter(a.text for a in known.values() if a.text is not None).most_common(_TEXTS)
        ),
        missing=tuple(sorted(chosen.keys() - known.keys())),
        trend=follow_flag(runs, PREFIX + name, flags) if is_flag and is_one else None,
        agreement=find_agreement(every),
        kinds=tuple(kind for run in runs for kind in _kinds(*run, name, choices, known)),
    )


def _of_run(run: Run, frame: Frame, key: str, known: Mapping[int, Annotation]) -> AnnotatedRun:
    row = AnnotatedRun(run, len(frame.ids), len(known.keys() & frame.ids.tolist()), Estimate(None))
    if key not in frame.annotations:
        return row
    outcome = Outcome(key, frame.outcomes[key], key in frame.flags)
    mean = estimate_outcome(frame, outcome, numbered(frame.tasks)[1])
    if review := frame.reviews.get(key):
        return AnnotatedRun(*row[:3], mean, review.label_count, estimates.mean(review.verdicts))
    return AnnotatedRun(*row[:3], mean, 0, mean.value if key in frame.judged else None)


def _kinds(
    run: Run, frame: Frame, name: str, choices: Mapping[str, str], known: Mapping[int, Annotation]
) -> list[Kind]:
    found = []
    for choice, definition in choices.items():
        if (key := f"{PREFIX}{name}={choice}") in frame.annotations:
            ids = tuple(frame.ids[frame.outcomes[key] == 1].tolist())
            found.append(Kind(choice, definition, ids, _of_run(run, frame, key, known)))
    return sorted(found, key=lambda kind: -(kind.share.mean.value or 0))


def pooled_rate(frames: Sequence[Frame], key: str) -> Estimate:
    """The corrected rate of all these runs' judged episodes. Each run needs its own labels."""
    judged = [frame for frame in frames if key in frame.annotations]
    if not judged or any(key not in frame.reviews for frame in judged):
        return Estimate(None)
    reviews = [frame.reviews[key] for frame in judged]
    codes = numbered(np.concatenate([frame.tasks for frame in judged]))[1]
    tasks = np.split(codes, np.cumsum([len(frame.ids) for frame in judged]))
    total = sum(review.judged_count for review in reviews)
    pairs = zip(reviews, tasks, strict=False)
    return weighted_sum([WeightedRun(one, own, one.is_judged / total) for one, own in pairs])


def find_agreement(every: Mapping[int, Sequence[Annotation]]) -> Agreement | None:
    answers = {}
    for episode_id, own in sorted(every.items()):
        judge, marks = newest_answer(own), [one for one in own if one.source == "person"]
        if marks and judge and judge.result is not None:
            answers[episode_id] = judge.result, marks[-1].result
    return Agreement(answers) if answers else None


def _run_json(row: AnnotatedRun) -> dict[str, Any]:
    fields = row._asdict() | _spread("mean", row.mean)
    del fields["run"]
    return {"run_id": row.run.run_id, "label": row.run.name} | fields


def _spread(name: str, estimate: Estimate) -> dict[str, float | None]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))


class ChangedReward(NamedTuple):
    episode_id: int
    task: str
    before: float
    after: float


class Rescored(NamedTuple):
    """How a rescoring changed one run. The means are over the rescored episodes, and treat unscored
    ones as the summary does."""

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
    """Compare a run's rewards with its rescoring of that name, or return None if it has none."""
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
