"""`scan`: what rose or fell in the model's own text."""

import re

from rollbook.analysis.scan import Pattern, Scan
from rollbook.records.annotation import Annotation
from rollbook.reports.scan_text import scan_text
from rollbook.results.diagnosis import scan_runs
from rollbook.rollout.datasets.rows import content_hash
from rollbook.runs.results import RunResult, locate_runs, resolve_runs
from rollbook.settings import Home, StrPath
from rollbook.store.annotations import add_annotations, read_annotations
from rollbook.store.database import Store


class ScanResult(Scan):
    """A scan, which prints as `rollbook scan` does."""

    def __repr__(self) -> str:
        return scan_text(self)


def scan(
    run: str | RunResult,
    other: str | RunResult | None = None,
    *,
    save: bool = False,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> ScanResult:
    """Find the phrases, tool calls and lengths whose share of episodes rose or fell.

    A run is a RUN as on the command line, or what `evaluate` returned. One run is scanned along its
    training steps or its checkpoints. With `other`, the change is from `run` to `other`.
    `save` keeps each pattern as an annotation.
    """
    place, references = locate_runs([run] if other is None else [run, other], home)
    with Store(place) as store:
        runs, warnings = resolve_runs(store, references)
        found = scan_runs(store, runs)
    notes = (*found.notes, _save(found, place, mlflow)) if save and found.patterns else found.notes
    return ScanResult(
        **vars(found.model_copy(update={"notes": notes, "warnings": tuple(warnings)}))
    )


def _save(found: Scan, home: Home, mlflow: bool) -> str:
    from rollbook.api.annotating import annotating

    names = list(map(_annotation_name, found.patterns))
    with annotating([run.run_id for run in found.runs], home.path, mlflow) as target:
        for name, pattern in zip(names, found.patterns, strict=True):
            members = set(pattern.episode_ids.tolist())
            earlier = read_annotations(target.store, target.selection, name)
            fields = {"name": name, "source": "scan", "scorer": f"{pattern.kind}: {pattern.text}"}
            added = [
                (episode_id, Annotation.model_validate(fields | {"value": episode_id in members}))
                for episode_id in found.episode_ids.tolist()
                if episode_id not in earlier
            ]
            add_annotations(target.store, added)
    return f"Saved as the annotations {', '.join(names)}."


def _annotation_name(pattern: Pattern) -> str:
    """The same in every scan, so that saving again adds only what is new."""
    words = "_".join(re.findall(r"\w+", pattern.text))[:30]
    return "_".join(filter(None, ["scan", words, content_hash(pattern.kind + pattern.text)[:4]]))
