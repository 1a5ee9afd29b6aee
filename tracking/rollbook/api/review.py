"""`review`: a person's labels of a random sample, which correct a judge's rate."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rollbook.analysis.annotations import (
    Agreement,
    AnnotationSummary,
    find_agreement,
    pooled_rate,
    summarize_annotation,
)
from rollbook.analysis.correction import labels_to_halve
from rollbook.analysis.estimates import Estimate, mean
from rollbook.api.annotate import RunsToAnnotate, annotating, log, read_value
from rollbook.errors import InputError
from rollbook.files.query_output import write_rows
from rollbook.files.tables import is_missing, read_rows
from rollbook.files.text import replacing
from rollbook.records.annotation import (
    PREFIX,
    REVIEW,
    Annotation,
    choices_of,
    deciding,
    newest_answer,
    newest_scorer,
)
from rollbook.records.frame import FEWEST_LABELS, numbered
from rollbook.records.values import Result
from rollbook.reports.annotation_text import answer_text, confusion_text, rates_text
from rollbook.reports.transcript import conversation_text
from rollbook.runs.results import RunResult
from rollbook.settings import StrPath
from rollbook.store.annotations import add_annotations, read_annotations
from rollbook.store.episodes import load_episodes
from rollbook.store.selection import Selection
from rollbook.text import one_line, paragraphs, plural

Label = bool | float | str
_COLUMNS = ("episode_id", "value")
_LONGEST_CELL = 32_000
"""Excel breaks a longer cell up into rows."""


class Sample(NamedTuple):
    """The random sample of one annotation, in the order in which to label it."""

    name: str
    annotations: dict[int, list[Annotation]]
    """The annotations of each sampled episode, by its id."""

    @classmethod
    def read(cls, target: RunsToAnnotate, name: str) -> "Sample":
        places = target.sample_places(name)
        ids = sorted(filter(places.get, places), key=lambda at: (places[at], at))
        found = read_annotations(target.store, Selection.of_ids(ids), name)
        return cls(name, {at: found[at] for at in ids if newest_answer(found.get(at, ()))})

    @property
    def labels(self) -> dict[int, Annotation]:
        return {
            at: deciding(own)[self.name]
            for at, own in self.annotations.items()
            if any(one.scorer == REVIEW for one in own)
        }

    @property
    def unlabelled(self) -> list[int]:
        labels = self.labels
        return [at for at in self.annotations if at not in labels]


class ReviewResult(Result):
    episodes: list[int]
    """The ids of the sampled episodes that still need a label."""
    labelled: int
    estimate: Estimate
    """The corrected rate of all the runs together. It is unknown until each has enough labels."""
    judge_rate: float | None
    more_labels: int | None
    """About how many more labels would halve the interval. None if no number would."""
    agreement: Agreement | None
    summary: AnnotationSummary

    def as_dict(self) -> dict[str, Any]:
        extras = {"judge_rate": self.judge_rate, "labelled": self.labelled}
        return {key: self.summary.as_dict()[key] for key in ("name", "runs", "kinds")} | {
            "episodes": self.episodes,
            "estimate": self.estimate._asdict() | extras,
            "more_labels": self.more_labels,
            "agreement": self.agreement and self.agreement.as_dict(),
        }

    def __repr__(self) -> str:
        size = plural(self.labelled + len(self.episodes), "episode")
        return paragraphs(
            f"Review of {one_line(self.summary.name)}: {self.labelled:,} of {size} labelled.",
            rates_text(self.summary, with_examples=not self.episodes),
            self.agreement and confusion_text(self.agreement),
            self._advice(),
        )

    def _advice(self) -> str:
        if self.episodes:
            return (
                f"Label the remaining {len(self.episodes):,} in 'rollbook ui', or with --output "
                f"FILE and then --labels FILE. Each run needs at least {FEWEST_LABELS} labels. Go "
                "in order, since a skipped episode could be either answer, and widens the interval."
            )
        if self.more_labels:
            size = self.labelled + self.more_labels
            more = plural(self.more_labels, "more label")
            return f"About {more} would halve the interval: --sample {size}"
        if self.estimate.value is not None:
            return "More labels cannot halve the interval: that takes more tasks."
        rows = [kind.share for kind in self.summary.kinds] or self.summary.runs
        if all(row.label_count for row in rows if row.annotated_count):
            return ""
        return f"Each run needs {FEWEST_LABELS} labels: raise --sample."


def review(
    *runs: str | RunResult,
    name: str,
    sample: int | None = None,
    labels: StrPath | Mapping[int, Label] | None = None,
    output: StrPath | None = None,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> ReviewResult:
    """Draw a random sample of the episodes that have an annotation, and correct its rate by labels.

    `labels` is a CSV file, or a dictionary by episode id. The other arguments are the options of
    `rollbook review`.
    """
    if sample is not None and not (isinstance(sample, int) and sample > 0):
        raise InputError(f"--sample is {sample!r}: give a positive number of episodes")
    with annotating(runs, home, mlflow) as target:
        choices = _choices_to_label(target, name)
        target.draw_sample(name, sample or 0)
        if not target.sample_places(name):
            raise InputError(f"no sample of {name} has been drawn yet: give --sample, such as 50")
        if labels is not None:
            add_labels(target, name, labels, choices)
        if output is not None:
            _write_sample(target, Sample.read(target, name), Path(output))
        return summarize_review(target, name)


def _choices_to_label(target: RunsToAnnotate, name: str) -> dict[str, str]:
    """The judge's choices, or none for a yes-or-no question. Any other annotation is refused."""
    every = read_annotations(target.store, target.selection, name)
    if not (answers := list(filter(None, map(newest_answer, every.values())))):
        raise InputError(f"no judge has given these runs {name!r:.60}: 'rollbook annotate' adds it")
    choices = choices_of(newest_scorer(every))
    for one in answers:
        if one.result not in (None, *(choices or (False, True))):
            raise InputError(
                f"{name} has answers such as {one.result!r:.40}, and review corrects only yes or "
                "no and one list of --choices: annotate these runs again in one of those ways"
            )
    return choices


def add_labels(
    target: RunsToAnnotate,
    name: str,
    given: StrPath | Mapping[int, Label],
    choices: Collection[str],
) -> None:
    """Store all the labels, or none if one is invalid. A blank leaves its episode unchanged."""
    drawn, labels = target.sample_places(name), dict[int, Label]()
    for place, cell, value in _label_rows(given):
        if value is None or (is_missing(str(value)) and read_value(value, choices) not in choices):
            continue
        number, label = read_value(cell), read_value(value, choices)
        if isinstance(number, bool | str) or number not in drawn:
            raise InputError(
                f"{place}: episode {cell!s:.40} is not in the sample of {name} in these runs, so "
                "no label was stored: remove it, or name its run too"
            )
        if label not in (choices or (False, True)):
            raise InputError(
                f"{place}: the value is {value!r:.60}, so no label was stored: give "
                f"{' or '.join(choices or ('yes', 'no'))}, or leave it blank"
            )
        if labels.setdefault(int(number), label) != label:
            raise InputError(f"{place}: episode {cell} has two different labels: remove one")
    earlier = Sample.read(target, name).labels
    added = []
    for at, label in labels.items():
        if at not in earlier or earlier[at].result != label:
            result: dict[str, Any] = {"text": label} if choices else {"value": bool(label)}
            added.append((at, Annotation(name=name, source="person", scorer=REVIEW, **result)))
    add_annotations(target.store, added)


def _label_rows(given: StrPath | Mapping[int, Label]) -> Iterator[tuple[str, Any, Any]]:
    """Yield each label's location (for error messages), episode id and value."""
    if isinstance(given, Mapping):
        yield from (("labels", *pair) for pair in given.items())
        return
    for place, row in read_rows(Path(given), _COLUMNS):
        if isinstance(row, Exception):
            raise row
        cells = {column.lower().replace(" ", "_"): cell for column, cell in row.items()}
        if not cells.keys() >= set(_COLUMNS):
            raise InputError(f"{given} needs a first line that names episode_id and value: add it")
        yield place, cells["episode_id"], cells["value"]


def _write_sample(target: RunsToAnnotate, sample: Sample, path: Path) -> None:
    """Write the sample as CSV, with the labels so far and without the judge's answers."""
    labels, unlabelled = sample.labels, set(sample.unlabelled)
    for place, cell, value in _label_rows(path) if path.is_file() and path.stat().st_size else ():
        if value.strip() and read_value(cell) in unlabelled:
            raise InputError(
                f"{place} has a label that is not stored yet: add --labels {path}, or choose "
                "another --output"
            )
    rows = []
    for at, episode in load_episodes(target.store, list(sample.annotations)):
        text = conversation_text(episode)
        parts = [
            text[start : start + _LONGEST_CELL] for start in range(0, len(text), _LONGEST_CELL)
        ]
        rows.append([at, answer_text(labels[at].result) if at in labels else "", *(parts or [""])])
    width = max(map(len, rows), default=0)
    header = [*_COLUMNS, "transcript", *(f"transcript_{n}" for n in range(2, width - 1))]
    with replacing(path, "--output") as file:
        write_rows(header, (row + [""] * (width - len(row)) for row in rows), "csv", file)
    log.info("Wrote %s to %s: fill in its value column.", plural(len(rows), "episode"), path)


def summarize_review(target: RunsToAnnotate, name: str) -> ReviewResult:
    sample, runs = Sample.read(target, name), target.frames()
    every = read_annotations(target.store, target.selection, name)
    frames, labels = [frame for _, frame in runs], sample.labels
    judged = (newest_answer(every.get(at, ())) for frame in frames for at in frame.ids.tolist())
    answers = np.array([one and one.value for one in judged], dtype=np.float64)
    tasks = numbered(np.concatenate([frame.tasks for frame in frames]))[1]
    estimate = pooled_rate(frames, PREFIX + name)
    return ReviewResult(
        episodes=sample.unlabelled,
        labelled=len(labels),
        estimate=estimate,
        judge_rate=mean(answers),
        more_labels=labels_to_halve(estimate, len(labels), answers, tasks),
        agreement=find_agreement({at: every[at] for at in labels}),
        summary=summarize_annotation(name, every, runs),
    )
