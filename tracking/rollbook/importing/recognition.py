"""Finding the runs that a source was imported as before, whichever version read it then."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from rollbook.importing import matching
from rollbook.importing.records import FORMAT, SOURCE_HASH
from rollbook.importing.staging import Staged
from rollbook.records.episode import Episode
from rollbook.records.run import Metric, Run
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes
from rollbook.store.runs import list_runs, read_metrics
from rollbook.store.selection import Selection

_FROM_CHECKPOINTS = "checkpoint/"


class _Outline(NamedTuple):
    """Enough of a run to rule most files out, without reading all of it again for each."""

    steps_hash: int
    last_value: str | None
    first_episode: Episode | None


class EarlierImports:
    """The imported runs that a store had when the command first looked."""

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
                family = [(stored, staged, run)] + [
                    (one, *child)
                    for child in children
                    for one in self._candidates(child[1], stored.run_id)
                ]
                if all(self._matches(store, *member) for member in family):
                    for one, its_staged, _ in family:
                        its_staged.stored_id = one.run_id
                    break

    def _candidates(self, run: Run, parent_id: str | None = None) -> list[Run]:
        """Those of the same label first, and then those that have a hash of their source."""
        alike = (
            one
            for one in self._runs or ()
            if one.provenance[FORMAT] == run.provenance[FORMAT]
            and (one.kind, one.checkpoint_step) == (run.kind, run.checkpoint_step)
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
        if staged.draft.date not in (None, stored.created_at) or not matching.agree(*settings):
            return False

        def is_same(first: Episode | None, second: Episode | None) -> bool:
            if first is None or second is None:
                return first is second
            return matching.is_same_episode(first, second, run.provenance[FORMAT])

        outline, log = self._outline(store, stored), _log(staged.draft.metrics)
        return (
            outline.steps_hash == hash(frozenset(log.values()))
            and (outline.last_value is None or outline.last_value in log)
            and is_same(outline.first_episode, staged.first_episode)
            and _log(read_metrics(store, stored.run_id)).keys() <= log.keys()
            and all(is_same(*pair) for pair in _pairs(store, stored, staged))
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
    """The fields in which a run that was imported earlier differs from today's reading."""
    if stored.run_id != staged.stored_id or stored.run_id == staged.key:
        return []
    fields = {
        name
        for first, second in _pairs(store, stored, staged)
        if first and second
        for name in matching.differences(first, second)
    }
    if _log(read_metrics(store, stored.run_id)) != _log(staged.draft.metrics):
        fields.add("logged metrics")
    return sorted(fields)


def _log(metrics: Iterable[Metric]) -> dict[str, int]:
    """Each logged value with its step. It is spelt out, so that NaN equals NaN."""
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
