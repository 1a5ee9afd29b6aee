"""Inspect's logs: a `.eval` archive, or the same as one JSON object.

The turns come from a sample's model events, which hold what the model was actually sent. Its own
messages are only the solver's final conversation, and are used when there are no events.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from rollbook.files.archives import Archive, is_archive, open_archive
from rollbook.files.text import DamagedError, Placed
from rollbook.formats import conversations
from rollbook.formats.source import Preview, RunHeader, RunsAndEpisodes, Source, readable
from rollbook.formats.values import (
    as_object,
    identifier,
    integer,
    number_or_none,
    object_at,
    objects_at,
    only,
    timestamp,
    without,
)
from rollbook.records.episode import Episode, Message
from rollbook.records.message import ASSISTANT, role_of
from rollbook.records.run import IMPORTED, Run, RunStatus
from rollbook.records.values import replace_leaves

# The log of a crashed run has only the second.
_HEADERS = ("header.json", "_journal/start.json")
_STATUSES: dict[str, RunStatus] = {"success": "finished", "error": "failed"}
_NOT_METADATA = {
    "id",
    "epoch",
    "target",
    "messages",
    "output",
    "metadata",
    "error",
    # The transcript repeats the messages, at many times their size.
    "events",
    "events_data",
    "attachments",
    "timelines",
    "transcript",
}
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_MEANS = ("accuracy", "mean")
_ATTACHMENT = "attachment://"
_SCORING = ("scorer", "scorers")
_FINISH_REASONS = {"max_tokens": "length", "unknown": None}
_IDENTITY = ("id", "role", "content", "tool_calls", "tool_call_id", "error")


def detect(preview: Preview) -> bool:
    is_json_log = isinstance(preview.document.get("eval"), dict) and "version" in preview.document
    return is_json_log or any(name in preview.archive_names for name in _HEADERS)


def read(source: Source) -> RunsAndEpisodes:
    if not is_archive(source.path):
        document = source.document
        source.damaged(document.damage)
        clashing = _clashing_ids(document.items("samples"))
        yield from _log(source, document.members, document.items("samples"), clashing)
        return
    with open_archive(source.path) as archive:
        archive.check_size()
        _, header = archive.read(next(name for name in _HEADERS if name in archive.names))
        if isinstance(header, DamagedError):
            raise header
        names = [name for name in archive.names if re.fullmatch(r"(?s)samples/.+\.json", name)]
        names.sort(key=_by_epoch_and_id)
        clashing = _clashing_ids(_samples(archive, filter(archive.is_repeated, names)))
        yield from _log(source, as_object(header, "the header"), _samples(archive, names), clashing)


def _by_epoch_and_id(name: str) -> list[str]:
    return [part.zfill(20) for part in reversed(name[len("samples/") : -5].rsplit("_epoch_", 1))]


def _samples(archive: Archive, names: Iterable[str]) -> Iterator[Placed]:
    """A later entry of the same name replaces a sample, unless it is another sample."""
    for name in names:
        latest = {}
        for place, sample in archive.read_all(name):
            latest[repr(sample.get("id")) if isinstance(sample, dict) else None] = place, sample
        yield from latest.values()


def _clashing_ids(samples: Iterable[Placed]) -> set[str]:
    """String ids, such as "1", for which another sample has the same id as an integer."""
    ids = [identifier(sample.get("id")) for sample in readable(samples)]
    return {str(one) for one in ids if type(one) is int} & {one for one in ids if type(one) is str}


def _log(
    source: Source, header: dict[str, Any], samples: Iterable[Placed], clashing: set[str]
) -> RunsAndEpisodes:
    spec, results = object_at(header, "eval"), _Results(header)
    model = spec.get("model")
    run = Run(
        label=f"{spec.get('task')}--{model}".replace("/", "--"),
        kind=IMPORTED,
        env=spec.get("task"),
        env_version=str(spec["task_version"]) if "task_version" in spec else None,
        policy=model,
        status=_STATUSES.get(str(header.get("status")), "interrupted"),
        error=object_at(header, "error").get("message"),
        finished_at=timestamp(object_at(header, "stats").get("completed_at")),
        params=without(spec, ("task", "task_version", "model", "created"))
        | without(header, ("version", "status", "eval", "error", "samples", "reductions")),
    )
    run.params["dataset"] = without(object_at(spec, "dataset"), ["sample_ids"])
    headline = results.headline

    def episode(sample: dict[str, Any]) -> Episode:
        nonlocal headline
        made = _episode(sample, headline, model)
        headline = next(iter(made.terms), headline)  # the first sample's choice applies to all
        if isinstance(sample["id"], str) and sample["id"] in clashing:
            made.task = f'"{made.task}"'
        return made

    means = {} if header.get("invalidated") else dict(results.means())  # they count invalid samples
    yield RunHeader(run, timestamp(spec.get("created")), reported_metrics=means)
    yield from source.convert(samples, episode)
    if stated := results.headline_unless_mean():
        source.warn(
            f"{source.path}: Inspect reports {stated}. Rollbook's reward is a different statistic: "
            f"the mean of {headline} over all samples and epochs"
        )
    if clashing:
        example = min(clashing)
        source.warn(
            f"{source.path} has sample ids that differ only in type, such as {example} and "
            f'"{example}". They are separate tasks, and the string ids keep their quotes'
        )


def _episode(sample: dict[str, Any], headline: str | None, model: Any) -> Episode:
    if old := object_at(sample, "transcript"):  # the earliest log format
        sample = sample | only(old, ["events"]) | {"attachments": old.get("content")}
    given = object_at(sample, "scores")
    if sample.get("score") and not given:
        given = {headline or "score": sample["score"]}
    kept = without(sample, _NOT_METADATA) | only(sample, ("metadata", "target"))
    kept = _with_attachments(kept, sample)
    conversation = _read_turns(sample, model)
    turns = conversation["turns"]
    error = object_at(sample, "error")
    if sample.get("invalidation") is not None:  # its scores stay in the metadata
        reason = object_at(sample, "invalidation").get("reason") or "no reason was given"
        given, error = {}, {"message": f"the sample was invalidated: {reason}"}
    grades = dict(_grades(given))
    outcomes = {name: _grade_value(grade) for name, grade in grades.items()}
    chosen = [n for n in grades if headline in (None, n) or n.startswith(f"{headline}/")][:1]
    grade = grades[chosen[0]] if chosen else None
    score = _grade_value(grade)
    is_cut = sample.get("limit") or (turns and turns[-1].finish_reason == "model_length")
    return Episode(
        task=identifier(sample["id"]),
        sample=(integer(sample.get("epoch"), "epoch") or 1) - 1,
        truth=kept.get("target") or None,
        # Inspect counts a sample that failed but was still scored.
        status="error" if error and score is None else "truncated" if error or is_cut else "ok",
        error=error.get("message"),
        terms=only(outcomes, chosen),
        success=_is_success(grade),
        score=score,
        outcomes=outcomes,
        **conversation,
        metadata=object_at(kept, "metadata") | {"inspect": without(kept, _NOT_METADATA)},
    )


def _grades(scores: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """A sample's scores by name, with one for each part of a list or an object."""
    for scorer, score in scores.items():
        given = as_object(score, f"the score {scorer!r}").get("value")
        if isinstance(given, list | dict):
            for part, item in given.items() if isinstance(given, dict) else enumerate(given):
                yield _score_name(scorer, part), item
        else:
            yield scorer, given


def _grade_value(grade: Any) -> float | None:
    """A grade as a number. NaN is how Inspect says that a sample has no score."""
    mapped = _GRADES.get(grade, _WORDS.get(grade.lower())) if isinstance(grade, str) else None
    number = number_or_none(grade) if mapped is None else mapped
    return None if number is None or math.isnan(number) else number


def _is_success(grade: Any) -> bool | None:
    is_verdict = isinstance(grade, bool) or (isinstance(grade, str) and grade in _GRADES)
    return _grade_value(grade) == 1 if is_verdict else None


def _score_name(scorer: Any, part: Any) -> str:
    return str(scorer or part) if part in (None, scorer) or not scorer else f"{scorer}/{part}"


class _Results:
    """The results that a log states for the whole run."""

    def __init__(self, header: dict[str, Any]) -> None:
        self._spec, results = object_at(header, "eval"), object_at(header, "results")
        self._named = object_at(results, "headline")
        self._scores = objects_at(results, "scores")
        if only_scorer := object_at(results, "scorer"):  # the earliest logs had a single scorer
            self._scores = [only_scorer | only(results, ["metrics"])]

    @property
    def headline(self) -> str | None:
        """The score that Inspect shows for the run, or its scorer."""
        if self._named:
            return _score_name(self._named.get("scorer"), self._named.get("score"))
        if self._scores:
            return _score_name(self._scores[0].get("scorer"), self._scores[0].get("name"))
        scorers = objects_at(self._spec, "scorers")
        return str(scorers[0].get("name")).rpartition("/")[2] if scorers else None

    def means(self) -> Iterator[tuple[str, Any]]:
        """The metrics that Rollbook also computes, under Rollbook's names."""
        for score in self._scores:
            if self._reducer(score) is None:
                for metric in only(object_at(score, "metrics"), _MEANS).values():
                    name = _score_name(score.get("scorer"), score.get("name"))
                    yield f"mean_{name}", metric.get("value")

    def headline_unless_mean(self) -> str | None:
        """Inspect's headline result in words, if it is not the mean over all samples and epochs."""
        candidates = (
            score
            for score in self._scores
            if _score_name(score.get("scorer"), score.get("name")) == self.headline
            and self._named.get("reducer") in (None, score.get("reducer"))
        )
        planned = object_at(self._spec, "config").get("epochs_reducer") or [None]
        score = next(candidates, {"reducer": planned[0]})  # a cancelled run may have no results
        metrics, reducer = object_at(score, "metrics"), self._reducer(score)
        metric = self._named.get("metric") or next(iter(metrics), "mean")
        if metric in _MEANS and reducer is None:
            return None
        stated = number_or_none(object_at(metrics, metric).get("value"))
        return ("its score" if stated is None else f"{metric} = {stated:.6g}") + (
            f" after reducing each sample's epochs by {reducer}" if reducer else ""
        )

    def _reducer(self, score: dict[str, Any]) -> Any:
        """The reducer of a score's epochs, or None if it gives the same as the mean."""
        is_single = object_at(self._spec, "config").get("epochs") == 1
        return None if is_single or score.get("reducer") == "mean" else score.get("reducer")


def _with_attachments(value: Any, sample: dict[str, Any]) -> Any:
    """A part of a sample, with the long texts that Inspect stores separately put back."""
    attachments = object_at(sample, "attachments")

    def attached(leaf: Any) -> Any:
        is_reference = isinstance(leaf, str) and leaf.startswith(_ATTACHMENT)
        return attachments.get(leaf.removeprefix(_ATTACHMENT), leaf) if is_reference else leaf

    return replace_leaves(value, attached) if attachments else value


def _read_turns(sample: dict[str, Any], model: Any) -> dict[str, Any]:
    """The episode's `turns`, which are the calls of `model`, and its `last_messages`."""
    seen: dict[str, Message] = {}

    def shared(items: list[dict[str, Any]]) -> list[Message]:
        """Convert messages, so that one which the log repeats is the same object each time."""
        messages = conversations.as_messages(_with_attachments(items, sample), "user")
        return [seen.setdefault(_identity(message), message) for message in messages]

    def reply(output: dict[str, Any]) -> Message:
        return shared([output["choices"][0]["message"]])[0]

    messages = shared(objects_at(sample, "messages"))
    pool = shared(objects_at(object_at(sample, "events_data"), "messages"))
    calls: list[tuple[list[Message], Message, dict[str, Any]]] = []
    for event in _policy_events(objects_at(sample, "events"), model):
        pooled = [one for start, end in event.get("input_refs") or () for one in pool[start:end]]
        output = event["output"]
        calls.append((pooled or shared(objects_at(event, "input")), reply(output), output))

    if not calls:
        output = object_at(sample, "output")
        last = reply(output) if objects_at(output, "choices") else None
        for index, message in enumerate(messages):
            if role_of(message) == ASSISTANT and message.get("source") != "input":
                calls.append((messages[:index], message, output if message is last else {}))
        if last and not calls:
            calls.append((messages, last, output))

    return conversations.episode_fields(
        [conversations.ModelCall(sent, said, _turn_fields(output)) for sent, said, output in calls],
        [*messages, *(said for _, said, _ in calls)],
    )


def _identity(message: Message) -> str:
    return json.dumps(only(message, _IDENTITY), sort_keys=True)


def _policy_events(events: list[dict[str, Any]], model: Any) -> list[dict[str, Any]]:
    """The evaluated model's answers, or any model's if the solver never called that one."""
    answered = [
        event
        for event in _outside_scoring(events)
        if event.get("event") == "model"
        and event.get("origin") in (None, "agent")
        and not (event.get("pending") or event.get("error"))
        and objects_at(object_at(event, "output"), "choices")
    ]
    return [e for e in answered if e.get("model") == model and not e.get("role")] or answered


def _outside_scoring(events: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Older logs do not say that a call was a grader's, but put it in a scorer's span or step."""
    spans: set[str] = set()
    is_in_step = False
    for event in events:
        kind, is_scorer = event.get("event"), event.get("type") in _SCORING
        if kind == "span_begin" and (is_scorer or event.get("parent_id") in spans):
            spans.add(event["id"])
        elif kind == "step" and is_scorer:
            is_in_step = event.get("action") == "begin"
        elif not is_in_step and event.get("span_id") not in spans:
            yield event


def _turn_fields(output: dict[str, Any]) -> dict[str, Any]:
    reason = output["choices"][0].get("stop_reason") if output else None
    usage = object_at(output, "usage")
    return {
        "finish_reason": _FINISH_REASONS.get(str(reason), reason),
        "latency_s": output.get("time"),
        "input_tokens": _input_tokens(usage),
        "output_tokens": usage.get("output_tokens"),
        "cost": usage.get("total_cost"),
    }


def _input_tokens(usage: dict[str, Any]) -> int | None:
    """All the tokens of the prompt. Inspect counts cached tokens separately."""
    if (fresh := integer(usage.get("input_tokens"), "input_tokens")) is None:
        return None
    read, written, output = (
        integer(usage.get(key), key) or 0
        for key in ("input_tokens_cache_read", "input_tokens_cache_write", "output_tokens")
    )
    # Older versions included them for OpenAI's models, which shows in the total.
    is_whole = usage.get("total_tokens") == fresh + output and read + written <= fresh
    return fresh if is_whole else fresh + read + written
