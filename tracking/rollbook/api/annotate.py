"""`annotate`: a new fact about stored episodes, from a pattern, a function, a judge or a person.

`rescore`, `review` and `scan --save` store and publish their annotations in the same way.
"""

import logging
import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import count
from typing import Any, cast

from rollbook.analysis.annotations import AnnotationSummary, summarize_annotation
from rollbook.analysis.comparison.arms import USUAL_METRICS
from rollbook.analysis.sampling import task_order
from rollbook.api.episodes import check_annotation, select_episodes
from rollbook.errors import InputError, refuse_options
from rollbook.publish.publisher import Publisher
from rollbook.records.annotation import (
    NOT_FOUND,
    REVIEW,
    SAMPLE_PREFIX,
    Annotation,
    choices_of,
    deciding,
    newest_answer,
    newest_scorer,
)
from rollbook.records.episode import MAX_INTEGER, Episode
from rollbook.records.frame import Frame
from rollbook.records.run import Run
from rollbook.records.values import Result, plain
from rollbook.reports.annotation_text import annotation_text
from rollbook.rollout.loading import PolicyLike, load_judge
from rollbook.rollout.rewards.judge import Judge, JudgeUsage
from rollbook.rollout.settings import RolloutSettings
from rollbook.runs.results import RunResult, locate_runs, resolve_runs
from rollbook.scoring.annotators import (
    AUTO,
    Annotator,
    Counts,
    FunctionAnnotator,
    JudgeAnnotator,
    RegexAnnotator,
    annotate_episodes,
    read_question,
)
from rollbook.settings import StrPath
from rollbook.store.annotations import add_annotations, read_annotations
from rollbook.store.database import Store
from rollbook.store.reader import read_frame, read_ids, read_outcome_names, read_page
from rollbook.store.runs import list_checkpoints
from rollbook.store.selection import Page, Selection
from rollbook.text import number, one_line, paragraphs, plural

_NAME = re.compile(r"\w[\w. /-]{0,99}")
_FLAGS = {"true": True, "yes": True, "false": False, "no": False}

log = logging.getLogger("rollbook")


@dataclass(frozen=True)
class RunsToAnnotate:
    store: Store
    runs: list[Run]
    """Each parent is followed by its checkpoints."""

    @property
    def selection(self) -> Selection:
        return Selection([run.run_id for run in self.runs])

    def frames(self) -> list[tuple[Run, Frame]]:
        return [(r, read_frame(self.store, Selection.for_metrics(r.run_id))) for r in self.runs]

    def check_name(self, name: str) -> None:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise InputError(f"--name is {name!r:.60}: use up to 100 letters, digits and _ . / -")
        if name in (*USUAL_METRICS, *read_outcome_names(self.store, self.selection)):
            raise InputError(f"these runs already have an outcome {name!r}: give another --name")

    def check_scorer(self, name: str, ids: Collection[int], scorer: str) -> None:
        """Refuse a pass over `ids` that would leave other episodes with another scorer's result."""
        for episode_id, own in read_annotations(self.store, self.selection, name).items():
            kept = deciding(own)[name]
            is_other = kept.result is not None and kept.scorer not in (None, REVIEW, scorer)
            if is_other and episode_id not in ids:
                raise InputError(
                    f"{name!r} would mix two scorers, since episodes left out here have it from "
                    f"{one_line(str(kept.scorer), 100)}: give another --name, or annotate them all"
                )

    def choose(self, limit: int | None, filters: Selection | None = None) -> dict[int, Run]:
        """The episodes that pass the filters, by id, with their runs.

        A limit takes the same tasks of every run, so that they can be paired, and one episode of
        each before any second. A higher limit keeps the episodes of a lower one.
        """
        if limit is not None and not (isinstance(limit, int) and limit > 0):
            raise InputError(f"--limit is {limit!r}: give a positive number of episodes")
        wanted = replace(filters or Selection(), run_ids=self.selection.run_ids)
        check_annotation(self.store, wanted)
        owners = {
            episode_id: run
            for run in self.runs
            for episode_id in read_ids(self.store, replace(wanted, run_ids=[run.run_id]))
        }
        if not owners:
            if wanted != self.selection:
                raise InputError("no episode passes the filters: loosen them")
            raise InputError(f"{self.runs[0].name!r} has no episodes: name another run")
        if limit is None:
            return {episode_id: owners[episode_id] for episode_id in sorted(owners)}
        rows = read_page(self.store, wanted, Page(MAX_INTEGER))
        random.Random(0).shuffle(rows)
        taken: defaultdict[object, Iterator[int]] = defaultdict(count)
        rows.sort(key=lambda row: (next(taken[row.run_id, row.task]), task_order(row.task)))
        runs = {run.run_id: run for run in self.runs}
        return {row.episode_id: runs[row.run_id] for row in rows[:limit]}

    @contextmanager
    def alone(self, name: str) -> Iterator[None]:
        """Wait for any other pass over this annotation of these runs, so as not to repeat it."""
        waiting = partial(log.info, "Waiting for another command that is annotating %s.", name)
        with ExitStack() as stack:
            for run_id in sorted(run.run_id for run in self.runs):
                stack.enter_context(self.store.exclusively(f"{run_id} {name}", waiting))
            yield

    def sample_places(self, name: str) -> dict[int, int]:
        """Each sampled episode's position in its run's review sample, or 0 if it has left it."""
        rows = read_annotations(self.store, self.selection, SAMPLE_PREFIX + name)
        return {episode_id: int(own[-1].value or 0) for episode_id, own in rows.items()}

    def draw_sample(self, name: str, size: int = 0, upcoming: Collection[int] = ()) -> None:
        """Draw review samples, dividing `size` among the runs. No run's sample gets smaller.

        A run's sample is a prefix of one fixed shuffle of its judged and `upcoming` episodes. So it
        stays random, and keeps what labels it can, when the judge annotates more episodes.
        """
        if not ((earlier := self.sample_places(name)) or size):
            return
        judged = set(upcoming)
        for episode_id, own in read_annotations(self.store, self.selection, name).items():
            if (answer := newest_answer(own)) and (answer.result is not None or answer.explanation):
                judged.add(episode_id)
        orders = [[at for at in _shuffled(frame) if at in judged] for _, frame in self.frames()]
        places = dict.fromkeys(earlier, 0)
        for index, order in enumerate(orders := sorted(filter(None, orders), key=len)):
            share = min(size // (len(orders) - index), len(order))
            size -= share
            length = max(share, *(earlier.get(at, 0) for at in order))
            places |= {at: place for place, at in enumerate(order[:length], start=1)}
        drawn = partial(Annotation, name=SAMPLE_PREFIX + name, source="sample")
        changed = [(at, place) for at, place in places.items() if earlier.get(at) != place]
        add_annotations(self.store, [(at, drawn(value=place or None)) for at, place in changed])


def _shuffled(frame: Frame) -> list[int]:
    """The episodes' ids, in an order that is the same in a copy or an export of the run."""
    seen: defaultdict[str, Iterator[int]] = defaultdict(count)
    keys = [task_order(f"review {next(seen[task])} {task}") for task in frame.tasks.tolist()]
    return [episode_id for _, episode_id in sorted(zip(keys, frame.ids.tolist(), strict=True))]


def read_value(given: Any, choices: Collection[str] = ()) -> bool | float | str:
    """Parse a person's label: as one of the `choices` if any, or else as a flag, number or text."""
    text = str(given).strip().casefold()
    if choices:
        return next((one for one in choices if one.casefold() == text), str(given))
    if not isinstance(given, str):
        return cast(bool | float, plain(given))
    with suppress(ValueError):
        if math.isfinite(number := float(text)):
            return number
    return _FLAGS.get(text, given)


@contextmanager
def annotating(
    runs: Sequence[str | RunResult], home: StrPath | None, mlflow: bool
) -> Iterator[RunsToAnnotate]:
    """Open the runs and their checkpoints for annotating, and then update them in MLflow."""
    if not runs:
        raise InputError("name at least one run")
    place, references = locate_runs(runs, home)
    with Store(place) as store:  # so that a wrong name creates no home
        found, warnings = resolve_runs(store, references)
        members = {r.run_id: r for run in found for r in (run, *list_checkpoints(store, run))}
    for warning in warnings:
        log.warning("%s", warning)
    with Store(place, write=True) as store:
        store.used_run_ids.update(members)
        yield RunsToAnnotate(store, list(members.values()))
        store.check_runs()
        published = [r for r in members.values() if r.mlflow_run_id and r.status != "running"]
        if mlflow and published:
            from rollbook.publish.sync import sync_or_warn  # slow to load

            with Publisher(place) as publisher:
                for run in published:
                    sync_or_warn(store, run, None, publisher)


def counts_text(counts: Counts) -> str:
    earlier = f"; {counts.earlier_count:,} done earlier" if counts.earlier_count else ""
    failed = f"; {counts.failed_count:,} failed" if counts.failed_count else ""
    return f"{plural(counts.new_count, 'episode')} scored{earlier}{failed}"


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
        if missing := self.summary.missing:
            lines.append(
                f"There is no value for {plural(len(missing), 'episode')}: "
                f"'rollbook show RUN --episode {missing[0]}' says why."
            )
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
        frames, every = target.frames(), read_annotations(target.store, target.selection, name)
        summary = summarize_annotation(name, every, frames)
    answers = filter(None, map(newest_answer, every.values() if usage else ()))
    unfound = sum(NOT_FOUND in (one.explanation or "") for one in answers)
    return AnnotateResult(counts=counts, summary=summary, usage=usage, unfound_quote_count=unfound)


def _check_marks(target: RunsToAnnotate, name: str, allowed: Collection[object]) -> None:
    """Refuse a question that people's stored labels do not answer, since they outlast the judge."""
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
