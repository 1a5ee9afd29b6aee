"""`diagnose`, `audit` and `scan`: what went wrong in a training, its reward and its text."""

import math
import re
from collections.abc import Mapping

from pydantic import Field

from rollbook.analysis.audit import Audit, ChosenOutcome
from rollbook.analysis.diagnosis import Diagnosis
from rollbook.analysis.scan import Pattern, Scan
from rollbook.errors import InputError
from rollbook.records.annotation import Annotation
from rollbook.reports.diagnosis_text import audit_text, diagnosis_text, overview_text, scan_text
from rollbook.results.diagnosis import audit_runs, diagnose_run, scan_runs
from rollbook.results.training import Training
from rollbook.rollout.datasets.rows import content_hash
from rollbook.runs.reporting import Report, Reportable
from rollbook.runs.results import RunResult, locate_runs, resolve_runs
from rollbook.settings import Home, StrPath
from rollbook.store.annotations import add_annotations, read_annotations
from rollbook.store.database import Store


class DiagnosisResult(Diagnosis):
    """A diagnosis, which prints as `rollbook diagnose` does."""

    def __repr__(self) -> str:
        return diagnosis_text(self)


def diagnose(run: str | RunResult, *, home: StrPath | None = None) -> DiagnosisResult:
    """Tell what changed in a training, when, why, and what to try.

    The run is a training with rollouts, a log of metrics alone, or a series of checkpoints. It
    may still be running.
    """
    place, references = locate_runs([run], home)
    with Store(place) as store:
        [found], warnings = resolve_runs(store, references)
        result = Training(store, found, max_scanned=math.inf).diagnosis
    return DiagnosisResult(**vars(result.model_copy(update={"warnings": tuple(warnings)})))


def overview(training: RunResult) -> str:
    """A training's curves and problems, for `show`. It is quick, since it reads no model output."""
    with Store(training.home) as store:
        return overview_text(diagnose_run(store, training.run, None))


class AuditResult(Audit, Reportable):
    """An audit, which prints as `rollbook audit` does."""

    home: Home = Field(exclude=True)
    """Where the runs are stored."""
    patterns: tuple[Pattern, ...] = ()
    """The scan's strongest patterns, if one run was audited. They do not count as findings."""

    def _report(self, store: Store) -> Report:
        from rollbook.reports.pages.saved import run_report

        weights = self.reweighting and self.reweighting.weights
        return Report("audit", run_report(store, self), self.runs, weights)

    def __repr__(self) -> str:
        return audit_text(self, self.patterns)

    def _repr_html_(self) -> str:
        from rollbook.reports.pages.saved import audit_html

        with Store(self.home) as store:
            return audit_html(store, self)


def audit(
    *runs: str | RunResult,
    reweight: Mapping[str, float] | None = None,
    outcome: str | None = None,
    lower_is_better: bool = False,
    home: StrPath | None = None,
) -> AuditResult:
    """Check whether the reward of these runs tracks their outcomes.

    Each run is a RUN as on the command line, or what `evaluate` returned. They are audited
    together, pooled by task. `reweight` maps terms to weights, and adds what those would change.
    `outcome` names an outcome or an annotation to check against, in place of success and score.
    """
    if not isinstance(reweight, Mapping | None):
        raise InputError("reweight must map terms to weights, such as {'format': 0.2}")
    if lower_is_better and outcome is None:
        raise InputError("--lower-is-better is for --outcome: name one, or leave it out")
    place, references = locate_runs(runs, home)
    with Store(place) as store:
        found, warnings = resolve_runs(store, references)
        chosen = None
        if outcome is not None:
            is_declared = any(outcome in run.env_traits.lower_is_better for run in found)
            chosen = ChosenOutcome(outcome, lower_is_better or is_declared)
        result = audit_runs(store, found, reweight, outcome=chosen)
        patterns = scan_runs(store, found).top_patterns if len(found) == 1 else ()
    result = result.model_copy(update={"warnings": (*warnings, *result.warnings)})
    return AuditResult(**vars(result), home=place, patterns=patterns)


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
    from rollbook.api.annotate import annotating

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
    """A name that is the same in every scan, so that saving again adds only what is new."""
    words = "_".join(re.findall(r"\w+", pattern.text))[:30]
    return "_".join(filter(None, ["scan", words, content_hash(pattern.kind + pattern.text)[:4]]))
