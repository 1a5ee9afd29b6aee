"""`annotate`: a new fact about stored episodes, from a pattern, a function, a judge or a person."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any

from rollbook.analysis.annotations import AnnotationSummary, summarize_annotation
from rollbook.api.annotating import RunsToAnnotate, annotating, counts_text
from rollbook.errors import InputError, refuse_options
from rollbook.records.annotation import Annotation
from rollbook.records.episode import Episode
from rollbook.records.result import Result
from rollbook.reports.annotation_text import annotation_text
from rollbook.rollout.loading import PolicyLike, load_policy
from rollbook.rollout.settings import RolloutSettings
from rollbook.runs.results import RunResult
from rollbook.scoring.annotators import (
    Annotator,
    Counts,
    FunctionAnnotator,
    RegexAnnotator,
    annotate_episodes,
)
from rollbook.settings import StrPath
from rollbook.store.annotations import add_annotations, read_annotations
from rollbook.store.reader import read_ids
from rollbook.store.selection import Selection
from rollbook.text import one_line

_FLAGS = {"true": True, "yes": True, "false": False, "no": False}


class AnnotateResult(Result):
    """What a pass did, and what the annotation now says."""

    counts: Counts
    summary: AnnotationSummary

    def as_dict(self) -> dict[str, Any]:
        return self.summary.as_dict() | asdict(self.counts)

    def __repr__(self) -> str:
        missing = self.summary.missing_count
        heading = f"Annotation {one_line(self.summary.name)}: {counts_text(self.counts)}."
        heading += f" It is missing, and in no rate, for {missing:,}." if missing else ""
        return f"{heading}\n\n{annotation_text(self.summary)}"


def annotate(
    *runs: str | RunResult,
    name: str,
    regex: str | re.Pattern[str] | None = None,
    function: str | Callable[[Episode], Any] | None = None,
    judge: PolicyLike | None = None,
    question: str | None = None,
    episode: int | None = None,
    value: bool | float | str | None = None,
    note: str | None = None,
    limit: int | None = None,
    workers: int | None = None,
    timeout: float | None = None,
    max_tokens: int | None = None,
    sampling: Mapping[str, Any] | None = None,
    base_url: str | None = None,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> AnnotateResult:
    """Annotate the runs' episodes, and their checkpoints'. A second call scores only what is new.

    Give one of `regex`, `function`, `judge` with `question`, and `episode` with `value`. The
    arguments are the options of `rollbook annotate`.
    """
    if sum(source is not None for source in (regex, function, judge, episode)) != 1:
        raise InputError("give one of --regex, --function, --judge and --episode")
    of_judge = {
        "timeout": timeout,
        "max_tokens": max_tokens,
        "sampling": sampling or None,
        "base_url": base_url,
    }
    if judge is None:
        refuse_options("--judge", question=question, **of_judge)
    if judge is None and function is None:
        refuse_options("--judge or --function", workers=workers)
    if episode is None:
        refuse_options("--episode", value=value, note=note)
    with annotating(runs, home, mlflow) as target:
        target.check_name(name)
        if episode is not None:
            counts = _add_persons_mark(target, name, episode, value, note)
        else:
            ids = list(target.sample(limit))
            options = of_judge | {"workers": workers}
            with closing(_annotator(regex, function, judge, question, options)) as annotator:
                if limit is not None:
                    target.check_scorer(name, set(ids), annotator.scorer)
                counts = annotate_episodes(target.store, target.selection, ids, name, annotator)
        every = read_annotations(target.store, target.selection, name)
        summary = summarize_annotation(name, every, target.frames())
    return AnnotateResult(counts=counts, summary=summary)


def _annotator(
    regex: Any, function: Any, judge: Any, question: str | None, options: dict[str, Any]
) -> Annotator:
    settings = RolloutSettings.from_options({"seeds": [0], "mode": "turns"} | options)
    if judge is None:
        return (
            FunctionAnnotator(function, settings.workers)
            if regex is None
            else RegexAnnotator(regex)
        )
    from rollbook.scoring.judge import Judge, check_question  # which loads the HTTP client

    question = check_question(question)
    try:
        return Judge(load_policy(judge, None, settings), question, settings.workers)
    except InputError as error:
        raise InputError(str(error).replace("--policy", "--judge")) from None


def _add_persons_mark(
    target: RunsToAnnotate, name: str, episode_id: int, given: Any, note: str | None
) -> Counts:
    if given is None:
        raise InputError("--episode needs --value: true, false, a number or text")
    if not read_ids(target.store, Selection(target.selection.run_ids, [episode_id])):
        listing = f"rollbook episodes {target.runs[0].run_id}"
        raise InputError(f"these runs have no episode {episode_id}: '{listing}' lists them")
    value = _read_value(given) if isinstance(given, str) else given
    earlier = read_annotations(target.store, target.selection, name).values()
    if isinstance(value, str) and any(one.value is not None for own in earlier for one in own):
        raise InputError(f"--value is {value!r:.60}, but {name} holds flags or numbers: give one")
    result = {"text" if isinstance(value, str) else "value": value}
    mark = Annotation(name=name, source="person", explanation=note, **result)  # type: ignore[arg-type]
    add_annotations(target.store, [(episode_id, mark)])
    return Counts(new_count=1)


def _read_value(text: str) -> bool | float | str:
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    return _FLAGS.get(text.strip().lower(), text)
