"""Inspect's logs: a `.eval` archive, or the same as one JSON object."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from rollbook.files.archives import Archive, is_archive, open_archive
from rollbook.files.text import DamagedError, Placed
from rollbook.formats.inspect import scores
from rollbook.formats.inspect.turns import read_turns, with_attachments
from rollbook.formats.shared.source import Draft, Parts, Preview, Source, readable
from rollbook.formats.shared.values import (
    as_object,
    identifier,
    integer,
    object_at,
    only,
    timestamp,
    without,
)
from rollbook.records.episode import Episode
from rollbook.records.run import IMPORTED, Run, RunStatus

# The log of a crashed run has only the second.
_HEADERS = ("header.json", "_journal/start.json")
_STATUSES: dict[str, RunStatus] = {"success": "finished", "error": "failed"}
_NOT_METADATA = {
    *("id", "epoch", "target", "messages", "output", "metadata", "error"),
    # The transcript repeats the messages, at many times their size.
    *("events", "events_data", "attachments", "timelines", "transcript"),
}


def detect(preview: Preview) -> bool:
    is_json_log = isinstance(preview.document.get("eval"), dict) and "version" in preview.document
    return is_json_log or any(name in preview.archive_names for name in _HEADERS)


def read(source: Source) -> Parts:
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
) -> Parts:
    spec, results = object_at(header, "eval"), scores.Results(header)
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
    draft = Draft(run, timestamp(spec.get("created")), claims=dict(results.means()))
    draft.identity = spec.get("eval_id") or spec.get("task_id")
    headline = results.headline

    def episode(sample: dict[str, Any]) -> Episode:
        nonlocal headline
        made = _episode(sample, headline, model)
        headline = next(iter(made.terms), headline)  # the first sample's choice applies to all
        if isinstance(sample["id"], str) and sample["id"] in clashing:
            made.task = f'"{made.task}"'
        return made

    yield draft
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
    if header.get("invalidated"):
        source.warn(
            f"{source.path} has samples that were marked invalid. They are counted, as in "
            "Inspect's own results: run 'inspect eval-retry' to replace them"
        )


def _episode(sample: dict[str, Any], headline: str | None, model: Any) -> Episode:
    if old := object_at(sample, "transcript"):  # the earliest log format
        sample = sample | only(old, ["events"]) | {"attachments": old.get("content")}
    given = object_at(sample, "scores")
    if sample.get("score") and not given:
        given = {headline or "score": sample["score"]}
    kept = without(sample, _NOT_METADATA) | only(sample, ("metadata", "target"))
    kept = with_attachments(kept, sample)
    conversation = read_turns(sample, model)
    turns = conversation["turns"]
    grades = dict(scores.grades(given))
    outcomes = {name: scores.value(grade) for name, grade in grades.items()}
    chosen = [n for n in grades if headline in (None, n) or n.startswith(f"{headline}/")][:1]
    grade = grades[chosen[0]] if chosen else None
    score, error = scores.value(grade), object_at(sample, "error")
    is_cut = sample.get("limit") or (turns and turns[-1].finish_reason == "model_length")
    return Episode(
        task=identifier(sample["id"]),
        sample=(integer(sample.get("epoch"), "epoch") or 1) - 1,
        truth=kept.get("target") or None,
        # Inspect counts a sample that failed but was still scored.
        status="error" if error and score is None else "truncated" if error or is_cut else "ok",
        error=error.get("message"),
        terms=only(outcomes, chosen),
        success=scores.success(grade),
        score=score,
        outcomes=outcomes,
        **conversation,
        metadata=object_at(kept, "metadata") | {"inspect": without(kept, _NOT_METADATA)},
    )
