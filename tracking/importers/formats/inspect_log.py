"""Inspect's logs: a `.eval` archive, or the same as one JSON object."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from tracking.episode import Episode, Turn
from tracking.files import DamagedError
from tracking.importers import conversations
from tracking.importers.archives import Archive, is_archive, open_archive
from tracking.importers.drafts import IMPORTED, Draft, Parts
from tracking.importers.source import Source
from tracking.importers.values import (
    as_figure,
    as_object,
    identifier,
    integer,
    moment,
    object_at,
    objects_at,
    only,
    without,
)
from tracking.json_files import Placed
from tracking.run import Run, RunStatus
from tracking.values import replace_leaves

# The second is all that a run which crashed has.
_HEADERS = ("header.json", "_journal/start.json")
_STATUSES: dict[str, RunStatus] = {"success": "finished", "error": "failed"}
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_WORDS = {"yes": 1.0, "true": 1.0, "no": 0.0, "false": 0.0}
_NOT_METADATA = {
    *("id", "epoch", "target", "messages", "output", "metadata", "error"),
    # The transcript repeats the messages, at many times their size.
    *("events", "events_data", "attachments", "timelines"),
}
_ATTACHMENT = "attachment://"


def recognises(members: dict[str, Any]) -> bool:
    return isinstance(members.get("eval"), dict) and "version" in members


def recognises_archive(archive: Archive) -> bool:
    return any(name in archive.names for name in _HEADERS)


def read(source: Source) -> Parts:
    if not is_archive(source.path):
        source.damaged(source.document.damage)
        yield from _log(source, source.document.members, source.document.items("samples"))
        return
    with open_archive(source.path) as archive:
        archive.check_size()
        _, header = archive.read(next(name for name in _HEADERS if name in archive.names))
        if isinstance(header, DamagedError):
            raise header
        names = [name for name in archive.names if re.fullmatch(r"samples/.+\.json", name)]
        samples = map(archive.read, sorted(names, key=_by_epoch_and_id))
        yield from _log(source, as_object(header, "the header"), samples)


def _by_epoch_and_id(name: str) -> list[str]:
    return [part.zfill(20) for part in reversed(name[len("samples/") : -5].rsplit("_epoch_", 1))]


def _log(source: Source, header: dict[str, Any], samples: Iterable[Placed]) -> Parts:
    spec, results = object_at(header, "eval"), object_at(header, "results")
    model = spec.get("model")
    run = Run(
        label=f"{spec.get('task')}--{model}".replace("/", "--"),
        kind=IMPORTED,
        env=spec.get("task"),
        env_version=str(spec["task_version"]) if "task_version" in spec else None,
        policy=model,
        status=_STATUSES.get(str(header.get("status")), "interrupted"),
        error=object_at(header, "error").get("message"),
        finished_at=moment(object_at(header, "stats").get("completed_at")),
        params=without(spec, ("task", "task_version", "model", "created"))
        | without(header, ("version", "status", "eval", "error", "samples", "reductions")),
    )
    run.params["dataset"] = without(object_at(spec, "dataset"), ["sample_ids"])
    draft = Draft(run, moment(spec.get("created")), claims=dict(_claims(results)))
    draft.stamp = spec.get("eval_id") or spec.get("task_id")
    headline = _headline(spec, results)

    def episode(sample: dict[str, Any]) -> Episode:
        nonlocal headline
        made = _episode(sample, headline)
        headline = next(iter(made.terms), headline)  # the first sample's choice holds for all
        return made

    yield draft
    yield from source.convert(samples, episode)


def _name(scorer: Any, part: Any) -> str:
    return str(scorer) if part in (None, scorer) else f"{scorer}/{part}"


def _headline(spec: dict[str, Any], results: dict[str, Any]) -> str | None:
    """The score that Inspect shows for the run, or its scorer."""
    if named := object_at(results, "headline"):
        return _name(named.get("scorer"), named.get("score"))
    return next((str(scorer.get("name")) for scorer in objects_at(spec, "scorers")), None)


def _claims(results: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for score in objects_at(results, "scores"):
        if score.get("reducer") in (None, "mean"):
            for metric in only(object_at(score, "metrics"), ("accuracy", "mean")).values():
                yield f"mean_{_name(score.get('scorer'), score.get('name'))}", metric.get("value")


def _episode(sample: dict[str, Any], headline: str | None) -> Episode:
    calls = {
        message_id: output
        for event in [*objects_at(sample, "events"), sample]
        if isinstance(output := event.get("output"), dict)
        for choice in objects_at(output, "choices")[:1]
        if (message_id := object_at(choice, "message").get("id"))
    }
    kept = without(sample, _NOT_METADATA) | only(sample, ("messages", "metadata", "target"))
    if attachments := object_at(sample, "attachments"):
        kept = replace_leaves(kept, lambda leaf: _attached(leaf, attachments))
    messages = objects_at(kept, "messages")
    answers = [
        index
        for index, message in enumerate(messages)
        if conversations.is_answer(message) and message.get("source") != "input"
    ]
    grades = dict(_grades(object_at(sample, "scores")))
    outcomes = {name: _value(grade) for name, grade in grades.items()}
    chosen = [n for n in grades if headline in (None, n) or n.startswith(f"{headline}/")][:1]
    terms = {name: outcomes[name] for name in chosen}
    grade = grades[chosen[0]] if chosen else None
    is_verdict = isinstance(grade, bool) or (isinstance(grade, str) and grade in _GRADES)
    error = object_at(sample, "error")
    return Episode(
        task=identifier(sample["id"]),
        sample=(integer(sample.get("epoch"), "epoch") or 1) - 1,
        truth=kept.get("target") or None,
        status="error" if error else "truncated" if sample.get("limit") else "ok",
        error=error.get("message"),
        terms=terms,
        success=_value(grade) == 1 if is_verdict else None,
        score=_value(grade),
        outcomes=outcomes,
        turns=[_turn(messages, index, calls) for index in answers],
        metadata=object_at(kept, "metadata")
        | {"inspect": without(kept, _NOT_METADATA) | conversations.leftovers(messages, answers)},
    )


def _attached(leaf: Any, attachments: dict[str, Any]) -> Any:
    is_reference = isinstance(leaf, str) and leaf.startswith(_ATTACHMENT)
    return attachments.get(leaf.removeprefix(_ATTACHMENT), leaf) if is_reference else leaf


def _turn(messages: list[dict[str, Any]], index: int, calls: dict[str, Any]) -> Turn:
    output = calls.get(messages[index].get("id", ""), {})
    return conversations.turn(
        messages[:index],
        messages[index],
        finish_reason=output["choices"][0].get("stop_reason") if output else None,
        latency_s=output.get("time"),
        **only(object_at(output, "usage"), ("input_tokens", "output_tokens")),
    )


def _grades(scores: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for scorer, score in scores.items():
        value = as_object(score, f"the score {scorer!r}").get("value")
        if isinstance(value, list | dict):
            for part, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield _name(scorer, part), item
        else:
            yield scorer, value


def _value(grade: Any) -> float | None:
    worded = _GRADES.get(grade, _WORDS.get(grade.lower())) if isinstance(grade, str) else None
    return as_figure(grade) if worded is None else worded
