"""Finding the runs that a source was already imported as, possibly by another version.

Imported runs keep a hash of their files, except those of the first release. Those are matched on
the values that it copied from the file, which every later reader also keeps somewhere.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from rollbook.formats.hashing import canonical
from rollbook.formats.values import only, parse_json
from rollbook.importing.staging import FORMAT, KEY, SOURCE_HASH, Staged
from rollbook.records.episode import Episode, Turn
from rollbook.records.history import History
from rollbook.records.run import Metric, Run
from rollbook.records.values import total
from rollbook.redaction import MASK
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes
from rollbook.store.runs import list_runs, read_metrics
from rollbook.store.selection import Selection

_FROM_CHECKPOINTS = "checkpoint/"
_LAST_MESSAGES = "last_messages"
_COPIED = {
    *("seed", "scenario", "difficulty", "train_step", "group", "split"),
    *("steps", "env_reward", "terminal_reward"),
}
_DERIVED = {"task", "sample", "status", "total_reward", "success", "score", "terms", "outcomes"}
# The readers of these formats derive the fields above, and may do so differently than they did.
_TOOLS = ("inspect", "trl", "verifiers")
# An earlier import has the same conversation, wherever it keeps the last calls and results.
_COMPARED = Episode.model_fields.keys() - {"metadata", "error", "turns", _LAST_MESSAGES}
_COMPARED_IN_TURNS = Turn.model_fields.keys() - {"messages", "prompt", "tool_calls"}
_TEXT_KEYS = {"content", "text", "completion", "prompt"}


class _Outline(NamedTuple):
    """Enough of a stored run to rule out most files without reading the whole run each time."""

    steps_hash: int
    last_value: str | None
    first_episode: Episode | None


class EarlierImports:
    """The imported runs that the store had before this import."""

    def __init__(self) -> None:
        self._runs: list[Run] | None = None
        self._outlines: dict[str, _Outline] = {}

    def recognise(self, store: Store, records: Sequence[tuple[Staged, Run]]) -> None:
        """Set the `stored_id` of each staged run that the store has."""
        if self._runs is None:
            self._runs = [run for run in reversed(list_runs(store)) if FORMAT in run.provenance]
        for staged, run in records:
            if staged.draft.parent or staged.draft.is_export:
                continue
            children = [record for record in records if record[0].draft.parent is staged.draft]
            for stored in self._candidates(run):
                pairs = [(stored, staged, run)] + [
                    (one, *child)
                    for child in children
                    for one in self._candidates(child[1], stored.run_id)
                ]
                if all(self._matches(store, *member) for member in pairs):
                    for one, its_staged, _ in pairs:
                        its_staged.stored_id = one.run_id
                    break

    def _candidates(self, run: Run, parent_id: str | None = None) -> list[Run]:
        """Stored runs that could be this one. Those with its label, or with a hash, come first."""
        alike = (
            one
            for one in self._runs or ()
            if one.provenance[FORMAT] == run.provenance[FORMAT]
            and (one.kind, one.checkpoint_step) == (run.kind, run.checkpoint_step)
            and one.provenance.get(KEY) == run.provenance.get(KEY)
            and parent_id in (None, one.parent_run_id)
        )
        return sorted(
            alike, key=lambda one: (one.label != run.label, SOURCE_HASH not in one.provenance)
        )

    def _matches(self, store: Store, stored: Run, staged: Staged, run: Run) -> bool:
        if stored.run_id == staged.key:
            return True
        if SOURCE_HASH in stored.provenance:
            return bool(stored.provenance[SOURCE_HASH] == run.provenance[SOURCE_HASH])
        settings = (
            one.model_dump(include={"policy", "params"}, exclude_none=True) for one in (stored, run)
        )
        if staged.draft.date not in (None, stored.created_at) or not _agree(*settings):
            return False

        form = run.provenance[FORMAT]
        outline, log = self._outline(store, stored), _log(staged.draft.metrics)
        return (
            outline.steps_hash == hash(frozenset(log.values()))
            and (outline.last_value is None or outline.last_value in log)
            and _is_same_episode(outline.first_episode, staged.first_episode, form)
            and _log(read_metrics(store, stored.run_id)).keys() <= log.keys()
            and all(_is_same_episode(*pair, form) for pair in _pairs(store, stored, staged))
        )

    def _outline(self, store: Store, run: Run) -> _Outline:
        if run.run_id not in self._outlines:
            log = _log(read_metrics(store, run.run_id))
            self._outlines[run.run_id] = _Outline(
                hash(frozenset(log.values())),
                next(reversed(log), None),
                next(_episodes(store, run), None),
            )
        return self._outlines[run.run_id]


def changed_fields(store: Store, stored: Run, staged: Staged) -> list[str]:
    """The fields in which a run that was imported earlier differs from its file as read now."""
    if stored.run_id != staged.stored_id or stored.run_id == staged.key:
        return []
    fields = {
        name
        for first, second in _pairs(store, stored, staged)
        if first and second
        for name in _differences(first, second)
    }
    if _log(read_metrics(store, stored.run_id)) != _log(staged.draft.metrics):
        fields.add("logged metrics")
    return sorted(fields)


def _log(metrics: Iterable[Metric]) -> dict[str, int]:
    """Each logged value with its step. Values are compared as text, so that NaN equals NaN."""
    return {
        f"{name} {step} {value if value is None else value + 0.0}": step
        for name, value, step in metrics
        if step is not None and not name.startswith(_FROM_CHECKPOINTS)
    }


def _episodes(store: Store, run: Run) -> Iterator[Episode]:
    return (episode for _, episode in read_episodes(store, Selection.of_run(run.run_id)))


def _pairs(
    store: Store, stored: Run, staged: Staged
) -> Iterator[tuple[Episode | None, Episode | None]]:
    return zip_longest(_episodes(store, stored), staged.episodes())


def _is_same_episode(stored: Episode | None, read: Episode | None, form: str) -> bool:
    if stored is None or read is None:
        return stored is read
    exact = _COPIED | (set() if form in _TOOLS else _DERIVED)
    return (
        canonical(stored.model_dump(include=exact)) == canonical(read.model_dump(include=exact))
        and _agree(stored.metadata, read.metadata)
        and set(_copied(stored, form)) <= set(_values(_linear(read)))
    )


def _agree(stored: Any, read: Any) -> bool:
    """Whether they are equal in the keys that both have. A masked secret matches anything."""
    if isinstance(stored, dict) and isinstance(read, dict):
        shared = (stored.keys() & read.keys()) - {_LAST_MESSAGES}
        return all(_agree(stored[key], read[key]) for key in shared)
    if isinstance(stored, list) and isinstance(read, list):
        return len(stored) == len(read) and all(map(_agree, stored, read))
    return repr(stored) == repr(read) or any(MASK in str(one) for one in (stored, read))


def _differences(stored: Episode, read: Episode) -> Iterator[str]:
    """The fields that affect results and differ between the two episodes."""
    yield from _unequal([stored], [read], _COMPARED)
    if len(stored.turns) != len(read.turns):
        yield "turns"
    else:
        yield from _unequal(stored.turns, read.turns, _COMPARED_IN_TURNS)


def _unequal(stored: Iterable[Any], read: Iterable[Any], fields: set[str]) -> Iterator[str]:
    for pair in zip(stored, read, strict=True):
        first, second = (record.model_dump(include=fields) for record in pair)
        if first != second:  # also true for NaN, hence the second comparison
            yield from (name for name in first if canonical(first[name]) != canonical(second[name]))


def _linear(episode: Episode) -> dict[str, Any]:
    """The episode as a dictionary, without the history that each turn repeats."""
    turns = [
        turn.model_dump(exclude={"messages", "prompt"} if turn.messages else None)
        for turn in episode.turns
    ]
    sent = History(episode.turns).messages
    return episode.model_dump(exclude={"turns"}) | {"turns": [*turns, *sent]}


def _copied(episode: Episode, form: str) -> Iterator[tuple[str, Any]]:
    """The values of an episode that the first release took from the file unchanged."""
    fields = _linear(episode)
    copied = only(fields, ("terms", "outcomes", "truth"))
    if episode.total_reward != total(episode.terms.values()) or form not in ("inspect", "trl"):
        copied["total_reward"] = episode.total_reward
    yield from _values(copied)
    holders = [episode.metadata, episode.metadata.get("inspect")]
    last = [one.get(_LAST_MESSAGES) for one in holders if isinstance(one, dict)]
    yield from (
        (key, one)
        for key, one in _values([fields["turns"], last])
        if key in ("text", "arguments", "latency_s")
    )


def _values(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every value in a record, with its nearest key. The shape of a tool call is ignored."""
    if key == "tool_calls":
        value = parse_json(value)
    if key == "content" and (text := _first_release_text(value)):
        yield "text", text
    if key == "arguments":
        yield key, canonical(parse_json(value))
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _values(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _values(item, key)
    elif value not in (None, "") and not (isinstance(value, float) and math.isnan(value)):
        yield "text" if key in _TEXT_KEYS else key, value


def _first_release_text(content: Any) -> str:
    """The completion that the first release made of a reply's content."""
    if not isinstance(content, list):
        return "" if content is None else str(content)
    texts = (part.get("text") for part in content if isinstance(part, dict))
    return "\n".join(text for text in texts if isinstance(text, str))
