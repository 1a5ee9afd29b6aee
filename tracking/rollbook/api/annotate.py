"""`annotate`: a new fact about stored episodes, from a pattern, a function, a judge or a person."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from typing import Any

from rollbook.analysis.annotations import AnnotationSummary, summarize_annotation
from rollbook.api.annotating import RunsToAnnotate, annotating, counts_text, read_value
from rollbook.api.episodes import select_episodes
from rollbook.errors import InputError, refuse_options
from rollbook.records.annotation import (
    NOT_FOUND,
    REVIEW,
    Annotation,
    choices_of,
    deciding,
    newest_answer,
    newest_scorer,
)
from rollbook.records.episode import Episode
from rollbook.records.result import Result
from rollbook.reports.annotation_text import annotation_text
from rollbook.rollout.loading import PolicyLike, load_judge
from rollbook.rollout.rewards.judge import Judge, JudgeUsage
from rollbook.rollout.settings import RolloutSettings
from rollbook.runs.results import RunResult
from rollbook.scoring.annotators import (
    Annotator,
    Counts,
    FunctionAnnotator,
    RegexAnnotator,
    annotate_episodes,
)
from rollbook.scoring.judge import AUTO, JudgeAnnotator, read_question
from rollbook.settings import StrPath
from rollbook.store.annotations import add_annotations, read_annotations
from rollbook.store.reader import read_ids
from rollbook.store.selection import Selection
from rollbook.text import number, one_line, paragraphs, plural


class AnnotateResult(Result):
    """What a pass did, and what the annotation now says."""

    counts: Counts
    summary: AnnotationSummary
    usage: JudgeUsage | None = None
    unfound_quote_count: int = 0
    """Episodes for which the judge quoted words that are not in the transcript."""

    def as_dict(self) -> dict[str, Any]:
        usage = self.usage and asdict(self.usage)
        of_judge = {"usage": usage, "unfound_quote_count": self.unfound_quote_count}
        return self.summary.as_dict() | asdict(self.counts) | of_judge

    def __repr__(self) -> str:
        lines = [f"Annotation {one_line(self.summary.name)}: {counts_text(self.counts)}."]
        if missing := self.summary.missing_count:
            lines[0] += f" It is missing for {missing:,}: 'rollbook show --episode' says why."
        if self.usage and self.usage.calls:
            lines.append(_usage_text(self.usage))
        if count := self.unfound_quote_count:
            lines.append(f"In {plural(count, 'episode')}, its quote is not in the transcript.")
        return paragraphs("\n".join(lines), annotation_text(self.summary))


def _usage_text(usage: JudgeUsage) -> str:
    text = f"The judge made {plural(usage.calls, 'call')}"
    if usage.input_tokens is None or usage.output_tokens is None:
        return f"{text}, and did not report its tokens."
    text += f", with {usage.input_tokens:,} tokens in and {usage.output_tokens:,} out"
    if usage.cost is None:
        return f"{text}. --price turns those into dollars."
    return f"{text}, for ${number(float(usage.cost))}."


def annotate(
    *runs: str | RunResult,
    name: str,
    regex: str | re.Pattern[str] | None = None,
    function: str | Callable[[Episode], Any] | None = None,
    judge: PolicyLike | None = None,
    question: str | None = None,
    choices: str | Sequence[str] | None = None,
    scale: str | tuple[int, int] | None = None,
    episode: int | None = None,
    value: bool | float | str | None = None,
    note: str | None = None,
    limit: int | None = None,
    workers: int | None = None,
    timeout: float | None = None,
    max_tokens: int | None = None,
    sampling: Mapping[str, Any] | None = None,
    base_url: str | None = None,
    price: str | tuple[float, float] | None = None,
    home: StrPath | None = None,
    mlflow: bool = True,
    **filters: Any,
) -> AnnotateResult:
    """Annotate the runs' episodes, and their checkpoints'. A second call scores only what is new.

    Give one of `regex`, `function`, `judge` with `question`, and `episode` with `value`. The
    arguments are the options of `rollbook annotate`, and the filters are those of `episodes`.
    """
    if sum(source is not None for source in (regex, function, judge, episode)) != 1:
        raise InputError("give one of --regex, --function, --judge and --episode")
    of_judge = {
        "timeout": timeout,
        "max_tokens": max_tokens,
        "sampling": sampling or None,
        "base_url": base_url,
        "price": price,
    }
    if judge is None:
        refuse_options("--judge", question=question, choices=choices, scale=scale, **of_judge)
    if judge is None and function is None:
        refuse_options("--judge or --function", workers=workers)
    if episode is None:
        refuse_options("--episode", value=value, note=note)
    wanted, usage = select_episodes(**filters), None
    settings = RolloutSettings.from_options(
        {"seeds": [0], "mode": "turns", "workers": workers} | of_judge
    )
    with annotating(runs, home, mlflow) as target:
        target.check_name(name)
        if episode is not None:
            if wanted != Selection():
                raise InputError("--episode names its episode: leave the filters out")
            counts = _add_persons_mark(target, name, episode, value, note)
        else:
            ids = list(target.choose(limit, wanted))
            annotator: Annotator
            if judge is not None:
                asked = read_question(question, choices, scale)
                model = Judge(load_judge(judge, settings), settings.price)
                annotator, usage = JudgeAnnotator(model, asked, settings.workers), model.usage
            elif function is not None:
                annotator = FunctionAnnotator(function, settings.workers)
            elif regex is not None:
                annotator = RegexAnnotator(regex)
            with closing(annotator), target.alone(name):
                if isinstance(annotator, JudgeAnnotator):
                    if choices == AUTO:
                        shuffled = list(target.choose(len(ids), wanted))
                        annotator.find_kinds(target.store, target.selection, shuffled, name)
                    _check_marks(target, name, annotator.question.options.values())
                if limit is not None or wanted != Selection():
                    target.check_scorer(name, set(ids), annotator.scorer)
                target.draw_sample(name, upcoming=ids)
                counts = annotate_episodes(target.store, target.selection, ids, name, annotator)
        every = read_annotations(target.store, target.selection, name)
        summary = summarize_annotation(name, every, target.frames())
    answers = filter(None, map(newest_answer, every.values() if usage else ()))
    unfound = sum(NOT_FOUND in (one.explanation or "") for one in answers)
    return AnnotateResult(counts=counts, summary=summary, usage=usage, unfound_quote_count=unfound)


def _check_marks(target: RunsToAnnotate, name: str, allowed: Collection[object]) -> None:
    """A person's marks outlast a change of judge, so they must answer the new question too."""
    for own in read_annotations(target.store, target.selection, name).values():
        mark = deciding(own)[name]
        if mark.scorer == REVIEW and mark.result not in allowed:
            raise InputError(
                f"{name} has labels such as {mark.result!r:.60}, which is no answer to this "
                "question: give another --name"
            )


def _add_persons_mark(
    target: RunsToAnnotate, name: str, episode_id: int, given: Any, note: str | None
) -> Counts:
    if given is None:
        raise InputError("--episode needs --value: true, false, a number or text")
    if not read_ids(target.store, Selection(target.selection.run_ids, [episode_id])):
        listing = f"rollbook episodes {target.runs[0].run_id}"
        raise InputError(f"these runs have no episode {episode_id}: '{listing}' lists them")
    every = read_annotations(target.store, target.selection, name)
    choices, earlier = choices_of(newest_scorer(every)), every.values()
    value = read_value(given, choices)
    if choices and value not in choices:
        raise InputError(f"--value is {value!r:.60}: give one of {', '.join(choices)}")
    if isinstance(value, str) and any(one.value is not None for own in earlier for one in own):
        raise InputError(f"--value is {value!r:.60}, but {name} holds flags or numbers: give one")
    result = {"text" if isinstance(value, str) else "value": value}
    mark = Annotation(name=name, source="person", explanation=note, **result)  # type: ignore[arg-type]
    add_annotations(target.store, [(episode_id, mark)])
    return Counts(new_count=1)
